"""Writing and reading kvquant's safetensors files, which carry a version and a checksum."""

from __future__ import annotations

import os
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

FilePath = str | os.PathLike[str]

# Parsing a header takes many times its size. A larger one than this is a small share of the tensors that it lists.
SMALL_HEADER, HEADER_SHARE = 1 << 20, 16


class Kind(NamedTuple):
    name: str
    key: str  # of the version, in the file's metadata
    versions: tuple[str, ...]  # those that can be read. The last is written
    most_header_bytes: int


def _checksum(tensors: dict[str, Tensor]) -> int:
    total = 0
    for name in sorted(tensors.keys() - {"checksum"}):
        total = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, total)
    return total


def write(tensors: dict[str, Tensor], path: FilePath, kind: Kind) -> None:
    """The file appears whole or not at all."""
    tensors = tensors | {"checksum": torch.tensor([_checksum(tensors)], device="cpu")}
    target = Path(path).resolve()
    temporary = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.touch(exist_ok=False)
        save_file(tensors, temporary, metadata={kind.key: kind.versions[-1]})
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(temporary, target)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, os.fspath(path)) from error
    except SafetensorError as error:
        raise OSError(f"could not write {os.fspath(path)!r}: {error}") from error
    finally:
        temporary.unlink(missing_ok=True)


def read(path: FilePath, kind: Kind) -> tuple[dict[str, Tensor], str]:
    """The tensors, which map the file, and its version."""
    name, newest = repr(os.fspath(path)), kind.versions[-1]
    with Path(path).open("rb") as stream:  # a missing or unreadable file gets Python's own error
        header, size = int.from_bytes(stream.read(8), "little"), os.fstat(stream.fileno()).st_size
    if (most := min(kind.most_header_bytes, SMALL_HEADER + (size - header) // HEADER_SHARE)) < header <= size:
        raise ValueError(f"{name} must be {kind.name}, with a header of at most {most:,} bytes, got {header:,}")
    try:
        with safe_open(os.fspath(path), "pt") as file:
            version = (file.metadata() or {}).get(kind.key)
            if version is None:
                raise ValueError(f"{name} must be {kind.name} saved by kvquant, got another safetensors file")
            if version not in kind.versions:
                raise ValueError(f"{name} must have a format version up to {newest}, got {version!r}: upgrade kvquant")
            return {key: file.get_tensor(key) for key in file.keys()}, version  # noqa: SIM118
    except (SafetensorError, RuntimeError) as error:
        raise ValueError(f"{name} must be a safetensors file, got a truncated or other file ({error})") from None


@contextmanager
def reporting_damage(path: FilePath) -> Iterator[None]:
    """For code that takes a file's contents apart."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"{os.fspath(path)!r} is damaged: it lacks {error}") from None
    except (ValueError, TypeError, IndexError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{os.fspath(path)!r} is damaged: {error}") from None


def verify(tensors: dict[str, Tensor], path: FilePath) -> None:
    with reporting_damage(path):
        if int(tensors["checksum"]) != _checksum(tensors):
            raise ValueError("its checksum does not match")
