"""The launch settings that `kvquant tune` has found, kept in the user's cache folder."""

from __future__ import annotations

import hashlib
import json
import os
import re
import uuid
import warnings
from functools import cache
from pathlib import Path

import triton

from kvquant.format.cards import Card
from kvquant.kernels import settings
from kvquant.kernels.settings import LayerKind, Settings
from kvquant.kernels.triton import compiled


def _digest_of_kernels() -> str:
    """Settings that were fastest for other kernels are stale."""
    files = [*sorted(Path(__file__).parent.glob("*.py")), Path(settings.__file__)]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:16]


def path_for(kind: LayerKind, card: Card) -> Path:
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "kvquant", "tuned")
    parts = (
        re.sub(r"[^\w.]+", "-", x).lower() for x in (card.name, f"triton {triton.__version__}", f"{kind.name}.json")
    )
    return folder.joinpath(*parts)


def save(kind: LayerKind, card: Card, chosen: Settings) -> Path:
    """The file appears whole or not at all."""
    path = path_for(kind, card)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_text(json.dumps({"kernels": _digest_of_kernels(), "settings": chosen}), encoding="utf-8")
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)
    forget()
    return path


def _parse(text: str, kind: LayerKind, card: Card) -> Settings:
    saved = json.loads(text)
    if saved["kernels"] != _digest_of_kernels():
        raise ValueError("it was made for another release of the kernels")
    chosen = settings.from_numbers([number for part in saved["settings"] for number in part])
    known = settings.alternatives(kind, card)
    for name, part in chosen._asdict().items():
        if part not in known[name] or any(type(number) is not int for number in part):
            raise ValueError(f"{part} is not among the settings for this card")
    return chosen


@cache
def load(kind: LayerKind, card: Card) -> Settings | None:
    """None if there are none, or none that can be used."""
    path = path_for(kind, card)
    try:
        return _parse(path.read_text(encoding="utf-8-sig"), kind, card)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError, KeyError, RecursionError) as error:
        warnings.warn(
            f"kvquant: the tuned settings in {path} are ignored ({type(error).__name__}: {error})."
            " Run `kvquant tune` again, or delete the file.",
            stacklevel=2,
        )
        return None


def settings_for(kind: LayerKind, card: Card) -> Settings:
    return load(kind, card) or settings.defaults(kind, card)


def forget() -> None:
    """Later steps read the files again."""
    load.cache_clear()
    compiled.known_for.cache_clear()
