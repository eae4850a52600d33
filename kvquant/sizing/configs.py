"""Finding a model's config and handing it to transformers. No weights are fetched and no remote code runs."""

from __future__ import annotations

import copy
import json
import os
from pathlib import Path
from typing import Any

from kvquant.format.checks import MAX_LAYERS

MAX_CONFIG_BYTES = 16 << 20
ALWAYS_SAVED = ("num_hidden_layers", "num_attention_heads", "hidden_size")


def _first_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300]


def require_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise ImportError("working with a model needs transformers: pip install 'transformers>=5.17'") from None
    return transformers


def _read_json(path: Path) -> Any:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise ValueError(
            f"{path} must be a config.json of at most {MAX_CONFIG_BYTES:,} bytes, got {path.stat().st_size:,}"
        )
    try:
        return json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {_first_line(error)}") from None


def _locate(source: str | os.PathLike[str]) -> Path:
    path = Path(source).expanduser()
    if path.is_dir():
        path /= "config.json"
    elif (
        not path.exists()
        and isinstance(source, str)
        and path.suffix != ".json"
        and not source.startswith(("/", ".", "~"))
    ):
        try:
            return Path(require_transformers().utils.cached_file(source, "config.json"))
        except (OSError, ValueError) as error:
            raise ValueError(
                f"{source!r} is not a file, a folder or a model that can be fetched: {_first_line(error)}"
            ) from None
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    return path


def _check_fields(fields: dict[str, Any], kind: Any) -> None:
    """A class default would silently stand in for a missing size. Only nested configs are saved without them."""
    nested = bool(kind.sub_configs) and any(
        isinstance(value, dict) for key, value in fields.items() if key in kind.sub_configs
    )
    for name in (*ALWAYS_SAVED, "num_key_value_heads", "head_dim"):
        own = kind.attribute_map.get(name, name)
        value = fields.get(own, fields.get(name))
        if isinstance(value, int | float | str) and (type(value) is not int or value < 1):
            raise ValueError(f"the config's {own} must be a positive integer, got {value!r}")
        needed = name in ALWAYS_SAVED and not nested and isinstance(getattr(kind, own, None), int)
        if value is None and needed and not (name == "hidden_size" and fields.get("head_dim")):
            raise ValueError(f"the config lacks the field {own}")


def load_config(source: Any) -> Any:
    """A transformers config, from one, or from a dict, a config.json, a folder or a model id."""
    if hasattr(source, "get_text_config"):
        return source
    if isinstance(source, str | os.PathLike):
        fields = _read_json(_locate(source))
        if not isinstance(fields, dict):
            raise ValueError(f"{source} must hold a JSON object, got {type(fields).__name__}")
    elif isinstance(source, dict):
        fields = copy.deepcopy(source)
    else:
        raise TypeError(
            f"config must be a dict, a path, a model id or a transformers config, got {type(source).__name__}"
        )
    transformers, name = require_transformers(), fields.get("model_type")
    if name is not None and not (isinstance(name, str) and name in transformers.CONFIG_MAPPING):
        raise NotImplementedError(f"the architecture {name!r} is not understood: transformers does not know it")
    kind = transformers.PreTrainedConfig if name is None else transformers.CONFIG_MAPPING[name]
    _check_fields(fields, kind)
    layers = [x.get("num_hidden_layers") for x in (fields, *fields.values()) if isinstance(x, dict)]
    if too_many := [n for n in layers if isinstance(n, int) and n > MAX_LAYERS]:
        raise ValueError(f"the config's num_hidden_layers must be at most {MAX_LAYERS:,}, got {too_many[0]}")
    try:
        return kind.from_dict(kind._decode_special_floats(fields))
    except Exception as error:  # each config class validates in its own way
        raise ValueError(f"the config is not a valid {name} config: {_first_line(error)}") from None


def count_parameters(config: Any) -> int | None:
    """Builds the model without storage. None if transformers cannot."""
    import torch

    transformers = require_transformers()
    for mapping in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        if type(config) in mapping:
            try:
                with torch.device("meta"):
                    return int(mapping[type(config)]._from_config(copy.deepcopy(config)).num_parameters())
            except (
                Exception
            ):  # a partial config, or a missing optional package: the caller says that weights are left out
                return None
    return None
