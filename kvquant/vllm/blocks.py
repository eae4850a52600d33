"""How pages and rings lie in vLLM's blocks, and the managers that hand those out.

All of vLLM's blocks have one size in bytes. A block holds either some pages of each of a group of layers, or one
request's rings for a few layers.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionBackend, MultipleOf
from vllm.v1.core import single_type_kv_cache_manager as stock
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayout

from kvquant import ops
from kvquant.format.layout import PAGE
from kvquant.model.rules import read_architecture
from kvquant.vllm.metadata import MetadataBuilder

MARK_BYTES = 64  # after each ring: the planner's mark, and padding
WASTE = 1.05  # a block may be this much larger than the pages in it


def pages_per_block(config: Any, format: str) -> int:
    """Enough to fill a block, which is at least as large as one layer's ring.

    One is too few only for a model with few layers that keep all tokens. The number follows from the model's config
    alone, so that all pipeline stages agree. A config that is not understood gets vLLM's least.
    """
    if config.cache_config.kv_cache_dtype_skip_layers:  # a block would be a common multiple of both formats' pages
        return 1
    try:
        layers = read_architecture(config.model_config.hf_config).owners
        full = [x.kv_heads * ops.record_bytes(x.key_dim, format) for x in layers if x.window is None]
        rings = [torch.Size(ops.ring_shape(x.kv_heads, x.key_dim)).numel() for x in layers]
    except (NotImplementedError, ValueError):
        return 1
    ring_bytes = max(rings) * config.model_config.dtype.itemsize * config.parallel_config.pipeline_parallel_size
    pages = 1
    while full and pages * sum(full) * WASTE < ring_bytes:
        pages *= 2
    return pages


class InBlocks(AttentionBackend):
    """What the back ends of pages and of rings have in common."""

    name: ClassVar[str]
    format: ClassVar[str | None] = None

    @classmethod
    def get_name(cls) -> str:
        return cls.name

    @staticmethod
    def get_builder_cls() -> type[MetadataBuilder]:
        return MetadataBuilder

    @classmethod
    def get_supported_kernel_block_sizes(cls, kv_cache_spec: Any = None) -> list[Any]:
        """vLLM takes the least of these as its block size, unless it was given one."""
        config = get_current_vllm_config_or_none()
        if cls.format is None or config is None or config.cache_config.user_specified_block_size:
            return [MultipleOf(PAGE)]
        return [MultipleOf(PAGE * pages_per_block(config, cls.format))]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        """The only one in which groups of blocks may differ in their layers' sizes."""
        return (KVCacheLayout.BLHNC,)


class _WrittenAfterReads:
    """A page is written after all reads of its step, so a request that would share it must wait one step."""

    block_pool: Any
    zeroes_new_blocks = False  # nothing reads a page before it is written

    def defers_hit(self, blocks: list[Any]) -> bool:
        return any(map(self.block_pool.is_block_unmaterialized, blocks))


class PageManager(_WrittenAfterReads, stock.FullAttentionManager):
    pass


class WindowManager(_WrittenAfterReads, stock.SlidingWindowManager):
    pass


class ChunkManager(_WrittenAfterReads, stock.ChunkedLocalAttentionManager):
    pass


class RingManager(stock.CircularBufferManager):
    """One block for each request, which is never shared. Zeroing it sets the mark that says that the ring is new."""

    @dataclass(frozen=True, slots=True)
    class Params(stock.CircularBufferManager.Params):
        size: int  # vLLM cannot divide rings of several sizes into groups, so each size is managed apart

    zeroes_new_blocks = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.zeroes_new_blocks and not self.records_new_block_ids:
            raise RuntimeError("kvquant needs vLLM to zero new blocks, which it has turned off for this model")


_OURS = {
    stock.FullAttentionManager: PageManager,
    stock.SlidingWindowManager: WindowManager,
    stock.ChunkedLocalAttentionManager: ChunkManager,
}


def with_our_manager(layer_config: Any) -> Any:
    manager = layer_config.manager_config
    return replace(layer_config, manager_config=replace(manager, manager_cls=_OURS[manager.manager_cls]))


class RingBackend(InBlocks):
    name = "KVQUANT_RING"

    @staticmethod
    def get_impl_cls() -> Any:
        raise NotImplementedError("a ring computes nothing")


class Ring(torch.nn.Module, AttentionLayerBase):
    """A layer's recent tokens, as a layer that only owns memory: in each block a ring, and the planner's mark."""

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
