"""Tensors that are built only if something other than our attention function looks at them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class LazyTensor(Tensor):
    """Has a true shape and no storage. transformers gives attention only what the cache and the mask
    function return, so `source` is how a layer or a mask's description reaches it.
    """

    source: Any
    _build: Callable[[], Tensor]
    _built: Tensor | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type[LazyTensor],
        source: Any,
        build: Callable[[], Tensor],
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: Any,
    ) -> LazyTensor:
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.source, self._build, self._built = source, build, None
        return self

    def built(self) -> Tensor:
        if self._built is None:
            self._built = self._build()
        return self._built

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(LazyTensor, LazyTensor.built, (args, kwargs or {}))
        return func(*args, **kwargs)

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        """A model spread over devices moves its mask to each of them. That must not build it."""
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        if dtype not in (None, self.dtype):
            return self.built().to(*args, **kwargs)
        if device in (None, self.device):
            return self
        return LazyTensor(self.source, lambda: self.built().to(device), self.shape, self.dtype, device)


def source_of(x: Any) -> Any:
    """What a tensor stands for, unless it is a plain one or was built, and so may have been edited."""
    return x.source if isinstance(x, LazyTensor) and x._built is None else None


def plain(x: Any) -> Any:
    return x.built() if isinstance(x, LazyTensor) else x
