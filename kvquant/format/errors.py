"""The errors that a serving loop may want to catch. Bad arguments raise ValueError or TypeError."""


class OutOfPagesError(RuntimeError):
    """The cache has no room for the request, and is as it was. Free or offload a sequence and try again.

    `needed` and `free` count pages of 64 tokens, and `needed` is the greater.
    """

    def __init__(self, message: str, needed: int = 1, free: int = 0) -> None:
        super().__init__(message)
        self.needed, self.free = needed, free


class OutOfSequencesError(OutOfPagesError):
    """The cache already holds `max_seqs` sequences. Here `needed` and `free` count sequences."""


class StepError(RuntimeError):
    """A call came at the wrong point of a step."""
