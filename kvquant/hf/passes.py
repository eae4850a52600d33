"""One forward pass over a cache, and what of it may run on the kernels.

A pass has a decode form, which `torch.compile` can capture whole. It is taken only if the last full pass showed that
the kernels serve every layer, so it builds no mask and checks nothing of the model. With static decoding it is only
tensor operations. Otherwise the host code runs inside opaque operations, which find the cache by a handle.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_compiling
from transformers.cache_utils import CacheLayerMixin

from kvquant.hf import attention, masks
from kvquant.hf.cache import CACHES, QuantCache
from kvquant.hf.layers import QuantLayer
from kvquant.hf.lazy import LazyTensor, source_of

# The arguments that leave a single new token's mask plainly causal.
PLAIN = {"past_key_values", "cache", "input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position"}
PLAIN |= {"use_cache", "logits_to_keep", "return_dict", "output_hidden_states", "token_type_ids", "mm_token_type_ids"}


def can_decode(cache: QuantCache, like: Tensor, kwargs: dict[str, Any]) -> bool:
    """Whether a pass that adds one position may take the decode form. `like` is its input."""
    mask = kwargs.get("attention_mask")
    if not cache.traceable or (mask is not None and not (isinstance(mask, Tensor) and mask.dim() == 2)):
        return False
    if any(name not in PLAIN and value is not None and value is not False for name, value in kwargs.items()):
        return False
    if not cache.on_device:
        return is_compiling()
    if any(x is not None and x.shape[0] != cache.shown.shape[0] for x in (like, mask)):
        return False
    if is_compiling() or (torch.cuda.is_available() and torch.cuda.is_current_stream_capturing()):
        return True
    return bool(cache.accepts(mask))  # if not, a full pass serves it or says what is wrong


def _begin(handle: Tensor, mask: Tensor | None, batch: int) -> Tensor:
    """Returns the positions that were cached before."""
    cache = CACHES[int(handle)]
    cache.begin_pass(compiled=True)
    past = cache.pools[0].real.shape[1]
    shown = None if mask is None else mask.bool().cpu().numpy()
    for pool in cache.pools:
        real, hides_tokens = masks.new_tokens(shown, pool.real, batch, 1)
        if obstacle := pool.obstacle(real, hides_tokens):
            raise ValueError(
                "attention_mask must show exactly the cached tokens and the new one in a compiled step, but"
                f" {obstacle}: call the model itself for this step"
            )
        pool.begin(real)
    return torch.tensor(past, device="cpu")


def _attend(handle: Tensor, number: int, q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    cache = CACHES[int(handle)]
    layer, named = cache.quantized[number], dict(zip(("scale", "softcap", "sinks"), options, strict=True))
    cache.host_calls += 1
    return layer.pool.attend(layer.index, q, k, v, named).to(q.device, q.dtype)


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
    ("keep(Tensor(a!) handle) -> ()", lambda handle: CACHES[int(handle)].keep_pass(), lambda handle: None),
):
    _name = _library.define(_schema, tags=[torch.Tag.cudagraph_unsafe])
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"kvquant_hf::{_name}", _fake, lib=_library)


class _NoGradient(torch.autograd.Function):
    """Without this, a backward pass would silently leave attention out."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, *inputs: Tensor) -> Tensor:
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("a kvquant cache is for inference: its attention has no gradient")


