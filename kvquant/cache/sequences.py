"""What the host knows of a sequence. Reference counts and page tables are derived from this."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvquant.format.layout import PAGE, RING
from kvquant.format.sizes import pages_for

NO_PAGE = NO_SLOT = -1
MOST_REOPENED = 8  # that a sequence keeps


@dataclass(slots=True)
class PageList:
    """A sequence's pages in one pool, by page number. It holds those from `first` to its last token's."""

    first: int = 0
    ids: list[int] = field(default_factory=list)  # the other entries are left over, and mean nothing

    def held(self, length: int) -> list[int]:
        return self.ids[self.first : pages_for(length)]

    def full(self, length: int) -> list[int]:
        return self.ids[self.first : length // PAGE]


class ReopenedPage(NamedTuple):
    """The tokens before `length` in a page that a truncation reopened, as it read them.

    They are quantized again when the page refills. The next truncation starts from these, so no error piles up.
    """

    length: int
    tokens: tuple[Any, ...]  # per layer, in host memory: [KV heads, 2, length % PAGE, head_dim]


@dataclass(slots=True, eq=False)
class Sequence:
    slot: int
    lists: list[PageList]  # one per pool
    length: int = 0
    floor: int = 0  # the ring lacks tokens of the pages before this one; `ring_floor` brings it up to date
    reopened: tuple[ReopenedPage, ...] = ()  # at most one a page, the latest used last
    salt: bytes | None = None  # its digest
    names: tuple[bytes, ...] = ()  # of the leading pages that it has found or published
    quiet_until: int = 0  # growing to this length changes no page and no entry of the tables
    row: int = 0  # where its entries start in the page tables
    room: int = -1  # the length that its rows there can hold; -1 if it has none
    live: bool = True

    @property
    def ring_floor(self) -> int:
        return max(self.floor, pages_for(self.length - RING))


class Snapshot:
    """A sequence as it is now. Taking one costs no time per page, because no call changes a full page's entry."""

    def __init__(self, sequence: Sequence) -> None:
        page = sequence.length // PAGE
        self.sequence, self._fields = sequence, (sequence.length, sequence.floor, sequence.reopened, sequence.names)
        self._lists = [(pages.first, pages.ids[page : page + 1]) for pages in sequence.lists]

    def go_back(self) -> None:
        sequence = self.sequence
        sequence.length, sequence.floor, sequence.reopened, sequence.names = self._fields
        sequence.quiet_until, page = 0, sequence.length // PAGE
        for pages, (first, open_page) in zip(sequence.lists, self._lists, strict=True):
            pages.first, pages.ids[page : page + 1] = first, open_page
