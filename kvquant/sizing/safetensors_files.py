"""The size of a safetensors checkpoint, from its headers. On the hub only the headers' bytes are fetched."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

from kvquant.model.config_files import one_line

# A folder may hold the same weights under both names, so only the first that it has is read.
NAMES = "model.safetensors", "model.safetensors.index.json", "consolidated.safetensors"


def _headers(checkpoint: Path | str) -> list[Any]:
    import huggingface_hub as hub
    from huggingface_hub.errors import NotASafetensorsRepoError

    if isinstance(checkpoint, str):
        try:
            return list(hub.get_safetensors_metadata(checkpoint).files_metadata.values())
        except NotASafetensorsRepoError:
            return []
    path = next((checkpoint / name for name in NAMES if (checkpoint / name).is_file()), None)
    if path is None:
        return []
    return list(
        hub.get_local_safetensors_metadata(checkpoint if path.suffix == ".json" else path).files_metadata.values()
    )


def bytes_by_dtype(checkpoint: Path | str) -> Counter[str]:
    """The tensors' bytes in a folder or under a model id. It is empty if there is no such checkpoint.

    Raises:
        OSError: there is one, but its headers cannot be read.
    """
    sizes: Counter[str] = Counter()
    try:
        for header in _headers(checkpoint):
            for tensor in header.tensors.values():
                sizes[tensor.dtype] += tensor.data_offsets[1] - tensor.data_offsets[0]
    except Exception as error:  # the hub's errors, its HTTP client's and a parser's share no narrower class
        raise OSError(one_line(error)) from None
    return sizes
