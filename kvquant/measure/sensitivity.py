"""How much of the KL each layer adds in each format, from one backward pass instead of a run for each layer.

To second order, an error d in a layer's attention adds (g . d)^2 / 2 to the KL, where g is the gradient of the
log-probability of tokens that are sampled from the model itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvquant.cache.paged import PagedQuantCache
from kvquant.format import checks
from kvquant.hf import attention, make_cache
from kvquant.hf.layers import QuantLayer
from kvquant.hf.pool import BatchPool
from kvquant.measure.models import logits_of
from kvquant.measure.quality import step_edges


class Cost(NamedTuple):
    """Of one format in one layer."""

    kl: float
    page_bytes: int
    page_elements: int


class _Traffic(NamedTuple):
    """One layer's attention over one window, as [tokens, heads, head_dim]."""

    inputs: tuple[Tensor, ...]
    options: dict[str, Any]
    out: Tensor
    nudge: Tensor  # zeros that were added to the output, in order to get its gradient


class _Recorder:
    """Has the model go on with its own attention, which has a gradient."""

    def __init__(self) -> None:
        self.layers: dict[int, _Traffic] = {}

    def updated(self, k: Tensor, v: Tensor, layer_idx: int) -> None:
        self._layer, self._both = layer_idx, (k, v)

    def attended(self, call: attention.Call, out: Tensor) -> Tensor:
        q, (k, v) = call.q, self._both
        exact: Tensor = attention.dense(call._replace(k=k, v=v, eager=False))[0]
        inputs = tuple(x[0].detach().transpose(0, 1).to(v.dtype) for x in (q, k, v))
        nudge = torch.zeros_like(exact[0], requires_grad=True)
        self.layers[self._layer] = _Traffic(inputs, attention.kernel_options(call.kwargs), exact[0].detach(), nudge)
        return exact + nudge


def _added_kl(
    traffic: _Traffic, gradient: Tensor, formats: Sequence[str], pool: BatchPool, first: int, backend: str | None
) -> Tensor:
    """For each format, summed over the positions from `first` on. The real cache decodes as it does when scoring."""
    tokens, heads, head_dim = traffic.inputs[1].shape
    where: dict[str, Any] = {"dtype": traffic.inputs[1].dtype, "device": gradient.device, "backend": backend}
    where["attention_chunk" if pool.aligned else "window"] = pool.window
    cache = PagedQuantCache(len(formats), heads, head_dim, list(formats), max_tokens=tokens, **where)
    seq, total = cache.add_sequence(), gradient.new_zeros(len(formats), dtype=torch.float32)
    for start, end in pairwise(step_edges(first, tokens, False)):
        cache.begin_step({seq: end - start})
        q, k, v = (x[start:end] for x in traffic.inputs)
        for i, layer in enumerate(cache.layers):
            if start == 0:
                layer.store(k, v, q=q)
            else:
                error = layer(q, k, v, **traffic.options).float() - traffic.out[start:end]
                total[i] += (error * gradient[start:end]).sum(-1).square().sum() / 2
    return total


def layer_costs(
    model: Any,
    windows: Tensor,
    formats: Sequence[str],
    first: int,
    backend: str | None = None,
    advance: Callable[[float], object] = lambda share: None,
) -> dict[int, dict[str, Cost]]:
    """For each layer that can be quantized and each format, over the positions of `windows` from `first` on."""
    generator, scored = torch.Generator(model.device).manual_seed(0), windows[:, first:].numel()
    totals: dict[int, Any] = {}
    for window in windows.to(model.device):
        cache, recorder = make_cache(model, backend=backend), _Recorder()
        cache.observer = recorder
        with torch.enable_grad():
            log_p = logits_of(model, window[None], cache, len(window) - first)[0].float().log_softmax(-1)
            sampled = torch.multinomial(log_p.detach().exp(), 1, generator=generator)
            gradients = torch.autograd.grad(log_p.gather(1, sampled).sum(), [x.nudge for x in recorder.layers.values()])
        for (index, traffic), gradient in zip(recorder.layers.items(), gradients, strict=True):
            layer = cache.layers[index]
            assert isinstance(layer, QuantLayer)
            added = _added_kl(traffic, gradient, formats, layer.pool, first, backend)
            totals[index] = totals.get(index, 0) + added / scored
            advance(1 / (len(windows) * len(gradients)))

    def cost(index: int, name: str, kl: float) -> Cost:
        _, heads, head_dim = recorder.layers[index].inputs[1].shape
        record = checks.parse_record(head_dim, name)
        return Cost(kl, heads * record.size, heads * record.elements)

    return {
        index: {name: cost(index, name, kl) for name, kl in zip(formats, added.tolist(), strict=True)}
        for index, added in totals.items()
    }
