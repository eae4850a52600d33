"""Functions of vectors that need no maths library, and no instruction that a processor may lack."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import float32, int16, int32
from numba.extending import intrinsic

from kvquant.kernels.cpu.internals import inline
from kvquant.kernels.cpu.lanes import FLOATS, LANES, Lanes, Vector, convert, fma, full, magnitude, reinterpret, where
from kvquant.kernels.cpu.target import CONVERTS_FP16

LOG2_E = 1.4426950408889634
FP32_MAX = 3.4028234663852886e38
ROUNDER = 1.5 * 2**23  # adding it rounds a float to a whole number, which is then in the sum's low bits
# Smaller weights count as zero. Their products would be subnormal, which costs some processors 150 cycles each.
LEAST_EXPONENT = -80.0


@intrinsic
def _convert_halves(_: Any, bits: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        halves = builder.bitcast(args[0], ir.VectorType(ir.HalfType(), LANES))
        return builder.fpext(halves, context.get_value_type(FLOATS))

    return FLOATS(Lanes(int16)), build


@inline
def _assemble_halves(bits: Vector) -> Vector:
    wide = convert(bits, int32)
    size = wide & 0x7FFF
    subnormal = reinterpret(convert(size, float32) * 2.0**-24, int32)
    normal = (size << 13) + where(size < 0x7C00, 112 << 23, full(224 << 23, int32))
    return reinterpret(where(size < 0x0400, subnormal, normal) | (wide & -(2**31)), float32)


from_fp16 = _convert_halves if CONVERTS_FP16 else _assemble_halves


@inline
def to_fp16(x: Vector) -> Vector:
    """The bits of the nearest fp16 number, ties to even."""
    size = reinterpret(magnitude(x), int32)
    subnormal = reinterpret(magnitude(x) + 0.5, int32) - 0x3F000000  # at 0.5, a float's last bit is worth 2^-24
    normal = (size - (112 << 23) + 0xFFF + ((size >> 13) & 1)) >> 13
    beyond = where(size < 0x7F800001, 0x7C00, full(0x7E00, int32))  # infinity or NaN
    bits = where(size < 113 << 23, subnormal, where(size < 143 << 23, normal, beyond))
    return convert(bits | ((reinterpret(x, int32) >> 16) & 0x8000), int16)


@inline
def to_bf16(x: Vector) -> Vector:
    """The bits of the nearest bf16 number, ties to even."""
    bits = reinterpret(x, int32)
    return convert(where((bits & 0x7FFFFFFF) < 0x7F800001, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0), int16)


@inline
def exp2(x: Vector) -> Vector:
    """2^x within 2e-7, for x up to 0. It is exactly 1 at 0, and keeps a NaN."""
    rounded = x + ROUNDER
    fraction = x - (rounded - ROUNDER)
    y = fma(fraction, 0.0013264727, 0.0096715127)
    y = fma(y, fraction, 0.055507336)
    y = fma(y, fraction, 0.24022242)
    y = fma(y, fraction, 0.69314698)
    y = fma(y, fraction, 1.0)
    power = reinterpret((reinterpret(rounded, int32) + 127) << 23, float32)
    return where(x < LEAST_EXPONENT, 0.0, y * power)


@inline
def tanh(x: Vector) -> Vector:
    """Near zero the quotient would cancel, so the series takes over."""
    decayed = exp2(magnitude(x) * (-2 * LOG2_E))
    quotient = (1.0 - decayed) / (1.0 + decayed)
    square = x * x
    series = x * fma(fma(fma(square, -17 / 315, 2 / 15), square, -1 / 3), square, 1.0)
    return where(square < 0.04, series, where(x < 0.0, 0.0 - quotient, quotient))
