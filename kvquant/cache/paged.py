"""PagedQuantCache: the allocator, the layers' tensors and the steps that join them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvquant.cache import files, memory, prefixes, reopening, saved
from kvquant.cache.allocator import Allocator, Growth
from kvquant.cache.arguments import LayerRole, check_graph_step, parse_layers, resized, within_budget
from kvquant.cache.files import FilePath
from kvquant.cache.layer import Layer
from kvquant.cache.sequences import Sequence, Snapshot
from kvquant.cache.step import Step
from kvquant.format import checks
from kvquant.format.checks import FormatSpec
from kvquant.format.errors import OutOfPagesError
from kvquant.format.layout import PAGE, ROLLBACK
from kvquant.format.sizes import SHORT_ROW, CacheShape
from kvquant.kernels import backends
from kvquant.kernels.calls import Extent, Storage
from kvquant.model import identity
from kvquant.ops import devices, storage
from kvquant.ops.group import GroupLayer, KVSource, LayerGroup
from kvquant.ops.plan import Plan
from kvquant.ops.scratch import Scratch

ASSUMED_GROUP = 8  # query heads per KV head that max_bytes leaves scratch for, if num_q_heads is not given


class PagedQuantCache:
    """A paged KV cache that runs attention itself. One thread may use it at a time.

    Each argument from `num_kv_heads` to `format`, and from `num_q_heads` to `reads_from`, may be a list with an entry
    for each layer.

    Args:
        num_layers: The attention layers.
        num_kv_heads: The heads of k and v.
        head_dim: A multiple of 16 from 32 to 512.
        format: "int8", "fp8", "int4", a (keys, values) tuple of those, or "exact" for the model's dtype.
        max_tokens: The pool holds this many over all sequences.
        max_seqs: The most live sequences.
        max_bytes: Instead of `max_tokens`: as many tokens as fit this budget.
        max_context: The longest sequence. It bounds the page table.
        num_q_heads: The heads of q, so that the scratch is allocated at once.
        window: Each query sees this many tokens, its own included.
        attention_chunk: Instead, each query sees back to the last multiple of this many tokens.
        reads_from: The earlier layer whose keys and values this one reads, or None. Its shape, format and window are
            then that layer's.
        max_rollback: The tokens that windowed layers keep behind their window, for `truncate`.
        dtype: That of q, k and v: float16, bfloat16 or float32.
        device: The default is CUDA if there is one.
        backend: "triton", "cpu" or "reference". The default follows the device.

    Raises:
        ValueError, TypeError: If an argument is outside the limits, or the device cannot hold or serve the cache.
    """

    def __init__(
        self,
        num_layers: int,
        num_kv_heads: int | list[int],
        head_dim: int | list[int],
        format: FormatSpec | list[FormatSpec] = "int8",
        *,
        max_tokens: int | None = None,
        max_seqs: int = 1,
        max_bytes: int | None = None,
        max_context: int | None = None,
        num_q_heads: int | list[int] | None = None,
        window: int | list[int | None] | None = None,
        attention_chunk: int | list[int | None] | None = None,
        reads_from: list[int | None] | None = None,
        max_rollback: int = ROLLBACK,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int | None = None,
        backend: str | None = None,
    ) -> None:
        shape, roles = parse_layers(
            num_layers,
            dtype,
            num_kv_heads=num_kv_heads,
            head_dim=head_dim,
            format=format,
            num_q_heads=num_q_heads,
            window=window,
            attention_chunk=attention_chunk,
            reads_from=reads_from,
        )
        shape = resized(shape, 1, max_tokens, max_seqs, max_context, max_rollback)
        if (max_tokens is None) == (max_bytes is None):
            raise ValueError(f"exactly one of max_tokens and max_bytes must be given, got {max_tokens} and {max_bytes}")
        self.dtype, self.device = dtype, devices.parse_device(device)
        self.backend = backends.choose(backend, self.device)
        self._card = backends.load(self.backend).card_of(self.device)
        self._q_heads = max(role.q_heads or 0 for role in roles)
        heads, budgeted = self._q_heads, max_bytes is not None
        if budgeted:
            heads = heads or ASSUMED_GROUP * max(layer.kv_heads for layer in shape.layers)
            shape = within_budget(shape, max_bytes, lambda x: self._new_scratch(x, budgeted=True).floats(heads))
        storage.check_room(shape, self.device)

        self._model: dict[str, Any] | None = None
        self._allocator = Allocator(shape)
        self._build_layers(shape, roles, self._new_scratch(shape, budgeted=budgeted))
        self._owners = [layer for layer in self.layers if layer.member.owns_keys]
        if heads:
            self._scratch.reserve(heads)

    def _new_scratch(self, shape: CacheShape, *, budgeted: bool) -> Scratch:
        """It serves any decode step, or under a budget any step at all."""
        floats = 0 if self.backend == "reference" else shape.partial_floats(1, self._card, drafts=budgeted)
        return Scratch(self.device, floats, shape.workspace_bytes() if budgeted else 0)

    def _new_plan(self, shape: CacheShape, extent: Extent) -> Plan:
        return Plan(shape.max_seqs, shape.workers(extent.window, self._card), extent, self.device)

    def _new_storage(self, shape: CacheShape, index: int, table: Tensor, old: Storage | None = None) -> Storage:
        layer = shape.layers[index]
        return storage.allocate_layer(layer, shape.pool_pages(layer.window), shape.max_seqs, table, self.dtype, old)

    def _build_layers(self, shape: CacheShape, roles: list[LayerRole], scratch: Scratch) -> None:
        """The layers of each window are a group, with a pool and a page table."""
        pools = [shape.windows.index(layer.window) for layer in shape.layers]
        tables = [devices.allocate(shape.table_shape, torch.int32, self.device) for _ in shape.windows]
        sources = [KVSource(self._new_storage(shape, index, tables[pool])) for index, pool in enumerate(pools)]
        members: dict[GroupLayer, int] = {}
        for index, (source, owns_keys, aligned, q_heads) in enumerate(roles):
            before = next(reversed(members), None)
            members[GroupLayer(index, sources[source], owns_keys, aligned, q_heads, follows=before)] = pools[source]
        groups = []
        for pool, window in enumerate(shape.windows):
            own = [member for member in members if members[member] == pool]
            plan = self._new_plan(shape, Extent(window, aligned=all(member.aligned for member in own)))
            groups.append(LayerGroup(own, plan, self.backend, scratch))
        self._step = Step(self._allocator, groups)
        self.layers = tuple(Layer(index, *pair, self._step) for index, pair in enumerate(members.items()))

    @property
    def _scratch(self) -> Scratch:
        return self._step.groups[0].scratch

    @classmethod
    def from_config(
        cls, config: Any, format: FormatSpec | list[FormatSpec] = "int8", *, tp: int = 1, **options: Any
    ) -> PagedQuantCache:
        """A cache with a layer for each of a model's attention layers.

        Args:
            config: A model id, a path, a dict or a transformers config.
            tp: The cache is for one of this many tensor-parallel ranks.
            options: The constructor's, such as `max_tokens`.

        Raises:
            NotImplementedError: If the config is not understood, or a layer cannot be stored.
        """
        from kvquant.model.rules import read_architecture

        architecture = read_architecture(config).per_rank(tp)
        arguments = architecture.cache_arguments() | {"format": architecture.formats_per_layer(format)}
        shared = {name: saved.one_or_all(x) if isinstance(x, list) else x for name, x in arguments.items()}
        cache = cls(**shared | options)
        cache._model = architecture.identity
        return cache

    def __repr__(self) -> str:
        formats = sorted({layer.format for layer in self.layers})
        return (
            f"PagedQuantCache({len(self.layers)} layers, {'+'.join(formats)}, {len(self.sequences)} of {self.max_seqs}"
            f" sequences, max_tokens={self.max_tokens}, backend={self.backend!r}, device='{self.device}')"
        )

    def _settled(self) -> Allocator:
        """The allocator, once a call that was interrupted has been undone."""
        self._step.journal.settle()
        return self._allocator

    @property
    def max_tokens(self) -> int:
        """What the pool is sure to hold, over all sequences."""
        return self._settled().shape.max_tokens

    @property
    def max_seqs(self) -> int:
        """The most live sequences."""
        return self._settled().shape.max_seqs

    @property
    def free_tokens(self) -> int:
        """The tokens that the free pages hold. Pages that are only kept as published prefixes count as free."""
        return self._settled().free_pages * PAGE

    @property
    def sequences(self) -> list[int]:
        """The live sequences."""
        return list(self._settled().sequences)

    def length(self, seq: int) -> int:
        """A sequence's tokens, with those of the step under way."""
        return self._settled()[seq].length

    def memory(self) -> memory.MemoryReport:
        """What the cache has allocated and what its sequences hold, in bytes. It prints as a table."""
        allocator, tables = self._settled(), sum(group.table.nbytes for group in self._step.groups)
        scratch = sum(x.nbytes for x in (*self._scratch.tensors, *self._step.tensors))
        return memory.report(self._owners, allocator, tables, scratch)

    def tensors(self) -> list[Tensor]:
        """The device tensors that steps read and write. Those that a graph holds move only when the cache grows."""
        self._settled()
        own = [tensor for layer in self._owners for tensor in (layer.storage.pages, layer.storage.recent)]
        shared = [tensor for group in self._step.groups for tensor in (group.table, group.plan.tensor)]
        return own + shared + self._scratch.tensors

    def warm_up(
        self,
        num_q_heads: int | None = None,
        *,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        alibi_slopes: Tensor | None = None,
        return_lse: bool = False,
    ) -> None:
        """Compile every kernel that layers called with these options can launch, so that none stalls a request.

        `num_q_heads` is needed unless the cache was made with it. The cache's sequences are not touched.
        """
        self._settled()
        if num_q_heads is None and not self._q_heads:
            raise ValueError("num_q_heads must be given, to warm_up or to the cache, got None")
        heads = None if num_q_heads is None else checks.whole("num_q_heads", num_q_heads, 1, checks.MAX_HEADS)
        options = {"softcap": softcap, "sinks": sinks, "alibi_slopes": alibi_slopes}
        for group in self._step.groups:
            group.warm_up([options] * len(group.layers), heads, return_lse)

    def _add(self, like: Sequence, fill: Callable[[Sequence], object]) -> int:
        """There is room for it."""
        allocator, seq = self._allocator, self._allocator.next_id
        with self._step.journal.change(lambda: allocator.sequences.pop(seq, None)):
            fill(allocator.add(like))
            return seq

    def add_sequence(self, token_ids: Any = None, salt: prefixes.Salt = None) -> int:
        """A new sequence. Ids are never reused.

        Args:
            token_ids: Its prompt, as a list, array or tensor of integers. The sequence then starts on the longest
                published prefix of whole pages that leaves a token to compute. `length` says how much it got.
            salt: Only prefixes that were published with this salt count. The sequence keeps it, for `publish`.

        Raises:
            OutOfSequencesError: If the cache already holds `max_seqs`.
        """
        allocator = self._settled()
        tokens = prefixes.parse_tokens(() if token_ids is None else token_ids)
        start = prefixes.find(allocator, tokens, prefixes.parse_salt(salt))
        allocator.check_room(start)
        return self._add(start, lambda sequence: None)

    def publish(self, seq: int, token_ids: Any, salt: prefixes.Salt = None) -> None:
        """Name the sequence's full pages by their tokens, so that `add_sequence` can find them.

        They stay findable after `free`, until the pool needs them. This makes the latest step final.

        Args:
            token_ids: The sequence's tokens from its first. Pages beyond them are not published, and tokens beyond the
                sequence are ignored.
            salt: Sequences with different salts never share. Put in it whatever else changes the keys, such as an
                adapter or an image, or whoever must not learn of another's prompts. The default is the sequence's own.

        Raises:
            ValueError: If the salt or the tokens contradict those that the sequence already has.
            StepError: If a step is unfinished.
        """
        self._step.require_finished("publish")
        sequence, tokens = self._allocator[seq], prefixes.parse_tokens(token_ids)
        salt, names = prefixes.check_publication(sequence, tokens, prefixes.parse_salt(salt))
        commit = partial(prefixes.publish, self._allocator, sequence, salt, names)
        self._step.end()
        with self._step.journal.change(commit):
            commit()

    def _remove[T](self, seq: int, result: T) -> T:
        """`result` is handed over inside the commit, so that no interruption loses both it and the sequence."""
        sequence = self._settled()[seq]
        with self._step.journal.change(partial(self._allocator.put_back, int(seq), sequence)):
            self._allocator.remove(int(seq))
            return result

    def free(self, seq: int) -> None:
        """End a sequence, and release the pages that no other holds.

        Raises:
            ValueError: If `seq` is not a live sequence, as from every call that takes one.
        """
        self._remove(seq, None)

    def fits(self, counts: Mapping[int, int]) -> bool:
        """Whether `begin_step(counts)` would find room, in the pool and within `max_context`. Nothing changes.

        Raises:
            TypeError, ValueError: If `counts` does not map live sequences to positive numbers.
        """
        allocator = self._settled()
        sequences, numbers = allocator.parse(counts)
        if any(x.length + count > allocator.shape.context_limit for x, count in zip(sequences, numbers, strict=True)):
            return False
        try:
            self._table_rows_to_add(allocator.plan_growth(sequences, numbers, append=True))
        except OutOfPagesError:
            return False
        return True

    def begin_step(
        self, counts: Mapping[int, int], *, graph_rows: int | None = None, append: bool = True, hold: bool = False
    ) -> None:
        """Announce a forward pass. Pages are reserved and lengths advance here, and then each layer is called once.

        Args:
            counts: Each sequence's new tokens. The layers get them packed in this order.
            graph_rows: Pass it before you capture or replay a decode graph of that many rows.
            append: If False, the tokens only ask: layers are called as `layer(q)`, and see all that is cached.
            hold: `abort_step` can then undo the step even after its last layer, until `end_step`.

        Raises:
            OutOfPagesError: If there is no room. Nothing has changed.
            StepError: If the step before is unfinished.
        """
        sequences, numbers = self._settled().parse(counts)
        self._step.require_finished("begin_step", may_defer=sum(numbers) == len(numbers))
        self._step.close()
        if graph_rows is not None:
            check_graph_step(graph_rows, numbers)
        growth = self._allocator.plan_growth(sequences, numbers, append)
        may_be_short = growth.busy and not self._step.tables.have_room_for(growth)
        if may_be_short and (rows := self._table_rows_to_add(growth)):
            self._resize(replace(self._allocator.shape, least_table_rows=2 * rows))
            growth = self._allocator.plan_growth(sequences, numbers, append)
        self._step.begin(growth, append=append, graph=graph_rows is not None, hold=hold)

    def _table_rows_to_add(self, growth: Growth) -> int:
        """Only many forks of a long prompt, all in one step, need more entries than the tables start with."""
        rows = self._step.tables
        needed = rows.needed(growth.ends)
        if needed <= rows.count:
            return 0
        if self._step.graphed or self._scratch.fixed:
            message = (
                f"the page table is too small for {len(growth.ends):,} sequences of {sum(growth.ends):,} tokens in one"
                " step, and cannot grow under a graph or max_bytes: pass max_context, to the cache or to grow()"
            )
            raise OutOfPagesError(message, needed * SHORT_ROW, rows.count * SHORT_ROW)
        return needed

    def end_step(self) -> None:
        """Make a finished step final. Only a step begun with `hold=True` needs this, to release its backups early."""
        self._step.require_finished("end_step")
        self._step.close()

    def abort_step(self) -> bool:
        """Undo an unfinished or held step, or the latest graph step, exactly. Returns whether there was one.

        If the step before that one has turned out to be unfinished, its sequences go back to where it began.
        """
        return self._step.abort(self._truncate)

    def fork(self, seq: int) -> int:
        """A new sequence with the same tokens. It shares the full pages, and gets a copy of the recent tokens.

        Raises:
            OutOfSequencesError: If the cache already holds `max_seqs`.
            StepError: If a step is unfinished.
        """
        self._step.require_finished("fork")
        parent = self._allocator[seq]
        self._allocator.check_room(parent)
        self._step.end()
        parent.quiet_until = 0  # its open page is shared too: it holds nothing yet, and whoever grows takes a fresh one

        def copy_rings(child: Sequence) -> None:
            for layer in self._owners:
                layer.storage.recent[child.slot] = layer.storage.recent[parent.slot]

        return self._add(parent, copy_rings)

    def check_truncate(self, seq: int, length: int) -> None:
        """Raise what `truncate` would, without changing anything."""
        self._allocator.check_truncation(self._settled()[seq], length)

    def truncate(self, seq: int, length: int) -> None:
        """Keep the first `length` tokens. Within 32 tokens of the greatest length reached, this is exact.

        Raises:
            ValueError: If the sequence is shorter, or a window has dropped tokens that it would need.
            StepError: If a step is unfinished.
        """
        self._step.require_finished("truncate")
        sequence = self._allocator[seq]
        self._truncate(sequence, self._allocator.check_truncation(sequence, length))

    def _truncate(self, sequence: Sequence, length: int) -> None:
        kept = reopening.after_truncation(sequence, length, self._owners)
        parts = reopening.ring_parts(sequence, length, self._owners) if reopening.reopens_page(sequence, length) else []
        snapshot, overwritten = Snapshot(sequence), [part.to("cpu", copy=True) for part in parts]

        def undo() -> None:
            snapshot.go_back()
            reopening.write(parts, overwritten)

        self._step.end()
        with self._step.journal.change(undo):
            reopening.write(parts, kept[-1].tokens if parts else ())
            self._allocator.truncate(sequence, length, kept)

    def _export(self, call: str, seq: int) -> saved.SavedSequence:
        self._step.require_finished(call)
        layout = saved.describe(self._allocator.shape, self.dtype, self._model)
        return saved.export(self._allocator[seq], self._owners, layout)

    def export(self, seq: int) -> saved.SavedSequence:
        """A copy of a sequence in host memory, for `restore`. Unlike `offload`, this keeps it here too.

        Raises:
            StepError: If a step is unfinished.
        """
        return self._export("export", seq)

    def _outline(self, sequence: saved.SavedSequence, name: str) -> Sequence:
        if self._model and isinstance(sequence.layout.get("model"), dict):  # only `from_config` names a model
            identity.check_config(sequence.layout["model"], self._model, name)
        return sequence.outline(self._allocator.shape, self.dtype, name)

    def _import(self, sequence: saved.SavedSequence, outline: Sequence) -> int:
        self._allocator.check_room(outline)
        self._step.end()
        shared = [len(start.held(sequence.length)) for start in outline.lists]
        return self._add(outline, lambda new: saved.fill(new, self._owners, sequence, shared))

    def offload(self, seq: int) -> saved.SavedSequence:
        """Move a sequence to host memory, bit for bit, and free it here.

        Raises:
            StepError: If a step is unfinished.
        """
        return self._remove(seq, self._export("offload", seq))

    def restore(self, sequence: saved.SavedSequence, *, prefix: int | None = None) -> int:
        """Bring an offloaded sequence back as a new one, sharing the leading pages that `prefix` holds too.

        Raises:
            OutOfPagesError: If there is no room.
            ValueError: If it comes from a cache of another shape or model.
        """
        self._step.require_finished("restore")
        if not isinstance(sequence, saved.SavedSequence):
            raise TypeError(f"sequence must be what offload returned, got {type(sequence).__name__}")
        outline = self._outline(sequence, "sequence")
        if prefix is not None:
            saved.share_prefix(outline.lists, self._allocator[prefix], self._owners, sequence)
        return self._import(sequence, outline)

    def save(self, seq: int, path: FilePath) -> None:
        """Write a sequence to a safetensors file, atomically.

        Raises:
            OSError: If the file cannot be written. One that was there stays as it was.
            StepError: If a step is unfinished.
        """
        files.write(saved.to_tensors(self._export("save", seq)), path, saved.SEQUENCE)

    def load(self, path: FilePath) -> int:
        """Read a saved sequence, as a new sequence.

        Raises:
            OutOfPagesError: If there is no room.
            ValueError: If the file is damaged, or comes from a cache of another shape or model.
        """
        self._step.require_finished("load")
        name = repr(str(path))
        sequence = saved.read(path, lambda x: self._allocator.check_room(self._outline(x, name)))
        return self._import(sequence, self._outline(sequence, name))

    def grow(
        self,
        *,
        max_tokens: int | None = None,
        max_seqs: int | None = None,
        max_rollback: int | None = None,
        max_context: int | None = None,
    ) -> None:
        """Enlarge the pool, a layer at a time. The tensors move, so graphs must be captured again.

        The arguments are the constructor's. One that is left out stays as it is.

        Raises:
            ValueError: If a size would shrink, or the device has no room.
            StepError: If a step is unfinished.
        """
        self._step.require_finished("grow")
        shape = self._allocator.shape
        longest = max((sequence.length for sequence in self._allocator.sequences.values()), default=1)
        shape = replace(shape, max_workers=CacheShape.max_workers, max_workspace=CacheShape.max_workspace)  # no budget
        self._resize(resized(shape, longest, max_tokens, max_seqs, max_context, max_rollback))

    def _resize(self, shape: CacheShape) -> None:
        """A layer is sound with tensors that are larger than the shape says, so those move before the commit."""
        storage.check_room(shape, self.device)
        self._step.end()
        self._step.retire_graphs()
        groups, scratch = self._step.groups, self._new_scratch(shape, budgeted=False)
        tables = [devices.allocate(shape.table_shape, torch.int32, self.device) for _ in groups]
        plans = [self._new_plan(shape, group.plan.extent) for group in groups]
        for index, layer in enumerate(self._owners):
            layer.plan.prepared.clear()
            layer.member.kv_source.storage = self._new_storage(shape, index, layer.storage.table, layer.storage)

        def commit() -> None:
            for layer in self._owners:
                layer.member.kv_source.storage = layer.storage._replace(table=tables[layer.pool])
            for group, plan in zip(groups, plans, strict=True):
                group.plan, group.scratch = plan, scratch
            self._allocator.resize(shape)
            self._step.tables.clear()

        with self._step.journal.change(commit):
            commit()
        if self._q_heads:
            scratch.reserve(self._q_heads)
