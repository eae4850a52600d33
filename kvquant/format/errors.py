"""The errors that a serving loop may want to catch. Bad arguments raise ValueError or TypeError."""


class OutOfPagesError(RuntimeError):
    """The cache has no room for the request, and is as it was. Free or offload a sequence and try again."""


class OutOfSequencesError(OutOfPagesError):
    """The cache already holds `max_seqs` sequences."""


class StepError(RuntimeError):
    """A call came at the wrong point of a step."""
