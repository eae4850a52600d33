"""Typed addresses for compiled code. Numba's own arrays take longer to compile and to pass than a short step takes."""

from __future__ import annotations

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import (
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    type_callable,
)

from kvquant.kernels.cpu.internals import type_fields

Address = Any  # a value of a `Pointer` type

LINE = 64  # bytes that a processor fetches at once
_BYTE, _INT32, _INT64 = map(ir.IntType, (8, 32, 64))


class Pointer(types.CPointer):
    """As in C: `p[i]` is an element, and `p + i` is its address."""

    def __init__(self, dtype: Any) -> None:
        super().__init__(dtype)
        self.name = f"Pointer({dtype})"


register_model(Pointer)(models.PointerModel)


@type_callable(operator.add)
def _type_advance(context: Any) -> Any:
    return lambda a, b: a if isinstance(a, Pointer) and isinstance(b, types.Integer) else None


@lower_builtin(operator.add, Pointer, types.Integer)
def _advance(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.gep(args[0], [context.cast(builder, args[1], signature.args[1], types.intp)])


@intrinsic
def view(_: Any, pointer: Any, dtype: Any) -> Any:
    """The same address as that of another type of element."""
    result = Pointer(dtype.instance_type)
    return result(pointer, dtype), lambda context, builder, _, args: builder.bitcast(
        args[0], context.get_value_type(result)
    )


@intrinsic
def is_set(_: Any, pointer: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.icmp_unsigned("!=", args[0], args[0].type(None))

    return types.boolean(pointer), build


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        call_llvm(builder, "llvm.memcpy.p0.p0.i64", ir.VoidType(), *args, ir.IntType(1)(0))

    return types.void(Pointer(types.uint8), Pointer(types.uint8), types.int64), build


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Ask for a line to be brought into the cache. Any address is safe."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        read, nearest, data = map(_INT32, (0, 3, 1))
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), args[0], read, nearest, data)

    return types.void(pointer), build


def hide(builder: Any, x: Any) -> Any:
    """What `opaque` builds: an empty piece of assembly that touches no memory."""
    piece = ir.InlineAsm(ir.FunctionType(x.type, [x.type]), "", "=r,0")
    return builder.call(piece, [x], attrs=("readnone", "nounwind"))


@intrinsic
def opaque(_: Any, x: Any) -> Any:
    """The same address or count, in a register, with LLVM knowing nothing about it.

    It would otherwise unroll a short loop and give each of its addresses a counter, which costs more than the loop.
    """
    return x(x), lambda context, builder, _, args: hide(builder, args[0])


@intrinsic
def take(_: Any, counter: Any, count: Any) -> Any:
    """Add `count` atomically, and return the number from before."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", *args, "monotonic")

    return types.int64(counter, types.int64), build


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, kind, name), args)


def _at_byte(builder: Any, address: Any, offset: int, pointer_type: Any) -> Any:
    return builder.bitcast(builder.gep(builder.bitcast(address, _BYTE.as_pointer()), [_INT64(offset)]), pointer_type)


class Struct(types.Type):
    """The address of 8-byte fields that Python packs in order, and that compiled code reads by name."""

    def __init__(self, name: str, **fields: Any) -> None:
        super().__init__(name)
        self.fields = fields

    @property
    def format(self) -> str:
        """For `struct.pack`."""
        return "".join("d" if kind == types.float64 else "q" for kind in self.fields.values())


register_model(Struct)(models.OpaqueModel)
type_fields(Struct, lambda struct, name: struct.fields.get(name))


@lower_getattr_generic(Struct)
def _read_field(context: Any, builder: Any, struct: Struct, address: Any, name: str) -> Any:
    kind = context.get_value_type(struct.fields[name])
    field = builder.load(_at_byte(builder, address, 8 * list(struct.fields).index(name), kind.as_pointer()))
    field.set_metadata("invariant.load", builder.module.add_metadata([]))  # so that no store makes a loop read it anew
    return field


class Buffers(types.Type):
    """The address of memory with named parts.

    A part is `(dtype, length)`, an array whose address is the attribute, or a dtype alone, a number that can be set.
    """

    def __init__(self, name: str, **parts: Any) -> None:
        super().__init__(name)
        self.fields, self.starts, end = {}, {}, 0
        for field, part in parts.items():
            dtype, length = part if isinstance(part, tuple) else (part, 1)
            start = -(-end // LINE) * LINE if length > 1 else end
            self.fields[field] = Pointer(dtype) if length > 1 else dtype
            self.starts[field], end = start, start + length * dtype.bitwidth // 8
        self.size = (-(-end // LINE) | 1) * LINE  # an odd number of lines, so that neighbours use other sets of a cache


register_model(Buffers)(models.OpaqueModel)
type_fields(Buffers, lambda buffers, name: buffers.fields.get(name))


@lower_getattr_generic(Buffers)
def _get_part(context: Any, builder: Any, buffers: Buffers, address: Any, name: str) -> Any:
    kind, start = context.get_value_type(buffers.fields[name]), buffers.starts[name]
    if isinstance(buffers.fields[name], Pointer):
        return _at_byte(builder, address, start, kind)
    return builder.load(_at_byte(builder, address, start, kind.as_pointer()))


@lower_setattr_generic(Buffers)
def _set_part(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    buffers, given = signature.args
    number = context.cast(builder, args[1], given, buffers.fields[name])
    builder.store(number, _at_byte(builder, args[0], buffers.starts[name], number.type.as_pointer()))


def indexer(buffers: Buffers) -> Any:
    """A function of an address and an index that finds one of the `buffers` that lie end to end from there."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.gep(args[0], [builder.mul(args[1], _INT64(buffers.size))])

    return intrinsic(lambda context, memory, index: (buffers(memory, types.int64), build))
