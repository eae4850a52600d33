"""From what a user names to a config. No weights are fetched and no remote code runs.

A class of transformers knows what a file leaves unsaid, such as which layers slide, so it is used where there is one.
"""

from __future__ import annotations

import copy
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kvquant.model import config_files, fields, gguf_files, gguf_rules
from kvquant.model.config_files import one_line, require_transformers
from kvquant.model.fields import PlainConfig, first

ALWAYS_SAVED = "num_hidden_layers", "num_attention_heads", "hidden_size"
TEXT_PARTS = "text_config", "llm_config", "language_config", "thinker_config"


@dataclass(frozen=True)
class Model:
    """A config, and where the weights that go with it are."""

    config: Any  # a transformers config or a PlainConfig
    notes: tuple[str, ...] = ()
    quantization: Any = None  # the config's quantization_config
    language_only: bool = False  # the file has other parts, such as a vision tower, which `config` lacks
    checkpoint: Path | str | gguf_files.Tensors | None = None  # a folder, a model id or a GGUF model's totals


def _own_class(name: Any) -> Any:
    if name is None:
        return None
    if not isinstance(name, str):
        raise ValueError(f"the config's model_type must be a string, got {name!r:.60}")
    classes = require_transformers().CONFIG_MAPPING
    return classes[name] if name in classes else None  # noqa: SIM401 (the lazy mapping's `get` finds nothing)


def _borrowed_class(stated: dict[str, Any]) -> Any:
    """The class of the architecture that a config of an unknown type says it has, if it uses that class's names."""
    if not stated.get("model_type") or not all(name in stated for name in ALWAYS_SAVED):
        return None
    known = require_transformers().models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    architectures = fields.listed(stated, "architectures") or []
    return _own_class(next((name for name, model in known.items() if model in architectures), None))


def _omitted(stated: dict[str, Any], kind: Any, names: tuple[str, ...]) -> list[str]:
    """The sizes for which the class's default would stand in."""
    omitted = []
    for name in names:
        own = kind.attribute_map.get(name, name)
        spellings = [own, *(alias for alias, target in kind.attribute_map.items() if target == own)]
        if all(stated.get(x) is None for x in spellings) and type(getattr(kind, own, None)) is int:
            omitted.append(own)
    return omitted


def _check_sizes(stated: dict[str, Any], kind: Any, complete: bool) -> None:
    for name in *ALWAYS_SAVED, "num_key_value_heads", "head_dim":
        own = kind.attribute_map.get(name, name)
        value = stated.get(own, stated.get(name))
        if isinstance(value, int | float | str) and (type(value) is not int or value < 1):
            raise ValueError(f"the config's {own} must be a positive integer, got {value!r}")
    needed = ALWAYS_SAVED[:2] if stated.get("head_dim") else ALWAYS_SAVED
    if complete and (omitted := _omitted(stated, kind, needed)):
        raise ValueError(f"the config lacks the field {omitted[0]}")


def _build(kind: Any, stated: dict[str, Any]) -> Any:
    stated = copy.deepcopy(stated) | {"model_type": kind.model_type}
    try:
        return kind.from_dict(kind._decode_special_floats(stated))
    except Exception as error:  # each config class validates in its own way
        raise ValueError(f"the config is not a valid {kind.model_type} config: {one_line(error)}") from None


def _with_defaults_noted(config: Any, text: dict[str, Any]) -> Model:
    kind = type(config.get_text_config(decoder=True))
    omitted = _omitted(text, kind, (*ALWAYS_SAVED, "num_key_value_heads", "vocab_size"))
    note = f"The config omits {', '.join(omitted)}, so transformers' defaults for {kind.model_type} are used."
    return Model(config, (note,) if omitted else ())


def _text_part(stated: dict[str, Any]) -> str | None:
    return next((name for name in TEXT_PARTS if stated.get(name) and isinstance(stated[name], dict)), None)


