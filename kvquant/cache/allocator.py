"""Which sequence holds which slot and pages. Plain Python: the tensors are someone else's.

A method either checks and changes nothing, or changes and cannot be refused. The cache runs the latter in its journal.
"""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from kvquant.cache.pool import PagePool
from kvquant.cache.sequences import NO_PAGE, PageList, ReopenedPage, Sequence, Snapshot
from kvquant.format import checks
from kvquant.format.errors import OutOfPagesError, OutOfSequencesError
from kvquant.format.layout import PAGE, ROLLBACK
from kvquant.format.sizes import CacheShape, first_seen_page, pages_for


class Change(NamedTuple):
    """What a step does to one page list."""

    sequence: Sequence
    open_page: int  # the first page number that the step writes
    first: int  # the first that the sequence holds after it
    released: list[int]  # pages that a window drops, and an open page that others hold or can find
    kept: list[int]  # the open page, if the sequence goes on with it
    needed: int
    taken: list[int]  # those pages, once they are


class Growth(NamedTuple):
    """How a step lengthens its sequences."""

    sequences: list[Sequence]
    counts: list[int]
    tokens: int  # their sum
    lengths: list[int]  # before the step
    ends: list[int]  # after it
    busy: list[tuple[Sequence, int]]  # those whose pages or entries may change, with their ends
    snapshots: list[Snapshot]  # theirs
    changes: list[list[Change]]  # theirs, per pool


