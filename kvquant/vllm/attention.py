"""One attention layer inside vLLM."""

from __future__ import annotations

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backend import AttentionImpl
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from kvquant.format import cards
from kvquant.kernels import backends
from kvquant.kernels.calls import Inputs
from kvquant.kernels.chunks import HELD_QUERIES
from kvquant.ops.scratch import Scratch, fixed_scratch
from kvquant.vllm import blocks, refusals
from kvquant.vllm.groups import RING_SUFFIX, BlockGroup
from kvquant.vllm.metadata import Metadata

_scratches: WeakValueDictionary[Any, Scratch] = WeakValueDictionary()
logger = init_logger("vllm.kvquant")


class Attention(AttentionImpl):
    layer: Any  # vLLM's own module, which holds this object
    name: str
    format: str
    kv_source: Attention  # the layer whose keys it reads
    ring: blocks.Ring

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
        **unknown: Any,
    ) -> None:
        self.num_heads, self.head_size, self.scale, self.num_kv_heads = num_heads, head_size, scale, num_kv_heads
        self.kv_cache_dtype, self.window, self.attention_chunk = kv_cache_dtype, sliding_window, None
        slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.options: dict[str, Any] = {
            "scale": scale,
            "softcap": logits_soft_cap or None,
            "sinks": sinks,
            "alibi_slopes": slopes,
        }
        self.awaits_hook = True
        self._profiled = False  # whether vLLM's first pass has called it
        self._scratch: Scratch | None = None
        self._config, self._unknown = get_current_vllm_config(), unknown
        self._layers = self._config.compilation_config.static_forward_context

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """The first moment at which the layer exists, and the last at which one can be added."""
        if not self.awaits_hook:  # the weights were loaded again
            return
        layer = self.layer = next(x for x in self._layers.values() if getattr(x, "impl", None) is self)
        self.name, self._dtype, self.awaits_hook = layer.layer_name, act_dtype, False
        # vLLM would cut each request into one for each chunk of positions, but the kernels have that mask.
        backend = AttentionBackendEnum[layer.attn_backend.get_name()].get_class()
        layer.attn_backend = backend.exact(act_dtype) if self._is_skipped() else backend
        self.format, self.attention_chunk = layer.attn_backend.format, getattr(layer, "attention_chunk_size", None)
        refusals.check(self._config, layer, self._unknown)
        self.kv_source = self._layers[layer.kv_sharing_target_layer_name or self.name].impl
        if self.kv_source is not self:
            return
        ring = blocks.Ring(self.num_kv_heads, self.head_size, act_dtype)
        self.ring = self._layers[self.name + RING_SUFFIX] = ring
        stock = layer.get_kv_cache_config

        def get_kv_cache_config(config: Any) -> Any:  # a back end has no other way to choose its blocks' manager
            for other in self._ours():  # only now are the drafter's layers marked
                if other.kv_source is self:
                    refusals.check(config, other.layer, {})
            refusals.check_others(config, Attention)
            return blocks.with_our_manager(stock(config))

        layer.get_kv_cache_config = get_kv_cache_config
        logger.info_once("kvquant stores the KV cache as %s", self.format)

    def _ours(self) -> list[Attention]:
        return [x.impl for x in self._layers.values() if isinstance(getattr(x, "impl", None), Attention)]

    def _is_skipped(self) -> bool:
        """By --kv-cache-dtype-skip-layers."""
        skipped = self._config.cache_config.kv_cache_dtype_skip_layers
        by_window = self.window is not None and "sliding_window" in skipped
        return bool(skipped) and (by_window or str(extract_layer_index(self.name)) in skipped)

    def scratch(self, device: torch.device) -> Scratch:
        """Layers of one size share it."""
        if self._scratch is None:
            steps, card = self._config.scheduler_config, backends.load(backends.choose(None, device)).card_of(device)
            scratch = fixed_scratch(
                torch.empty(0, self.num_kv_heads, self.head_size, dtype=self._dtype, device=device),
                cards.decode_workers(self.num_kv_heads, card),
                steps.max_num_seqs,
                steps.max_num_batched_tokens,
                self._config.model_config.max_model_len,
            )
            key = device, scratch.floats(self.num_heads), self.layer.is_draft_layer
            self._scratch = _scratches.setdefault(key, scratch)
            self._scratch.reserve(self.num_heads)
        return self._scratch

    def _group_key(self, steps: dict[str, Any]) -> Any:
        """Equal for the layers that each step calls together. Of drafters, only a whole model is known to run all."""
        source = self.kv_source
        forward_pass: Any = self.layer.is_draft_layer, source._profiled
        if self.layer.is_draft_layer and self._config.speculative_config.method != "draft_model":
            forward_pass = source.name
        shape = source.num_kv_heads, source.head_size, source.format
        return forward_pass, steps[source.name].table.data_ptr(), source.window, source.attention_chunk, shape

    def _group(self, steps: dict[str, Any]) -> BlockGroup:
        groups = steps[self.name].builder.groups
        if self.name not in groups:
            members = [x for x in self._ours() if x.name in steps and x._group_key(steps) == self._group_key(steps)]
            group = BlockGroup(members, steps)
            for member in members:
                steps[member.name].builder.groups[member.name] = group
        return groups[self.name]

    def _profile(self, query: Tensor) -> None:
        """vLLM is measuring memory, and has no pool yet."""
        refusals.check_hooked(self._config, list(self._layers))
        called = vars(get_forward_context()).setdefault("kvquant_called", set())
        if self in called and not self.layer.is_draft_layer:
            raise ValueError(f"kvquant cannot serve {refusals.TWICE}")
        called.add(self)
        self._profiled = True
        self.scratch(query.device)
        _hold_as_a_later_chunk(query)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor | None,
        value: Tensor | None,
        kv_cache: Tensor,
        attn_metadata: Metadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if attn_metadata is None:
            self._profile(query)
            return output.zero_()
        steps = get_forward_context().attn_metadata
        group = self._group(steps)
        if attn_metadata.known is not None and not group.group.waiting:
            _hold_as_a_later_chunk(query)
        inputs = Inputs(query, key, value) if self.kv_source is self else Inputs(query, None, None)
        group.attend(self, inputs, output, steps)
        return output


def _hold_as_a_later_chunk(query: Tensor) -> list[Tensor]:
    """vLLM sizes its pool by the peak of a pass without attention, or of first prompts, which both need less."""
    return [query.new_empty(query.shape) for _ in range(HELD_QUERIES)]
