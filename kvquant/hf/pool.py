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
    """The layers that have one window and one device. Padding is never stored: it would distort a page's scales."""

    def __init__(self, formats: list[FormatSpec], window: int | None, backend: str | None) -> None:
        self.formats, self.window, self._backend = formats, window, backend
        self.cache: PagedQuantCache | None = None
        self.rows: list[int] = []  # a sequence for each row of the batch
        self.real: NDArray[np.bool_] = np.ones((0, 0), bool)  # [batch, positions]: which ones are stored
        self.current = PoolPass()
        self._rollback, self._context = ROLLBACK, 0

    @property
    def paged(self) -> PagedQuantCache:
        assert self.cache is not None, "the pool has had no forward pass"
        return self.cache

    def allow_drafts(self) -> None:
        if self.window is not None and self._rollback != DRAFT_ROLLBACK:
            if self.cache is not None:
                self.cache.grow(max_rollback=DRAFT_ROLLBACK)
            self._rollback = DRAFT_ROLLBACK

    def begin(self, real: NDArray[np.bool_], like: Tensor) -> None:
        """Start a step for new values `like` [batch, KV heads, tokens, head_dim], of which `real` are not padding."""
        batch, heads, _, head_dim = like.shape
        counts = real.sum(1).tolist()
        positions = self.real.shape[1] + real.shape[1]
        context = max(positions, min(2 * positions + PAGE, MAX_CONTEXT))  # the page table grows with the batch's length
        if self.cache is not None and positions > self._context:
            self.cache.grow(max_context=context)
            self._context = context
        if self.cache is None:
            self.cache = PagedQuantCache(
                len(self.formats),
                heads,
                head_dim,
                self.formats,
                max_tokens=sum(counts) + PAGE * batch,
                max_seqs=batch,
                max_context=context,
                window=self.window,
                max_rollback=self._rollback,
                dtype=like.dtype,
                device=like.device,
                backend=self._backend,
            )
            self._context = context
            self.rows, self.real = [self.cache.add_sequence() for _ in range(batch)], real[:, :0]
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
        self.current.packed = None if real.all() else torch.from_numpy(np.flatnonzero(real)).to(like.device)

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

    def _pack(self, x: Tensor) -> Tensor:
        """[batch, heads, tokens, head_dim] to the cache's rows. In decoding, each operation saved here shows."""
        tokens = x.select(2, 0) if x.shape[2] == 1 else x.transpose(1, 2).flatten(0, 1)
        if tokens.dtype != self.paged.dtype:
            tokens = tokens.to(self.paged.dtype)
        return tokens if self.current.packed is None else tokens[self.current.packed]

    def store(self, index: int, q: Tensor | None, k: Tensor, v: Tensor) -> None:
        self.paged.layers[index].store(self._pack(k), self._pack(v), q=None if q is None else self._pack(q))

    def attend(self, index: int, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        """[batch, tokens, heads, head_dim] from inputs [batch, heads, tokens, head_dim]."""
        batch, heads, tokens, head_dim = q.shape
        out: Tensor = self.paged.layers[index](self._pack(q), self._pack(k), self._pack(v), **options)
        if self.current.packed is None:
            return out.view(batch, tokens, heads, head_dim)
        out = (
            out.new_zeros(batch * tokens, heads, head_dim)
            .index_copy_(0, self.current.packed, out)
            .unflatten(0, (batch, tokens))
        )
        assert self.current.real is not None
        if ended := np.flatnonzero(~self.current.real[:, -1]).tolist():
            # `generate` samples from the last position even where it is padding. That query sees all of its row.
            last, seqs = q[ended, :, -1].to(out.dtype), [self.rows[row] for row in ended]
            out[ended, -1] = self.paged.layers[index].query_stored(last, seqs, **options)
        return out

    def window_counts_padding(self) -> bool:
        """Whether padding after a row's first token lies in a window that hides some of the row.

        transformers counts such positions against the window. The kernels count stored tokens.
        """
        assert self.current.real is not None
        if self.window is None:
            return False
        near = np.concatenate([self.real[:, -self.window :], self.current.real], 1)
        if near.all():
            return False
        real = np.concatenate([self.real, self.current.real], 1)
        started = np.logical_or.accumulate(real, 1)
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
            self.cache.grow(max_seqs=len(wanted))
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
        self.cache, self.rows, self.real, self.current = None, [], np.ones((0, 0), bool), PoolPass()
