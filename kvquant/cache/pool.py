"""Numbers with reference counts: the pages of one pool, or the slots of the sequences."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterable

from kvquant.format.errors import OutOfPagesError
from kvquant.format.layout import PAGE


class PagePool:
    """Each operation takes constant time for a page, and a page that was never taken costs no memory."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.references: list[int] = []  # of the pages that were ever taken
        self._released: OrderedDict[int, None] = OrderedDict()

    @property
    def free(self) -> int:
        return self.size - len(self.references) + len(self._released)

    def require(self, pages: int, releasing: Iterable[int] = ()) -> None:
        if pages > self.free:
            available = self.free + sum(self.references[page] == n for page, n in Counter(releasing).items())
            if pages > available:
                raise OutOfPagesError(
                    f"{pages:,} more pages of {PAGE} tokens are needed, but only {available:,} of the pool's"
                    f" {self.size:,} are free: free a sequence or raise max_tokens"
                )

    def take(self) -> int:
        """The page that has been free longest, so that a step seldom reuses one that it drops."""
        if len(self.references) < self.size:
            self.references.append(1)
            return len(self.references) - 1
        page, _ = self._released.popitem(last=False)
        self.references[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not self.references[page]:
                del self._released[page]
            self.references[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.references[page] -= 1
            if not self.references[page]:
                self._released[page] = None

    def recount(self, size: int, held: Iterable[int]) -> None:
        """Start again from the pages that are held, each as often as it is."""
        counts = Counter(held)
        self.size, self.references = size, [counts[page] for page in range(len(self.references))]
        self._released = OrderedDict.fromkeys(page for page, count in enumerate(self.references) if not count)
