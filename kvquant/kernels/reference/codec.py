"""Pages to and from their bytes. Tensors are fp32 [..., PAGE, head_dim] and records uint8 [..., size].

    k = zero + gain * rotate(step * (code - mid))     zero, gain and step per channel
    v = rotate(zero + step * code)                    zero and step per token

The other back ends do the same arithmetic in the same order, so their scales and value codes are the same. Float sums
choose the key codes, which may therefore differ at near-ties.
"""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from kvquant.format.layout import (
    BLOCK,
    FIT_UNITS,
    FP16_MAX,
    FP16_TINY,
    INSET,
    MAX_GAIN,
    MAX_QUERY,
    MAX_STRETCH,
    OUTLIER,
    PAGE,
    Format,
    Record,
)
from kvquant.kernels.reference.rounding import round_for_queries


def rotate(x: Tensor) -> Tensor:
    """The orthonormal Hadamard transform of each block of 16 channels. It is its own inverse."""
    y = x.unflatten(-1, (-1, BLOCK)).movedim(-1, 0)  # the block's axis goes first, so that each sum runs over long rows
    for _ in range(4):
        even, odd = y[0::2], y[1::2]
        y = y.new_empty(y.shape)
        torch.add(even, odd, out=y[: BLOCK // 2])
        torch.sub(even, odd, out=y[BLOCK // 2 :])
    return y.movedim(0, -1).flatten(-2).mul_(0.25)


@cache
def _rotation_matrix(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return rotate(torch.eye(BLOCK, dtype=torch.float32, device=device))


def _rotate_fast(x: Tensor) -> Tensor:
    """`rotate` up to the order of summation, which only stored bytes care about."""
    return (x.reshape(-1, BLOCK) @ _rotation_matrix(x.device)).view(x.shape)


def _transpose_channels(x: Tensor, rows: int) -> Tensor:
    return x.unflatten(-1, (rows, -1)).transpose(-1, -2).flatten(-2)


def _fp16(x: Tensor) -> Tensor:
    return x.half().float()


def _step(span: Tensor, codes: float) -> Tensor:
    """span / codes as an fp16 number, rounded up so that the grid never falls short."""
    exact = (span * (1 / codes)).clamp_min(FP16_TINY)
    near = exact.half()
    return (near.view(torch.int16) + (near.float() < exact)).view(torch.float16).float()


def _poison(step: Tensor, x: Tensor) -> Tensor:
    """NaN steps for a page that holds what the format cannot."""
    return torch.where(x.abs().amax((-1, -2), keepdim=True) <= FP16_MAX, step, torch.nan)


def to_codes(x: Tensor, mid: float, fmt: Format) -> Tensor:
    """The bits of the nearest code, saturating."""
    if fmt.floating:
        return x.clamp(-fmt.top, fmt.top).to(torch.float8_e4m3fn).view(torch.uint8)
    return x.clamp(-mid, fmt.top - mid).round_().add_(mid).to(torch.uint8)


def from_codes(code: Tensor, fmt: Format) -> Tensor:
    if fmt.floating:  # by way of fp16, whose conversion is vectorized
        wide = code.view(torch.int8).to(torch.int16) << 7
        return (wide & ~0x4000).view(torch.float16).float() * 256
    return code.float()


def _pack(code: Tensor, fmt: Format) -> Tensor:
    """uint8 codes [..., PAGE, channels] to 16-bit cells [..., PAGE / planes, channels]."""
    planes = code.to(torch.int16).chunk(fmt.planes, -2)
    return torch.stack([plane << (fmt.bits * i) for i, plane in enumerate(planes)]).sum(0, dtype=torch.int16)


def _unpack(cell: Tensor, fmt: Format) -> Tensor:
    planes = torch.cat([cell >> (fmt.bits * i) for i in range(fmt.planes)], -2)
    return planes.to(torch.uint8) & ((1 << fmt.bits) - 1)


def _fit_line(x: Tensor, code: Tensor, fmt: Format) -> tuple[Tensor, Tensor, Tensor]:
    """x as shift + (1 + stretch) * code, and the least squares that any line leaves.

    This line leaves an error that is orthogonal to x. The one of least squares would shrink every value a little, and
    attention does not average that away.
    """
    error, centred = ((x - code).clamp_(-1, 1) * FIT_UNITS).round_() * (1 / FIT_UNITS), code - fmt.mid
    terms = centred, error, centred * centred, centred * error, error * error
    codes, errors, code_squares, products, error_squares = (term.sum(-1, keepdim=True) for term in terms)
    mean_code, mean_error = codes * (1 / x.shape[-1]), errors * (1 / x.shape[-1])
    of_codes, of_errors = code_squares - codes * mean_code + 1, error_squares - errors * mean_error
    of_both = products - codes * mean_error
    stretch = ((of_both + of_errors) * (of_codes + of_both).clamp_min(1).reciprocal()).clamp(-MAX_STRETCH, MAX_STRETCH)
    return mean_error - stretch * (mean_code + fmt.mid), stretch, of_errors - of_both * of_both * of_codes.reciprocal()


def _fit_values(x: Tensor, zero: Tensor, step: Tensor, fmt: Format) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, zero and step, by the best of four grids near the one through each token's extremes. x is in its steps."""
    grids = (0, 0), (INSET, 0), (0, INSET), (INSET, INSET)
    codes = torch.stack([(x - low) * (1 + (low + high) / (fmt.top + 1)) for low, high in grids])
    shifts, stretches, squares = _fit_line(x, codes.clamp_(0, fmt.top).round_(), fmt)
    best = squares.argmin(0, keepdim=True)
    code, shift, stretch = (y.take_along_dim(best, 0)[0] for y in (codes, shifts, stretches))
    return code, _fp16((zero + step * shift).clamp(-FP16_MAX, FP16_MAX)), _fp16(step + step * stretch)


def _encode_values(v: Tensor, fmt: Format) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Codes, zero and step, and the token with the smallest values: the likely attention sink."""
    y = rotate(v)
    low, high = y.amin(-1, keepdim=True), y.amax(-1, keepdim=True)
    peak = torch.maximum(high, -low).clamp_min(FP16_TINY)
    zero = torch.zeros_like(low) if fmt.floating else _fp16(low)
    step = _step(peak if fmt.floating else high - zero, fmt.top)
    x = (y - zero) * step.reciprocal()
    if not fmt.floating:
        x, zero, step = _fit_values(x, zero, step, fmt)
    whole = (y * (1024 * peak.reciprocal())).int()
    energy = (whole * whole).sum(-1, keepdim=True, dtype=torch.int32).float() * peak * peak
    return to_codes(x, 0, fmt), zero, _poison(step, y), energy.argmin(-2, keepdim=True)


def _gain(k: Tensor) -> Tensor:
    """How much to shrink each channel. A float's bits stand in for its logarithm in the geometric mean."""
    width = k.amax(-2, keepdim=True) - k.amin(-2, keepdim=True) + 1e-6
    total = (width.view(torch.int32) >> 8).sum(-1, keepdim=True, dtype=torch.int64)
    typical = (total // k.shape[-1] << 8).int().view(torch.float32)
    return _fp16((width * (OUTLIER * typical).reciprocal()).clamp(1, MAX_GAIN))


def _encode_keys(k: Tensor, q: Tensor | None, sink: Tensor, fmt: Format) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Codes, zero, gain and step, on a grid that passes through the sink's key."""
    gain = _gain(k)
    shrink = gain.reciprocal()
    anchor = k.gather(-2, sink.expand_as(gain))
    y = rotate((k - anchor) * shrink)
    low, high = y.amin(-2, keepdim=True), y.amax(-2, keepdim=True)
    if fmt.floating:
        zero = _fp16(anchor)
        shift = rotate((zero - anchor) * shrink)
        step = _step(torch.maximum(high - shift, shift - low), fmt.top)
    else:
        step = _step(high - low, fmt.top)
        zero = _fp16(anchor + gain * rotate(((low * step.reciprocal()).round() + fmt.mid) * step))
        shift = rotate((zero - anchor) * shrink)
        # Rounding a large zero to fp16 moves the grid. Widen it where it would clip more than a step.
        step = torch.maximum(step, torch.maximum(_step(high - shift, fmt.mid), _step(shift - low, fmt.mid + 1)))
    x = (y - shift) * step.reciprocal()
    if q is not None:
        x = round_for_queries(x, step * rotate(gain * q.where(q.abs() < MAX_QUERY, 0)), fmt)
    return to_codes(x, fmt.mid, fmt), zero, gain, _poison(step, k)


def encode(k: Tensor, v: Tensor, record: Record, q: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """q is the page's sampled queries, [..., SAMPLES, head_dim]. Without them, each key gets its nearest codes.

    An exact record needs the model's `dtype`.
    """
    if record.exact:
        return torch.stack([k, v], -3).to(dtype).flatten(-3).view(torch.uint8)
    value_codes, *value_scales, sink = _encode_values(v, record.values)
    placed = None if q is None else _transpose_channels(q, BLOCK)
    key_codes, *key_scales = _encode_keys(_transpose_channels(k, BLOCK), placed, sink, record.keys)
    cells = [_pack(key_codes, record.keys), _pack(value_codes, record.values).transpose(-1, -2)]
    fields = cells + [scale.half() for scale in key_scales + value_scales]
    return torch.cat([field.flatten(-2).contiguous().view(torch.uint8) for field in fields], -1)


def decode(data: Tensor, record: Record, dtype: torch.dtype | None = None) -> tuple[Tensor, Tensor]:
    dim = record.head_dim
    if record.exact:
        assert dtype is not None
        k, v = data.view(dtype).float().unflatten(-1, (2, PAGE, dim)).unbind(-3)
        return k, v
    key_cells = data[..., record.key_codes : record.value_codes].view(torch.int16).unflatten(-1, (-1, dim))
    value_cells = data[..., record.value_codes : record.key_zero].view(torch.int16).unflatten(-1, (dim, -1))
    key_scales = data[..., record.key_zero : record.value_zero].view(torch.float16).float()
    value_scales = data[..., record.value_zero :].view(torch.float16).float()

    zero, gain, step = key_scales.unflatten(-1, (3, 1, dim)).unbind(-3)
    code = from_codes(_unpack(key_cells, record.keys), record.keys)
    k = torch.addcmul(zero, gain, _rotate_fast(code.sub_(record.keys.mid).mul_(step)))
    zero, step = value_scales.unflatten(-1, (2, PAGE, 1)).unbind(-3)
    code = from_codes(_unpack(value_cells.transpose(-1, -2).contiguous(), record.values), record.values)
    return _transpose_channels(k, dim // BLOCK), _rotate_fast(code.mul_(step).add_(zero))
