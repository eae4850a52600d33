"""What vLLM tells a group of layers about a step. Nothing is computed here: the first layer plans, on the device."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder, max_decode_query_len

from kvquant.format.layout import SHORT_STEP
from kvquant.vllm import refusals


class Metadata(NamedTuple):
    """The tensors are vLLM's own, and never move, so a captured graph follows them."""

    builder: MetadataBuilder
    table: Tensor  # [requests, blocks]
    starts: Tensor
    ends: Tensor
    max_count: int
    known: Any  # the host's lengths and counts, if it has those of the chunks


class MetadataBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    supports_draft_decode_metadata_update = True

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        refusals.check_hooked(vllm_config, layer_names)
        self.groups: dict[str, Any] = {}  # by layer. They go with the builder when vLLM drops its pool
        # The host's lengths assume that all drafts were accepted. Those of chunks are exact if drafts make none.
        self._chunks_are_known = max_decode_query_len(vllm_config) + 1 <= SHORT_STEP

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Metadata:
        common = common_attn_metadata
        step = self.build_for_cudagraph_capture(common)
        if step.max_count > SHORT_STEP and self._chunks_are_known:
            counts = common.query_start_loc_cpu.diff().numpy()
            lengths = (common.seq_lens_cpu_upper_bound.numpy() - counts).clip(0)
            step = step._replace(known=np.array([lengths, counts]))
        return step

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> Metadata:
        common = common_attn_metadata
        if common.causal is not True:
            raise ValueError("kvquant cannot serve attention that is not causal: use another attention back end")
        max_count = max(1, int(common.max_query_len))
        return Metadata(self, common.block_table_tensor, common.query_start_loc, common.seq_lens, max_count, None)

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        """Each forward pass plans anew from the tensors that the drafter has advanced."""