def _nested(stated: dict[str, Any], kind: Any, part: str) -> Model:
    """A file that keeps its language model under `part`. Such a part may omit the sizes that are its class's."""
    inner = stated[part]
    if kind is not None and part in kind.sub_configs:
        try:
            config = _build(kind, stated)
        except ValueError:
            if not inner.get("model_type"):  # otherwise the fault may lie in a part that sizes no cache
                raise
        else:
            return _with_defaults_noted(config, inner.get(_text_part(inner), inner))
    return replace(_interpret(inner, complete=False), language_only=True)


def _flat(stated: dict[str, Any], kind: Any, complete: bool) -> Model:
    """A file with its sizes at the top. A class that expects them in a part would put its defaults there."""
    _check_sizes(stated, kind, complete)
    config = _build(kind, stated)
    parts = [name for name in kind.sub_configs if isinstance(stated.get(name), dict)]
    text_kind = type(config.get_text_config(decoder=True))
    if text_kind is kind or (parts and not any(name in kind.sub_configs for name in TEXT_PARTS)):
        return _with_defaults_noted(config, stated) if text_kind is kind else Model(config)
    text = {name: value for name, value in stated.items() if name not in kind.sub_configs}
    _check_sizes(text, text_kind, complete)
    if parts and "text_config" in kind.sub_configs:
        config = _build(kind, stated | {"text_config": text | {"model_type": text_kind.model_type}})
    else:
        config = _build(text_kind, text)
    return _with_defaults_noted(config, text)


def _plain(stated: dict[str, Any]) -> Model:
    config, name = PlainConfig(stated), stated.get("model_type")
    if not name:
        return Model(config)
    if not any(layers in stated for layers in fields.LAYERS):
        raise fields.not_understood(config, "transformers does not know it, and it has no num_hidden_layers")
    return Model(config, (f"transformers does not know {name!r}, so it is sized from the config's fields alone.",))


def _interpret(stated: dict[str, Any], complete: bool = True) -> Model:
    kind, part = _own_class(stated.get("model_type")), _text_part(stated)
    is_class_part = kind is not None and part in kind.sub_configs
    if part and (is_class_part or not first(stated, *fields.LAYERS)):
        return _nested(stated, kind, part)
    if kind is not None:
        return _flat(stated, kind, complete)
    if borrowed := _borrowed_class(stated):
        model = _flat(stated, borrowed, complete)
        note = f"{stated['model_type']!r} is read as {borrowed.model_type}, which its `architectures` field names."
        return replace(model, notes=(note, *model.notes))
    return _plain(stated)


def _from_fields(stated: dict[str, Any], checkpoint: Path | str | None) -> Model:
    config_files.check_limits(stated)
    return replace(_interpret(stated), quantization=_quantization(stated), checkpoint=checkpoint)


def _quantization(config: Any) -> Any:
    names = "quantization_config", "compression_config", "quantization"
    return first(config, *names, *(f"{part}.{names[0]}" for part in TEXT_PARTS))


def open_model(source: Any) -> Model:
    """Reads a model's config.

    Args:
        source: a transformers config, a dict of its fields, a config.json or params.json, a GGUF file, a folder with
            one of those, or a model id.

    Raises:
        TypeError: `source` is none of those.
        FileNotFoundError: the path does not exist.
        ValueError: the config is invalid or beyond a limit, or the model cannot be fetched.
        NotImplementedError: the model's type is unknown, and so are its fields.
    """
    if isinstance(source, Model):
        return source
    if hasattr(source, "get_text_config"):
        return Model(source, quantization=_quantization(source))
    if isinstance(source, dict):
        return _from_fields(source, None)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"config must be a dict, a path, a model id or a transformers config, got {type(source).__name__}"
        )
    if config_files.is_model_id(source):
        return _from_fields(config_files.read_json(config_files.fetch_config(str(source))), str(source))
    path = config_files.locate(source)
    if gguf_files.is_gguf(path):
        metadata, tensors = gguf_files.read(path)
        config, notes = gguf_rules.config_of(metadata, tensors.names)
        return Model(config, notes, checkpoint=tensors)
    # A file of another name may be one of many in its folder, so the weights beside it need not be its own.
    return _from_fields(config_files.read_json(path), path.parent if path.name in config_files.CONFIG_NAMES else None)
