"""Attention masks as descriptions: which tokens are padding, and whether the rest is plainly causal."""

from __future__ import annotations

from functools import cached_property
from types import FunctionType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import masking_utils as stock

from kvquant.hf.lazy import LazyTensor, plain, source_of

Real = NDArray[np.bool_]  # [batch, positions]: False for padding

HIDDEN = -1000.0  # people also hide a position with -1e4 or -1e9


def _same_closure(a: Any, b: Any) -> bool:
    """transformers composes mask functions as closures, anew in each forward pass."""
    if isinstance(a, FunctionType) and isinstance(b, FunctionType):
        cells = ([cell.cell_contents for cell in f.__closure__ or ()] for f in (a, b))
        return a.__code__ is b.__code__ and _same_closure(*cells)
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        return len(a) == len(b) and all(map(_same_closure, a, b))
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return a.tolist() == b.tolist()
    return isinstance(a, int) and isinstance(b, int) and a == b


class Mask:
    """The arguments that transformers would build a mask from. Each question costs at most one sync a forward pass."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments
        self._causal: dict[tuple[int | None, bool], bool] = {}

    def build(self, **changes: Any) -> Tensor:
        return stock.sdpa_mask(
            **self._arguments | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False} | changes
        )

    def of_last(self, queries: int) -> Mask:
        """The same mask for only the last queries."""
        dropped = max(0, self._arguments["q_length"] - queries)
        rows = {"q_length": self._arguments["q_length"] - dropped, "q_offset": self._arguments["q_offset"] + dropped}
        return Mask(self._arguments | rows | {"allow_is_causal_skip": False})

    def lazy(self) -> Tensor:
        shape = self._arguments["batch_size"], 1, self._arguments["q_length"], self._arguments["kv_length"]
        return _LazyMask(self, self.build, shape, torch.bool, self._arguments.get("device", "cpu"))

    @cached_property
    def for_eager(self) -> Tensor:
        return self.build()

    @cached_property
    def for_sdpa(self) -> Tensor | None:
        """None where SDPA's own causal flag will do, which spares a prompt the quadratic mask."""
        return stock.sdpa_mask(**self._arguments)

    @cached_property
    def real(self) -> Real | None:
        padding = self._arguments.get("attention_mask")
        return None if padding is None else padding.bool().cpu().numpy()

    def _causal_function(self, window: int | None, aligned: bool) -> Any:
        if window is None:
            return stock.causal_mask_function
        if not aligned:
            return stock.sliding_window_causal_mask_function(window)
        real = np.ones((self._arguments["batch_size"], 1), bool) if self.real is None else self.real
        left_padding = torch.from_numpy((real.cumsum(1) == 0).sum(1))
        return stock.chunked_causal_mask_function(window, left_padding.to(self._arguments.get("device", "cpu")))

    def is_causal(self, window: int | None, aligned: bool) -> bool:
        """Within a sliding window, or within fixed chunks that start at each row's first token."""
        if (window, aligned) not in self._causal:
            expected = self._causal_function(window, aligned)
            same = _same_closure(self._arguments.get("mask_function", stock.causal_mask_function), expected)
            same = same or torch.equal(self.build(), self.build(mask_function=expected, use_vmap=False))
            self._causal[window, aligned] = same
        return self._causal[window, aligned]


class _LazyMask(LazyTensor):
    def __getitem__(self, index: Any) -> Tensor:
        """Gemma 4 keeps only the last queries for the layers that read another's keys. That must not build it."""
        everything = slice(None)
        match index:
            case (batch, heads, slice(start=int(start), stop=None, step=None), keys) if start <= 0:
                if source_of(self) and all(isinstance(x, slice) and x == everything for x in (batch, heads, keys)):
                    return self.source.of_last(-start).lazy() if start else self
        return self.built()[index]


def _refuse_shown_padding(shown: Real, stored: Real) -> None:
    if (shown & ~stored).any():
        raise ValueError(
            "attention_mask must keep masking the earlier padding, which was not stored, but it shows some of it"
        )


def new_tokens(real: Real | None, stored: Real, batch: int, tokens: int) -> tuple[Real, bool]:
    """From a 2D mask: which of a pass's positions are not padding, and whether it hides a token that is `stored`."""
    past, end = stored.shape[1], stored.shape[1] + tokens
    real = np.ones((batch, end), bool) if real is None else real
    if real.shape[0] != batch or real.shape[1] < end or (past and len(stored) != batch):
        expected = [len(stored) or batch, end]
        raise ValueError(
            f"attention_mask must cover the cached and the new positions, {expected}, got {list(real.shape)}"
        )
    changed = past > 0 and not np.array_equal(real[:, :past], stored)
    if changed:
        _refuse_shown_padding(real[:, :past], stored)
    return real[:, past:end], changed


def new_tokens_of(mask: Tensor | None, stored: Real, batch: int, tokens: int) -> tuple[Real, bool]:
    """The same from a call's mask. In a 4D one of the caller's own, a token that cannot see itself is padding."""
    if mask is None or source_of(mask):
        return new_tokens(None if mask is None else source_of(mask).real, stored, batch, tokens)
    given: Tensor = plain(mask)
    diagonal = given[..., -tokens:].diagonal(dim1=-2, dim2=-1)
    if not stored.all():
        visible, asking = (x if x.dtype == torch.bool else x > HIDDEN for x in (given, diagonal))
        shown = (visible[..., :-tokens] & asking[..., None]).any(2).any(1).cpu().numpy()[:, -stored.shape[1] :]
        _refuse_shown_padding(shown, stored[:, stored.shape[1] - shown.shape[1] :])
    real = diagonal if given.dtype == torch.bool else diagonal > torch.finfo(given.dtype).min / 2
    return real.any(1).expand(batch, tokens).cpu().numpy(), False
