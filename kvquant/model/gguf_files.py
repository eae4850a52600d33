"""Reading the metadata and the tensors' sizes of a GGUF model, in one file or in several parts."""

from __future__ import annotations

import re
import struct
from pathlib import Path
from typing import Any, NamedTuple

from kvquant.format.checks import MAX_LAYERS
from kvquant.model.config_files import one_line

MAX_ENTRIES = 65_536  # metadata keys, or tensors, in one file
MAX_LIST = 1 << 22  # entries of one list; the largest vocabularies have about a million
PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


class Tensors(NamedTuple):
    names: frozenset[str]
    parameters: int
    bytes: int


def is_gguf(path: Path) -> bool:
    """Ollama keeps its models under names without a suffix, so the first bytes count too."""
    if path.suffix.lower() == ".gguf":
        return True
    if not path.is_file():  # a look into a pipe would use its bytes up
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _reader_class() -> Any:
    try:
        from gguf import GGUFEndian, GGUFReader, GGUFValueType
    except ImportError:
        raise ImportError("reading a GGUF file needs the gguf package: pip install 'gguf>=0.19'") from None

    class Reader(GGUFReader):
        """Steps over the tokenizer's lists, which take the package seconds to read, and checks the file's counts."""

        def _unpack(self, layout: str, offset: int) -> tuple[int, ...]:
            order = "<" if self.endianess == GGUFEndian.LITTLE else ">"
            return struct.unpack_from(order + layout, self.data.data, offset)

        def _build_fields(self, offs: int, count: int) -> int:
            if (entries := max(self._unpack("QQ", offs - 16))) > MAX_ENTRIES:
                raise ValueError(f"it may have {MAX_ENTRIES:,} keys and as many tensors, got {entries:,}")
            return int(super()._build_fields(offs, count))

        def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
            if int(raw_type) != GGUFValueType.ARRAY:
                return super()._get_field_parts(orig_offs, raw_type)
            kind, length = self._unpack("IQ", orig_offs)
            if length > MAX_LIST or kind == GGUFValueType.ARRAY:
                raise ValueError(f"a list may have {MAX_LIST:,} entries and no lists inside, got {length:,} entries")
            if length <= MAX_LAYERS:
                return super()._get_field_parts(orig_offs, raw_type)
            end = orig_offs + 12
            if kind == GGUFValueType.STRING:
                for _ in range(length):
                    end += 8 + self._unpack("Q", end)[0]
            else:
                end += length * self.gguf_scalar_to_np[GGUFValueType(kind)]().nbytes
            return end - orig_offs, [], [], []

    return Reader


def _read_part(path: Path) -> tuple[dict[str, Any], list[Any]]:
    reader_class = _reader_class()
    try:
        reader = reader_class(path)
        wanted = {name: x for name, x in reader.fields.items() if x.types and not name.startswith("tokenizer.")}
        return {name: entry.contents() for name, entry in wanted.items()}, reader.tensors
    except (ValueError, LookupError, OverflowError, struct.error) as error:
        raise ValueError(f"{path} is not a whole GGUF file that the gguf package reads: {one_line(error)}") from None


def _parts(path: Path) -> list[Path]:
    name = PART.fullmatch(path.name)
    if name is None:
        return [path]
    parts = [path.with_name(f"{name[1]}-{i + 1:05}-of-{name[2]}{name[3]}") for i in range(int(name[2]))] or [path]
    if missing := next((part for part in parts if not part.exists()), None):
        raise FileNotFoundError(f"{missing} does not exist, and the model needs all its {len(parts)} parts")
    return parts


def read(path: Path) -> tuple[dict[str, Any], Tensors]:
    """The metadata and the tensors of the model that `path` is, or is any part of. No tensor's data is read.

    Raises:
        ImportError: the gguf package is not installed.
        FileNotFoundError: a part is missing.
        ValueError: a file is cut short, is not GGUF, or is beyond a limit.
    """
    parts = [_read_part(part) for part in _parts(path)]
    metadata = parts[0][0]
    expected = metadata.get("split.count") or 1
    if expected != len(parts):
        raise ValueError(f"{path} is one of {expected} parts, so its name must end like -00001-of-00003.gguf")
    tensors = [tensor for _, part in parts for tensor in part]
    names = frozenset(tensor.name for tensor in tensors)
    return metadata, Tensors(names, sum(int(x.n_elements) for x in tensors), sum(int(x.n_bytes) for x in tensors))
