"""PagedQuantCache: the allocator, the layers' tensors and the steps that join them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from kvquant.cache import cuts, memory, saved, transfer, warming
from kvquant.cache.allocator import Allocator, Growth
from kvquant.cache.arguments import check_graph_step, parse_shape, resized, within_budget
from kvquant.cache.groups import LayerGroup
from kvquant.cache.layer import Layer
from kvquant.cache.scratch import Scratch
from kvquant.cache.sequences import Mark, PageList, Sequence
from kvquant.cache.step import Step
from kvquant.format import checks
from kvquant.format.checks import FormatSpec
from kvquant.format.errors import OutOfPagesError
from kvquant.format.layout import ROLLBACK
from kvquant.format.sizes import CacheShape
from kvquant.kernels import backends
from kvquant.ops import inputs, storage

T = TypeVar("T")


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
        shape = parse_shape(num_layers, num_kv_heads, head_dim, format, num_q_heads, window, dtype)
        shape = resized(
            shape, 1, max_tokens=max_tokens, max_seqs=max_seqs, max_context=max_context, max_rollback=max_rollback
        )
        if (max_tokens is None) == (max_bytes is None):
            raise ValueError(f"exactly one of max_tokens and max_bytes must be given, got {max_tokens} and {max_bytes}")
        self.dtype, self.device = dtype, storage.parse_device(device)
        self.backend = backends.choose(backend, self.device)
        self._card = backends.load(self.backend).card_of(self.device)
        splits_on = None if self.backend == "reference" else self._card
        self._scratch = Scratch(splits_on, num_q_heads, max_bytes is not None, self.device)
        if max_bytes is not None:
            shape = within_budget(shape, max_bytes, self._scratch)
        storage.check_room(shape, self.device)

        self._model: dict[str, Any] | None = None
        self._allocator = Allocator(shape)
        self._groups = [LayerGroup(index, window) for index, window in enumerate(shape.windows)]
        for group in self._groups:
            group.use(*group.allocate(shape, self._card, self.device))
            group.add_layers(shape, dtype)
        self._step = Step(self._allocator, self._groups, self.device, self.backend)
        layers = [
            Layer(x, group, self._step, self._scratch, self.backend) for group in self._groups for x in group.layers
        ]
        self.layers = tuple(sorted(layers, key=lambda layer: layer.index))
        self._scratch.tensor = self._scratch.reserve(shape)

    @classmethod
    def from_config(
        cls, config: Any, format: FormatSpec | list[FormatSpec] = "int8", *, tp: int = 1, **options: Any
    ) -> PagedQuantCache:
        """A cache for one of `tp` ranks, with a layer for each of the model's that has keys of its own.

        `config` is a model id, a path, a dict or a transformers config. `options` are the constructor's.
        """
        from kvquant.sizing.config_rules import read_architecture

        architecture = read_architecture(config)
        cache = cls(format=format, **architecture.per_rank(tp).cache_arguments() | options)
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
        return self._settled().shape.max_tokens

    @property
    def max_seqs(self) -> int:
        return self._settled().shape.max_seqs

    @property
    def sequences(self) -> list[int]:
        return list(self._settled().sequences)

    def length(self, seq: int) -> int:
        return self._settled()[seq].length

    def memory(self) -> memory.MemoryReport:
        return memory.report(self.layers, self._settled(), self._step.device_bytes + self._scratch.nbytes)

    def tensors(self) -> list[Tensor]:
        """The device tensors that steps read and write. Those that a graph holds move only when the cache grows."""
        self._settled()
        own = [tensor for layer in self.layers for tensor in (layer.storage.pages, layer.storage.recent)]
        shared = [tensor for group in self._groups for tensor in (group.table, group.plan.tensor)]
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
        if num_q_heads is None and self._scratch.q_heads is None:
            raise ValueError("num_q_heads must be given, to warm_up or to the cache, got None")
        heads = checks.whole("num_q_heads", self._scratch.q_heads if num_q_heads is None else num_q_heads)
        recent = self.layers[0].storage.recent
        q = recent.new_empty(0, heads, recent.shape[-1])
        inputs.check_attention(q, None, None, recent, self._scratch.q_heads)
        for group in self._groups:
            options = inputs.parse_options(q, group.window, None, softcap, sinks, alibi_slopes)
            storages = [layer.storage for layer in group.layers]
            warming.warm_up(self.backend, storages, group.plan, heads, options, return_lse, self._scratch.tensor)

    def _add(
        self, like: Sequence | saved.SavedSequence, starts: list[PageList], fill: Callable[[Sequence], object]
    ) -> int:
        allocator = self._allocator
        allocator.check_room(like.length, starts)
        seq = allocator.next_id
        with self._step.journal.change(lambda: allocator.sequences.pop(seq, None)):
            fill(allocator.add(like.length, like.floor, like.cuts, starts))
            return seq

    def add_sequence(self) -> int:
        """A new, empty sequence. Ids are never reused."""
        starts = [PageList() for _ in self._settled().pools]
        return self._add(Sequence(0, starts), starts, lambda sequence: None)

    def _remove(self, seq: int, result: T) -> T:
        """`result` is handed over inside the commit, so that no interruption loses both it and the sequence."""
        sequence = self._settled()[seq]
        with self._step.journal.change(partial(self._allocator.put_back, int(seq), sequence)):
            self._allocator.remove(int(seq))
            return result

    def free(self, seq: int) -> None:
        self._remove(seq, None)

    def begin_step(
        self, counts: Mapping[int, int], *, graph_rows: int | None = None, append: bool = True, hold: bool = False
    ) -> None:
        """Announce a forward pass: new tokens per sequence, packed in this order. Lengths advance here.

        Pass `graph_rows` before capturing or replaying a decode graph of that many rows. With
        `append=False` the tokens only ask: layers are called as `layer(q)`, and see all that is cached.
        With `hold=True`, `abort_step` can undo the step even after its last layer, until `end_step`.
        """
        self._step.require_finished("begin_step")
        self._step.close()
        sequences, numbers = self._allocator.parse(counts)
        if graph_rows is not None:
            check_graph_step(graph_rows, numbers)
        growth = self._allocator.plan_growth(sequences, numbers, append)
        if growth.busy and not self._step.rows.have_room_for(growth):
            self._make_room_in_tables(growth)
            growth = self._allocator.plan_growth(sequences, numbers, append)
        self._step.begin(growth, append, graph_rows is not None, hold, self._scratch.budgeted)

    def _make_room_in_tables(self, growth: Growth) -> None:
        """Only many forks of a long prompt, all in one step, need more entries than the tables start with."""
        rows, shape = self._step.rows, self._allocator.shape
        needed = rows.needed(growth.ends)
        if needed <= rows.count:
            return
        if self._step.graphed or self._scratch.budgeted:
            raise OutOfPagesError(
                f"the page table is too small for {len(growth.ends):,} sequences of {sum(growth.ends):,} tokens in one"
                " step, and cannot grow under a graph or max_bytes: pass max_context, to the cache or to grow()"
            )
        self._resize(replace(shape, least_table_rows=2 * needed))

    def end_step(self) -> None:
        """Make a finished step final. Only a step begun with `hold=True` needs this, to release its backups early."""
        self._step.require_finished("end_step")
        self._step.close()

    def abort_step(self) -> bool:
        """Undo an unfinished or held step, or the latest graph step, exactly. Returns whether there was one."""
        return self._step.abort()

    def fork(self, seq: int) -> int:
        """A new sequence with the same tokens, sharing the full pages."""
        self._step.require_finished("fork")
        parent = self._allocator[seq]
        self._allocator.check_room(parent.length, parent.lists)
        self._step.end()
        parent.quiet_until = 0  # its open page is shared too: it holds nothing yet, and whoever grows takes a fresh one

        def copy_rings(child: Sequence) -> None:
            for layer in self.layers:
                layer.storage.recent[child.slot] = layer.storage.recent[parent.slot]

        return self._add(parent, parent.lists, copy_rings)

    def check_truncate(self, seq: int, length: int) -> None:
        """Raise what `truncate` would, without changing anything."""
        self._allocator.check_truncation(self._settled()[seq], length)

    def truncate(self, seq: int, length: int) -> None:
        """Keep the first `length` tokens. Within 32 tokens of the greatest length reached, this is exact."""
        self._step.require_finished("truncate")
        sequence = self._allocator[seq]
        length = self._allocator.check_truncation(sequence, length)
        kept = cuts.after_truncation(sequence, length, self.layers)
        parts = cuts.ring_parts(sequence, length, self.layers) if cuts.reopens_page(sequence, length) else []
        mark, overwritten = Mark(sequence), [part.to("cpu", copy=True) for part in parts]

        def undo() -> None:
            mark.go_back()
            cuts.write(parts, overwritten)

        self._step.end()
        with self._step.journal.change(undo):
            cuts.write(parts, cuts.reopened(kept[-1]) if parts else ())
            self._allocator.truncate(sequence, length, kept)

    def _export(self, call: str, seq: int) -> saved.SavedSequence:
        self._step.require_finished(call)
        layout = saved.describe(self._allocator.shape, self.dtype, self._model)
        return transfer.export(self._allocator[seq], self.layers, layout)

    def _starts(self, sequence: saved.SavedSequence, name: str) -> list[PageList]:
        sequence.check_model(self._model, name)
        return [PageList(first) for first in sequence.first_pages(self._allocator.shape, self.dtype, name)]

    def _import(self, sequence: saved.SavedSequence, starts: list[PageList]) -> int:
        self._allocator.check_room(sequence.length, starts)
        self._step.end()
        shared = [len(start.held(sequence.length)) for start in starts]
        return self._add(sequence, starts, lambda new: transfer.fill(new, self.layers, sequence, shared))

    def offload(self, seq: int) -> saved.SavedSequence:
        """Move a sequence to host memory, bit for bit, and free it here."""
        return self._remove(seq, self._export("offload", seq))

    def restore(self, sequence: saved.SavedSequence, *, prefix: int | None = None) -> int:
        """Bring an offloaded sequence back as a new one, sharing the leading pages that `prefix` holds too."""
        self._step.require_finished("restore")
        if not isinstance(sequence, saved.SavedSequence):
            raise TypeError(f"sequence must be what offload returned, got {type(sequence).__name__}")
        starts = self._starts(sequence, "sequence")
        if prefix is not None:
            transfer.share_prefix(starts, self._allocator[prefix], self.layers, sequence)
        return self._import(sequence, starts)

    def save(self, seq: int, path: saved.FilePath) -> None:
        """Write a sequence to a safetensors file, atomically."""
        saved.write(self._export("save", seq), path)

    def load(self, path: saved.FilePath) -> int:
        """Read a saved sequence, as a new sequence."""
        self._step.require_finished("load")
        name = repr(str(path))
        sequence = saved.read(path, lambda x: self._allocator.check_room(x.length, self._starts(x, name)))
        return self._import(sequence, self._starts(sequence, name))

    def grow(
        self,
        *,
        max_tokens: int | None = None,
        max_seqs: int | None = None,
        max_rollback: int | None = None,
        max_context: int | None = None,
    ) -> None:
        """Enlarge the pool, a layer at a time. The tensors move, so graphs must be captured again."""
        self._step.require_finished("grow")
        shape = self._allocator.shape
        longest = max((sequence.length for sequence in self._allocator.sequences.values()), default=1)
        sizes = {
            "max_tokens": max_tokens,
            "max_seqs": max_seqs,
            "max_rollback": max_rollback,
            "max_context": max_context,
        }
        unbudgeted = replace(shape, max_workers=CacheShape.max_workers, max_workspace=CacheShape.max_workspace)
        self._resize(resized(unbudgeted, longest, **sizes))

    def _resize(self, shape: CacheShape) -> None:
        """A layer is sound with tensors that are larger than the shape says, so those move before the commit."""
        storage.check_room(shape, self.device)
        self._step.end()
        self._step.retire_graphs()
        fresh = [group.allocate(shape, self._card, self.device) for group in self._groups]
        for group in self._groups:
            group.enlarge_layers(shape)

        def commit() -> None:
            for group, (table, plan) in zip(self._groups, fresh, strict=True):
                group.use(table, plan)
            self._allocator.resize(shape)
            self._step.rows.clear()
            self._scratch.release()

        with self._step.journal.change(commit):
            commit()
        self._scratch.tensor = self._scratch.reserve(shape)
