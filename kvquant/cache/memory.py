"""The byte report: what a cache allocated, what its sequences hold, and what they would take dense."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import astuple, dataclass, fields

from kvquant.cache.allocator import Allocator
from kvquant.cache.layer import Layer
from kvquant.format.units import show_bytes

_LABELS = {
    "codes": "codes of full pages",
    "scales": "scales of full pages",
    "slack": "open pages (slack)",
    "free": "free pages",
    "recent": "recent tokens",
    "tables": "page tables",
    "scratch": "scratch",
}


@dataclass(frozen=True)
class MemoryReport:
    """`parts` add up to `allocated_bytes`. A shared page counts once, and its tokens once per sequence."""

    allocated_bytes: int = 0
    used_bytes: int = 0  # live sequences' pages, recent tokens and rows of the page tables
    dense_bytes: int = 0  # the formula for their tokens at 16 bits
    windowed_dense_bytes: int = 0  # the same without the tokens behind a layer's window
    codes_bytes: int = 0
    scales_bytes: int = 0
    slack_bytes: int = 0  # pages reserved for tokens that so far are only among the recent ones
    free_bytes: int = 0
    recent_bytes: int = 0
    tables_bytes: int = 0
    scratch_bytes: int = 0
    kept_bytes: int = 0  # those of the free pages that hold a published prefix
    host_bytes: int = 0  # the tokens of reopened pages, which are in host memory and no part of `allocated_bytes`

    @property
    def parts(self) -> dict[str, int]:
        return {name: getattr(self, f"{name}_bytes") for name in _LABELS}

    @property
    def bits_per_element(self) -> float:
        """All that the sequences hold, over the keys and values that attention can see. 0 if there are none."""
        return 16 * self.used_bytes / self.windowed_dense_bytes if self.windowed_dense_bytes else 0.0

    @property
    def saving(self) -> float:
        """What quantization saves: 16 bits within the windows, over what the sequences hold. It may be below 1."""
        return self.windowed_dense_bytes / self.used_bytes if self.used_bytes else 0.0

    @property
    def window_saving(self) -> float:
        """What sliding windows save of the formula, in any cache."""
        return self.dense_bytes / self.windowed_dense_bytes if self.windowed_dense_bytes else 1.0

    def __add__(self, other: MemoryReport) -> MemoryReport:
        return MemoryReport(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def __str__(self) -> str:
        rows = [(_LABELS[name], size) for name, size in self.parts.items()]
        rows += [("allocated", self.allocated_bytes), ("used by sequences", self.used_bytes)]
        if self.kept_bytes:
            rows += [("free, but kept as prefixes", self.kept_bytes)]
        if self.host_bytes:
            rows += [("reopened pages, on the host", self.host_bytes)]
        rows += [("dense formula, 16 bits", self.dense_bytes)]
        if self.windowed_dense_bytes != self.dense_bytes:
            rows += [("dense within the windows", self.windowed_dense_bytes)]
        lines = [f"{label:<27}{show_bytes(size):>12}{size:>18,} B" for label, size in rows]
        lines.insert(len(_LABELS), "-" * len(lines[0]))
        if self.dense_bytes:
            lines.append(f"{self.bits_per_element:.2f} bits per element")
            lines.append(f"used: {_compare(self.windowed_dense_bytes, self.used_bytes)}")
            lines.append(f"allocated: {_compare(self.windowed_dense_bytes, self.allocated_bytes)}")
        if self.window_saving > 1:
            lines.append(f"apart from that, the windows save {self.window_saving:.2f}x of the formula")
        return "\n".join(lines)


def _compare(dense: int, size: int) -> str:
    return f"{dense / size:.2f}x smaller than dense" if size <= dense else f"{size / dense:.2f}x larger than dense"


def report(layers: Iterable[Layer], allocator: Allocator, tables_bytes: int, scratch_bytes: int) -> MemoryReport:
    sequences, shape = allocator.sequences.values(), allocator.shape
    pages_of = {}
    for i, (pool, window) in enumerate(zip(allocator.pools, shape.windows, strict=True)):
        full = {page for s in sequences for page in s.lists[i].full(s.length)}
        visible = sum(min(s.length, window or s.length) for s in sequences)
        pages_of[window] = len(full), pool.size - pool.free - len(full), len(pool.kept), visible
    tokens = sum(sequence.length for sequence in sequences)

    total = dict.fromkeys((field.name for field in fields(MemoryReport)), 0)
    for layer, layer_shape in zip(layers, shape.layers, strict=True):
        pages, recent, record = layer.storage.pages, layer.storage.recent, layer.storage.record
        full_pages, open_pages, kept_pages, visible = pages_of[layer.window]
        page_bytes, code_bytes = pages.nbytes // len(pages), pages.shape[1] * record.code_bytes
        total["codes_bytes"] += full_pages * code_bytes
        total["scales_bytes"] += full_pages * (page_bytes - code_bytes)
        total["slack_bytes"] += open_pages * page_bytes
        total["free_bytes"] += pages.nbytes - (full_pages + open_pages) * page_bytes
        total["kept_bytes"] += kept_pages * page_bytes
        total["recent_bytes"] += recent.nbytes
        total["used_bytes"] += (full_pages + open_pages) * page_bytes + len(sequences) * recent.nbytes // len(recent)
        total["allocated_bytes"] += pages.nbytes + recent.nbytes
        total["dense_bytes"] += layer_shape.dense_bytes(tokens)
        total["windowed_dense_bytes"] += layer_shape.dense_bytes(visible)
    total["tables_bytes"], total["scratch_bytes"] = tables_bytes, scratch_bytes
    total["used_bytes"] += sum(shape.table_bytes(sequence.length) for sequence in sequences)
    total["allocated_bytes"] += total["tables_bytes"] + total["scratch_bytes"]
    reopened = [*allocator.reopened.values(), *(page for sequence in sequences for page in sequence.reopened)]
    memories = (x.untyped_storage() for page in reopened for x in page.tokens)  # forks and hits share them
    total["host_bytes"] = sum({memory.data_ptr(): memory.nbytes() for memory in memories}.values())
    return MemoryReport(**total)
