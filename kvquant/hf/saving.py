"""A transformers cache in a safetensors file. docs/format.md has the layout.

Each row's share of each layer is a saved sequence of one layer, so a file does not depend on how layers were spread
over devices.
"""

from __future__ import annotations

import json
import os
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvquant.cache import files, saved
from kvquant.cache.files import FilePath
from kvquant.cache.saved import SavedSequence
from kvquant.cache.sequences import ReopenedPage
from kvquant.format import checks
from kvquant.hf import states, wrappers
from kvquant.hf.cache import QuantCache
from kvquant.hf.layers import QuantLayer
from kvquant.hf.making import layer_devices, make_cache, unwrapped
from kvquant.hf.pool import DRAFT_ROLLBACK, BatchPool
from kvquant.model import identity

CACHE = files.Kind("a transformers cache", "kvquant_transformers_version", ("1", "2"), 100 << 20)
SEQUENCE_VERSION = "3"  # of the sequences in it, which have no salt and no names
MAX_ABOUT_BYTES = 16 << 20


def _describe(model: Any) -> dict[str, Any]:
    config = identity.of_config(model.config.get_text_config(decoder=True)) | {"dtype": str(model.dtype)}
    return {"config": config} | identity.of_weights(model)


def _owners(cache: QuantCache, pool: BatchPool) -> list[QuantLayer]:
    return [layer for layer in cache.quantized.values() if layer.pool is pool and layer.reads_from is None]


def _one_layer(sequence: SavedSequence, i: int) -> SavedSequence:
    layout = {key: value[i : i + 1] if isinstance(value, list) else value for key, value in sequence.layout.items()}
    reopened = tuple(ReopenedPage(page.length, page.tokens[i : i + 1]) for page in sequence.reopened)
    pages, recent = sequence.pages[i : i + 1], sequence.recent[i : i + 1]
    return replace(sequence, layout=layout | {"num_layers": 1}, pages=pages, recent=recent, reopened=reopened)


def _joined(layers: list[SavedSequence]) -> SavedSequence:
    lists = {key: [x.layout[key][0] for x in layers] for key in ("format", "window")}
    alike = zip(*(x.reopened for x in layers), strict=True)
    return replace(
        layers[0],
        layout=layers[0].layout | lists | {"num_layers": len(layers)},
        pages=[x.pages[0] for x in layers],
        recent=[x.recent[0] for x in layers],
        reopened=tuple(ReopenedPage(pages[0].length, tuple(x.tokens[0] for x in pages)) for pages in alike),
    )


def save_cache(model: Any, cache: QuantCache, path: FilePath) -> None:
    """Write a cache that `model` has filled to a safetensors file, atomically. The cache stays usable.

    Raises:
        ValueError: If the cache is empty, or another model's.
    """
    model = unwrapped(model)
    if not isinstance(cache, QuantCache):
        raise TypeError(f"cache must be what make_cache returned, got {type(cache).__name__}")
    if not wrappers.is_for(cache, model):
        raise ValueError("cache must be what make_cache returned for this model, got another model's")
    with cache.on_host():
        cache.require_sound()
        if not cache.pools or not cache.pools[0].rows:
            raise ValueError("cache must hold a prompt in its quantized layers, got an empty one")
        tensors = {"real": torch.from_numpy(cache.pools[0].real.copy())}
        for pool in cache.pools:
            for row, seq in enumerate(pool.rows):
                sequence = pool.paged.export(seq)
                for i, layer in enumerate(_owners(cache, pool)):
                    parts = saved.to_tensors(_one_layer(sequence, i))
                    tensors |= {f"{row}/{layer.number}/{name}": x for name, x in parts.items()}
    for number, layer in enumerate(cache.layers):
        tensors |= {f"state.{number}.{name}": x for name, x in states.export(layer).items()}
    tensors |= {f"model.{name}": x.to("cpu", copy=True) for name, x in cache.model_state.items() if x is not None}
    about = {
        "model": _describe(model),
        "formats": {number: layer.pool.formats[layer.index] for number, layer in cache.quantized.items()},
        "drafts": any(pool.rollback == DRAFT_ROLLBACK for pool in cache.pools),
        "traceable": cache.traceable,
        "model_state": list(cache.model_state),
    }
    files.write(tensors | {"about": saved.bytes_tensor(json.dumps(about).encode())}, path, CACHE)


