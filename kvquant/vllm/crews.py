"""The layers that share a plan: those of one forward pass whose pages share a table."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from kvquant import ops
from kvquant.cache import warming
from kvquant.format.layout import PAGE
from kvquant.kernels import backends
from kvquant.ops.plan import parse_options
from kvquant.vllm.metadata import Metadata
from kvquant.vllm.rings import SUFFIX

if TYPE_CHECKING:
    from kvquant.vllm.attention import Attention

NULL_BLOCK = 0  # the ring of vLLM's padding and dummy requests, which must never be written

_scratches: WeakValueDictionary[Any, Tensor] = WeakValueDictionary()


class _Table:
    """vLLM's table of blocks as a table of pages. If a block is one page, it is the same memory."""

    def __init__(self, blocks: Tensor, kv_cache: Tensor, max_seqs: int) -> None:
        _, heads, tokens, token_bytes = kv_cache.shape
        self.pages_per_block = tokens // PAGE
        self.blocks = blocks.as_strided((max_seqs, blocks.shape[1]), blocks.stride())  # with the rows of later steps
        self.pages, self.stride, self._ratio = self.blocks, kv_cache.stride(0), 1
        if self.pages_per_block > 1:
            self.stride = heads * PAGE * token_bytes
            self._ratio = kv_cache.stride(0) // self.stride  # vLLM aligns its blocks to this
            self._offsets = torch.arange(self.pages_per_block, dtype=torch.int32, device=blocks.device)
            self.pages = blocks.new_zeros(max_seqs, blocks.shape[1] * self.pages_per_block)

    def update(self, rows: int) -> None:
        if self.pages_per_block > 1:
            pages = self.pages[:rows].unflatten(1, (-1, self.pages_per_block))
            torch.add(self._offsets, self.blocks[:rows, :, None], alpha=self._ratio, out=pages)

    def view(self, kv_cache: Tensor, record_bytes: int) -> Tensor:
        """A layer's part of the pool, as pages that this table can name."""
        count = (len(kv_cache) - 1) * self._ratio + self.pages_per_block
        return kv_cache.as_strided((count, kv_cache.shape[1], record_bytes), (self.stride, record_bytes, 1))


class _RingBlocks:
    """Each request's block of rings, for each layer. In a hybrid model a block may have room for only one layer's."""

    def __init__(self, owners: list[Attention], steps: dict[str, Metadata], max_seqs: int) -> None:
        names = {x: x.layer.layer_name + SUFFIX for x in owners}
        places = {x: steps[name].table.data_ptr() for x, name in names.items()}
        self._names = list({places[x]: name for x, name in names.items()}.values())  # one of each table
        self._numbers = steps[self._names[0]].table.new_zeros(len(self._names), -(-max_seqs // 4) * 4)  # aligned rows
        rows = dict(zip(dict.fromkeys(places.values()), self._numbers[:, :max_seqs], strict=True))
        self.of = {x: rows[place] if len(rows) > 1 else None for x, place in places.items()}

    def update(self, steps: dict[str, Metadata], requests: int) -> Tensor:
        """Returns the first layer's."""
        columns = [steps[name].table[:requests, 0] for name in self._names]
        if len(columns) > 1:
            self._numbers[:, :requests] = torch.stack(columns)
        return columns[0]


class Crew:
    """Its first layer plans the step, and its last quantizes the pages that decoding has filled, for all of them."""

    def __init__(self, members: list[Attention], steps: dict[str, Metadata]) -> None:
        """`members` are in the order of their calls, and have one shape and one window."""
        first, owners = members[0], [x for x in members if x.owner is x]
        step = steps[first.layer.layer_name]
        scheduler = step.builder.vllm_config.scheduler_config
        self.first, self.last = first, members[-1]
        self._table = _Table(step.table, first.layer.kv_cache, scheduler.max_num_seqs)
        self._marks = first.ring.marks()
        self._rings = _RingBlocks(owners, steps, scheduler.max_num_seqs)
        self.layers = {x: self._storage(x) for x in owners}
        some = self.layers[first]
        self.plan = ops.make_plan(some, window=first.window, attention_chunk=first.attention_chunk)

        heads = max(x.num_heads for x in members)
        scratch = ops.make_scratch(some, self.plan, heads, scheduler.max_num_batched_tokens)
        self.scratch = _scratches.setdefault((scratch.device, len(scratch), first.layer.is_draft_layer), scratch)
        self._warm_up(members)

    def _storage(self, member: Attention) -> ops.Storage:
        pages = self._table.view(member.layer.kv_cache, ops.record_bytes(member.head_size, member.format))
        return ops.wrap(pages, member.ring.recent(), self._table.pages, member.format)._replace(
            rings=self._rings.of[member]
        )

    def _warm_up(self, members: list[Attention]) -> None:
        """vLLM runs each layer once before it serves or captures, so no request waits for a kernel to compile."""
        calls = []
        for x in members:
            q = self.layers[x.owner].recent.new_empty(0, x.num_heads, x.head_size)
            calls.append(warming.LayerCall(self.layers[x.owner], x.num_heads, parse_options(q, self.plan, **x.options)))
        warming.warm_up(backends.choose(None, self.scratch.device), calls, self.plan, False, self.scratch)

    def begin(self, step: Metadata, steps: dict[str, Metadata]) -> None:
        if step.table.data_ptr() != self._table.blocks.data_ptr():
            raise RuntimeError("kvquant needs vLLM's block table to stay in one place, but it has moved")
        requests = len(step.ends)
        self._table.update(requests)
        ops.plan_on_device(
            self.plan,
            step.starts,
            step.ends,
            self._rings.update(steps, requests),
            max_count=step.max_count,
            marks=self._marks,
            padding_slot=NULL_BLOCK,
            known=step.known,
        )

    def finish(self) -> None:
        """In a step with a chunk, each layer has written its own."""
        if not self.plan.has_chunks:
            ops.write_pages(list(self.layers.values()), self.plan)
