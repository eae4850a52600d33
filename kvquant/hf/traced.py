"""A decode step that `torch.compile` can capture whole.

It is taken only if the last plain pass showed that the kernels serve every layer. So it builds no mask, and checks
nothing of the model.

With a bound on the cache's size, the step is only tensor operations. Without one, the cache must be able to grow, so
its host code runs inside opaque operations, which find it by a handle.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from kvquant.hf.bounded import OnDevice
from kvquant.hf.layers import QuantLayer

if TYPE_CHECKING:
    from kvquant.hf.cache import QuantCache

_caches: WeakValueDictionary[int, QuantCache] = WeakValueDictionary()


def handle_for(cache: QuantCache) -> Tensor:
    _caches[id(cache)] = cache
    with torch.inference_mode(False):
        return torch.tensor([id(cache)], device="cpu")


def _begin(handle: Tensor, mask: Tensor | None, batch: int) -> Tensor:
    """Returns the positions that were cached before."""
    cache = _caches[int(handle)]
    cache.begin_pass(compiled=True)
    stored = cache.pools[0].real
    real = np.ones((batch, stored.shape[1] + 1), bool) if mask is None else mask.bool().cpu().numpy()
    if real.shape[1] <= stored.shape[1] or not np.array_equal(real[:, : stored.shape[1]], stored):
        raise ValueError(
            f"attention_mask must show exactly the cached tokens of its {len(stored)} rows in a compiled step, and"
            f" cover the new one, got another of shape {list(real.shape)}: call the model itself for this step"
        )
    for pool in cache.pools:
        pool.begin(real[:, stored.shape[1], None])
    return torch.tensor(stored.shape[1], device="cpu")


def _attend(handle: Tensor, number: int, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    cache = _caches[int(handle)]
    layer, named = cache.readers[number], dict(zip(("scale", "softcap", "sinks"), options, strict=True))
    cache.host_calls += 1
    return layer.pool.attend(layer.index, q, k, v, named).to(q.device, q.dtype)


def _keep(handle: Tensor) -> None:
    _caches[int(handle)].keep_pass()


# Each declares that it changes the handle, which keeps them in order. None may be captured in a CUDA graph.
_library = torch.library.Library("kvquant_hf", "DEF")
for _schema, _function, _fake in (
    ("begin(Tensor(a!) handle, Tensor? mask, SymInt batch) -> Tensor", _begin, lambda handle, *_: handle.new_empty(())),
    (
        "attend(Tensor(a!) handle, int number, Tensor q, Tensor k, Tensor v, float? scale, float? softcap,"
        " Tensor? sinks) -> Tensor",
        _attend,
        lambda handle, number, q, *_: q.new_empty(q.transpose(1, 2).shape),
    ),
    ("keep(Tensor(a!) handle) -> ()", _keep, lambda handle: None),
):
    _name = _library.define(_schema, tags=[torch.Tag.cudagraph_unsafe])
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kvquant_hf::{_name}", _fake, lib=_library)


class TracedPass:
    def __init__(self, handle: Tensor, on_device: OnDevice | None, mask: Tensor | None, like: Tensor) -> None:
        """`like` is the step's input."""
        self._handle, self._on_device = handle, on_device
        self.updated: QuantLayer | None = None
        self._seen: set[int] = set()
        self.served = 0
        if on_device is None:
            self._position = torch.ops.kvquant_hf.begin(handle, mask, like.shape[0]).to(like.device)
        else:
            self._position = on_device.begin(mask)

    def positions(self, number: int) -> Tensor:
        return self._position + 1 if number in self._seen else self._position

    def update(self, layer: QuantLayer, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        self.updated = layer
        self._seen.add(layer.number)
        return k, v

    def attend(self, layer: QuantLayer | None, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        assert layer is not None, "the last plain pass was served in every layer"
        self.served += 1
        if self._on_device is not None:
            return self._on_device.attend(layer, q, k, v, options)
        tensors = q.detach(), k.detach(), v.detach()
        sinks = None if options["sinks"] is None else options["sinks"].detach()
        return torch.ops.kvquant_hf.attend(
            self._handle, layer.number, *tensors, options["scale"], options["softcap"], sinks
        )

    def keep(self) -> None:
        if self._on_device is None:
            torch.ops.kvquant_hf.keep(self._handle)
        else:
            self._on_device.finish()
