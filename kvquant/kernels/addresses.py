"""Compiled code finds a tensor by its address, so it would misread one whose numbers are not what its memory holds."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kvquant.kernels.calls import Inputs, Options

ALIGNMENT = 16  # bytes that the kernels move at once


def is_aligned(x: Tensor) -> bool:
    return torch.compiler.is_compiling() or x.data_ptr() % ALIGNMENT == 0


def _lacks_memory(x: Tensor) -> bool:
    """As a DTensor does, and any other that wraps tensors."""
    return not x.data_ptr() and x.numel() > 0 and not x.is_meta


def _end(x: Tensor) -> int:
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr() + (last + 1) * x.element_size()


def overlap(dense: Tensor, x: Tensor | None) -> bool:
    """Whether a contiguous tensor has memory between the first and the last element of x."""
    if x is None or x.data_ptr() >= dense.data_ptr() + dense.nbytes:
        return False
    return dense.data_ptr() < _end(x)


def check_plain(name: str, x: Tensor) -> None:
    """For a tensor that is used in place."""
    if _lacks_memory(x):
        raise TypeError(f"{name} must have memory of its own, got {type(x).__name__}")
    if x.is_neg():
        raise ValueError(f"{name} must hold its own numbers, got a view that negates them: call resolve_neg()")


def plain_inputs(inputs: Inputs) -> Inputs:
    """A view such as `z.conj().imag` only notes that its numbers are negated. It gives way to a copy."""
    q, k, v = inputs
    if _lacks_memory(k) or _lacks_memory(v) or (q is not None and _lacks_memory(q)):
        kinds = [type(x).__name__ for x in inputs]
        raise TypeError(f"q, k and v must have memory of their own, got {kinds[0]}, {kinds[1]} and {kinds[2]}")
    if k.is_neg() or v.is_neg() or (q is not None and q.is_neg()):
        return Inputs(None if q is None else q.resolve_neg(), k.resolve_neg(), v.resolve_neg())
    return inputs


def _plain(name: str, x: Tensor | None) -> Tensor | None:
    if x is not None:
        x = x.resolve_neg()
        check_plain(name, x)
    return x


def plain_options(options: Options) -> Options:
    if options.sinks is None and options.slopes is None:
        return options
    return options._replace(sinks=_plain("sinks", options.sinks), slopes=_plain("alibi_slopes", options.slopes))


def layout_of(x: object) -> tuple[object, ...] | None:
    """All that checks and launches depend on, besides its numbers and its address. None unless it is a plain tensor."""
    if not isinstance(x, Tensor) or not (address := x.data_ptr()) or x.is_neg():
        return None
    return x.shape, x.stride(), x.dtype, x.get_device(), address % ALIGNMENT


def place_of(x: Any) -> object:
    """Equal for contiguous tensors that read the same memory in the same way, and for nothing else."""
    layout = layout_of(x)
    return (x.data_ptr(), layout) if layout and x.is_contiguous() else object()
