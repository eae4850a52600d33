"""A worker extension. It keeps each layer dense, by vLLM's own slot mapping, and compares every output with that."""

from collections import Counter
from contextlib import ExitStack
from unittest import mock

import torch
from harness import attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from vllm.forward_context import get_forward_context
from vllm.v1.worker import utils

from kvquant.kernels import backends
from kvquant.kernels.triton import compiled
from kvquant.vllm import attention as layers
from kvquant.vllm.attention import Attention
from kvquant.vllm.groups import RING_SUFFIX
from kvquant.vllm.metadata import MetadataBuilder

seen, errors, dense, ends_before = Counter(), [], {}, {}
watching = False
real_forward, real_build, real_run = Attention.forward, MetadataBuilder.build, compiled.run
real_allocate = utils._allocate_kv_cache_buffer


class Dispatched(TorchDispatchMode):
    """Notes operations whose result the host waits for, and the largest tensor that any makes."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if watching:
            seen["operations"] += 1
            seen["host reads"] += bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags})
            if isinstance(result, torch.Tensor) and not func.is_view and not func._schema.is_mutable:
                seen["largest allocation"] = max(seen["largest allocation"], result.nbytes)
        return result


class Called(TorchFunctionMode):
    """The ways to read a tensor that the dispatcher does not see."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        seen["host reads"] += watching and func.__name__ in ("tolist", "numpy", "cpu", "__array__", "item")
        return func(*args, **(kwargs or {}))


def run_unwatched(*args):
    """The interpreter reads its kernel's tensors."""
    global watching
    before, watching = watching, False
    seen["launches"] += 1
    real_run(*args)
    watching = before


def watched_forward(self, layer, *args, **kwargs):
    global watching
    with ExitStack() as modes:
        if backends._DEFAULTS["cpu"] == "triton" and layer.layer_name in args[4].builder.groups:
            modes.enter_context(Dispatched()), modes.enter_context(Called())
            watching = True
        real_forward(self, layer, *args, **kwargs)
        watching = False


def build(self, common_prefix_len, common, **kwargs):
    seen["wrong host lengths"] += int((common.seq_lens != common.seq_lens_cpu_upper_bound).sum())
    return real_build(self, common_prefix_len, common, **kwargs)


def compare(self, q, output, step, tokens_in_block, request):
    rows, end = slice(*step.starts[request : request + 2].tolist()), int(step.ends[request])
    position, window = torch.arange(end), self.kv_source.window or self.kv_source.attention_chunk
    slots = step.table[request, position // tokens_in_block].long() * tokens_in_block + position % tokens_in_block
    k, v = dense[self.kv_source][slots].unbind(1)
    aligned = end - len(q[rows]) if self.kv_source.attention_chunk else None
    want, _, _ = attention(q[rows], k, v, window=window, aligned=aligned, **self.options)
    error = (output[rows] - want).flatten(1).norm(dim=1) / want.flatten(1).norm(dim=1)
    errors.append(float(error.nan_to_num(9, 9).max()))


def forward(self, layer, q, k, v, kv_cache, step, output, **kwargs):
    if step is None:
        return real_forward(self, layer, q, k, v, kv_cache, step, output, **kwargs)
    context = get_forward_context()
    blocks = context.attn_metadata[self.kv_source.layer.layer_name + RING_SUFFIX].table[:, 0].tolist()
    requests = [i for i, count in enumerate(step.starts.diff().tolist()) if count and blocks[i]]
    if self.kv_source is self:
        mirror = dense.setdefault(self, k.new_zeros(len(kv_cache) * kv_cache.shape[2], 2, *k.shape[1:]))
        slots = context.slot_mapping[layer.layer_name]
        mirror[slots[slots >= 0]] = torch.stack([k, v], 1)[: len(slots)][slots >= 0]
    watched_forward(self, layer, q, k, v, kv_cache, step, output.fill_(torch.nan), **kwargs)
    for request in requests:
        compare(self, q, output, step, kv_cache.shape[2], request)
        end = int(step.ends[request])
        length = end - int(step.starts.diff()[request])
        before, ends_before[self, blocks[request]] = ends_before.get((self, blocks[request]), 0), end
        seen["rollbacks into a full page"] += 0 < before - length < 32 and length // 64 < before // 64
    options = self.options | {
        "window": self.window,
        "chunk": self.attention_chunk,
        "kv_source": self.kv_source is not self or None,
    }
    seen.update(name for name, value in options.items() if value is not None)
    seen[f"{self.name} as {self.kv_source.format}"] += 1
    group = step.builder.groups[layer.layer_name]
    seen["rings that lie apart under one plan"] += group.layers[self].kv_source.storage.rings is not None
    seen["pages in a block"] = kv_cache.shape[2] // 64
    return output


def allocate(*args):
    """A recycled block may hold anything. All ones is NaN in every dtype."""
    return real_allocate(*args).fill_(-1)


Attention.forward, MetadataBuilder.build, compiled.run = forward, build, run_unwatched
utils._allocate_kv_cache_buffer = allocate


class Mirror:
    def use_triton(self):
        mock.patch.dict(backends._DEFAULTS, cpu="triton").start()

    def profile_memory(self):
        """A GPU's worker does this before it makes its pool. Returns the rows that each layer has held memory for."""
        with mock.patch.object(layers, "_hold_as_a_later_chunk", wraps=layers._hold_as_a_later_chunk) as hold:
            self.model_runner._dummy_run(self.model_runner.max_num_tokens, skip_attn=True, is_profile=True)
        return [len(call.args[0]) for call in hold.call_args_list]

    def findings(self):
        """Since the last call."""
        found = dict(seen, worst=max(errors, default=None), compared=len(errors))
        seen.clear(), errors.clear()
        return found
