"""A paged KV cache at INT8, FP8 or INT4, with attention that reads the packed pages."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kvquant.format.errors import OutOfPagesError, OutOfSequencesError, StepError
from kvquant.format.sizes import dense_bytes

if TYPE_CHECKING:
    from kvquant.cache.layer import Layer
    from kvquant.cache.memory import MemoryReport
    from kvquant.cache.paged import PagedQuantCache
    from kvquant.cache.saved import SavedSequence
    from kvquant.ops import merge_attention
    from kvquant.sizing.estimation import Estimate, estimate

__version__ = "0.1.0"
__all__ = [
    "Estimate",
    "Layer",
    "MemoryReport",
    "OutOfPagesError",
    "OutOfSequencesError",
    "PagedQuantCache",
    "SavedSequence",
    "StepError",
    "dense_bytes",
    "estimate",
    "merge_attention",
]

# Importing torch takes seconds, which `kvquant estimate` should not wait for.
_LAZY = {
    "Estimate": "sizing.estimation",
    "Layer": "cache.layer",
    "MemoryReport": "cache.memory",
    "PagedQuantCache": "cache.paged",
    "SavedSequence": "cache.saved",
    "estimate": "sizing.estimation",
    "merge_attention": "ops",
}


def __getattr__(name: str) -> Any:
    if name in ("hf", "ops"):
        return import_module(f"kvquant.{name}")
    if name in _LAZY:
        globals()[name] = value = getattr(import_module(f"kvquant.{_LAZY[name]}"), name)
        return value
    raise AttributeError(f"module 'kvquant' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "hf", "ops"]
