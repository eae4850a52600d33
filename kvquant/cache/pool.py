"""Numbers with reference counts: the pages of one pool, or the slots of the sequences."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterable

from kvquant.format.errors import OutOfPagesError
from kvquant.format.layout import PAGE


class PagePool:
    """Each operation takes constant time for a page, and a page that was never taken costs no memory.

    A page may have a name. If no sequence holds it, it is then kept: it counts as free, but is taken last.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.references: list[int] = []  # of the pages that were ever taken
        self.names: dict[int, bytes] = {}
        self.named: dict[bytes, int] = {}  # derived from `names`
        self.kept: OrderedDict[int, None] = OrderedDict()  # the oldest first
        self._released: OrderedDict[int, None] = OrderedDict()

    @property
    def free(self) -> int:
        return self.size - len(self.references) + len(self._released) + len(self.kept)

    def require(self, pages: int, releasing: Iterable[int] = ()) -> None:
        if pages > self.free:
            available = self.free + sum(self.references[page] == n for page, n in Counter(releasing).items())
            if pages > available:
                message = (
                    f"{pages:,} more pages of {PAGE} tokens are needed, but only {available:,} of the pool's"
                    f" {self.size:,} are free: free a sequence or raise max_tokens"
                )
                raise OutOfPagesError(message, pages, available)

    def can_rewrite(self, page: int) -> bool:
        """Whether its one holder is the only one to know it."""
        return self.references[page] == 1 and page not in self.names

    def take(self) -> int:
        """The page that has been free longest, so that a step seldom reuses one that it drops."""
        if len(self.references) < self.size:
            self.references.append(1)
            return len(self.references) - 1
        if self._released:
            page, _ = self._released.popitem(last=False)
        else:
            page, _ = self.kept.popitem(last=False)
            del self.named[self.names.pop(page)]
        self.references[page] = 1
        return page

    def name(self, page: int, name: bytes) -> None:
        """A page that is held. One with a name keeps it, and so does a name with a page."""
        if page not in self.names and name not in self.named:
            self.names[page] = name
            self.named[name] = page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not self.references[page]:
                del (self.kept if page in self.names else self._released)[page]
            self.references[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.references[page] -= 1
            if not self.references[page]:
                (self.kept if page in self.names else self._released)[page] = None

    def recount(self, size: int, held: Iterable[int]) -> None:
        """Start again from the names, and from the pages that are held, each as often as it is."""
        counts = Counter(held)
        self.size, self.references = size, [counts[page] for page in range(len(self.references))]
        unheld = [page for page, count in enumerate(self.references) if not count]
        self._released = OrderedDict.fromkeys(page for page in unheld if page not in self.names)
        self.kept = OrderedDict.fromkeys(x for x in (*self.kept, *unheld) if x in self.names and not counts[x])
        self.named = {name: page for page, name in self.names.items()}
