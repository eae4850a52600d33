"""A layer's recent tokens, as one more layer that only owns memory in vLLM's pool."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.kv_cache_interface import AttentionSpec

from kvquant import ops
from kvquant.vllm.blocks import MARK_BYTES, InBlocks, RingManager
from kvquant.vllm.metadata import MetadataBuilder

SUFFIX = ".kvquant_ring"


class RingBackend(InBlocks):
    @staticmethod
    def get_name() -> str:
        return "KVQUANT_RING"

    @staticmethod
    def get_impl_cls() -> Any:
        raise NotImplementedError("a ring computes nothing")

    @staticmethod
    def get_builder_cls() -> type[MetadataBuilder]:
        return MetadataBuilder


class Ring(torch.nn.Module, AttentionLayerBase):
    """Its part of a block is a ring, and then the planner's mark."""

    def __init__(self, kv_heads: int, head_dim: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.dtype = torch.Size(ops.ring_shape(kv_heads, head_dim)), dtype
        self.kv_cache = torch.tensor([])

    def get_attn_backend(self) -> type[RingBackend]:
        return RingBackend

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        """Its dtype differs from the pages', which is what makes vLLM zero new blocks."""
        tokens, size = vllm_config.cache_config.block_size, self.shape.numel() * self.dtype.itemsize + MARK_BYTES
        per_token = -(-size // (4 * tokens)) * 4
        spec = AttentionSpec(
            block_size=tokens, num_kv_heads=1, head_size=self.shape[-1], dtype=self.dtype, state_content_bytes=per_token
        )
        return RingManager.layer_config(spec, size=size)

    def recent(self) -> Tensor:
        """[blocks, *ring shape]."""
        return self.kv_cache.view(len(self.kv_cache), -1)[:, : self.shape.numel()].unflatten(1, self.shape)

    def marks(self) -> Tensor:
        """int32 [blocks]."""
        return self.kv_cache.view(len(self.kv_cache), -1)[:, self.shape.numel() :].view(torch.int32)[:, 0]
