"""One attention layer inside vLLM."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm.v1.attention.backend import AttentionImpl
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from kvquant import ops
from kvquant.vllm import blocks, refusals, rings
from kvquant.vllm.crews import Crew
from kvquant.vllm.metadata import Metadata

logger = init_logger("vllm.kvquant")


class Attention(AttentionImpl):
    layer: Any  # vLLM's own module, which holds this object
    format: str
    owner: Attention  # the layer whose keys it reads
    ring: rings.Ring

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
        self.readers = [self]  # of its keys, in order
        self.lent: tuple[Tensor, Tensor] | None = None  # the step's k and v, while later layers have yet to read them
        self._config, self._unknown = get_current_vllm_config(), unknown
        self._layers = self._config.compilation_config.static_forward_context

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """The first moment at which the layer exists, and the last at which one can be added."""
        if hasattr(self, "layer"):  # the weights were loaded again
            return
        layer = self.layer = next(x for x in self._layers.values() if getattr(x, "impl", None) is self)
        # vLLM would cut each request into one for each chunk of positions, but the kernels have that mask.
        layer.attn_backend = AttentionBackendEnum[layer.attn_backend.get_name()].get_class()
        self.format, self.attention_chunk = layer.attn_backend.format, getattr(layer, "attention_chunk_size", None)
        refusals.check(self._config, layer, self._unknown)
        self.owner = self
        if lender := layer.kv_sharing_target_layer_name:
            self.owner = self._layers[lender].impl
            self.owner.readers.append(self)
            return
        self.ring = self._layers[layer.layer_name + rings.SUFFIX] = rings.Ring(
            self.num_kv_heads, self.head_size, act_dtype
        )
        stock = layer.get_kv_cache_config

        def get_kv_cache_config(config: Any) -> Any:  # a back end has no other way to choose its blocks' manager
            for reader in self.readers:  # only now are the drafter's layers marked
                refusals.check(config, reader.layer, {})
            refusals.check_others(config, Attention)
            return blocks.with_our_manager(stock(config))

        layer.get_kv_cache_config = get_kv_cache_config
        logger.info_once("kvquant stores the KV cache as %s", self.format)

    def _crew_key(self, steps: dict[str, Any]) -> Any:
        """Equal for the layers that can share a plan. Only a whole draft model is known to run all its layers."""
        owner, name = self.owner, self.owner.layer.layer_name
        forward_pass: Any = self.layer.is_draft_layer
        if forward_pass and self._config.speculative_config.method != "draft_model":
            forward_pass = name
        table = steps[name].table.data_ptr()
        return forward_pass, table, owner.window, owner.attention_chunk, owner.num_kv_heads, owner.head_size

    def _crew(self, steps: dict[str, Any]) -> Crew:
        crew: Crew | None = steps[self.layer.layer_name].builder.crews.get(self.layer.layer_name)
        if crew is None:
            ours = [
                x.impl
                for name, x in self._layers.items()
                if name in steps and isinstance(getattr(x, "impl", None), Attention)
            ]
            members = [x for x in ours if x._crew_key(steps) == self._crew_key(steps)]
            crew = Crew(members, steps)
            for member in members:
                steps[member.layer.layer_name].builder.crews[member.layer.layer_name] = crew
        return crew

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
        if attn_metadata is None:  # vLLM is measuring memory, and has no pool yet
            return output.zero_()
        steps, owner = get_forward_context().attn_metadata, self.owner
        crew = self._crew(steps)
        if self is crew.first:
            crew.begin(attn_metadata, steps)
        lends = self is not owner.readers[-1]
        if owner is not self:
            assert owner.lent is not None
            key, value = owner.lent
            owner.lent = owner.lent if lends else None
        elif lends and key is not None and value is not None:
            self.lent = key.clone(), value.clone()  # compiled code reuses their memory after this layer
        options: dict[str, Any] = self.options | {
            "defer_pages": True,
            "lend": lends,
            "out": output,
            "scratch": crew.scratch,
        }
        ops.attend(query, key, value, crew.layers[owner], crew.plan, **options)
        if self is crew.last:
            crew.finish()
        return output