def _sequences(tensors: dict[str, Tensor]) -> dict[tuple[int, int], SavedSequence]:
    """By row and layer."""
    parts: dict[tuple[int, int], dict[str, Tensor]] = defaultdict(dict)
    for key in filter(lambda key: "/" in key, tensors):
        row, number, name = key.split("/")
        parts[int(row), int(number)][name] = tensors[key]
    return {place: saved.from_tensors(its_parts, SEQUENCE_VERSION) for place, its_parts in parts.items()}


def _restore_states(cache: QuantCache, about: Any, tensors: dict[str, Tensor], devices: Any, positions: int) -> None:
    """Another release of transformers may have written them. Newer ones count a recurrent layer's positions."""
    fields = [key for key in tensors if key.startswith("state.")]
    for index, layer in enumerate(cache.layers):
        if "states" in about:
            vars(layer).update(states.from_version_1(about["states"].get(str(index), []), tensors, devices[index]))
        elif keys := [key for key in fields if key.startswith(f"state.{index}.")]:
            own = {key.split(".", 2)[2]: tensors[key].to(devices[index], copy=True) for key in keys}
            states.restore(layer, own, positions)
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear = torch.tensor(positions, device=getattr(layer, "device", None))
    for name in about.get("model_state", ()):
        cache.model_state[name] = tensors[f"model.{name}"].clone() if f"model.{name}" in tensors else None


def load_cache(
    model: Any, path: FilePath, *, max_cache_len: int | None = None, backend: str | None = None
) -> QuantCache:
    """The cache that `save_cache` wrote, on the model's devices. The other arguments are those of `make_cache`.

    Raises:
        ValueError: If the file is damaged, comes from another model, or is longer than `max_cache_len`.
    """
    model = unwrapped(model)
    tensors, _ = files.read(path, CACHE)
    with files.reporting_damage(path):
        about = json.loads(tensors["about"][:MAX_ABOUT_BYTES].numpy().tobytes())
        theirs = about["model"] | {part: dict(about["model"][part]) for part in ("config", "weights")}
    ours, name = _describe(model), repr(os.fspath(path))
    identity.check_config(theirs["config"], ours["config"], name)
    identity.check_weights(theirs, ours, name)
    files.verify(tensors, path)
    count = checks.whole("num_hidden_layers", model.config.get_text_config(decoder=True).num_hidden_layers)
    devices = defaultdict(lambda: model.device, layer_devices(model.get_decoder()))
    with files.reporting_damage(path):
        formats = [about["formats"].get(str(number), "int8") for number in range(count)]
        sequences, real = _sequences(tensors), tensors["real"].numpy().astype(bool)
    cache = make_cache(model, formats, max_cache_len=max_cache_len, backend=backend)
    with cache.on_host():
        for pool in cache.pools:
            owners = _owners(cache, pool)
            if str(first := owners[0].number) not in about["formats"]:
                cache.unquantize(pool)
                continue
            with files.reporting_damage(path):
                rows = [_joined([sequences[row, layer.number] for layer in owners]) for row in range(len(real))]
                heads, _, _, head_dim = rows[0].recent[0].shape
            if about["drafts"]:
                pool.allow_drafts()
            pool.allocate(real, rows[0].recent[0].new_empty(len(real), heads, 0, head_dim, device=devices[first]))
            pool.rows, pool.real = [pool.paged.restore(row) for row in rows], real
        with files.reporting_damage(path):
            _restore_states(cache, about, tensors, devices, real.shape[1])
        cache.traceable = bool(about["traceable"])
        if (length := int(cache.get_seq_length())) != real.shape[1]:
            raise ValueError(
                f"{name} must give transformers its {real.shape[1]} positions, got {length}:"
                " load it under the release of transformers that saved it"
            )
    return cache
