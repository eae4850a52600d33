"""First prompts and long chunks through PyTorch's fused attention.

A chunk attends to itself in one call. What its sequence has cached is widened a block at a time into a workspace, and
each block's result is merged by its log-sum-exp.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import groupby

import torch
from torch import Tensor

from kvquant.format.layout import PAGE
from kvquant.format.sizes import WORKSPACE_TOKENS, pages_for
from kvquant.kernels.addresses import is_aligned
from kvquant.kernels.calls import Backend, Chunk, Inputs, Options, Storage, Workspace
from kvquant.kernels.reference.tokens import nan_if_spoiled

GPU_CALLS = 4  # each costs the host a dozen launches, where the chunk kernel serves any number of chunks with one
GPU_TOKENS = 256  # with more, a chunk's products outlast those launches
FLASH_HEAD_DIM = 256
HELD_QUERIES = 6  # a chunk's temporaries take up to this many times its queries' bytes, in a 16-bit model on a GPU
CPU_PAIRS = 2048  # (token, query head) pairs per KV head, from which widening is a small part of the time


@cache
def _cpu_multiplies(dtype: torch.dtype) -> bool:
    """Whether this CPU has matrix units for it."""
    return dtype == torch.bfloat16 and bool(torch.cpu.get_capabilities().get("amx_bf16"))


def can_attend(q: Tensor, chunks: Sequence[Chunk], options: Options, lse: Tensor | None) -> bool:
    """SDPA has none of the options, and on a GPU it has no flash kernel for fp32 or for the widest heads."""
    if lse is not None or any(x is not None for x in (options.softcap, options.sinks, options.slopes)):
        return False
    if options.window is not None and any(x.length + x.tokens > options.window for x in chunks):
        return False
    return q.is_cpu or (q.is_cuda and q.dtype != torch.float32 and q.shape[2] <= FLASH_HEAD_DIM)


def _is_faster_on_a_cpu(backend: str, q: Tensor, kv_heads: int, chunks: Sequence[Chunk]) -> bool:
    """Than the back end's own way. For first prompts it always is."""
    counts = [x.tokens for x in chunks if x.length]
    if backend == "cpu" and not _cpu_multiplies(q.dtype):
        return not counts  # its loop multiplies integers, which is faster than dense attention in floats
    return sum(counts) * (q.shape[1] // kv_heads) >= CPU_PAIRS * len(counts)


def _batches(chunks: Sequence[Chunk]) -> list[list[Chunk]]:
    """Neighbouring first prompts of one length share a call."""

    def key(numbered: tuple[int, Chunk]) -> tuple[int, ...]:
        number, chunk = numbered
        return (number,) if chunk.length else (chunk.tokens, chunk.row - number * chunk.tokens)

    return [[chunk for _, chunk in batch] for _, batch in groupby(enumerate(chunks), key)]


def choose(backend: str, q: Tensor, kv_heads: int, chunks: Sequence[Chunk]) -> list[list[Chunk]]:
    """The batches to attend to here. Every chunk that is left to the back end is shorter than these."""
    batches = _batches(chunks)
    if not q.is_cuda:
        return batches if _is_faster_on_a_cpu(backend, q, kv_heads, chunks) else []
    if len(batches) <= GPU_CALLS:
        return batches
    left = max(GPU_TOKENS, sorted(batch[0].tokens for batch in batches)[-GPU_CALLS - 1])
    return [batch for batch in batches if batch[0].tokens > left]


def _flash(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp, which the public function does not give, for [batch, heads, tokens, head_dim].

    That function would also prefer cuDNN, which stalls to build a plan for each new length.
    """
    if q.is_cuda:
        out, lse, *_ = torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=causal, scale=scale)
    else:
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, is_causal=causal, scale=scale)
    return out, lse


def _packed(x: Tensor) -> Tensor:
    """A GPU's flash attention reads 16 bytes at a time, and `contiguous` would keep a view that starts between two."""
    return x if x.is_contiguous() and is_aligned(x) else x.clone(memory_format=torch.contiguous_format)


def _attend_to_themselves(inputs: Inputs, rows: slice, batch: int, scale: float) -> tuple[Tensor, Tensor, Tensor]:
    """`batch` chunks of one length: the output, its log-sum-exp, and what to add to it to show spoiled inputs."""
    q, k, v = (_packed(x[rows]).unflatten(0, (batch, -1)).transpose(1, 2) for x in inputs if x is not None)
    spoiled = nan_if_spoiled(k, (2, 3)) + nan_if_spoiled(v, (2, 3))
    spoiled = spoiled.repeat_interleave(q.shape[1] // k.shape[1], 1) + nan_if_spoiled(q, (3,))
    if q.is_cpu and not _cpu_multiplies(q.dtype):
        q, k, v = q.float(), k.float(), v.float()
    return *_flash(q, k, v, True, scale), spoiled


def _cached_blocks(
    backend: Backend, storage: Storage, plan: Tensor, chunk: Chunk, workspace: Workspace | None
) -> Iterator[Tensor]:
    """Keys and values [2, KV heads, tokens, head_dim]. Each block overwrites the one before."""
    _, heads, _, _, head_dim = storage.recent.shape
    page_bytes = 2 * heads * PAGE * head_dim * storage.recent.element_size()
    wanted = min(pages_for(chunk.length), WORKSPACE_TOKENS // PAGE) * page_bytes
    memory = storage.pages.new_empty(wanted) if workspace is None else workspace(wanted)
    block_pages = min(len(memory), wanted) // page_bytes
    space = memory[: block_pages * page_bytes].view(storage.recent.dtype).view(2, heads, -1, head_dim)
    for first in range(0, pages_for(chunk.length), block_pages):
        tokens = min(block_pages * PAGE, chunk.length - first * PAGE)
        backend.widen(storage, plan, chunk.task, first, space[:, :, : pages_for(tokens) * PAGE])
        yield space[:, :, :tokens]


def _add_blocks(q: Tensor, out: Tensor, lse: Tensor, blocks: Iterator[Tensor], kv_heads: int, scale: float) -> Tensor:
    """q and `out` are [heads, tokens, head_dim]. No mask applies, so a group's heads count as more rows of one head."""
    rows = 1, kv_heads, -1, q.shape[2]
    folded, total, lse = _packed(q.reshape(rows)), out.reshape(rows).float(), lse.reshape(rows[:3])
    for block in blocks:
        part, part_lse = _flash(folded, block[:1], block[1:], False, scale)
        share = torch.sigmoid(part_lse - lse)[..., None]
        total.mul_(1 - share).addcmul_(part, share)
        lse = torch.logaddexp(lse, part_lse)
        del part  # before the next is made
    return total.reshape(q.shape)


def attend(
    backend: Backend,
    inputs: Inputs,
    storage: Storage,
    plan: Tensor,
    batches: list[list[Chunk]],
    scale: float,
    out: Tensor,
    workspace: Workspace | None,
) -> None:
    """Fill the batches' rows of `out`."""
    assert inputs.q is not None
    with torch.no_grad(), torch.autocast(out.device.type, enabled=False):
        for batch in batches:
            chunk = batch[0]
            rows = slice(chunk.row, chunk.row + len(batch) * chunk.tokens)
            result, lse, spoiled = _attend_to_themselves(inputs, rows, len(batch), scale)
            if chunk.length:
                q = inputs.q[rows].transpose(0, 1)
                blocks = _cached_blocks(backend, storage, plan, chunk, workspace)
                result = _add_blocks(q, result[0], lse, blocks, storage.pages.shape[1], scale)
            torch.add(result, spoiled, out=out[rows].unflatten(0, (len(batch), -1)).transpose(1, 2))
            del result
