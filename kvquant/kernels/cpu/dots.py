"""Dot products of small integers within a lane: of four bytes, or of two 16-bit numbers.

The rule for bytes, under which every form gives the same exact sums:

- One side is **codes** of at most `MAX_CODE_BITS` bits. They are the same number whether signed or not, so they suit
  x86, which multiplies an unsigned byte by a signed one, and Arm, which needs equal signs. With more bits, AVX2 would
  saturate as it adds two products.
- The other side is **digits**: all signed, or all unsigned, over the whole range of a byte.
- A sum starts at zero, takes at most `form.capacity >> bits` steps, and is read through `byte_sums`. Some forms keep it
  as two halves of 16 bits until then.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from kvquant.kernels.cpu.lanes import INTEGERS, LANES, join, shuffle
from kvquant.kernels.cpu.pointers import call_llvm
from kvquant.kernels.cpu.target import FEATURES

MAX_CODE_BITS = 6
PAIR_CAPACITY = 2**15  # as a form's capacity, for sums of pair products with signed digits of 16 bits


def _as(builder: Any, x: Any, bits: int) -> Any:
    """The same bits as integers of another width."""
    return builder.bitcast(x, ir.VectorType(ir.IntType(bits), x.type.count * x.type.element.width // bits))


def _splat(like: Any, number: int) -> Any:
    return like.type([number] * like.type.count)


def _multiply_pairs(builder: Any, a: Any, b: Any) -> Any:
    """LLVM knows this pattern as x86's pmaddwd."""
    wide = ir.VectorType(ir.IntType(32), 2 * a.type.count)
    products = builder.mul(*(builder.sext(_as(builder, x, 16), wide) for x in (a, b)))
    low, high = (shuffle(builder, products, products, list(range(first, wide.count, 2))) for first in (0, 1))
    return builder.add(low, high)


def _plain(builder: Any, sums: Any, codes: Any, digits: Any, signed: bool) -> Any:
    def split(x: Any, shift_down: Any) -> tuple[Any, Any]:
        pairs = _as(builder, x, 16)
        eight = _splat(pairs, 8)
        low, high = shift_down(builder.shl(pairs, eight), eight), shift_down(pairs, eight)
        return _as(builder, low, 32), _as(builder, high, 32)

    for a, b in zip(split(codes, builder.lshr), split(digits, builder.ashr if signed else builder.lshr), strict=True):
        sums = builder.add(sums, _multiply_pairs(builder, a, b))
    return sums


def _vnni(builder: Any, sums: Any, codes: Any, digits: Any, signed: bool) -> Any:
    operands = (codes, digits) if signed else (digits, codes)
    return call_llvm(builder, f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}", sums.type, sums, *operands)


def _pmaddubsw(builder: Any, sums: Any, codes: Any, digits: Any, signed: bool) -> Any:
    name = "llvm.x86.avx512.pmaddubs.w.512" if sums.type.count == 16 else "llvm.x86.avx2.pmadd.ub.sw"
    halves, operands = _as(builder, sums, 16), (codes, digits) if signed else (digits, codes)
    products = call_llvm(builder, name, halves.type, *(_as(builder, x, 8) for x in operands))
    return _as(builder, builder.add(halves, products), 32)


def _arm_dot(builder: Any, sums: Any, codes: Any, digits: Any, signed: bool) -> Any:
    name = f"llvm.aarch64.neon.{'sdot' if signed else 'udot'}.v4i32.v16i8"
    return call_llvm(builder, name, sums.type, sums, _as(builder, codes, 8), _as(builder, digits, 8))


class Form(NamedTuple):
    """One way to multiply bytes."""

    feature: str | None  # that the processor needs, by LLVM's name
    lanes: int  # of one instruction
    multiply: Callable[[Any, Any, Any, Any, bool], Any]
    in_halves: bool = False

    @property
    def capacity(self) -> int:
        return 2**7 if self.in_halves else 2**21

    def _pieces(self, builder: Any, x: Any) -> list[Any]:
        return [shuffle(builder, x, x, list(range(first, first + self.lanes))) for first in range(0, LANES, self.lanes)]

    def add_products(self, builder: Any, sums: Any, codes: Any, digits: Any, signed: bool) -> Any:
        pieces = zip(*(self._pieces(builder, x) for x in (sums, codes, digits)), strict=True)
        return join(builder, [self.multiply(builder, a, b, c, signed) for a, b, c in pieces])

    def read(self, builder: Any, sums: Any, signed: bool) -> Any:
        if not self.in_halves:
            return sums
        if signed:  # given the plain pattern with ones, LLVM would choose slower instructions
            name = "llvm.x86.avx512.pmaddw.d.512" if self.lanes == 16 else "llvm.x86.avx2.pmadd.wd"
            halves = [_as(builder, piece, 16) for piece in self._pieces(builder, sums)]
            kind = ir.VectorType(sums.type.element, self.lanes)
            return join(builder, [call_llvm(builder, name, kind, x, _splat(x, 1)) for x in halves])
        return builder.add(builder.and_(sums, _splat(sums, 0xFFFF)), builder.lshr(sums, _splat(sums, 16)))


FORMS = {  # the fastest first
    "AVX-512 VNNI": Form("avx512vnni", 16, _vnni),
    "AVX-512": Form("avx512bw", 16, _pmaddubsw, in_halves=True),
    "AVX-VNNI": Form("avxvnni", 8, _vnni),
    "AVX2": Form("avx2", 8, _pmaddubsw, in_halves=True),
    "Arm dot product": Form("dotprod", 4, _arm_dot),
    "plain": Form(None, 16, _plain),
}
FORM_NAME = next(name for name, form in FORMS.items() if form.feature is None or form.feature in FEATURES)
FORM = FORMS[FORM_NAME]
BYTE_CAPACITY = FORM.capacity


def _choose(builder: Any, signed: Any, build: Callable[[bool], Any]) -> Any:
    """`signed` is a constant once its caller is inlined, so only one side remains."""
    return builder.select(signed, build(True), build(False))


@intrinsic
def add_byte_products(_: Any, sums: Any, codes: Any, digits: Any, signed: Any) -> Any:
    """One step: each lane's sum gains the products of its four codes and its four digits."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _choose(builder, args[3], lambda signed: FORM.add_products(builder, args[0], args[1], args[2], signed))

    return INTEGERS(INTEGERS, INTEGERS, INTEGERS, types.boolean), build


@intrinsic
def byte_sums(_: Any, sums: Any, signed: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return _choose(builder, args[1], lambda signed: FORM.read(builder, args[0], signed))

    return INTEGERS(INTEGERS, types.boolean), build


@intrinsic
def pair_products(_: Any, a: Any, b: Any) -> Any:
    """Each lane holds two signed 16-bit integers. The result is a.low * b.low + a.high * b.high."""
    return INTEGERS(INTEGERS, INTEGERS), lambda context, builder, _, args: _multiply_pairs(builder, *args)
