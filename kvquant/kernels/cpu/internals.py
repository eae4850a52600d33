"""All that kvquant uses of Numba's private interfaces. `pyproject.toml` bounds the releases that it is known to fit."""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba
from numba import types
from numba.extending import infer_getattr, intrinsic


def _changed(what: object) -> ImportError:
    return ImportError(
        f"backend='cpu' does not fit Numba {numba.__version__} ({what}): install kvquant again to get a release that"
        " it supports, or pass backend='reference'"
    )


try:
    from numba.core import compiler
    from numba.core.caching import FunctionCache
    from numba.core.codegen import JITCodeLibrary, JITCPUCodegen
    from numba.core.compiler_lock import global_compiler_lock
    from numba.core.registry import cpu_target
    from numba.core.typing.templates import AttributeTemplate
except ImportError as error:
    raise _changed(error) from error

# A method that is overridden or a flag that is set would otherwise be ignored in silence once it has been renamed.
_NEEDED = {
    JITCodeLibrary: "_optimize_functions _optimize_final_module _finalize_final_module serialize_using_object_code",
    JITCPUCodegen: "magic_tuple unserialize_library",
    compiler.Flags: "no_compile no_cpython_wrapper no_cfunc_wrapper no_rewrites error_model forceinline nrt",
    AttributeTemplate: "resolve",
    FunctionCache: "cache_path",
}
for _owner, _names in _NEEDED.items():
    for _name in _names.split():
        if not hasattr(_owner, _name):
            raise _changed(f"it has no {_owner.__name__}.{_name}")


def compiles_for() -> tuple[str, str, str]:
    """LLVM's names for the platform, the processor and its features."""
    return cpu_target.target_context.codegen().magic_tuple()


def type_fields(kind: type, type_of: Callable[[Any, str], Any]) -> None:
    """Give the values of a class of types their attributes. `type_of` gets the type and an attribute's name."""

    @infer_getattr
    class Fields(AttributeTemplate):
        key = kind

        def generic_resolve(self, owner: Any, name: str) -> Any:
            return type_of(owner, name)


class _Library(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout


class _Translation(_Library):
    """It is neither optimized nor turned into machine code."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Program(_Library):
    """It is optimized once, where Numba would do it twice. The vectors are spelled out, so no loop is vectorized."""

    def _optimize_final_module(self) -> None:
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization = options.slp_vectorization = False
        builder = llvm.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


def _compile(function: Callable[..., Any], arguments: tuple[Any, ...], kind: type, inlined: bool = False) -> Any:
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_rewrites = True
    flags.no_cfunc_wrapper = kind is not _Program
    flags.error_model, flags.forceinline, flags.nrt = "numpy", inlined, False
    library = kind(cpu_target.target_context.codegen(), function.__name__)
    library.enable_object_caching()
    contexts = cpu_target.typing_context, cpu_target.target_context
    return compiler.compile_extra(*contexts, function, arguments, None, flags, {}, library=library)


def _declare(function: Callable[..., Any], inlined: bool) -> Any:
    """A function that only compiled code calls.

    `numba.njit` would optimize it and make machine code of it, and then do both again inside every caller, up to the
    entry point. That takes the loop a minute. This is only translated, and optimized once, in the entry point.
    """

    @cache
    def translate(arguments: tuple[Any, ...]) -> Any:
        return _compile(function, arguments, _Translation, inlined)

    def typer(context: Any, *arguments: Any) -> Any:
        result = translate(tuple(map(types.unliteral, arguments)))

        def call(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            context.add_linking_libs([result.library])
            return context.call_internal(builder, result.fndesc, signature, values)

        return result.signature, call

    # An intrinsic takes the typing context before the function's own parameters.
    first = inspect.Parameter("context", inspect.Parameter.POSITIONAL_ONLY)
    typer.__signature__ = inspect.Signature([first, *inspect.signature(function).parameters.values()])  # type: ignore[attr-defined]
    typer.__name__ = function.__name__
    return intrinsic(typer)


jit = partial(_declare, inlined=False)
inline = partial(_declare, inlined=True)


def cache_folder(function: Callable[..., Any]) -> Path:
    """Where Numba would keep this function's code. Raises RuntimeError if no such folder is writable."""
    return Path(FunctionCache(function).cache_path)


def machine_code(function: Callable[..., Any], arguments: tuple[Any, ...]) -> bytes:
    """Compile a C function of these types, for `load`."""
    with global_compiler_lock:
        result = _compile(function, arguments, _Program)
        return pickle.dumps((result.fndesc.llvm_cfunc_wrapper_name, result.library.serialize_using_object_code()))


def load(code: bytes) -> int:
    """The function's address. Numba's own cache would first import the whole compiler, which takes most of a second."""
    name, serialized = pickle.loads(code)
    with global_compiler_lock:
        library = cpu_target.target_context.codegen().unserialize_library(serialized)
        return int(library.get_pointer_to_function(name))
