"""PagedQuantCache: the allocator, the layers' tensors and the steps that join them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from kvquant.cache import memory, saved, transfer
from kvquant.cache.allocator import Allocator, PageList, Step
from kvquant.cache.layer import PENDING, Layer, Shared
from kvquant.cache.tables import PageTables
from kvquant.format import checks
from kvquant.format.checks import FormatSpec
from kvquant.format.errors import StepError
from kvquant.format.layout import PAGE, ROLLBACK
from kvquant.format.sizes import CacheShape, LayerShape
from kvquant.kernels import backends
from kvquant.kernels.calls import Storage
from kvquant.ops import inputs, storage
from kvquant.ops.plan import Plan

ASSUMED_GROUP = 8  # query heads per KV head that max_bytes leaves scratch for, if num_q_heads is not given


class PagedQuantCache:
    """A paged KV cache at INT8, FP8 or INT4 that runs attention itself. One thread may use it at a time.

    `format` is a name, a (keys, values) tuple of names, or a list of those with one per layer. `window`
    is a number of tokens, or a list with None for full attention. The pool holds `max_tokens` over all
    sequences, or as many as fit `max_bytes`. `max_context` bounds one sequence, and so the page table.
    Windowed layers keep `max_rollback` tokens behind their window, for `truncate`.
    """

    def __init__(
        self,
        num_layers: int,
        num_kv_heads: int,
        head_dim: int,
        format: FormatSpec | list[FormatSpec] = "int8",
        *,
        max_tokens: int | None = None,
        max_seqs: int = 1,
        max_bytes: int | None = None,
        max_context: int | None = None,
        num_q_heads: int | None = None,
        window: int | list[int | None] | None = None,
        max_rollback: int = ROLLBACK,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | int | None = None,
        backend: str | None = None,
    ) -> None:
        num_layers = checks.whole("num_layers", num_layers, 1, checks.MAX_LAYERS)
        num_kv_heads = checks.whole("num_kv_heads", num_kv_heads, 1, checks.MAX_HEADS)
        records = checks.per_layer("format", format, num_layers, lambda spec: checks.parse_record(head_dim, spec))
        windows = checks.per_layer("window", window, num_layers, checks.parse_window)
        if num_q_heads is not None and checks.whole("num_q_heads", num_q_heads, 1, checks.MAX_HEADS) % num_kv_heads:
            raise ValueError(f"num_q_heads must be a multiple of num_kv_heads={num_kv_heads}, got {num_q_heads}")
        if (max_tokens is None) == (max_bytes is None):
            raise ValueError(f"exactly one of max_tokens and max_bytes must be given, got {max_tokens} and {max_bytes}")
        inputs.check_dtype(dtype)
        self.dtype, self.device = dtype, storage.parse_device(device)
        self.backend = backends.choose(backend, self.device)
        self._card = backends.load(self.backend).card_of(self.device)

        shape = CacheShape(
            tuple(LayerShape(num_kv_heads, *layer) for layer in zip(records, windows, strict=True)),
            PAGE if max_tokens is None else checks.whole("max_tokens", max_tokens, 1, checks.MAX_TOKENS),
            checks.whole("max_seqs", max_seqs, 1, checks.MAX_SEQS),
            None if max_context is None else checks.whole("max_context", max_context, 1, checks.MAX_CONTEXT),
            dtype.itemsize,
            checks.whole("max_rollback", max_rollback, ROLLBACK, checks.MAX_CONTEXT),
        )
        budget_heads = num_q_heads or ASSUMED_GROUP * num_kv_heads
        if max_bytes is not None:
            shape = shape.fitted(
                checks.whole("max_bytes", max_bytes),
                lambda x: x.storage_bytes() + x.plan_bytes() + 4 * budget_heads * self._scratch_floats(x),
            )
        storage.check_room(shape, self.device)
        self._shape, self._windows = shape, shape.windows
        self._allocator = Allocator(shape)
        self._shared = Shared(self._allocator, self.backend, num_q_heads)
        if max_bytes is not None:
            self._shared.scratch_limit = budget_heads * self._scratch_floats(shape)
        self._tables, self._plans = PageTables(shape, self.device), self._make_plans(shape)
        layers: list[Layer] = []
        for index, layer in enumerate(shape.layers):
            plan, previous = self._plans[self._windows.index(layer.window)], layers[-1] if layers else None
            layers.append(Layer(index, self._storage(shape, index), plan, self._shared, previous, num_layers))
        self.layers = tuple(layers)
        self._renew_scratch()

    @classmethod
    def from_config(
        cls, config: Any, format: FormatSpec | list[FormatSpec] = "int8", *, tp: int = 1, **options: Any
    ) -> PagedQuantCache:
        """A cache for one of `tp` ranks, with a layer for each of the model's that has keys of its own.

        `config` is a model id, a path, a dict or a transformers config. `options` are the constructor's.
        """
        from kvquant.sizing.config_rules import read_architecture

        return cls(format=format, **read_architecture(config).per_rank(tp).cache_arguments() | options)

    def _scratch_floats(self, shape: CacheShape) -> int:
        return 0 if self.backend == "reference" else shape.partial_floats(1, self._card)

    def _make_plans(self, shape: CacheShape) -> list[Plan]:
        return [Plan(shape.max_seqs, shape.workers(x, self._card), x, self.device) for x in self._windows]

    def _storage(self, shape: CacheShape, index: int, old: Storage | None = None) -> Storage:
        layer = shape.layers[index]
        table = self._tables.tensors[self._windows.index(layer.window)]
        return storage.allocate_layer(layer, shape.pool_pages(layer.window), table, self.dtype, old)

    def _renew_scratch(self) -> None:
        self._shared.scratch, self._shared.scratch_floats = None, self._scratch_floats(self._shape)
        if self._shared.q_heads is not None:
            self._shared.reserve_scratch(self._shared.q_heads, self.device)

    def __repr__(self) -> str:
        formats = sorted({layer.format for layer in self.layers})
        return (
            f"PagedQuantCache({len(self.layers)} layers, {'+'.join(formats)}, {len(self.sequences)} of {self.max_seqs}"
            f" sequences, max_tokens={self.max_tokens}, backend={self.backend!r}, device='{self.device}')"
        )

    @property
    def max_tokens(self) -> int:
        return self._shape.max_tokens

    @property
    def max_seqs(self) -> int:
        return self._shape.max_seqs

    @property
    def sequences(self) -> list[int]:
        return list(self._allocator.sequences)

    def length(self, seq: int) -> int:
        return self._allocator[seq].length

    def memory(self) -> memory.MemoryReport:
        scratch = [backup.contents for backup in self._shared.backups] + [self._shared.scratch]
        return memory.report(self.layers, self._allocator, self._shape, sum(x.nbytes for x in scratch if x is not None))

    def tensors(self) -> list[Tensor]:
        """The device tensors that steps read and write. Only `grow` moves them."""
        own = [tensor for layer in self.layers for tensor in (layer.storage.pages, layer.storage.recent)]
        scratch = [] if self._shared.scratch is None else [self._shared.scratch]
        return own + self._tables.tensors + [plan.tensor for plan in self._plans] + scratch

    def _unfinished(self) -> Layer | None:
        """The first layer that an eager step still waits for. A step without tokens waits for none."""
        tokens = self._plans[0].tokens
        if self._shared.step is not None and not self._shared.graph_step and tokens:
            for layer in self.layers:
                if layer.rows < tokens:
                    return layer
        return None

    def _require_finished(self, call: str) -> None:
        if layer := self._unfinished():
            state = (
                "has not been called"
                if layer.rows == PENDING
                else f"got {layer.rows} of its {layer.plan.tokens} tokens"
            )
            raise StepError(
                f"{call} needs the step to be finished, but layer {layer.index} {state}: finish it or call abort_step()"
            )

    def _end_step(self) -> None:
        """A graph replayed from here until the next `begin_step` sees only padding."""
        if self._shared.step is not None:
            for plan in self._plans:
                plan.fill([], [], [], [], append=True)
        self._shared.step, self._shared.backups = None, []

    def add_sequence(self) -> int:
        """A new, empty sequence. Ids are never reused."""
        return self._allocator.add()

    def free(self, seq: int) -> None:
        self._allocator.free(seq)

    def begin_step(self, counts: Mapping[int, int], *, graph_rows: int | None = None, append: bool = True) -> None:
        """Announce a forward pass: new tokens per sequence, packed in this order. Lengths advance here.

        Pass `graph_rows` before capturing or replaying a decode graph of that many rows. With
        `append=False` the tokens only ask: layers are called as `layer(q)`, and see all that is cached.
        """
        self._require_finished("begin_step")
        if self._shared.graph_step:
            self._shared.step = self._shared.step and self._shared.step._replace(undoable=False)
        sequences, numbers = self._allocator.parse(counts)
        if graph_rows is not None:
            if len(numbers) > checks.whole("graph_rows", graph_rows):
                raise ValueError(f"counts must have at most graph_rows={graph_rows} sequences, got {len(numbers)}")
            if sum(numbers) != len(numbers):
                raise ValueError(f"counts must all be 1 when graph_rows is given, got {max(numbers)}")
        step = self._allocator.begin(sequences, numbers, append)
        self._shared.backups = []
        try:
            self._shared.backups = transfer.back_up(step, self.layers, self._windows)
            self._tables.apply(step.changes)
            slots, floors = [s.slot for s in sequences], [s.floor for s in sequences]
            for plan in self._plans:
                plan.fill(slots, step.lengths, numbers, floors, append)
        except BaseException:
            self._undo(step)
            raise
        self._shared.step, self._shared.graph_step = step, graph_rows is not None
        for layer in self.layers:
            layer.rows = PENDING

    def _undo(self, step: Step) -> None:
        self._allocator.undo(step)
        for backup in self._shared.backups:
            backup.restore()
        self._shared.step = step
        self._end_step()
        self._tables.rewrite([sequence for sequence in step.sequences if sequence.live])

    def abort_step(self) -> bool:
        """Undo an unfinished step, or the latest graph step, exactly. Returns whether there was one."""
        step = self._shared.step
        if step is None or not (step.undoable if self._shared.graph_step else self._unfinished()):
            return False
        self._undo(step)
        return True

    def fork(self, seq: int) -> int:
        """A new sequence with the same tokens, sharing the full pages."""
        self._require_finished("fork")
        new = self._allocator.fork(seq)
        self._end_step()
        parent, child = self._allocator[seq], self._allocator[new]
        for layer in self.layers:
            layer.storage.recent[child.slot] = layer.storage.recent[parent.slot]
        self._tables.copy_row(parent, child)
        return new

    def check_truncate(self, seq: int, length: int) -> None:
        """Raise what `truncate` would, without changing anything."""
        self._allocator.check_truncation(self._allocator[seq], length)

    def truncate(self, seq: int, length: int) -> None:
        """Keep the first `length` tokens. Within 32 tokens of the greatest length reached, this is exact."""
        self._require_finished("truncate")
        sequence = self._allocator[seq]
        length = self._allocator.check_truncation(sequence, length)
        self._end_step()
        if length % PAGE and sequence.ring_floor > length // PAGE:
            for layer in self.layers:
                storage.reopen(layer.storage, sequence.slot, length // PAGE)
        self._allocator.truncate(sequence, length)

    def _export(self, call: str, seq: int) -> saved.SavedSequence:
        self._require_finished(call)
        return transfer.export(
            self._allocator[seq], self.layers, self._windows, saved.describe(self._shape, self.dtype)
        )

    def _starts(self, sequence: saved.SavedSequence, name: str) -> list[PageList]:
        return [PageList(first) for first in sequence.first_pages(self._shape, self.dtype, name)]

    def _import(self, sequence: saved.SavedSequence, starts: list[PageList]) -> int:
        seq = self._allocator.add(sequence.length, sequence.floor, starts)
        self._end_step()
        try:
            transfer.fill(self._allocator[seq], self.layers, self._windows, sequence)
            self._tables.rewrite([self._allocator[seq]])
        except BaseException:
            self.free(seq)
            raise
        return seq

    def offload(self, seq: int) -> saved.SavedSequence:
        """Move a sequence to host memory, bit for bit, and free it here."""
        sequence = self._export("offload", seq)
        self.free(seq)
        return sequence

    def restore(self, sequence: saved.SavedSequence, *, prefix: int | None = None) -> int:
        """Bring an offloaded sequence back as a new one, sharing the leading pages that `prefix` holds too."""
        self._require_finished("restore")
        if not isinstance(sequence, saved.SavedSequence):
            raise TypeError(f"sequence must be what offload returned, got {type(sequence).__name__}")
        starts = self._starts(sequence, "sequence")
        if prefix is not None:
            transfer.share_prefix(starts, self._allocator[prefix], self.layers, self._windows, sequence)
        return self._import(sequence, starts)

    def save(self, seq: int, path: saved.FilePath) -> None:
        """Write a sequence to a safetensors file, atomically."""
        saved.write(self._export("save", seq), path)

    def load(self, path: saved.FilePath) -> int:
        """Read a saved sequence, as a new sequence."""
        self._require_finished("load")
        name = repr(str(path))
        sequence = saved.read(path, lambda x: self._allocator.check_room(x.length, self._starts(x, name)))
        return self._import(sequence, self._starts(sequence, name))

    def grow(
        self, *, max_tokens: int | None = None, max_seqs: int | None = None, max_rollback: int | None = None
    ) -> None:
        """Enlarge the pool, a layer at a time. The tensors move, so graphs must be captured again."""
        self._require_finished("grow")

        def larger(name: str, value: int | None, limit: int) -> int:
            current: int = getattr(self._shape, name)
            return current if value is None else checks.whole(name, value, current, limit)

        shape = replace(
            self._shape,
            max_tokens=larger("max_tokens", max_tokens, checks.MAX_TOKENS),
            max_seqs=larger("max_seqs", max_seqs, checks.MAX_SEQS),
            max_rollback=larger("max_rollback", max_rollback, checks.MAX_CONTEXT),
        )
        storage.check_room(shape, self.device)
        self._end_step()
        # If memory runs out on the way, every layer still holds its tokens and has the one current table.
        self._tables, plans = PageTables(shape, self.device, self._tables), self._make_plans(shape)
        for layer in self.layers:
            layer.storage = layer.storage._replace(table=self._tables.tensors[self._windows.index(layer.window)])
        for layer in self.layers:
            layer.storage = self._storage(shape, layer.index, layer.storage)
        for layer in self.layers:
            layer.plan = plans[self._windows.index(layer.window)]
        self._plans, self._shape, self._shared.scratch_limit = plans, shape, None
        self._allocator.grow(shape)
        self._renew_scratch()
