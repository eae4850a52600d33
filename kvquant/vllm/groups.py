"""vLLM's blocks and tables as a LayerGroup: the layers of one forward pass whose pages share a table."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from kvquant import ops
from kvquant.format.layout import PAGE
from kvquant.kernels import backends
from kvquant.kernels.calls import Batch, Inputs, Request
from kvquant.ops.group import GroupLayer, KVSource, LayerGroup

NULL_BLOCK = 0  # the ring of vLLM's padding and dummy requests, which must never be written
RING_SUFFIX = ".kvquant_ring"  # of the name of a layer's Ring
Attention = Any  # ours, as `Metadata` is. Their files import vLLM, and this one can be tested without
Metadata = Any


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

    def __init__(self, sources: list[Attention], steps: dict[str, Metadata], max_seqs: int) -> None:
        names = {x: x.name + RING_SUFFIX for x in sources}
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


class BlockGroup:
    """Whichever layer comes first plans the step, and whichever comes last finishes it."""

    def __init__(self, members: list[Attention], steps: dict[str, Metadata]) -> None:
        """`members` have one shape, format and window. Each comes after the one whose keys it reads."""
        first, sources = members[0], [x for x in members if x.kv_source is x]
        step = steps[first.name]
        max_seqs = step.builder.vllm_config.scheduler_config.max_num_seqs
        self._table = _Table(step.table, first.layer.kv_cache, max_seqs)
        self._marks, self._rings = first.ring.marks(), _RingBlocks(sources, steps, max_seqs)
        keys = {x: KVSource(self._storage(x)) for x in sources}
        self.layers: dict[Attention, GroupLayer] = {}
        for x in members:
            self.layers[x] = GroupLayer(
                x.name,
                keys[x.kv_source],
                owns_keys=x.kv_source is x,
                aligned=first.attention_chunk is not None,
                q_heads=x.num_heads,
                follows=self.layers.get(x.kv_source),
            )
        plan = ops.make_plan(keys[first].storage, window=first.window, attention_chunk=first.attention_chunk)
        scratch = max(members, key=lambda x: x.num_heads).scratch(plan.tensor.device)
        self.group = LayerGroup(list(self.layers.values()), plan, backends.choose(None, plan.tensor.device), scratch)
        self.group.warm_up([x.options for x in members])  # vLLM runs each layer once before it serves or captures

    def _storage(self, member: Attention) -> ops.Storage:
        record_bytes = ops.record_bytes(member.head_size, member.format, member.ring.dtype)
        pages = self._table.view(member.layer.kv_cache, record_bytes)
        storage = ops.wrap(pages, member.ring.recent(), self._table.pages, member.format)
        return storage._replace(rings=self._rings.of[member])

    def attend(self, member: Attention, inputs: Inputs, out: Tensor, steps: dict[str, Metadata]) -> None:
        group, step = self.group, steps[member.name]
        if not group.waiting:
            if step.table.data_ptr() != self._table.blocks.data_ptr():
                raise RuntimeError("kvquant needs vLLM's block table to stay in one place, but it has moved")
            self._table.update(len(step.ends))
            slots = self._rings.update(steps, len(step.ends))
            batch = Batch(step.starts, step.ends, slots, self._marks, len(self._marks), NULL_BLOCK, step.max_count)
            group.begin_on_device(batch, step.known)
        group.attend(self.layers[member], inputs, member.options, Request(out=out))
        if not group.waiting:
            group.finish()
