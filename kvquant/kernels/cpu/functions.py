"""Decorators for the functions that only compiled code calls.

`numba.njit` would optimize each function and make machine code of it, and then do both again inside every caller, up
to the entry point. That takes the loop a minute. These are only translated, and optimized once, in the entry point.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from numba import types
from numba.core import compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.extending import intrinsic


class _Translation(JITCodeLibrary):
    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


def _declare(function: Callable[..., Any], inlined: bool) -> Any:
    @cache
    def translate(arguments: tuple[Any, ...]) -> Any:
        flags = compiler.Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.no_rewrites = True
        flags.error_model, flags.forceinline, flags.nrt = "numpy", inlined, False
        contexts = cpu_target.typing_context, cpu_target.target_context
        library = _Translation(cpu_target.target_context.codegen(), function.__name__)
        return compiler.compile_extra(*contexts, function, arguments, None, flags, {}, library=library)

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
