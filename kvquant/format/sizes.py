"""The sizes of everything that a cache allocates. The cache and the estimator both read them here."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from kvquant.format import cards, checks
from kvquant.format.layout import (
    PAGE,
    PLAN_WIDTH,
    RING,
    RING_ROWS,
    ROLLBACK,
    TASK_TOKENS,
    UNIT_TOKENS,
    Record,
    most_tasks,
    partial_floats,
    plan_rows,
)

# A page table of short rows. Forks hold more entries than the pool has pages, so each sequence adds some.
SHORT_ROW, ENTRIES_PER_PAGE, ENTRIES_PER_SEQUENCE = 16, 4, 512
WORKSPACE_TOKENS = 8192  # the most cached tokens that are widened at once for a chunk


def dense_bytes(
    num_layers: int, num_kv_heads: int, head_dim: int, tokens: int, batch: int = 1, bytes_per_element: float = 2
) -> int:
    """The dense formula: 2 x layers x KV heads x head_dim x tokens x batch x bytes."""
    elements = 2 * checks.whole("num_layers", num_layers) * checks.whole("num_kv_heads", num_kv_heads)
    elements *= checks.whole("head_dim", head_dim) * checks.whole("tokens", tokens, 0) * checks.whole("batch", batch, 0)
    numerator, denominator = checks.positive("bytes_per_element", bytes_per_element).as_integer_ratio()
    return -(-elements * numerator // denominator)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


def first_seen_page(length: int, window: int | None) -> int:
    """The first that a sequence of this length needs."""
    return 0 if window is None else max(0, length - window) // PAGE


class LayerShape(NamedTuple):
    kv_heads: int
    record: Record
    window: int | None

    @property
    def page_bytes(self) -> int:
        return self.kv_heads * self.record.size

    def ring_shape(self, slots: int) -> tuple[int, ...]:
        return slots, self.kv_heads, 2, RING_ROWS, self.record.head_dim

    def dense_bytes(self, tokens: int) -> int:
        return 4 * self.kv_heads * self.record.head_dim * tokens


@dataclass(frozen=True)
class CacheShape:
    """Layers with the same window share a pool of page numbers, a page table and a plan."""

    layers: tuple[LayerShape, ...]
    max_tokens: int
    max_seqs: int
    max_context: int | None
    element_bytes: int
    max_rollback: int = ROLLBACK
    least_table_rows: int = 0  # short rows that one step has needed
    max_workers: int = checks.MAX_TOKENS  # a small budget has scratch for few
    max_workspace: int = WORKSPACE_TOKENS

    @property
    def windows(self) -> list[int | None]:
        return list(dict.fromkeys(layer.window for layer in self.layers))

    @cached_property
    def context_limit(self) -> int:
        return self.max_context or min(self.pool_pages(None) * PAGE, checks.MAX_CONTEXT)

    @property
    def _short_rows(self) -> int:
        entries = ENTRIES_PER_PAGE * self.pool_pages(None) + ENTRIES_PER_SEQUENCE * self.max_seqs
        return max(self.least_table_rows, entries // SHORT_ROW)

    @property
    def has_row_per_slot(self) -> bool:
        entries = self.max_seqs * pages_for(self.context_limit)
        return self.max_context is not None or entries <= self._short_rows * SHORT_ROW

    @property
    def table_shape(self) -> tuple[int, int]:
        return (
            (self.max_seqs, pages_for(self.context_limit)) if self.has_row_per_slot else (self._short_rows, SHORT_ROW)
        )

    def pool_pages(self, window: int | None) -> int:
        """Enough for `max_tokens` however they divide: every sequence may end in a page that is nearly empty."""
        pages = pages_for(self.max_tokens) + self.max_seqs - 1
        return pages if window is None else min(pages, self.max_seqs * (pages_for(window + self.max_rollback - 1) + 1))

    def first_kept_page(self, length: int, window: int | None) -> int:
        """Earlier pages are out of reach, even after a rollback."""
        return first_seen_page(length - self.max_rollback, window)

    def ring_bytes(self) -> int:
        """One sequence's recent tokens and sampled queries, in all layers."""
        return sum(layer.dense_bytes(RING_ROWS) for layer in self.layers) * self.element_bytes // 2

    def table_bytes(self, length: int) -> int:
        """One sequence's share of the page tables."""
        return 4 * pages_for(self.context_limit if self.has_row_per_slot else length) * len(self.windows)

    def storage_bytes(self) -> int:
        """Pages, recent tokens and page tables: all but the scratch."""
        pages = sum(self.pool_pages(layer.window) * layer.page_bytes for layer in self.layers)
        return pages + self.max_seqs * self.ring_bytes() + 4 * math.prod(self.table_shape) * len(self.windows)

    def sequence_bytes(self, length: int) -> int:
        """What one sequence holds if it shares nothing."""
        pages = sum((pages_for(length) - self.first_kept_page(length, x.window)) * x.page_bytes for x in self.layers)
        return pages + self.ring_bytes() + self.table_bytes(length)

    def workers(self, window: int | None, card: cards.Card) -> int:
        kv_heads = min(layer.kv_heads for layer in self.layers if layer.window == window)
        workers = workers_for(kv_heads, self.pool_pages(window), self.max_seqs, card)
        return min(workers, self.max_workers)

    def partial_floats(self, q_heads: int, card: cards.Card, drafts: bool = False) -> int:
        """The scratch that a one-token step's splits need, or with `drafts` those of any step."""
        workers = max(self.workers(window, card) for window in self.windows)
        tasks, tokens = (most_tasks(self.max_seqs), TASK_TOKENS) if drafts else (self.max_seqs, 1)
        return partial_floats(workers, tasks, tokens, q_heads, max(layer.record.head_dim for layer in self.layers))

    def workspace_bytes(self) -> int:
        """The most that widening for a chunk takes: part of one layer of one sequence, in the model's dtype."""
        tokens = min(self.max_workspace, pages_for(self.context_limit) * PAGE)
        return max(layer.dense_bytes(tokens) for layer in self.layers) * self.element_bytes // 2

    def plan_bytes(self) -> int:
        return 4 * PLAN_WIDTH * plan_rows(self.max_seqs) * len(self.windows)

    def check_limits(self) -> None:
        if (entries := math.prod(self.table_shape)) > checks.MAX_TABLE_ENTRIES:
            raise ValueError(
                f"the page table may have {checks.MAX_TABLE_ENTRIES:,} entries, but {self.max_seqs} sequences of"
                f" {self.context_limit:,} tokens need {entries:,}: pass a lower max_context"
            )

    def fitted(self, max_bytes: int, cost: Callable[[CacheShape], int]) -> CacheShape:
        """This shape with the most tokens whose `cost` is within `max_bytes`."""
        choices = range(PAGE, checks.MAX_TOKENS + 1, PAGE)
        fits = bisect_right(choices, max_bytes, key=lambda tokens: cost(replace(self, max_tokens=tokens)))
        if not fits:
            least = cost(replace(self, max_tokens=PAGE))
            raise ValueError(f"max_bytes must be at least {least:,} for max_seqs={self.max_seqs}, got {max_bytes}")
        return replace(self, max_tokens=choices[fits - 1])


def workers_for(kv_heads: int, pages: int, max_seqs: int, card: cards.Card) -> int:
    """Decode workers for a pool. Each costs scratch, so a small pool gets no more than it can use."""
    units = pages + max_seqs * (RING // UNIT_TOKENS)
    return min(cards.decode_workers(kv_heads, card), units, max(96, pages // 6))
