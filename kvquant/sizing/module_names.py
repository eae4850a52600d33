"""Matching a model's modules against the lists of names in a quantization_config."""

from __future__ import annotations

import fnmatch
import re
import time
from typing import Any

MAX_PATTERNS = 4096  # with wildcards; plain names are looked up in a set, so they need no limit
MAX_SECONDS = 5  # for all the matches of one list, since a regular expression can take for ever
_WRAPPERS = re.compile(r"^((model|language_model|transformer|backbone)\.)+")
# transformers renames these parts of a checkpoint as it loads them.
_RENAMED = {"block_sparse_moe": "mlp", "ffn": "mlp", "moe": "mlp", "attn": "self_attn", "head": "lm_head"}


def _plain(name: str) -> str:
    """A name as checkpoints and transformers both have it. A layer's experts count as one module."""
    name = ".".join(_RENAMED.get(part, part) for part in _WRAPPERS.sub("", name).split("."))
    return re.sub(r"\.experts\.[^*]*$", ".experts", name.removesuffix(".weight"))


def _either(patterns: list[str]) -> Any:
    """One compiled expression for all the patterns, or None for none."""
    if not patterns:
        return None
    if len(patterns) > MAX_PATTERNS:
        raise ValueError(f"a list in quantization_config may have {MAX_PATTERNS:,} patterns, got {len(patterns):,}")
    either = "|".join(f"(?:{pattern})" for pattern in patterns)
    if re.search(r"[)}]\{|\{[\d,]*\d{3}", either):  # compiling writes each repeat out
        raise ValueError("a pattern in quantization_config may only repeat single characters, up to 99 times")
    # Unlike `re`, this package can give up on a match. transformers depends on it.
    import regex  # type: ignore[import-untyped]

    try:
        return regex.compile(either)
    except (regex.error, RecursionError) as error:
        raise ValueError(f"quantization_config has an invalid regular expression: {error}") from None


class ModuleNames:
    """Names, patterns with `*`, and regular expressions after `re:`. A name also stands for all that is inside it."""

    def __init__(self, entries: list[Any]) -> None:
        texts = [str(entry) for entry in entries]
        names = [_plain(text) for text in texts if not text.startswith("re:")]
        self._names = {name for name in names if "*" not in name}
        self._globs = _either([fnmatch.translate(name) for name in names if "*" in name])
        self._expressions = _either([text.removeprefix("re:") for text in texts if text.startswith("re:")])
        self._seconds_left = float(MAX_SECONDS)

    def __contains__(self, module: str) -> bool:
        parts = _plain(module).split(".")
        runs = {".".join(parts[start:end]) for end in range(len(parts) + 1) for start in range(end)}
        if runs & self._names:
            return True
        parents = [".".join(parts[: end + 1]) for end in range(len(parts))]
        if self._matches(self._globs, [*parents, f"{parents[-1]}.weight"]):
            return True
        saved = re.sub(r"\.experts\.(gate_(?=up))?", ".experts.0.", module)  # checkpoints have a module for each expert
        return self._matches(self._expressions, [saved, f"model.{_WRAPPERS.sub('', saved)}"])

    def _matches(self, expression: Any, names: list[str]) -> bool:
        if expression is None:
            return False
        start = time.monotonic()
        try:
            return any(expression.match(name, timeout=max(0.0, self._seconds_left)) for name in names)
        except TimeoutError:
            raise ValueError(f"the patterns in quantization_config must match within {MAX_SECONDS} s") from None
        finally:
            self._seconds_left -= time.monotonic() - start
