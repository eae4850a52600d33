"""The page tables, and where each sequence's entries lie in them.

A table with a row for each slot, wide enough for the longest sequence, would grow with sequences x pool. Where that is
large, the rows are short instead, and a sequence runs on over as many as it needs. Only a step's sequences need to be
in the table, so when it is full, all others leave it until their next step.
"""

from __future__ import annotations

from collections.abc import Iterable

from kvquant.cache.allocator import Allocator, Growth
from kvquant.cache.sequences import Sequence
from kvquant.format.layout import PAGE
from kvquant.format.sizes import pages_for
from kvquant.ops import devices
from kvquant.ops.group import LayerGroup


class PageTables:
    """One for each group, all laid out alike. Entries that no step reads may be stale."""

    def __init__(self, allocator: Allocator, groups: list[LayerGroup]) -> None:
        self._allocator, self._groups = allocator, groups
        self.clear()

    def clear(self) -> None:
        """Start on empty tables of the allocator's shape."""
        shape = self._allocator.shape
        self.count, self._width = shape.table_shape
        self.by_slot = shape.has_row_per_slot
        self.max_rows = 1 if self.by_slot else self.count  # the rows that a sequence may run on over
        self._used = 0
        for sequence in self._allocator.sequences.values():
            sequence.room, sequence.quiet_until = -1, 0

    def rebuild(self) -> None:
        """All that is derived from the sequences."""
        self._allocator.recount()
        self.clear()

    def needed(self, lengths: Iterable[int]) -> int:
        """Rows for these lengths, with a quarter to spare so that a growing sequence moves seldom."""
        return 0 if self.by_slot else sum((length + length // 4) // (self._width * PAGE) + 1 for length in lengths)

    def have_room_for(self, growth: Growth) -> bool:
        """Whether the step fits without pushing others out."""
        moving = [end for sequence, end in growth.busy if end > sequence.room]
        return not moving or self._used + self.needed(moving) <= self.count

    def _place(self, growth: Growth) -> list[Sequence]:
        """Give rows to the step's sequences that have none or too few, and return them."""
        moving = [(sequence, end) for sequence, end in growth.busy if end > sequence.room]
        if moving and not self.have_room_for(growth):
            self.clear()
            moving = list(zip(growth.sequences, growth.ends, strict=True))
        for sequence, end in moving:
            rows = self.needed([end])
            sequence.row = sequence.slot if self.by_slot else self._used
            sequence.room = max(rows, 1) * self._width * PAGE
            self._used += rows
        return [sequence for sequence, _ in moving]

    def update(self, growth: Growth) -> list[int] | None:
        """Write what has changed, in one copy a table. Returns the step's rows, unless they are its slots."""
        if growth.busy:
            moved = dict.fromkeys(self._place(growth), 0)
            for index, group in enumerate(self._groups):
                changes = growth.changes[index] if growth.changes else []
                places: list[int] = []
                ids: list[int] = []
                for sequence, start in ({x.sequence: x.open_page for x in changes} | moved).items():
                    row, end = sequence.row * self._width, pages_for(sequence.length)
                    places += range(row + start, row + end)
                    ids += sequence.lists[index].ids[start:end]
                devices.write_entries(group.table, places, ids)
        return None if self.by_slot else [sequence.row for sequence in growth.sequences]
