"""A growing PagedQuantCache that follows the rows of a padded batch."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvquant.cache.paged import PagedQuantCache
from kvquant.format.checks import MAX_CONTEXT, FormatSpec
from kvquant.format.errors import OutOfPagesError
from kvquant.format.layout import PAGE, ROLLBACK

GROWTH = 8  # a full pool grows by an eighth, so the copies cost a constant per token
DRAFT_ROLLBACK = 512  # tokens that a windowed layer keeps behind its window during assisted generation


@dataclass
class PoolPass:
    """A pool's part of the forward pass under way."""

    added: dict[int, int] = field(default_factory=dict)  # the positions that each layer has been given
    real: NDArray[np.bool_] | None = None  # [batch, positions]: which of them are stored. None until the step begins
    packed: Tensor | None = None  # their indices, unless all are
    obstacle: str | None = None  # why the kernels cannot serve the pass


class BatchPool:
    """The layers that have one shape, window and device. Padding is never stored: it would distort a page's scales."""

    def __init__(self, window: int | None, aligned: bool, max_cache_len: int | None, backend: str | None) -> None:
        """With `aligned`, the window is a fixed chunk of positions."""
        self.window, self.aligned, self.max_cache_len, self._backend = window, aligned, max_cache_len, backend
        self.formats: list[FormatSpec] = []
        self.reads_from: list[int | None] = []
        self.cache: PagedQuantCache | None = None
        self.emptied: PagedQuantCache | None = None  # what `reset` has kept for the next batch
        self.rows: list[int] = []  # a sequence for each row of the batch
        self.real: NDArray[np.bool_] = np.ones((0, 0), bool)  # [batch, positions]: which ones are stored
        self.current = PoolPass()
        self.rollback, self._context = ROLLBACK, 0

    def add_layer(self, format: FormatSpec, reads_from: int | None) -> int:
        self.formats.append(format)
        self.reads_from.append(reads_from)
        return len(self.formats) - 1

    @property
    def paged(self) -> PagedQuantCache:
        assert self.cache is not None, "the pool has had no forward pass"
        return self.cache

    @property
    def needs_deeper_rollback(self) -> bool:
        return self.window is not None and self.rollback != DRAFT_ROLLBACK

    def allow_drafts(self) -> None:
        if self.needs_deeper_rollback:
            if held := self.cache or self.emptied:
                held.grow(max_rollback=DRAFT_ROLLBACK)
            self.rollback = DRAFT_ROLLBACK

    def _context_for(self, positions: int) -> int:
        """Without a bound, the page table grows with the batch's length."""
        if self.max_cache_len is None:
            return max(positions, min(2 * positions + PAGE, MAX_CONTEXT))
        if positions > self.max_cache_len:
            raise ValueError(f"the cache may hold max_cache_len={self.max_cache_len} positions, got {positions}")
        return self.max_cache_len

    def can_reuse(self, like: Tensor) -> bool:
        """Whether the emptied cache serves values `like` [batch, KV heads, tokens, head_dim]."""
        if self.emptied is None:
            return False
        recent = self.emptied.layers[0].storage.recent
        shapes = [(x.shape[0], x.shape[1], x.shape[-1], x.dtype, x.device) for x in (recent, like)]
        return shapes[0] == shapes[1]

    def allocate(self, real: NDArray[np.bool_], like: Tensor) -> PagedQuantCache:
        """Room for the `real` positions of values `like` [batch, KV heads, tokens, head_dim]."""
        batch, heads, _, head_dim = like.shape
        self._context = self._context_for(real.shape[1])
        self.cache, self.emptied = self.emptied if self.can_reuse(like) else None, None
        self.cache = self.cache or PagedQuantCache(
            len(self.formats),
            heads,
            head_dim,
            self.formats,
            max_tokens=int(real.sum()) + PAGE * batch if self.max_cache_len is None else batch * self.max_cache_len,
            max_seqs=batch,
            max_context=self._context,
            window=None if self.aligned else self.window,
            attention_chunk=self.window if self.aligned else None,
            reads_from=self.reads_from,
            max_rollback=self.rollback,
            dtype=like.dtype,
            device=like.device,
            backend=self._backend,
        )
        return self.cache

    def begin(self, real: NDArray[np.bool_], like: Tensor | None = None) -> None:
        """Start a step whose positions [batch, tokens] are `real` or padding. The first step needs its values."""
        if self.cache is None:
            assert like is not None
            self.cache = self.allocate(real, like)
            self.rows, self.real = [self.cache.add_sequence() for _ in real], real[:, :0]
        batch, counts, positions = len(real), real.sum(1).tolist(), self.real.shape[1] + real.shape[1]
        if positions > self._context:
            context = self._context_for(positions)
            self.cache.grow(max_context=context)
            self._context = context
        while True:
            try:
                self.cache.begin_step(
                    {seq: count for seq, count in zip(self.rows, counts, strict=True) if count}, hold=True
                )
                break
            except OutOfPagesError:
                size = self.cache.max_tokens
                self.cache.grow(max_tokens=size + max(size // GROWTH, sum(counts) + PAGE * batch))
        self.current.real = real
        self.current.packed = None if real.all() else torch.from_numpy(np.flatnonzero(real)).to(self.cache.device)

    def keep(self) -> None:
        if self.current.real is not None:
            self.paged.end_step()
            self.real = np.concatenate([self.real, self.current.real], 1)
        self.current = PoolPass()

    def undo(self) -> None:
        if not self.real.size:
            self.reset()
        elif self.cache is not None:
            self.cache.abort_step()
        self.current = PoolPass()

    def pack(self, x: Tensor) -> Tensor:
        """[batch, heads, tokens, head_dim] to the cache's rows. In decoding, each operation saved here shows."""
        tokens = x.select(2, 0) if x.shape[2] == 1 else x.transpose(1, 2).flatten(0, 1)
        if tokens.dtype != self.paged.dtype or tokens.device != self.paged.device:
            tokens = tokens.to(self.paged.device, self.paged.dtype)
        return tokens if self.current.packed is None else tokens[self.current.packed]

    def _own(self, index: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """A layer that reads another's keys is called without."""
        return (self.pack(k), self.pack(v)) if self.reads_from[index] is None else (None, None)

    def store(self, index: int, q: Tensor | None, k: Tensor, v: Tensor) -> None:
        self.paged.layers[index].store(*self._own(index, k, v), q=None if q is None else self.pack(q))

    def attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        """[batch, tokens, heads, head_dim] on the pool's device, from inputs [batch, heads, tokens, head_dim]."""
        batch, heads, tokens, head_dim = q.shape
        out: Tensor = self.paged.layers[index](self.pack(q), *self._own(index, k, v), **options)
        if self.current.packed is None:
            return out.view(batch, tokens, heads, head_dim)
        padded = out.new_zeros(batch * tokens, heads, head_dim)
        padded[self.current.packed] = out
        out = padded.unflatten(0, (batch, tokens))
        assert self.current.real is not None
        if ended := np.flatnonzero(~self.current.real[:, -1]).tolist():
            # `generate` samples from the last position even where it is padding. That query sees all of its row.
            last, seqs = q[ended, :, -1].to(out.dtype), [self.rows[row] for row in ended]
            out[ended, -1] = self.paged.layers[index].query_stored(last, seqs, **options)
        return out

    def obstacle(self, new: NDArray[np.bool_]) -> str | None:
        """Why the kernels cannot serve a step with these `new` positions."""
        if self._window_counts_padding(new):
            return "there is padding after the first token, inside a sliding window or a chunk"
        if not new[:, -1].all() and any(kv_source is not None for kv_source in self.reads_from):
            return "a row ends in padding, and some layers read another layer's keys"
        return None

    def _window_counts_padding(self, new: NDArray[np.bool_]) -> bool:
        """Whether padding after a row's first token moves the start of a window that hides some of the row.

        transformers counts such positions against the window. The kernels count stored tokens.
        """
        if self.window is None:
            return False
        near = np.concatenate([self.real if self.aligned else self.real[:, -self.window :], new], 1)
        if near.all():
            return False
        started = np.logical_or.accumulate(np.concatenate([self.real, new], 1), 1)
        return bool(((started[:, -near.shape[1] :] & ~near).any(1) & (started.sum(1) > self.window)).any())

    def past(self, index: int, start: int, like: tuple[Tensor, Tensor]) -> list[Tensor]:
        """Keys and values [batch, KV heads, positions from `start`, head_dim], with zeros for padding."""
        batch, heads, _, head_dim = like[0].shape
        both = [x.new_zeros(batch, heads, self.real.shape[1] - start, head_dim) for x in like]
        for row, seq in enumerate(self.rows):
            if columns := np.flatnonzero(self.real[row, start:]).tolist():
                for dense, stored in zip(both, self.paged.layers[index].read(seq), strict=True):
                    dense[row][:, columns] = stored[-len(columns) :].transpose(0, 1).to(dense)
        return both

    def select(self, rows: list[int]) -> None:
        """Make the batch these rows. One that repeats is forked, so beams share their pages."""
        if self.cache is None:
            return
        wanted = [self.rows[row] for row in rows]
        if len(wanted) > self.cache.max_seqs:
            self.cache.grow(
                max_seqs=len(wanted), max_tokens=max(self.cache.max_tokens, len(wanted) * (self.max_cache_len or 0))
            )
        uses = Counter(wanted)
        for seq in self.rows:
            if not uses[seq]:
                self.cache.free(seq)
        self.rows = []
        for seq in wanted:
            uses[seq] -= 1
            self.rows.append(self.cache.fork(seq) if uses[seq] else seq)
        self.real = self.real[rows]

    def kept_by_crop(self, positions: int) -> list[int]:
        """Each row's tokens among its first `positions`. Raises if a window has dropped what they need."""
        lengths: list[int] = self.real[:, :positions].sum(1).tolist()
        for seq, length in zip(self.rows, lengths, strict=True):
            self.paged.check_truncate(seq, length)
        return lengths

    def crop(self, positions: int) -> None:
        for seq, length in zip(self.rows, self.kept_by_crop(positions), strict=True):
            self.paged.truncate(seq, length)
        self.real = self.real[:, :positions]

    def reset(self) -> None:
        """A bounded pool keeps its tensors, so that the graphs that hold their addresses serve the next batch."""
        if self.cache is not None and self.max_cache_len is not None:
            self.cache.abort_step()
            for seq in self.cache.sequences:
                self.cache.free(seq)
            self.emptied = self.cache
        self.cache, self.rows = None, []
        self.real, self.current = np.ones((0, 0), bool), PoolPass()
