"""Rounding vectors to a record's scales and codes, and packing those into its cells."""

from __future__ import annotations

from numba import float32, int16, int32

from kvquant.format.layout import FP16_TINY, PAGE
from kvquant.kernels.cpu.internals import inline, jit
from kvquant.kernels.cpu.lanes import LANES, Vector, convert, full, larger, load, magnitude, reinterpret, store, where
from kvquant.kernels.cpu.numerics import ROUNDER, from_fp16, to_fp16
from kvquant.kernels.cpu.pointers import Address, view


@inline
def clamp(x: Vector, low: float, high: float) -> Vector:
    return where(x < low, low, where(x > high, high, x))


@inline
def nearest_whole(x: Vector) -> Vector:
    return (x + ROUNDER) - ROUNDER


@jit
def half_bits(x: Vector) -> Vector:
    return to_fp16(x)


@inline
def as_fp16(x: Vector) -> Vector:
    return from_fp16(half_bits(x))


@jit
def step_for(span: Vector, codes: float) -> Vector:
    """span / codes as an fp16 number, rounded up so that the grid never falls short."""
    exact = larger(full(FP16_TINY, float32), span * (1 / codes))
    near = half_bits(exact)
    return from_fp16(where(from_fp16(near) < exact, near + 1, near))


@jit
def transpose(target: Address, source: Address, rows: int, columns: int) -> None:
    for row in range(rows):
        for column in range(columns):
            target[column * rows + row] = source[row * columns + column]


@inline
def _to_code(x: Vector, floating: int, mid: float, top: float) -> Vector:
    """The bits of the nearest code, saturating."""
    if not floating:
        return reinterpret(clamp(x, -mid, top - mid) + (ROUNDER + mid), int32) & 255
    size = clamp(magnitude(x), 0.0, top)
    bits = reinterpret(size, int32)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    subnormal = reinterpret(size + 2.0**14, int32) & 15
    return (where(size < 2.0**-6, subnormal, normal) & 127) | ((reinterpret(x, int32) >> 24) & 128)


@jit
def pack(cells: Address, x: Address, dim: int, bits: int, floating: int, mid: float, top: float) -> None:
    """x [PAGE, dim] in steps, to cells [PAGE / planes, dim]."""
    planes = 16 // bits
    count = PAGE // planes * dim
    for start in range(0, count, LANES):
        cell = full(0, int32)
        for plane in range(planes):
            cell = cell | (_to_code(load(x + (plane * count + start)), floating, mid, top) << (plane * bits))
        store(view(cells, int16) + start, convert(cell, int16))
