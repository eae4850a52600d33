"""Typed addresses for compiled code. Numba's own arrays take longer to compile and to pass than a short step takes."""

from __future__ import annotations

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    infer_getattr,
    intrinsic,
    lower_builtin,
    lower_getattr_generic,
    models,
    register_model,
    type_callable,
)

Address = Any  # a value of a `Pointer` type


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
    return types.boolean(pointer), lambda context, builder, _, args: cgutils.is_not_null(builder, args[0])


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, count: Any) -> Any:
    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, *args, 1)

    return types.void(target, source, types.intp), build


@intrinsic
def prefetch(_: Any, pointer: Any) -> Any:
    """Ask for a line to be brought into the cache. Any address is safe."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        read, nearest, data = map(cgutils.int32_t, (0, 3, 1))
        call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), args[0], read, nearest, data)

    return types.void(pointer), build


@intrinsic
def take_next(_: Any, counter: Any) -> Any:
    """Count up atomically, and return the number from before."""
    return types.int64(counter), lambda context, builder, _, args: builder.atomic_rmw(
        "add", args[0], cgutils.intp_t(1), "monotonic"
    )


def call_llvm(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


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


@infer_getattr
class _FieldTypes(AttributeTemplate):
    key = Struct

    def generic_resolve(self, struct: Struct, name: str) -> Any:
        return struct.fields.get(name)


@lower_getattr_generic(Struct)
def _read_field(context: Any, builder: Any, struct: Struct, address: Any, name: str) -> Any:
    kind = context.get_value_type(struct.fields[name])
    return builder.load(cgutils.pointer_add(builder, address, 8 * list(struct.fields).index(name), kind.as_pointer()))