class Allocator:
    def __init__(self, shape: CacheShape) -> None:
        self.shape, self._windows = shape, shape.windows
        self.pools = [PagePool(shape.pool_pages(window)) for window in self._windows]
        self.sequences: dict[int, Sequence] = {}
        self.reopened: dict[bytes, ReopenedPage] = {}  # of published pages, by name, the latest last
        self.next_id = 0
        self._slots = PagePool(shape.max_seqs)

    def resize(self, shape: CacheShape) -> None:
        self.shape, self._slots.size = shape, shape.max_seqs
        for pool, window in zip(self.pools, self._windows, strict=True):
            pool.size = shape.pool_pages(window)

    def recount(self) -> None:
        """Derive everything else from the shape and the sequences."""
        self.sequences = dict(sorted(self.sequences.items()))
        sequences = self.sequences.values()
        self._slots.recount(self.shape.max_seqs, (x.slot for x in sequences))
        for i, (pool, window) in enumerate(zip(self.pools, self._windows, strict=True)):
            pool.recount(self.shape.pool_pages(window), (page for x in sequences for page in x.lists[i].held(x.length)))

    def __getitem__(self, seq: Any) -> Sequence:
        sequence = self.sequences.get(seq if type(seq) is int else checks.whole("sequence", seq, 0))
        if sequence is None:
            raise ValueError(f"sequence must be a live sequence of this cache, got {seq}, which is unknown or freed")
        return sequence

    @property
    def free_pages(self) -> int:
        """Of the pool that can run out first. A window's smaller pool has room for every sequence."""
        limiting = [pool.free for pool in self.pools if pool.size == self.shape.pool_pages(None)]
        return min(limiting or [pool.free for pool in self.pools])

    def _check_length(self, length: int) -> None:
        limit = self.shape.context_limit
        if length > limit:
            if self.shape.max_context is None:
                message = f"a sequence may reach {limit:,} tokens with this max_tokens, got {length:,}"
                raise OutOfPagesError(message, pages_for(length), pages_for(limit))
            raise ValueError(f"a sequence may reach max_context={limit:,} tokens, got {length:,}")

    def check_room(self, like: Sequence) -> None:
        """For `add`."""
        if not self._slots.free:
            raise OutOfSequencesError(f"the cache already holds max_seqs={self.shape.max_seqs} sequences: free one")
        self._check_length(like.length)
        for pool, start in zip(self.pools, like.lists, strict=True):
            pool.require(pages_for(like.length) - start.first - len(start.held(like.length)))

    def add(self, like: Sequence) -> Sequence:
        """Sequence `next_id`. In each pool it shares the pages that `like` lists, and takes fresh ones for the rest."""
        lists = []
        for pool, start in zip(self.pools, like.lists, strict=True):
            ids = start.held(like.length)
            pool.share(ids)
            ids += [pool.take() for _ in range(start.first + len(ids), pages_for(like.length))]
            lists.append(PageList(start.first, [NO_PAGE] * start.first + ids))
        seq, self.next_id = self.next_id, self.next_id + 1
        new = Sequence(self._slots.take(), lists, like.length, like.floor, like.reopened, like.salt, like.names)
        self.sequences[seq] = new
        return new

    def remove(self, seq: int) -> None:
        sequence = self.sequences.pop(seq)
        sequence.live = False
        for pool, pages in zip(self.pools, sequence.lists, strict=True):
            pool.release(reversed(pages.held(sequence.length)))  # a kept page is of no use without those before it
        self._slots.release([sequence.slot])

    def put_back(self, seq: int, sequence: Sequence) -> None:
        """The repair for `remove`."""
        self.sequences[seq], sequence.live = sequence, True

    def check_truncation(self, sequence: Sequence, length: Any) -> int:
        kept = checks.whole("length", length, 0, sequence.length)
        for window, pages in zip(self._windows, sequence.lists, strict=True):
            if kept and window is not None and pages.first > first_seen_page(kept, window):
                raise ValueError(
                    f"length must be 0 or at least {pages.first * PAGE + window}, because a window of"
                    f" {window} has dropped the tokens before {pages.first * PAGE}, got {kept}"
                )
        return kept

    def truncate(self, sequence: Sequence, length: int, reopened: tuple[ReopenedPage, ...]) -> None:
        """The caller has put the tokens of the page that this opens in the ring."""
        for pool, pages in zip(self.pools, sequence.lists, strict=True):
            pool.release(reversed(pages.ids[max(pages.first, pages_for(length)) : pages_for(sequence.length)]))
            pages.first = pages.first if length else 0
        sequence.floor = min(sequence.ring_floor, length // PAGE)
        sequence.names = sequence.names[: length // PAGE]
        sequence.length, sequence.reopened, sequence.quiet_until = length, reopened, 0

    def parse(self, counts: Mapping[int, int]) -> tuple[list[Sequence], list[int]]:
        if not isinstance(counts, Mapping):
            raise TypeError(f"counts must map each sequence to its number of new tokens, got {type(counts).__name__}")
        numbers = list(counts.values())
        if {*map(type, counts), *map(type, numbers)} == {int} and min(numbers) > 0:
            found = list(map(self.sequences.get, counts))
            if all(found):
                return cast("list[Sequence]", found), numbers
        sequences = [self[seq] for seq in counts]
        if len(set(sequences)) < len(sequences):
            raise ValueError(f"counts must name each sequence once, got {list(counts)}")
        return sequences, [checks.whole(f"counts[{seq}]", number) for seq, number in counts.items()]

    def _change(self, sequence: Sequence, index: int, end: int) -> Change:
        pages, open_page = sequence.lists[index], sequence.length // PAGE
        first = max(pages.first, self.shape.first_kept_page(end, self._windows[index]))
        released, kept = pages.ids[pages.first : min(first, open_page)], []
        if sequence.length % PAGE:
            page = pages.ids[open_page]
            if first <= open_page and self.pools[index].can_rewrite(page):
                kept.append(page)
            else:
                released.append(page)
        needed = pages_for(end) - max(first, open_page) - len(kept)
        return Change(sequence, open_page, first, released, kept, needed, [])

    def plan_growth(self, sequences: list[Sequence], counts: list[int], append: bool) -> Growth:
        """Raises if there is no room."""
        lengths = [sequence.length for sequence in sequences]
        ends = list(map(operator.add, lengths, counts)) if append else lengths
        busy = [(x, end) for x, end in zip(sequences, ends, strict=True) if end > x.quiet_until]
        self._check_length(max([end for _, end in busy], default=0))
        tokens = checks.whole("the sum of counts", sum(counts), 0, checks.MAX_STEP_PAIRS)
        if not (busy and append):
            return Growth(sequences, counts, tokens, lengths, ends, busy, [], [])
        changes = [[self._change(sequence, i, end) for sequence, end in busy] for i in range(len(self.pools))]
        for pool, some in zip(self.pools, changes, strict=True):
            pool.require(sum(change.needed for change in some), (page for x in some for page in x.released))
        return Growth(
            sequences, counts, tokens, lengths, ends, busy, [Snapshot(sequence) for sequence, _ in busy], changes
        )

    def grow(self, growth: Growth) -> list[list[int]]:
        """Advance the lengths and take their pages. Returns, per pool, those that were both released and taken."""
        for sequence, end in zip(growth.sequences, growth.ends, strict=True):
            sequence.length = end
        if not growth.snapshots:
            return []
        reused = []
        for i, (pool, changes) in enumerate(zip(self.pools, growth.changes, strict=True)):
            released = [page for change in changes for page in change.released]
            pool.release(released)
            for change in changes:
                change.taken.extend([pool.take() for _ in range(change.needed)])
                pages, skipped = change.sequence.lists[i], [NO_PAGE] * (change.first - change.open_page)
                pages.first, pages.ids[change.open_page :] = change.first, skipped + change.kept + change.taken
            taken = {page for change in changes for page in change.taken} if released else ()
            reused.append([page for page in dict.fromkeys(released) if page in taken])
        for snapshot in growth.snapshots:
            snapshot.sequence.quiet_until = self._quiet_until(snapshot.sequence)
        return reused

    def _quiet_until(self, sequence: Sequence) -> int:
        limit = min(pages_for(sequence.length) * PAGE, self.shape.context_limit)
        for window, pages in zip(self._windows, sequence.lists, strict=True):
            if window is not None:
                limit = min(limit, (pages.first + 1) * PAGE + window + self.shape.max_rollback - 1)
        return limit

    def return_pages(self, growth: Growth) -> None:
        """The pools' side of undoing `grow`."""
        for pool, changes in zip(self.pools, growth.changes, strict=False):
            live = [change for change in changes if change.sequence.live]
            pool.release(page for change in live for page in change.taken)
            pool.share(page for change in live for page in change.released)


def floors_after_abort(growth: Growth) -> list[int]:
    """A short step is not backed up, so the ring has lost what it overwrote."""
    pairs = zip(growth.sequences, growth.counts, strict=True)
    return [sequence.ring_floor if count <= ROLLBACK else sequence.floor for sequence, count in pairs]


def shrink(growth: Growth, floors: list[int]) -> None:
    """The sequences' side of undoing `grow`. It may be repeated, and may follow any part of `grow`."""
    for snapshot in growth.snapshots:
        snapshot.go_back()
    for sequence, length, floor in zip(growth.sequences, growth.lengths, floors, strict=True):
        sequence.length, sequence.floor = length, floor
