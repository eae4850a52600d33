"""A transformers cache in a safetensors file. docs/format.md has the layout.

Each row's share of each layer is a saved sequence of one layer, so a file does not depend on how layers were spread
over devices.
"""

from __future__ import annotations

import json
import os
import zlib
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
from kvquant.hf.cache import QuantCache
from kvquant.hf.layers import HybridLayer, QuantLayer
from kvquant.hf.making import layer_devices, make_cache, unwrapped
from kvquant.hf.pool import DRAFT_ROLLBACK, BatchPool
from kvquant.model.rules import identity

CACHE = files.Kind("a transformers cache", "kvquant_transformers_version", ("1",), 1 << 20)
SEQUENCE_VERSION = "3"  # of the sequences in it
MAX_ABOUT_BYTES = 16 << 20
SAMPLED_WEIGHTS = 16


def _describe(model: Any) -> dict[str, Any]:
    """Its sizes, and a checksum of a few numbers of each weight, which tells a fine-tuned model from its base."""
    weights = {}
    for name, weight in model.named_parameters():
        plain = type(weight) is torch.nn.Parameter and not weight.is_meta and weight.is_contiguous()
        sample = weight.detach().view(-1)[:: max(1, weight.numel() // SAMPLED_WEIGHTS)] if plain else None
        weights[name] = None if sample is None else zlib.crc32(sample.float().cpu().numpy().tobytes())
    config = model.config.get_text_config(decoder=True)
    return {"config": identity(config) | {"dtype": str(model.dtype)}, "weights": weights}


def _check_model(theirs: dict[str, Any], ours: dict[str, Any], name: str) -> None:
    """Weights that either side has offloaded or packed are not compared."""
    for key, value in ours["config"].items():
        if theirs["config"].get(key, value) != value:
            raise ValueError(f"{name} must come from a model with {key} {value!r}, got {theirs['config'][key]!r}")
    for key, value in ours["weights"].items():
        other = theirs["weights"].get(key)
        if None not in (value, other) and value != other:
            raise ValueError(f"{name} must come from a model with these weights, got one whose {key} differs")


def _pack(value: Any, key: str, tensors: dict[str, Tensor]) -> Any:
    """The state that transformers keeps in a layer, as JSON that names its tensors."""
    if isinstance(value, Tensor):
        tensors[key] = value.detach().to("cpu", copy=True).contiguous()
        return {"tensor": key, "on_host": value.is_cpu and not value.dim()}
    if isinstance(value, dict):
        return {"items": [[name, _pack(x, f"{key}.{name}", tensors)] for name, x in value.items()]}
    if isinstance(value, list | tuple):
        return [_pack(x, f"{key}.{i}", tensors) for i, x in enumerate(value)]
    if isinstance(value, torch.dtype):
        return {"tensor": _pack(torch.zeros(1, dtype=value), key, tensors)["tensor"], "only": "dtype"}
    return {"only": "device"} if isinstance(value, torch.device) else value


def _unpack(value: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    if isinstance(value, list):
        return [_unpack(x, tensors, device) for x in value]
    if not isinstance(value, dict):
        return value
    if "items" in value:
        return {name: _unpack(x, tensors, device) for name, x in value["items"]}
    if "only" in value:
        return device if value["only"] == "device" else tensors[value["tensor"]].dtype
    return tensors[value["tensor"]].to("cpu" if value["on_host"] else device, copy=True)


def _owners(cache: QuantCache, pool: BatchPool) -> list[QuantLayer]:
    return [layer for layer in cache.readers.values() if layer.pool is pool and layer.kv_source is None]


def _one_layer(sequence: SavedSequence, i: int) -> SavedSequence:
    layout = {key: value[i : i + 1] if isinstance(value, list) else value for key, value in sequence.layout.items()}
    cuts = tuple(ReopenedPage(cut.length, cut.tokens[i : i + 1]) for cut in sequence.reopened)
    pages, recent = sequence.pages[i : i + 1], sequence.recent[i : i + 1]
    return replace(sequence, layout=layout | {"num_layers": 1}, pages=pages, recent=recent, reopened=cuts)


def _joined(layers: list[SavedSequence]) -> SavedSequence:
    lists = {key: [x.layout[key][0] for x in layers] for key in ("format", "window")}
    alike = zip(*(x.reopened for x in layers), strict=True)
    return replace(
        layers[0],
        layout=layers[0].layout | lists | {"num_layers": len(layers)},
        pages=[x.pages[0] for x in layers],
        recent=[x.recent[0] for x in layers],
        reopened=tuple(ReopenedPage(cuts[0].length, tuple(cut.tokens[0] for cut in cuts)) for cuts in alike),
    )


def save_cache(model: Any, cache: QuantCache, path: FilePath) -> None:
    """Write a cache that `model` has filled to a safetensors file, atomically. The cache stays usable.

    Raises:
        ValueError: If the cache is empty.
    """
    model = unwrapped(model)
    if not isinstance(cache, QuantCache):
        raise TypeError(f"cache must be what make_cache returned, got {type(cache).__name__}")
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
    states = {
        number: _pack(layer.state() if isinstance(layer, HybridLayer) else vars(layer), f"state.{number}", tensors)
        for number, layer in enumerate(cache.layers)
        if type(layer) is not QuantLayer
    }
    about = {
        "model": _describe(model),
        "formats": {number: layer.pool.formats[layer.index] for number, layer in cache.readers.items()},
        "drafts": any(pool.rollback == DRAFT_ROLLBACK for pool in cache.pools),
        "traceable": cache.traceable,
        "states": states,
    }
    files.write(tensors | {"about": saved.json_tensor(about)}, path, CACHE)


def _sequences(tensors: dict[str, Tensor]) -> dict[tuple[int, int], SavedSequence]:
    """By row and layer."""
    parts: dict[tuple[int, int], dict[str, Tensor]] = defaultdict(dict)
    for key in filter(lambda key: "/" in key, tensors):
        row, number, name = key.split("/")
        parts[int(row), int(number)][name] = tensors[key]
    return {place: saved.from_tensors(its_parts, SEQUENCE_VERSION) for place, its_parts in parts.items()}


def _restore_states(cache: QuantCache, states: dict[int, Any], positions: int) -> None:
    """Another release of transformers may have written them.

    Newer ones count a recurrent layer's positions, and keep an empty layer for each that reads another's keys.
    """
    for number, layer in enumerate(cache.layers):
        vars(layer).update(states.get(number, {}))
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear = torch.tensor(positions, device=getattr(layer, "device", None))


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
        theirs = {part: dict(about["model"][part]) for part in ("config", "weights")}
    _check_model(theirs, _describe(model), repr(os.fspath(path)))
    files.verify(tensors, path)
    count = checks.whole("num_hidden_layers", model.config.get_text_config(decoder=True).num_hidden_layers)
    devices = defaultdict(lambda: model.device, layer_devices(model.get_decoder()))
    with files.reporting_damage(path):
        formats = [about["formats"].get(str(number), "int8") for number in range(count)]
        sequences, real = _sequences(tensors), tensors["real"].numpy().astype(bool)
        states = {int(number): _unpack(x, tensors, devices[int(number)]) for number, x in about["states"].items()}
    cache = make_cache(model, formats, max_cache_len=max_cache_len, backend=backend)
    with cache.on_host():
        for pool in cache.pools:
            owners = _owners(cache, pool)
            if str(owners[0].number) not in about["formats"]:
                cache.unquantize(pool)
                continue
            with files.reporting_damage(path):
                rows = [_joined([sequences[row, layer.number] for layer in owners]) for row in range(len(real))]
                heads, _, _, head_dim = rows[0].recent[0].shape
            if about["drafts"]:
                pool.allow_drafts()
            paged = pool.allocate(
                real, rows[0].recent[0].new_empty(len(real), heads, 0, head_dim, device=devices[owners[0].number])
            )
            pool.rows, pool.real = [paged.restore(row) for row in rows], real
        with files.reporting_damage(path):
            _restore_states(cache, states, real.shape[1])
        cache.traceable = bool(about["traceable"])
        if (length := int(cache.get_seq_length())) != real.shape[1]:
            raise ValueError(
                f"{os.fspath(path)!r} must give transformers its {real.shape[1]} positions, got {length}:"
                " load it under the release of transformers that saved it"
            )
    return cache
