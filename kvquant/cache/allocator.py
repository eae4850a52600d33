"""Which sequence holds which slot and pages. Plain Python: the tensors are someone else's."""

from __future__ import annotations

import operator
from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kvquant.format import checks
from kvquant.format.errors import OutOfPagesError, OutOfSequencesError
from kvquant.format.layout import PAGE, RING, ROLLBACK
from kvquant.format.sizes import CacheShape, pages_for

NO_PAGE = -1


class PagePool:
    """Page numbers with reference counts, for the layers that have one window."""

    def __init__(self, window: int | None) -> None:
        self.window = window
        self.references: list[int] = []
        self.free: deque[int] = deque()

    def grow(self, size: int) -> None:
        self.free.extend(range(len(self.references), size))
        self.references += [0] * (size - len(self.references))

    def require(self, pages: int, releasing: Iterable[int] = ()) -> None:
        if pages > len(self.free):
            available = len(self.free) + sum(self.references[page] == n for page, n in Counter(releasing).items())
            if pages > available:
                raise OutOfPagesError(
                    f"{pages:,} more pages of {PAGE} tokens are needed, but only {available:,} of the pool's"
                    f" {len(self.references):,} are free: free a sequence or raise max_tokens"
                )

    def take(self) -> int:
        page = self.free.popleft()  # the one longest free, so that a step seldom reuses a page that it drops
        self.references[page] = 1
        return page

    def share(self, pages: Iterable[int]) -> None:
        for page in pages:
            if not self.references[page]:
                self.free.remove(page)
            self.references[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.references[page] -= 1
            if not self.references[page]:
                self.free.append(page)


@dataclass(slots=True)
class PageList:
    """A sequence's pages in one pool, from page number `first` to its open page."""

    first: int = 0
    ids: list[int] = field(default_factory=list)

    def entries(self, start: int) -> list[int]:
        """Its row of the page table from `start` on."""
        return [NO_PAGE] * (self.first - start) + self.ids[max(0, start - self.first) :]


@dataclass(slots=True, eq=False)
class Sequence:
    slot: int
    lists: list[PageList]  # one per pool
    length: int = 0
    floor: int = 0  # the ring lacks tokens of the pages before this one; `ring_floor` brings it up to date
    quiet_until: int = 0  # growing to this length changes no page
    live: bool = True

    @property
    def ring_floor(self) -> int:
        return max(self.floor, pages_for(self.length - RING))


class Change(NamedTuple):
    """What a step does to one page list: `dropped` leaves its front, `replaced` its end, and `added` pages join."""

    sequence: Sequence
    pool: int
    old_first: int
    first: int
    dropped: list[int]
    replaced: list[int]
    added: int
    open_page: int  # the first page number that the step writes


class Step(NamedTuple):
    sequences: list[Sequence]
    lengths: list[int]  # before the step
    counts: list[int]
    changes: list[Change]
    reused: list[list[int]]  # per pool, the pages that the step both dropped and took
    append: bool
    undoable: bool = True


class Allocator:
    def __init__(self, shape: CacheShape) -> None:
        self.pools = [PagePool(window) for window in shape.windows]
        self.sequences: dict[int, Sequence] = {}
        self._slots = PagePool(None)
        self._next_id = 0
        self.grow(shape)

    def grow(self, shape: CacheShape) -> None:
        self._shape = shape
        self._slots.grow(shape.max_seqs)
        for pool in self.pools:
            pool.grow(shape.pool_pages(pool.window))

    def __getitem__(self, seq: Any) -> Sequence:
        sequence = self.sequences.get(seq if type(seq) is int else checks.whole("sequence", seq, 0))
        if sequence is None:
            raise ValueError(f"sequence must be a live sequence of this cache, got {seq}, which is unknown or freed")
        return sequence

    def _check_length(self, length: int) -> None:
        limit = self._shape.context_limit
        if length > limit:
            if self._shape.max_context is None:
                raise OutOfPagesError(f"a sequence may reach {limit:,} tokens with this max_tokens, got {length:,}")
            raise ValueError(f"a sequence may reach max_context={limit:,} tokens, got {length:,}")

    def check_room(self, length: int, starts: list[PageList]) -> None:
        if not self._slots.free:
            raise OutOfSequencesError(f"the cache already holds max_seqs={self._shape.max_seqs} sequences: free one")
        self._check_length(length)
        for pool, start in zip(self.pools, starts, strict=True):
            pool.require(pages_for(length) - start.first - len(start.ids))

    def add(self, length: int = 0, floor: int = 0, starts: list[PageList] | None = None) -> int:
        """A new sequence. In each pool it shares the pages of `starts`, and takes fresh ones up to its length."""
        starts = starts or [PageList() for _ in self.pools]
        self.check_room(length, starts)
        lists = []
        for pool, start in zip(self.pools, starts, strict=True):
            pool.share(start.ids)
            fresh = [pool.take() for _ in range(start.first + len(start.ids), pages_for(length))]
            lists.append(PageList(start.first, start.ids + fresh))
        seq, self._next_id = self._next_id, self._next_id + 1
        self.sequences[seq] = Sequence(self._slots.take(), lists, length, floor)
        return seq

    def free(self, seq: int) -> None:
        sequence = self[seq]
        for pool, pages in zip(self.pools, sequence.lists, strict=True):
            pool.release(pages.ids)
        self._slots.release([sequence.slot])
        sequence.live = False
        del self.sequences[int(seq)]

    def fork(self, seq: int) -> int:
        """The open page is shared too. It holds nothing yet, and whoever grows first takes a fresh one."""
        parent = self[seq]
        parent.quiet_until = 0
        return self.add(parent.length, parent.floor, parent.lists)

    def check_truncation(self, sequence: Sequence, length: Any) -> int:
        kept = checks.whole("length", length, 0, sequence.length)
        for pool, pages in zip(self.pools, sequence.lists, strict=True):
            if kept and pool.window is not None and pages.first > max(0, kept - pool.window) // PAGE:
                raise ValueError(
                    f"length must be 0 or at least {pages.first * PAGE + pool.window}, because a window of"
                    f" {pool.window} has dropped the tokens before {pages.first * PAGE}, got {kept}"
                )
        return kept

    def truncate(self, sequence: Sequence, length: int) -> None:
        """The caller has put the tokens of the page that this opens in the ring."""
        for pool, pages in zip(self.pools, sequence.lists, strict=True):
            pages.first = pages.first if length else 0
            pool.release(pages.ids[pages_for(length) - pages.first :])
            del pages.ids[pages_for(length) - pages.first :]
        sequence.floor = min(sequence.ring_floor, length // PAGE)
        sequence.length, sequence.quiet_until = length, 0

    def _change(self, sequence: Sequence, index: int, end: int) -> Change:
        pool, pages = self.pools[index], sequence.lists[index]
        first = max(pages.first, self._shape.first_kept_page(end, pool.window))
        dropped = pages.ids[: first - pages.first]
        kept = len(pages.ids) - len(dropped)
        shared_open_page = kept and sequence.length % PAGE and pool.references[pages.ids[-1]] > 1
        replaced = pages.ids[-1:] if shared_open_page else []
        added = pages_for(end) - first - kept + len(replaced)
        return Change(sequence, index, pages.first, first, dropped, replaced, added, sequence.length // PAGE)

    def _apply(self, index: int, changes: list[Change]) -> list[int]:
        """Returns the pages that were released and taken again."""
        pool, released = self.pools[index], _released(changes)
        pool.release(released)
        for change in changes:
            pages = change.sequence.lists[index]
            del pages.ids[: len(change.dropped)]
            del pages.ids[len(pages.ids) - len(change.replaced) :]
            pages.first = change.first
        freed = {page for page in released if not pool.references[page]}
        for change in changes:
            change.sequence.lists[index].ids += [pool.take() for _ in range(change.added)]
        return [page for page in freed if pool.references[page]]

    def _quiet_until(self, sequence: Sequence) -> int:
        limit = pages_for(sequence.length) * PAGE
        for pool, pages in zip(self.pools, sequence.lists, strict=True):
            if pool.window is not None:
                limit = min(limit, (pages.first + 1) * PAGE + pool.window + self._shape.max_rollback - 1)
        return limit

    def parse(self, counts: Mapping[int, int]) -> tuple[list[Sequence], list[int]]:
        if not isinstance(counts, Mapping):
            raise TypeError(f"counts must map each sequence to its number of new tokens, got {type(counts).__name__}")
        numbers = list(counts.values())
        if (
            {*map(type, counts), *map(type, numbers)} == {int}
            and counts.keys() <= self.sequences.keys()
            and min(numbers) > 0
        ):
            return list(map(self.sequences.__getitem__, counts)), numbers
        sequences = [self[seq] for seq in counts]
        if len(set(sequences)) < len(sequences):
            raise ValueError(f"counts must name each sequence once, got {list(counts)}")
        return sequences, [checks.whole(f"counts[{seq}]", number) for seq, number in counts.items()]

    def begin(self, sequences: list[Sequence], counts: list[int], append: bool = True) -> Step:
        """Advance the lengths and find their pages, or raise and change nothing."""
        lengths = [sequence.length for sequence in sequences]
        ends = list(map(operator.add, lengths, counts)) if append else lengths
        self._check_length(max(ends, default=0))
        checks.whole("the sum of counts", sum(counts), 0, checks.MAX_STEP_PAIRS)
        if not append:
            return Step(sequences, lengths, counts, [], [], append)
        busy = [(sequence, end) for sequence, end in zip(sequences, ends, strict=True) if end > sequence.quiet_until]
        by_pool: list[list[Change]] = []
        if busy:
            by_pool = [[self._change(sequence, i, end) for sequence, end in busy] for i in range(len(self.pools))]
            for pool, changes in zip(self.pools, by_pool, strict=True):
                pool.require(sum(change.added for change in changes), _released(changes))
        reused = [self._apply(i, changes) for i, changes in enumerate(by_pool)]
        for sequence, end in zip(sequences, ends, strict=True):
            sequence.length = end
        for sequence, _ in busy:
            sequence.quiet_until = self._quiet_until(sequence)
        return Step(sequences, lengths, counts, [change for changes in by_pool for change in changes], reused, append)

    def undo(self, step: Step) -> None:
        """The caller restores the rings of the sequences that had more than ROLLBACK new tokens."""
        changes = [change for change in step.changes if change.sequence.live]
        for change in changes:
            ids = change.sequence.lists[change.pool].ids
            self.pools[change.pool].release(ids[len(ids) - change.added :])
            del ids[len(ids) - change.added :]
        for change in changes:
            pages = change.sequence.lists[change.pool]
            self.pools[change.pool].share(change.dropped + change.replaced)
            pages.first, pages.ids = change.old_first, change.dropped + pages.ids + change.replaced
        for sequence, length, number in zip(step.sequences, step.lengths, step.counts, strict=True):
            if number <= ROLLBACK:
                sequence.floor = sequence.ring_floor
            sequence.length = length
        for sequence in self.sequences.values():  # pages may be shared again
            sequence.quiet_until = 0


def _released(changes: list[Change]) -> list[int]:
    return [page for change in changes for page in change.dropped + change.replaced]
