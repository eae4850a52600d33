"""What each layer of a model is, and whose keys it reads."""

from __future__ import annotations

from typing import Any, NamedTuple

from kvquant.sizing.fields import WINDOW, PlainConfig, field, first, listed, not_understood, optional, size, whole

FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
TYPE_LISTS = "layer_types", "layers_block_type", "attention_layers"


class Kind(NamedTuple):
    reach: str | None  # FULL, SLIDING or CHUNKED, or None without attention
    recurrent: bool = False  # it keeps a state of fixed size
    indexed: bool = False  # an indexer chooses the tokens that it attends to


RECURRENT, NOTHING, INDEXED = Kind(None, recurrent=True), Kind(None), Kind(FULL, indexed=True)
KINDS = {
    **dict.fromkeys([FULL, "attention", "global"], Kind(FULL)),
    **dict.fromkeys([SLIDING, "local", "heavily_compressed_attention"], Kind(SLIDING)),
    **dict.fromkeys(["linear_attention", "mamba", "recurrent", "conv"], RECURRENT),
    **dict.fromkeys(["moe", "mlp"], NOTHING),
    **dict.fromkeys(
        ["indexed_attention", "deepseek_sparse_attention", "qwen_sparse_attention", "minimax_m3_sparse"], INDEXED
    ),
    CHUNKED: Kind(CHUNKED),
    "compressed_sparse_attention": Kind(SLIDING, indexed=True),
    "hybrid": Kind(FULL, recurrent=True),
    "hybrid_sliding": Kind(SLIDING, recurrent=True),
}
# Fields with a code for each layer. Those before `layer_types` win, since a class fills that one with its default.
CODES: dict[str, dict[Any, Kind]] = {
    "hybrid_layer_pattern": {0: Kind(FULL), 1: Kind(SLIDING)},
    **dict.fromkeys(TYPE_LISTS, KINDS),
    "hybrid_override_pattern": {"*": Kind(FULL), "M": RECURRENT, "-": NOTHING, "E": NOTHING},
    "attn_type_list": {0: RECURRENT, 1: Kind(FULL)},
    "sparse_attention_config.sparse_attention_freq": {0: Kind(FULL), 1: INDEXED},
    "compress_ratios": {0: Kind(SLIDING), 4: Kind(SLIDING, indexed=True), 128: Kind(SLIDING)},
}


def stated_kinds(config: Any, count: int) -> list[Kind] | None:
    """Each layer's kind, if the config has a field that tells its layers apart."""
    for name, codes in CODES.items():
        if given := listed(config, name, length=count):
            for code in given:
                if not isinstance(code, str | int) or code not in codes:
                    raise not_understood(config, f"its {name} has layers of the type {code!r:.60}")
            if first(config, "attention_window_size"):  # all its attention has this one window
                codes = codes | {"attention": Kind(SLIDING)}
            return [codes[code] for code in given]
    if (attending := _among_recurrent(config, count)) is not None:
        return [Kind(FULL) if index in attending else RECURRENT for index in range(count)]
    return None


def _among_recurrent(config: Any, count: int) -> Any:
    """The numbers of the attention layers, in a config that says that the others are recurrent."""
    if numbers := listed(config, "linear_attn_config.full_attn_layers"):
        return [whole("full_attn_layers", number) - 1 for number in numbers]
    if period := optional(config, "full_attention_interval"):
        return range(period - 1, count, period)
    if period := optional(config, "attn_layer_period"):
        return range(optional(config, "attn_layer_offset"), count, period)
    return listed(config, "attn_layer_indices", "full_attn_idxs")


def _slides(layer: Any, index: int) -> bool:
    if not isinstance(layer, PlainConfig):  # a class that mixes its layers gives their types
        return bool(first(layer, "sliding_window") and getattr(layer, "use_sliding_window", True))
    if not first(layer, *WINDOW) or field(layer, "use_sliding_window") is False:
        return False
    pattern = field(layer, "sliding_window_pattern")
    if pattern and isinstance(pattern, str):  # such as LLLG, for local and global
        return pattern[index % len(pattern)] == "L"
    if period := optional(layer, "sliding_window_pattern", "global_attn_every_n_layers"):
        return (index + 1) % period != 0
    return index >= size(layer, "max_window_layers", default=0, low=0)


def layer_kinds(config: Any, layers: list[Any]) -> list[Kind]:
    """`layers` are the config as each layer sees it."""
    if stated := stated_kinds(config, len(layers)):
        return stated
    kinds = []
    for index, layer in enumerate(layers):
        if field(layer, "no_attention"):
            kinds.append(NOTHING)
        elif _slides(layer, index):
            kinds.append(Kind(SLIDING))
        elif first(layer, "attention_chunk_size"):
            kinds.append(Kind(CHUNKED))
        else:
            kinds.append(Kind(FULL, indexed=bool(first(layer, "index_head_dim", "indexer_head_dim"))))
    return kinds


def lenders(config: Any, kinds: list[Any]) -> dict[int, int | None]:
    """For each layer that reads another's keys, that layer's number, or None if the model has no such layer."""
    count = len(kinds)
    if sources := listed(config, "kv_source_layers", length=count):
        numbers = [whole("kv_source_layers", source, 0) for source in sources]
        return {index: source for index, source in enumerate(numbers) if source != index}
    if modes := listed(config, "kv_sharing_modes", length=count):
        readers = [str(mode).startswith("reuse") for mode in modes]
    else:
        own = count - optional(config, "num_kv_shared_layers")
        readers = [index >= own for index in range(count)]
    found: dict[int, int | None] = {}
    latest: dict[Any, int] = {}  # a layer reads the last one of its own kind that has keys
    for index, kind in enumerate(kinds):
        if readers[index]:
            found[index] = latest.get(kind)
        else:
            latest[kind] = index
    return found
