"""A growing PagedQuantCache that follows the rows of a padded batch."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvquant.cache.paged import PagedQuantCache
from kvquant.format.checks import MAX_CONTEXT, FormatSpec
from kvquant.format.errors import OutOfPagesError
from kvquant.format.layout import PAGE, ROLLBACK
from kvquant.hf.masks import Real

GROWTH = 8  # a full pool grows by an eighth, so the copies cost a constant per token
DRAFT_ROLLBACK = 512  # tokens that a windowed layer keeps behind its window during assisted generation


class NewTokens(NamedTuple):
    """Those of a step that the host has begun."""

    real: Real
    packed: Tensor | None  # the indices of those that are stored, unless all are
    obstacle: str | None  # why the kernels cannot serve them


class BatchPool:
    """The layers that have one shape, window and device. Padding is never stored: it would distort a page's scales."""

    def __init__(self, window: int | None, aligned: bool, max_cache_len: int | None, backend: str | None) -> None:
        """With `aligned`, the window is a fixed chunk of positions."""
        self.window, self.aligned, self.max_cache_len, self._backend = window, aligned, max_cache_len, backend
        self.formats: list[FormatSpec] = []
        self.reads_from: list[int | None] = []
        self.cache: PagedQuantCache | None = None
        self.rows: list[int] = []  # a sequence for each row of the batch
        self.real: Real = np.ones((0, 0), bool)
        self.new: NewTokens | None = None
        self.rollback, self._context = ROLLBACK, 0

    def add_layer(self, format: FormatSpec, reads_from: int | None) -> int:
        self.formats.append(format)
        self.reads_from.append(reads_from)
        return len(self.formats) - 1

    @property
    def paged(self) -> PagedQuantCache:
        assert self.cache is not None, "the pool has had no forward pass"
        return self.cache

    def allow_drafts(self) -> None:
        if self.window is not None and self.rollback != DRAFT_ROLLBACK:
            if self.cache is not None:
                self.cache.grow(max_rollback=DRAFT_ROLLBACK)
            self.rollback = DRAFT_ROLLBACK

    def _context_for(self, positions: int) -> int:
        """Without a bound, the page table grows with the batch's length."""
        if self.max_cache_len is None:
            return max(positions, min(2 * positions + PAGE, MAX_CONTEXT))
        if positions > self.max_cache_len:
            raise ValueError(f"the cache may hold max_cache_len={self.max_cache_len} positions, got {positions}")
        return self.max_cache_len

    def can_reuse(self, like: Tensor) -> bool:
        """Whether the cache that `reset` has kept serves values `like` [batch, KV heads, tokens, head_dim]."""
        if self.cache is None:
            return False
        recent = self.cache.layers[0].storage.recent
        shapes = [(x.shape[0], x.shape[1], x.shape[-1], x.dtype, x.device) for x in (recent, like)]
        return shapes[0] == shapes[1]

    def allocate(self, real: Real, like: Tensor) -> None:
        """Room for the `real` positions of values `like` [batch, KV heads, tokens, head_dim]."""
        batch, heads, _, head_dim = like.shape
        self._context = self._context_for(real.shape[1])
        self.cache = self.cache if self.can_reuse(like) else None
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

    def begin(self, real: Real, like: Any = None, hides_tokens: bool = False) -> None:
        """Start a step whose positions are `real` or padding. The first step needs its values."""
        if not self.rows:
            self.allocate(real, like)
            self.rows, self.real = [self.paged.add_sequence() for _ in real], real[:, :0]
        counts = {seq: count for seq, count in zip(self.rows, real.sum(1).tolist(), strict=True) if count}
        if (positions := self.real.shape[1] + real.shape[1]) > self._context:
            context = self._context_for(positions)
            self.paged.grow(max_context=context)
            self._context = context
        while True:
            try:
                self.paged.begin_step(counts, hold=True)
                break
            except OutOfPagesError:
                size = self.paged.max_tokens
                self.paged.grow(max_tokens=size + max(size // GROWTH, sum(counts.values()) + PAGE * len(real)))
        packed = None if real.all() else torch.from_numpy(np.flatnonzero(real)).to(self.paged.device)
        self.new = NewTokens(real, packed, self.obstacle(real, hides_tokens))

    def keep(self) -> None:
        if self.new is not None:
            self.paged.end_step()
            self.real, self.new = np.concatenate([self.real, self.new.real], 1), None

    def undo(self) -> None:
        if self.real.size:
            self.paged.abort_step()
        else:
            self.reset()
        self.new = None

    def pack(self, x: Tensor) -> Tensor:
        """[batch, heads, tokens, head_dim] to the cache's rows. In decoding, each operation saved here shows."""
        tokens = x.select(2, 0) if x.shape[2] == 1 else x.transpose(1, 2).flatten(0, 1)
        if tokens.dtype != self.paged.dtype or tokens.device != self.paged.device:
            tokens = tokens.to(self.paged.device, self.paged.dtype)
        return tokens if self.new is None or self.new.packed is None else tokens[self.new.packed]

    def _own(self, index: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """A layer that reads another's keys is called without."""
        return (self.pack(k), self.pack(v)) if self.reads_from[index] is None else (None, None)

    def store(self, index: int, q: Tensor | None, k: Tensor, v: Tensor) -> None:
        self.paged.layers[index].store(*self._own(index, k, v), q=None if q is None else self.pack(q))

    def attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        """[batch, tokens, heads, head_dim] on the pool's device, from inputs [batch, heads, tokens, head_dim]."""
        batch, heads, tokens, head_dim = q.shape
        out: Tensor = self.paged.layers[index](self.pack(q), *self._own(index, k, v), **options)
        if self.new is None or self.new.packed is None:
            return out.view(batch, tokens, heads, head_dim)
        padded = out.new_zeros(batch * tokens, heads, head_dim)
        padded[self.new.packed] = out
        out = padded.unflatten(0, (batch, tokens))
        if ended := np.flatnonzero(~self.new.real[:, -1]).tolist():
            # `generate` samples from the last position even where it is padding. That query sees all of its row.
            last, seqs = q[ended, :, -1].to(out.dtype), [self.rows[row] for row in ended]
            out[ended, -1] = self.paged.layers[index].query_stored(last, seqs, **options)
        return out

    def can_decode(self, steps: int) -> bool:
        """Whether the kernels serve each of this many steps of one token."""
        ahead = np.ones((len(self.rows), max(1, min(steps, self.window or 0))), bool)
        return bool(self.rows) and not self.obstacle(ahead)

    def obstacle(self, new: Real, hides_tokens: bool = False) -> str | None:
        """Why the kernels cannot serve a step with these `new` positions."""
        if hides_tokens:
            return "the attention mask hides tokens that are already cached"
        if self._window_counts_padding(new):
            return "there is padding after the first token, inside a sliding window or a chunk"
        if not new[:, -1].all() and any(kv_source is not None for kv_source in self.reads_from):
            return "a row ends in padding, and some layers read another layer's keys"
        return None

    def _window_counts_padding(self, new: Real) -> bool:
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
        if self.cache is None or not self.rows:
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
        if self.cache is None or self.max_cache_len is None:
            self.cache = None
        else:
            self.cache.abort_step()
            for seq in self.cache.sequences:
                self.cache.free(seq)
        self.rows, self.real, self.new = [], np.ones((0, 0), bool), None