class ForwardPass:
    def __init__(self, cache: QuantCache, like: Any) -> None:
        """Given its input, `like`, it takes the decode form."""
        self._cache, self._like, self.decodes = cache, like, like is not None
        self._opaque = self.decodes and not cache.on_device
        self._new: dict[QuantLayer, tuple[Tensor, Tensor]] = {}  # keys and values that attention has not yet taken
        self._queries: dict[QuantLayer, Tensor] = {}  # of the layers whose keys others read
        self._updated: QuantLayer | None = None  # the layer whose keys the next attention call is about
        self._served, self._dense = 0, False

    def run(self, forward: Callable[[], Any], mask: Any) -> Any:
        """A pass that fails anywhere is undone."""
        cache, like = self._cache, self._like
        if self._opaque:
            self.position = torch.ops.kvquant_hf.begin(cache.handle, mask, like.shape[0]).to(like.device)
        elif self.decodes:
            self.position = cache.begin_static_pass(mask)
        else:
            cache.begin_pass()
        try:
            cache.current = self
            result = forward()
            if self._served < len(cache.quantized):
                raise NotImplementedError("kvquant cannot serve this model: some layers bypass the cache or attention")
        except BaseException:
            cache.undo_pass()
            raise
        cache.leave_pass()
        if not self.decodes:
            unquantized = [x for x in cache.stock if isinstance(x, CacheLayerMixin) and not isinstance(x, QuantLayer)]
            cache.traceable = not (unquantized or self._dense) and cache.observer is None
        if self._opaque:
            torch.ops.kvquant_hf.keep(cache.handle)
        else:
            cache.keep_pass()
        return result

    def update(self, layer: QuantLayer | None, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Hold a layer's new keys and values. What it returns stands for all of that layer's."""
        self._updated, (batch, heads, tokens, head_dim) = layer, k.shape
        if layer is None:  # it is not quantized
            return k, v
        if layer.added:
            raise NotImplementedError("kvquant cannot serve a model that updates a layer twice in one forward pass")
        layer.added = tokens
        if self.decodes:
            return k, v
        if layer.pool.rows and batch != len(layer.pool.rows):
            raise ValueError(
                f"the batch must have the cache's {len(layer.pool.rows)} rows, got {batch}: use a new cache"
            )
        self._new[layer], shape = (k, v), (batch, heads, layer.get_mask_sizes(tokens)[0], head_dim)
        both: list[Tensor] = []

        def dense(which: int) -> Tensor:
            if not both:  # reading a page gives keys and values together
                if layer not in self._new:
                    raise NotImplementedError("kvquant cannot serve a model that uses keys again after their attention")
                both.extend(layer.dense(self._new[layer]))
            return both[which]

        return (
            LazyTensor((layer, 0), lambda: dense(0), shape, k.dtype, k.device),
            LazyTensor((layer, 1), lambda: dense(1), shape, v.dtype, v.device),
        )

    def attend(self, call: attention.Call) -> Any:
        """What an attention function returns. A module that makes no update reads another layer's keys."""
        cache, q = self._cache, call.q
        layer, self._updated = cache.sharing.get(getattr(call.module, "layer_idx", -1), self._updated), None
        if layer is None or not (self.decodes or layer.kv_source in self._new):
            return attention.dense(call)
        self._served += 1
        if self.decodes:
            return self._on_kernels(layer, call, q, call.k, call.v), None
        pool, new = layer.pool, self._new[layer.kv_source]
        if pool.new is None:
            real, hides_tokens = masks.new_tokens_of(call.mask, pool.real, len(q), layer.kv_source.added)
            pool.begin(real, new[1], hides_tokens)
        queries = self._all_queries(layer, q)
        if obstacle := self._obstacle(layer, call):
            cache.warn(f"{obstacle}, so such calls dequantize the cache for the model's own attention, which is slow")
            meets_stored_keys = source_of(call.k) == (layer.kv_source, 0)
            result = attention.dense(call)
            pool.store(layer.index, queries if meets_stored_keys else None, *new)
            cache.dense_calls, self._dense = cache.dense_calls + 1, True
        else:
            result, cache.host_calls = (self._on_kernels(layer, call, queries, *new), None), cache.host_calls + 1
        if layer.kv_source.last_reader == layer.number:
            del self._new[layer.kv_source], self._queries[layer.kv_source]
        if cache.observer is not None and layer.reads_from is None:
            return cache.observer.attended(call, result[0]), *result[1:]
        return result

    def _all_queries(self, layer: QuantLayer, q: Tensor) -> Tensor:
        """A layer that reads another's keys may have queries for only the last tokens, but a step needs them all.

        That other layer's fill the gap, so that its pages are still rounded for real queries.
        """
        whole = self._queries.setdefault(layer.kv_source, q)
        missing = whole.shape[2] - q.shape[2]
        return torch.cat([whole[:, :, :missing].to(q), q], 2) if missing else q

    def _obstacle(self, layer: QuantLayer, call: attention.Call) -> str | None:
        """Why the kernels would not give this call's right result."""
        pool, description = layer.pool, source_of(call.mask)
        if source_of(call.k) != (layer.kv_source, 0) or source_of(call.v) != (layer.kv_source, 1):
            return "the model changes its keys or values after caching them"
        if not isinstance(description, masks.Mask) or not description.is_causal(pool.window, pool.aligned):
            return "the attention mask is not plainly causal"
        return (pool.new and pool.new.obstacle) or attention.foreign_option(call)

    def _on_kernels(self, layer: QuantLayer, call: attention.Call, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        options = attention.kernel_options(call.kwargs)
        if self._opaque:
            given = [x.detach() if isinstance(x, Tensor) else x for x in (q, k, v, *options.values())]
            out = torch.ops.kvquant_hf.attend(self._cache.handle, layer.number, *given)
        else:
            out = layer.pool.attend(layer.index, q, k, v, options)
        if layer.reads_from is not None:
            out = out[:, -call.q.shape[2] :].to(call.q.device)
        if not is_compiling() and (q.requires_grad or k.requires_grad or v.requires_grad):
            return _NoGradient.apply(out, q, k, v)
        return out
