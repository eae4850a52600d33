"""Floating-point helpers that give the same result on sm_80, on sm_90 and in the interpreter."""

from __future__ import annotations

import triton
import triton.language as tl

from kvquant.kernels.triton.arguments import INTERPRETED

FP32_MAX = tl.constexpr(3.4028234663852886e38)


@triton.jit
def nan_unless(ok: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(ok, x, float("nan"))


@triton.jit
def clamp(x: tl.tensor, low: tl.constexpr, high: tl.constexpr) -> tl.tensor:
    return tl.minimum(tl.maximum(x, low), high)


@triton.jit
def all_within(x: tl.tensor, LIMIT: tl.constexpr, AXIS: tl.constexpr = None) -> tl.tensor:
    """False where there is a NaN, which is the largest as an integer but which a float maximum would skip."""
    return tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, AXIS).to(tl.float32, bitcast=True) <= LIMIT


@triton.jit
def power_of_two(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The largest power of two up to non-negative x, and its inverse. Scaling by them is exact."""
    bits = tl.maximum(x, 1e-30).to(tl.int32, bitcast=True) & 0x7F800000
    return bits.to(tl.float32, bitcast=True), (0x7F000000 - bits).to(tl.float32, bitcast=True)


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """fp32 to DTYPE, to nearest even. The interpreter would truncate to bf16."""
    if INTERPRETED and DTYPE.is_bf16():
        bits = nan_unless(x == x, x).to(tl.uint32, bitcast=True)
        y = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        y = x.to(DTYPE)
    return y


@triton.jit
def split_fp16(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """fp32 x as the sum of two fp16 numbers."""
    high = x.to(tl.float16)
    return high, (x - high.to(tl.float32)).to(tl.float16)


@triton.jit
def multiply_add(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c in fp16, rounded once. The interpreter would round the product too."""
    return (a.to(tl.float32) * b + c).to(tl.float16) if INTERPRETED else tl.fma(a, b, c)


@triton.jit
def fma_now(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """a * b + c in fp32. LLVM would move a plain one to the end of its loop, which keeps both a and c in registers."""
    if INTERPRETED:
        x = tl.fma(a, b, c)
    else:
        x = tl.inline_asm_elementwise("fma.rn.f32 $0, $1, $2, $3;", "=r,r,r,r", [a, b, c], tl.float32, False, 1)
    return x


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """a @ b without rounding the operands. The interpreter cannot multiply bf16."""
    if a.dtype.is_fp32() or INTERPRETED:
        c = tl.dot(a.to(tl.float32), b.to(tl.float32), input_precision="tf32x3")
    else:
        c = tl.dot(a, b)
    return c


@triton.jit
def cut(x: tl.tensor, SLABS: tl.constexpr) -> tl.tuple:
    """[rows, channels] to SLABS tiles that lie side by side."""
    if SLABS == 1:
        slabs = (x,)
    else:
        left, right = tl.split(tl.permute(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), (0, 2, 1)))
        slabs = cut(left, SLABS // 2) + cut(right, SLABS // 2)
    return slabs
