"""Finding a model's config file and reading it within limits."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from kvquant.format.checks import MAX_LAYERS

MAX_CONFIG_BYTES = 16 << 20
MAX_NESTING = 32
MAX_PARTS = 65_536
CONFIG_NAMES = "config.json", "params.json"
# transformers makes a Python object for each of the things that these fields count.
COUNT_LIMITS = (
    (re.compile(r"(^|_)(layers?|depths?|stages)$|^(n|num)_(\w+_)?blocks$"), MAX_LAYERS),
    (re.compile(r"(^|_)(labels|experts|codebooks|quantizers|heads?)$"), MAX_PARTS),
)


def one_line(error: BaseException) -> str:
    return " ".join(str(error).split())[:300]


def require_transformers() -> Any:
    try:
        import transformers
    except ImportError:
        raise ImportError("working with a model needs transformers: pip install 'transformers>=5.17'") from None
    return transformers


def read_limited(path: Path, limit: int, name: str) -> bytes:
    """A file's bytes. They are counted as they come, since a pipe or a device has no size."""
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ValueError(f"{name} must have at most {limit:,} bytes, got more in {path}")
    return data


def read_json(path: Path) -> dict[str, Any]:
    data = read_limited(path, MAX_CONFIG_BYTES, "a config")
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {one_line(error)}") from None
    if not isinstance(fields, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(fields).__name__}")
    return fields


def check_limits(value: Any, name: str = "", depth: int = 0) -> None:
    """Refuses, at any depth of a config, a count that would take long to build."""
    if depth > MAX_NESTING:
        raise ValueError(f"the config may nest {MAX_NESTING} levels deep, but {name} lies deeper")
    if isinstance(value, dict):
        for key, inner in value.items():
            check_limits(inner, str(key), depth + 1)
    elif isinstance(value, list | tuple):
        for inner in value:
            check_limits(inner, name, depth + 1)
    elif isinstance(value, int | float) and value > MAX_LAYERS:
        for pattern, limit in COUNT_LIMITS:
            if value > limit and pattern.search(name[-100:]):
                raise ValueError(f"the config's {name} must be at most {limit:,}, got {value}")


def is_model_id(source: str | os.PathLike[str]) -> bool:
    if not isinstance(source, str) or source.startswith(("/", ".", "~")):
        return False
    return not source.lower().endswith((".json", ".gguf")) and not Path(source).exists()


def fetch_config(model_id: str) -> Path:
    errors = []
    for name in CONFIG_NAMES:
        try:
            if path := require_transformers().utils.cached_file(model_id, name):
                return Path(path)
        except (OSError, ValueError) as error:
            errors.append(one_line(error))
    reason = errors[0] if errors else "it has no config.json"
    raise ValueError(f"{model_id!r} is not a file, a folder or a model that can be fetched: {reason}")


def locate(source: str | os.PathLike[str]) -> Path:
    """The file that a path means. For a folder that is its config, or else its one GGUF model."""
    path = Path(source).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{path} does not exist")
    if not path.is_dir():
        return path
    for name in CONFIG_NAMES:
        if (path / name).exists():
            return path / name
    models = [x for x in sorted(path.glob("*.gguf")) if not re.search(r"-(?!00001)\d{5}-of-\d{5}|mmproj", x.name)]
    if len(models) > 1:
        raise ValueError(f"{path} has {len(models)} GGUF models: name one, such as {models[0]}")
    if not models:
        raise FileNotFoundError(f"{path / CONFIG_NAMES[0]} does not exist")
    return models[0]
