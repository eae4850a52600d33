"""Checks of the tensors and options that a layer is called with."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kvquant.format import checks
from kvquant.kernels import addresses
from kvquant.kernels.calls import Options

DTYPES = (torch.float16, torch.bfloat16, torch.float32)
_PLAIN = {float, type(None)}


def check_dtype(dtype: Any) -> None:
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be torch.float16, torch.bfloat16 or torch.float32, got {dtype!r}")


def check_tensor(name: str, x: Any, dtypes: tuple[torch.dtype, ...], device: torch.device) -> None:
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(x).__name__}")
    if x.dtype not in dtypes:
        raise ValueError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, got {x.dtype}")
    if x.device != device:
        raise ValueError(f"{name} must be on device {device}, got {x.device}")


def check_in_place(name: str, x: Any, dtypes: tuple[torch.dtype, ...], device: torch.device) -> None:
    """A tensor whose own memory the kernels use."""
    check_tensor(name, x, dtypes, device)
    if not torch.compiler.is_compiling():
        addresses.check_plain(name, x)


def _check_keys_values(
    k: Any, v: Any, dtypes: tuple[torch.dtype, ...], device: torch.device, expected: tuple[int, int, int]
) -> None:
    check_tensor("k", k, dtypes, device)
    check_tensor("v", v, dtypes, device)
    if k.shape != expected or v.shape != expected:
        name, x = ("k", k) if k.shape != expected else ("v", v)
        raise ValueError(f"{name} must have shape [tokens, KV heads, head_dim] = {list(expected)}, got {list(x.shape)}")


def check_attention(q: Any, k: Any, v: Any, recent: Tensor, q_heads: int | None) -> int:
    """Returns the rows. k and v may both be None, for a step that appends nothing."""
    _, kv_heads, _, _, head_dim = recent.shape
    dtypes, device = (recent.dtype,), recent.device
    check_tensor("q", q, dtypes, device)
    shape = q.shape
    if len(shape) != 3 or shape[2] != head_dim or shape[1] % kv_heads or not 0 < shape[1] <= checks.MAX_HEADS:
        raise ValueError(
            f"q must have shape [tokens, heads, {head_dim}] with heads a multiple of {kv_heads}, at most"
            f" {checks.MAX_HEADS}, got {list(shape)}"
        )
    if q_heads is not None and shape[1] != q_heads:
        raise ValueError(f"q must have num_q_heads={q_heads} heads, got shape {list(shape)}")
    if shape[0] * shape[1] > checks.MAX_STEP_PAIRS:
        raise ValueError(f"q may have {checks.MAX_STEP_PAIRS:,} tokens x heads, got shape {list(shape)}")
    if k is not None or v is not None:
        _check_keys_values(k, v, dtypes, device, (shape[0], kv_heads, head_dim))
    return shape[0]


def check_buffer(name: str, x: Any, dtype: torch.dtype, device: torch.device, shape: Any = None) -> None:
    """A tensor that the kernels fill."""
    check_in_place(name, x, (dtype,), device)
    if shape is not None and x.shape != shape:
        raise ValueError(f"{name} must have q's shape {list(shape)}, got {list(x.shape)}")
    if not x.is_contiguous() or not addresses.is_aligned(x):
        raise ValueError(
            f"{name} must be contiguous and start at a multiple of {addresses.ALIGNMENT} bytes, got strides"
            f" {x.stride()} from element {x.storage_offset()}"
        )


def check_store(q: Any, k: Any, v: Any, recent: Tensor, q_heads: int | None) -> int:
    """Returns the rows. q may be None."""
    if q is not None:
        check_attention(q, k, v, recent, q_heads)
    rows = k.shape[0] if isinstance(k, Tensor) and k.dim() else 0
    _check_keys_values(k, v, (recent.dtype,), recent.device, (rows, recent.shape[1], recent.shape[4]))
    return rows


def _per_head(name: str, x: Any, q: Tensor) -> Tensor:
    check_tensor(name, x, DTYPES, q.device)
    if x.shape != (q.shape[1],):
        raise ValueError(f"{name} must have shape [{q.shape[1]}], one per query head, got {list(x.shape)}")
    return x.detach().contiguous()


def parse_options(
    q: Tensor,
    window: int | None,
    aligned: bool,
    scale: Any = None,
    softcap: Any = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
) -> Options:
    return Options(
        scale=q.shape[2] ** -0.5 if scale is None else checks.positive("scale", scale),
        softcap=None if softcap is None else checks.positive("softcap", softcap),
        window=window,
        aligned=1 if aligned else None,
        sinks=None if sinks is None else _per_head("sinks", sinks, q),
        slopes=None if alibi_slopes is None else _per_head("alibi_slopes", alibi_slopes, q),
    )


def key_of(q: Any, k: Any, v: Any, options: dict[str, Any]) -> tuple[Any, ...] | None:
    """Equal for calls that differ only in their tensors' numbers and addresses. None unless they are plain."""
    layouts = addresses.layout_of(q), addresses.layout_of(k), addresses.layout_of(v)
    if not {*map(type, options.values())} <= _PLAIN:
        options = {name: x if type(x) in _PLAIN else addresses.place_of(x) for name, x in options.items()}
    return (layouts, options) if all(layouts) else None
