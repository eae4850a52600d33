"""Limits, and checks of the arguments that are not tensors."""

from __future__ import annotations

import operator
from collections.abc import Callable
from numbers import Real
from typing import Any

from kvquant.format.layout import BLOCK, EXACT, FORMATS, Record, record_layout

FormatSpec = str | tuple[str, str]

MAX_LAYERS = 1024
MAX_HEADS = 1024
MAX_HEAD_DIM = 512
MAX_SEQS = 65_536
MAX_CONTEXT = 2**27  # tokens in one sequence
MAX_TOKENS = 2**31  # tokens in one pool
MAX_TABLE_ENTRIES = 2**28  # max_seqs * pages per sequence; keeps a step's units of work within int32
MAX_STEP_PAIRS = 2**30  # rows of q * query heads


def whole(name: str, value: Any, low: int = 1, high: int | None = None) -> int:
    """`value` as an int within [low, high]."""
    try:
        if isinstance(value, bool):
            raise TypeError
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {value!r}") from None
    if number < low or (high is not None and number > high):
        expected = f"at least {low:,}" if high is None else f"from {low:,} to {high:,}"
        raise ValueError(f"{name} must be {expected}, got {number}")
    return number


def positive(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, Real)):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not 1e-20 < float(value) < 1e20:
        raise ValueError(f"{name} must be a positive number between 1e-20 and 1e20, got {value!r}")
    return float(value)


def parse_format(spec: Any) -> tuple[str, str]:
    """The names of the key and value formats. A pair may also be written "int8/int4"."""
    names = [spec, spec] if isinstance(spec, str) and "/" not in spec else spec
    names = names.split("/") if isinstance(names, str) else names
    if isinstance(names, tuple | list) and len(names) == 2 and all(isinstance(name, str) for name in names):
        keys, values = names
        if (keys in FORMATS and values in FORMATS) or keys == values == EXACT:
            return keys, values
    raise ValueError(
        f"format must be one of {', '.join(FORMATS)} or a (keys, values) pair of them, or {EXACT}, got {spec!r}"
    )


def storable_head_dim(head_dim: int) -> bool:
    return 32 <= head_dim <= MAX_HEAD_DIM and head_dim % BLOCK == 0


def parse_record(head_dim: Any, spec: Any, element_bytes: int = 2) -> Record:
    head_dim = whole("head_dim", head_dim)
    if not storable_head_dim(head_dim):
        raise ValueError(f"head_dim must be a multiple of {BLOCK} from 32 to {MAX_HEAD_DIM}, got {head_dim}")
    return record_layout(head_dim, *parse_format(spec), element_bytes)


def parse_window(window: Any, attention_chunk: Any = None) -> int | None:
    """The most tokens that a query sees. A layer has a sliding window, or fixed chunks, or neither."""
    if window is not None and attention_chunk is not None:
        raise ValueError(f"a layer may have a window or an attention_chunk, got both: {window} and {attention_chunk}")
    name, size = ("window", window) if attention_chunk is None else ("attention_chunk", attention_chunk)
    return None if size is None else whole(name, size, 1, MAX_TOKENS - 1)


def per_layer[T](name: str, value: Any, num_layers: int, parse: Callable[[Any], T]) -> tuple[T, ...]:
    """A list gives one value per layer. Anything else stands for all layers."""
    if not isinstance(value, list):
        return (parse(value),) * num_layers
    if len(value) != num_layers:
        raise ValueError(f"{name} as a list must have one entry for each of {num_layers} layers, got {len(value)}")
    return tuple(map(parse, value))
