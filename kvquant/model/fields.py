"""Reading a config's fields, under any of the names that publishers give them."""

from __future__ import annotations

from typing import Any

from kvquant.format import checks

LAYERS = "num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_transformer_layers"
Q_HEADS = "num_attention_heads", "n_head", "n_heads", "num_heads", "num_query_heads"
KV_HEADS = "num_key_value_heads", "num_kv_heads", "n_kv_heads", "n_head_kv", "num_query_groups", "num_attention_groups"
HEAD_DIM = "head_dim", "attention_head_dim", "kv_channels", "dim_head", "hidden_size_per_head"
HIDDEN = "hidden_size", "n_embd", "d_model", "dim", "model_dim"
INTERMEDIATE = "intermediate_size", "ffn_hidden_size", "n_inner", "ffn_dim", "hidden_dim"
VOCABULARY = "padded_vocab_size", "vocab_size"
WINDOW = "sliding_window", "window_size", "attention_window_size", "sliding_window_size"
CONTEXT = "max_position_embeddings", "n_positions", "seq_length", "max_seq_len", "max_context_length"
FULL, SLIDING, CHUNKED = "full_attention", "sliding_attention", "chunked_attention"
MAX_SIZE = 2**31


class PlainConfig:
    """A config that no class of transformers describes. It has the given fields and no defaults."""

    def __init__(self, fields: dict[str, Any]) -> None:
        self._fields = {"model_type": None} | fields

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_fields"][name]
        except KeyError:
            raise AttributeError(name) from None

    def to_dict(self) -> dict[str, Any]:
        return dict(self._fields)

    def get_text_config(self, decoder: bool = True) -> PlainConfig:
        return self


def field(config: Any, path: str) -> Any:
    """A field of a config or of a dict, or None. A dot leads into a nested one."""
    for name in path.split("."):
        config = config.get(name) if isinstance(config, dict) else getattr(config, name, None)
    return config


def first(config: Any, *names: str) -> Any:
    """The first of the fields that is neither missing, empty, zero nor false."""
    return next((value for name in names if (value := field(config, name))), None)


def whole(name: str, value: Any, low: int = 1, high: int = MAX_SIZE) -> int:
    """The value of a field as an int. A wrong type is a fault of the file, so it too is a ValueError."""
    try:
        return checks.whole(f"the config's {name}", value, low, high)
    except TypeError as error:
        raise ValueError(str(error)[:200]) from None


def size(config: Any, *names: str, default: int | None = None, low: int = 1, high: int = MAX_SIZE) -> int:
    """The first of the fields that is stated, as an int."""
    for name in names:
        if (value := field(config, name)) is not None:
            return whole(name, value, low, high)
    if default is None:
        raise ValueError(f"the config lacks the field {names[0]}")
    return default


def optional(config: Any, *names: str) -> int:
    """The size of a part that a model may lack, or 0."""
    return size(config, *names, default=0, low=0)


def listed(config: Any, *names: str, length: int | None = None) -> list[Any] | None:
    """The first of the fields that is stated, as a list. With `length`, it has an entry for each layer."""
    for name in names:
        if not (value := field(config, name)):
            continue
        if not isinstance(value, list | tuple | str):
            raise ValueError(f"the config's {name} must be a list, got {value!r:.60}")
        # Some lists go on to the layers that draft extra tokens, which ordinary decoding does not run.
        if length is not None and not 0 <= len(value) - length <= optional(config, "num_nextn_predict_layers"):
            raise ValueError(f"the config's {name} must have an entry for each of {length} layers, got {len(value)}")
        return list(value[:length])
    return None


def layer_configs(config: Any, count: int) -> list[Any]:
    """The config as each layer sees it: with one value where the model has a value for each layer."""
    if not isinstance(config, PlainConfig) and field(config, "is_heterogeneous"):
        return list(config.per_layer_config)
    changes: list[dict[str, Any]] = [{} for _ in range(count)]
    for name in *Q_HEADS, *KV_HEADS, *HEAD_DIM, *WINDOW:
        values = field(config, name)
        if values and isinstance(values, list):
            repeats = count // len(values) if name in WINDOW and count % len(values) == 0 else 1
            for change, value in zip(changes, listed({name: values * repeats}, name, length=count) or (), strict=True):
                change[name] = value or None
    for change, block in zip(changes, listed(config, "block_configs", length=count) or (), strict=False):
        change.update(_block_fields(config, block))
    if isinstance(config, PlainConfig):
        for index, change in enumerate(changes):
            change.update(_overrides(config, index))
    if not any(changes):
        return [config] * count
    shared = config.to_dict()
    return [PlainConfig(shared | change) for change in changes]


def _overrides(config: PlainConfig, index: int) -> dict[str, Any]:
    """One layer's part of `per_layer_config`, whose keys transformers pads with zeros."""
    spellings = (f"per_layer_config.{index:0{digits}}" for digits in range(1, 5))
    overrides = first(config, *spellings) or {}
    if not isinstance(overrides, dict):
        raise ValueError(f"the config's per_layer_config must hold an object for a layer, got {overrides!r:.60}")
    return overrides


def _block_fields(config: Any, block: Any) -> dict[str, Any]:
    """An entry of `block_configs`, which describes a pruned model's layer, in the usual names."""
    if field(block, "attention") is None:
        raise ValueError(f"the config's block_configs must describe each layer's attention, got {block!r:.60}")
    fields = {
        "no_attention": first(block, "attention.no_op", "attention.replace_with_linear"),
        "sliding_window": field(block, "attention.window_length"),
        "intermediate_size": optional(block, "ffn.intermediate_size"),
    }
    if not fields["no_attention"]:
        group = size(block, "attention.n_heads_in_group", default=0)
        kv_heads = size(config, *Q_HEADS) // group if group else size(block, "attention.num_key_value_heads")
        fields["num_key_value_heads"] = kv_heads
    multiple = field(block, "ffn.ffn_mult")
    if isinstance(multiple, int | float) and 0 < multiple < 1000:
        width = int(2 * multiple * size(config, *HIDDEN) / 3)
        fields["intermediate_size"] = -(-width // 256) * 256
    return fields


def not_understood(config: Any, reason: str) -> NotImplementedError:
    name = field(config, "model_type")
    return NotImplementedError(
        f"the architecture {repr(name) if name else 'of this config'} is not understood: {reason}"
    )
