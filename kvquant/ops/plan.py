"""A step's plan: made once, on the host or on the device, and read by every layer's kernels on the device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvquant.format import checks
from kvquant.format.layout import HEADER, PAGE, PLAN_WIDTH, SHORT_STEP, TASK_TOKENS, plan_rows
from kvquant.format.sizes import first_seen_page, workers_for
from kvquant.kernels import backends, operations, planning
from kvquant.kernels.calls import Batch, Chunk, Extent, Schedule, Storage
from kvquant.kernels.planning import Sequences
from kvquant.kernels.reference.tokens import read_plan
from kvquant.kernels.settings import Settings
from kvquant.ops import devices, inputs, storage


class Plan:
    """The device tensor never moves, so a captured graph follows each update."""

    def __init__(
        self, max_seqs: int, workers: int, extent: Extent, device: torch.device, settings: Settings | None = None
    ) -> None:
        self.max_seqs, self.workers, self.extent, self.settings = max_seqs, workers, extent, settings
        self.num_slots = max_seqs  # the rings that it may name. `max_seqs` is the same for rows of the table
        self.tensor = devices.allocate((plan_rows(max_seqs), PLAN_WIDTH), torch.int32, device).zero_()
        self._decode_schedule = Schedule(self.tensor, workers, task_tokens=1, has_chunks=False, settings=settings)
        self._filled = self.tensor  # its first rows, which take a while to slice
        self._lookahead = planning.Lookahead(extent, partial(devices.staged, device=device))
        self.prepared: dict[Any, Any] = {}  # a LayerGroup's calls on this plan, by layer, and its page writers
        self.clear()

    def clear(self) -> None:
        """All rows of q are then padding."""
        self.tensor[:2].zero_()
        self.tokens, self.append, self.fills_pages = 0, True, False
        self.decoding, self.task_tokens, self.has_chunks, self.tasks = True, 1, False, 0
        self.chunks: Sequence[Chunk] = ()
        self._exact = True  # whether `tasks` and `chunks` are this step's, or a bound that later steps keep to

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"prepared": {}, "_filled": self.tensor}  # they would be the original's

    def empty_copy(self) -> Plan:
        return Plan(self.max_seqs, self.workers, self.extent, self.tensor.device, self.settings)

    def check_serves(self, layer: Storage) -> None:
        """Raise unless the kernels can run this plan on `layer`."""
        storage.check_layer(layer)
        if self.tensor.device != layer.table.device:
            raise ValueError(f"plan must be on device {layer.table.device}, got {self.tensor.device}")
        if self.num_slots > layer.recent.shape[0]:
            raise ValueError(f"recent must have the plan's {self.num_slots} slots, got {layer.recent.shape[0]}")
        if self.max_seqs > layer.table.shape[0]:
            raise ValueError(f"table must have the plan's {self.max_seqs} rows, got {layer.table.shape[0]}")

    def check_call(self, name: str, rows: int, has_keys: bool) -> None:
        """Compiled code leaves the rows unchecked: it would recompile whenever the step's size changed."""
        if not torch.compiler.is_compiling() and rows < self.tokens:
            raise ValueError(f"{name} must have a row for each of the step's {self.tokens} tokens, got {rows}")
        if has_keys != self.append:
            expected, got = ("tensors", "None") if self.append else ("None", "tensors")
            raise ValueError(f"k and v must be {expected} in a step with append={self.append}, got {got}")

    @property
    def any_schedule(self) -> Schedule:
        """It serves whatever the plan holds."""
        return self._decode_schedule._replace(task_tokens=TASK_TOKENS, has_chunks=True)

    @property
    def schedule(self) -> Schedule:
        """Compiled code guards on all that it reads, so it learns only whether the step decodes."""
        if self.decoding:
            return self._decode_schedule
        if torch.compiler.is_compiling():
            return self.any_schedule
        schedule = Schedule(self.tensor, self.workers, self.task_tokens, self.has_chunks, self.settings)
        if self._exact and devices.is_capturing(self.tensor):
            return schedule
        return schedule._replace(tasks=self.tasks, chunks=self.chunks)

    @property
    def calls(self) -> Tensor:
        """How many layer calls the device has run on this plan, as a view of it."""
        return self.tensor[0, HEADER.calls]

    def fill(self, sequences: Sequences, append: bool = True, max_rows: int = 1) -> None:
        """Plan a step from lists that are known to be valid."""
        self.tokens, self.append = sum(sequences.counts), append
        self.decoding, self._exact = self.tokens == len(sequences.counts), True
        if ahead := self.decoding and append and self._lookahead.take(sequences, max_rows):
            rows, self.fills_pages = ahead
            self.task_tokens, self.has_chunks, self.tasks, self.chunks = 1, False, self.tokens, ()
        else:
            arrays = planning.as_arrays(sequences)
            made = planning.make_rows(arrays, self.extent, decoding=self.decoding, append=append, max_rows=max_rows)
            rows = devices.staged(made, self.tensor.device)
            self._describe(arrays.lengths, arrays.counts)
        if self._filled.shape != rows.shape:
            self._filled = self.tensor[: len(rows)]
        self._filled.copy_(rows, non_blocking=True)

    def _describe(self, length: NDArray[np.integer], count: NDArray[np.integer]) -> None:
        """What the launches depend on. Only the chunks' lengths must be exact."""
        self._exact, self.fills_pages = True, self.append and bool(planning.fills_pages(length, count))
        if self.decoding:
            self.task_tokens, self.has_chunks, self.tasks, self.chunks = 1, False, len(count), ()
            return
        short, tasks = count <= SHORT_STEP, planning.tasks_of(count)
        self.task_tokens = planning.task_tokens(int(count.max(initial=0, where=short)))
        self.has_chunks, self.tasks, self.chunks = not short.all(), int(tasks.sum()), ()
        if self.has_chunks and self.append:
            columns = np.stack([tasks.cumsum() - tasks, length, count, count.cumsum() - count], 1)
            self.chunks = list(map(Chunk._make, columns[~short].tolist()))

    def fill_on_device(self, backend: str, batch: Batch, known: NDArray[np.integer] | None = None) -> None:
        """Plan a step from tensors. `known` are the lengths and the counts as far as the host has them."""
        operations.plan(backend, self.tensor, batch, self.extent)
        self.tokens, self.append, self.decoding = 0, True, batch.max_count == 1
        if known is None or self.decoding:
            most = min(batch.max_count, SHORT_STEP)
            self.task_tokens, self.has_chunks = planning.task_tokens(most), batch.max_count > SHORT_STEP
            self.tasks, self.chunks = len(batch.slots) * -(-most // TASK_TOKENS), ()
            self._exact = False
        else:
            self._describe(known[0], known[1])
        self.fills_pages = True


def make_plan(
    layer: Storage,
    *,
    window: int | None = None,
    attention_chunk: int | None = None,
    backend: str | None = None,
    settings: Settings | None = None,
) -> Plan:
    """An empty plan, to be shared by the layers that have this one's table, slots and window.

    Args:
        window: Each query sees this many tokens, its own included.
        attention_chunk: Instead, each query sees back to the last multiple of this many tokens.
        settings: They replace the Triton kernels' launch settings, which is how `kvquant tune` tries them.
    """
    storage.check_layer(layer)
    card = backends.load(backends.choose(backend, layer.table.device)).card_of(layer.pages.device)
    num_pages, kv_heads, _ = layer.pages.shape
    max_seqs = checks.whole("the table's rows", len(layer.table), 1, checks.MAX_SEQS)
    if settings is not None and not isinstance(settings, Settings):
        raise TypeError(f"settings must be a Settings record or None, got {type(settings).__name__}")
    workers, size = workers_for(kv_heads, num_pages, max_seqs, card), checks.parse_window(window, attention_chunk)
    extent = Extent(size, aligned=attention_chunk is not None, table_pages=layer.table.shape[1])
    plan = Plan(max_seqs, workers, extent, layer.pages.device, settings)
    plan.num_slots = len(layer.recent)
    return plan


def _distinct(name: str, numbers: Sequence[int], limit: int) -> list[int]:
    checked = [checks.whole(name, number, 0, limit - 1) for number in numbers]
    if len(set(checked)) < len(checked):
        raise ValueError(f"{name} must all differ, got {checked}")
    return checked


def plan_step(
    plan: Plan,
    slots: Sequence[int],
    lengths: Sequence[int],
    counts: Sequence[int],
    floors: Sequence[int] | None = None,
    *,
    table_rows: Sequence[int] | None = None,
    append: bool = True,
) -> None:
    """Update `plan` in place from host lists with an entry for each sequence, in the order of the step's tokens.

    Args:
        slots: Each sequence's ring.
        lengths: Its tokens before the step.
        counts: Its tokens in the step.
        floors: Its leading pages whose tokens the ring lacks. The default is 0.
        table_rows: Its row of the page table. The default is its slot.
        append: False for a step whose tokens only ask.

    Raises:
        ValueError: If a number is out of range, or a slot or row is named twice.
    """
    floors = [0] * len(slots) if floors is None else floors
    table_rows = slots if table_rows is None else table_rows
    sizes = [len(x) for x in (slots, lengths, counts, floors, table_rows)]
    if len(set(sizes)) > 1:
        raise ValueError(f"slots, lengths, counts, floors and table_rows must be equally long, got {sizes}")
    slots = _distinct("slots", slots, plan.num_slots)
    table_rows = _distinct("table_rows", table_rows, plan.max_seqs)
    lengths = [checks.whole("lengths", length, 0, checks.MAX_CONTEXT) for length in lengths]
    counts = [checks.whole("counts", count, 1, checks.MAX_CONTEXT) for count in counts]
    floors = [checks.whole("floors", floor, 0, length // PAGE) for floor, length in zip(floors, lengths, strict=True)]
    checks.whole("the sum of counts", sum(counts), 0, checks.MAX_STEP_PAIRS)
    checks.whole("the sum of lengths", sum(lengths), 0, checks.MAX_TABLE_ENTRIES * PAGE)
    plan.fill(Sequences(slots, lengths, counts, floors, table_rows), append)


def _check_vector(name: str, x: Any, size: int, plan: Plan, strided: bool = False) -> None:
    inputs.check_in_place(name, x, (torch.int32,), plan.tensor.device)
    if x.shape != (size,) or not (strided or x.is_contiguous()):
        kind = "" if strided else "contiguous "
        raise ValueError(f"{name} must be a {kind}tensor of shape [{size}], got shape {list(x.shape)}")


def plan_on_device(
    plan: Plan,
    starts: Tensor,
    ends: Tensor,
    slots: Tensor,
    *,
    max_count: int,
    marks: Tensor | None = None,
    padding_slot: int = -1,
    known: tuple[Sequence[int], Sequence[int]] | None = None,
    backend: str | None = None,
) -> None:
    """Update `plan` from int32 tensors on its device, without waiting for them. It can be captured and compiled.

    Sequence i has row i of the page table. One without tokens is skipped. One whose slot is `padding_slot` or outside
    the rings, or that has more than `max_count` tokens, ends the step: from there on, all rows are padding.

    Args:
        starts: [sequences + 1]: each sequence's first row of q, from 0, and then the number of tokens.
        ends: [sequences]: each one's length after the step.
        slots: [sequences], with any stride: each one's ring.
        max_count: No sequence has more tokens in this step, or in any replay of it.
        marks: [slots], with any stride. Zero a slot's entry when it gets a new sequence, which must then be a whole
            number of pages long. The planner keeps the sequence's floor there, plus one. Without, floors are 0.
        known: The lengths before the step and the counts, on the host. Given those, chunks attend through PyTorch's
            faster kernel. Only the lengths of sequences with more than 16 tokens in the step must be exact.

    Raises:
        ValueError: If a tensor has another shape, dtype or device.
    """
    inputs.check_tensor("slots", slots, (torch.int32,), plan.tensor.device)
    seqs = slots.numel()
    if seqs > plan.max_seqs:
        raise ValueError(f"slots must have at most an entry for each of the table's {plan.max_seqs} rows, got {seqs}")
    _check_vector("slots", slots, seqs, plan, strided=True)
    _check_vector("starts", starts, seqs + 1, plan)
    _check_vector("ends", ends, seqs, plan)
    if marks is not None:
        _check_vector("marks", marks, plan.num_slots, plan, strided=True)
    max_count = checks.whole("max_count", max_count, 1, checks.MAX_STEP_PAIRS)
    padding_slot = checks.whole("padding_slot", padding_slot, -1, 2**31 - 1)
    on_host = None
    if known is not None:
        if [len(x) for x in known] != [seqs, seqs]:
            raise ValueError(f"known must be {seqs} lengths and {seqs} counts, got {[len(x) for x in known]}")
        on_host = np.array(known, np.int64)
        for extreme in on_host.min(initial=0), on_host.max(initial=0):
            checks.whole("known", extreme, 0, checks.MAX_CONTEXT)
    batch = Batch(starts, ends, slots, marks, plan.num_slots, padding_slot, max_count)
    plan.fill_on_device(backends.choose(backend, plan.tensor.device), batch, on_host)


def check_tables(layer: Storage, plan: Plan) -> None:
    """Raise if the planned step would miss a page or overwrite one in use. For debugging: it syncs."""
    plan.check_serves(layer)
    entries, append = read_plan(plan.tensor)
    table, width, window = layer.table.cpu(), layer.table.shape[1], plan.extent.window
    users: dict[int, tuple[int, bool]] = {}
    for entry in entries:
        end = entry.length + entry.tokens * append
        if end > width * PAGE:
            raise ValueError(
                f"slot {entry.slot} must stay within the table's {width} pages ({width * PAGE} tokens),"
                f" got {end} tokens"
            )
        oldest_kept = first_seen_page(end, window)
        for index, page in enumerate(table[entry.table_row, entry.first_page : end // PAGE].tolist(), entry.first_page):
            if index >= entry.paged and index < oldest_kept and page == -1:
                continue
            if not 0 <= page < len(layer.pages):
                raise ValueError(
                    f"table[{entry.table_row}, {index}] must be a page from 0 to {len(layer.pages) - 1}, got {page}"
                )
            if index >= oldest_kept:
                writes = index >= entry.length // PAGE
                if page in users and (writes or users[page][1]):
                    raise ValueError(
                        f"page {page} is written in this step, so it must have one user,"
                        f" got slots {users[page][0]} and {entry.slot}"
                    )
                users[page] = entry.slot, writes
