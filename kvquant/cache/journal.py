"""What makes a call that changes the cache happen whole or not at all, wherever it is interrupted."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Journal:
    """`with journal.change(repair):` holds a call's commit, after it has done all that can fail.

    If the block does not finish, `repair` puts the sequences right, and `rebuild` derives the rest from them. Both may
    run any number of times. If they are interrupted too, the cache's next call runs them again, through `settle`.
    """

    def __init__(self, rebuild: Callable[[], None]) -> None:
        self._rebuild = rebuild
        self.repair: Callable[[], object] | None = None

    def change(self, repair: Callable[[], object]) -> Journal:
        self.repair = repair
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, failure: type[BaseException] | None, *details: Any) -> None:
        if failure is None:
            self.repair = None
        else:
            self.settle()

    def settle(self) -> None:
        if self.repair is not None:
            self.repair()
            self._rebuild()
            self.repair = None
