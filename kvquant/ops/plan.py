"""A step's plan: made once, on the host or on the device, and read by every layer's kernels on the device."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kvquant.format import checks
from kvquant.format.layout import (
    PAGE,
    PLAN_WIDTH,
    SHORT_STEP,
    TASK_TOKENS,
    Header,
    partial_rows,
    partial_width,
    plan_rows,
)
from kvquant.format.sizes import WORKSPACE_TOKENS, workers_for
from kvquant.kernels import backends, operations, planning
from kvquant.kernels.calls import Batch, Chunk, Options, Schedule, Storage
from kvquant.kernels.reference.tokens import read_plan
from kvquant.kernels.settings import Settings
from kvquant.ops import devices, inputs, storage
from kvquant.ops.devices import staged


def _task_tokens(longest: int) -> int:
    """The rows that the kernels keep for each task, if no short count is above `longest`. 3 would be one more size."""
    return longest if longest <= 2 else TASK_TOKENS


class Plan:
    """The device tensor never moves, so a captured graph follows each update.

    `window` is the most tokens that a query sees. With `aligned`, it starts at a multiple of its size.
    """

    def __init__(
        self,
        max_seqs: int,
        workers: int,
        window: int | None,
        device: torch.device,
        settings: Settings | None = None,
        aligned: bool = False,
    ) -> None:
        self.max_seqs, self.workers, self.settings = max_seqs, workers, settings
        self.window, self.aligned = window, aligned
        self.num_slots = max_seqs  # the rings that it may name. `max_seqs` is the same for rows of the table
        with torch.inference_mode(False):
            self.tensor = torch.zeros(plan_rows(max_seqs), PLAN_WIDTH, dtype=torch.int32, device=device)
        self.decode_schedule = Schedule(self.tensor, workers, 1, False, settings)
        self.tokens, self.append = 0, True
        self.decoding, self.task_tokens, self.has_chunks = True, 1, False
        self.tasks = 0
        self.chunks: Sequence[Chunk] = ()
        self.fills_pages = False
        self._exact = True  # whether `tasks` and `chunks` are this step's, or a bound that later steps keep to

    def empty_copy(self) -> Plan:
        return Plan(self.max_seqs, self.workers, self.window, self.tensor.device, self.settings, self.aligned)

    def check_serves(self, layer: Storage) -> None:
        """Raise unless the kernels can run this plan on `layer`."""
        storage.check_layer(layer)
        if self.tensor.device != layer.table.device:
            raise ValueError(f"plan must be on device {layer.table.device}, got {self.tensor.device}")
        if self.num_slots > layer.recent.shape[0]:
            raise ValueError(f"recent must have the plan's {self.num_slots} slots, got {layer.recent.shape[0]}")
        if self.max_seqs > layer.table.shape[0]:
            raise ValueError(f"table must have the plan's {self.max_seqs} rows, got {layer.table.shape[0]}")

    @property
    def schedule(self) -> Schedule:
        """Compiled code guards on all that it reads, so it learns only whether the step decodes."""
        if self.decoding:
            return self.decode_schedule
        if torch.compiler.is_compiling():
            return Schedule(self.tensor, self.workers, TASK_TOKENS, True, self.settings)  # serves any plan
        schedule = Schedule(self.tensor, self.workers, self.task_tokens, self.has_chunks, self.settings)
        if self._exact and self.tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            return schedule
        return schedule._replace(tasks=self.tasks, chunks=self.chunks)

    @property
    def calls(self) -> Tensor:
        """How many layer calls the device has run on this plan, as a view of it."""
        return self.tensor[0, Header.CALLS]

    def fill(
        self,
        slots: Sequence[int],
        lengths: Sequence[int],
        counts: Sequence[int],
        floors: Sequence[int],
        append: bool,
        table_rows: Sequence[int] | None = None,
        max_rows: int = 1,
    ) -> None:
        """Plan a step from arguments that are known to be valid. By default a sequence's table row is its slot."""
        rows_of_table = slots if table_rows is None else table_rows
        packed = struct.pack(f"{5 * len(counts)}i", *slots, *lengths, *counts, *floors, *rows_of_table)
        sequences = np.ndarray((5, len(counts)), np.int32, packed)  # twice as fast as np.array
        self.tokens, self.append = sum(counts), append
        self.decoding = self.tokens == len(counts)
        rows = planning.make_rows(sequences, self.decoding, append, max_rows, self.window, self.aligned)
        self._describe(sequences[1], sequences[2])
        self.tensor[: len(rows)].copy_(staged(rows, self.tensor.device), non_blocking=True)

    def _describe(self, length: NDArray[np.integer], count: NDArray[np.integer]) -> None:
        """What the launches depend on. Only the chunks' lengths must be exact."""
        self._exact = True
        self.fills_pages = self.append and bool(np.count_nonzero((length ^ (length + count)) >= PAGE))
        if self.decoding:
            self.task_tokens, self.has_chunks, self.tasks, self.chunks = 1, False, len(count), ()
            return
        short, tasks = count <= SHORT_STEP, planning.tasks_of(count)
        self.task_tokens, self.has_chunks = _task_tokens(int(count.max(initial=0, where=short))), not short.all()
        self.tasks, self.chunks = int(tasks.sum()), ()
        if self.has_chunks and self.append:
            columns = np.stack([tasks.cumsum() - tasks, length, count, count.cumsum() - count], 1)
            self.chunks = list(map(Chunk._make, columns[~short].tolist()))

    def fill_on_device(self, backend: str, batch: Batch, known: NDArray[np.integer] | None = None) -> None:
        """Plan a step from tensors. `known` are the lengths and the counts as far as the host has them."""
        operations.plan(backend, self.tensor, batch, self.window, self.aligned)
        self.tokens, self.append, self.decoding = 0, True, batch.max_count == 1
        if known is None or self.decoding:
            most = min(batch.max_count, SHORT_STEP)
            self.task_tokens, self.has_chunks = _task_tokens(most), batch.max_count > SHORT_STEP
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
    plan = Plan(max_seqs, workers, size, layer.pages.device, settings, attention_chunk is not None)
    plan.num_slots = len(layer.recent)
    return plan


def make_scratch(layer: Storage, plan: Plan, num_q_heads: int, max_tokens: int | None = None) -> Tensor:
    """Memory for `attend(..., scratch=)`, which all layers of this shape may use in turn.

    It holds the partial results of any step of up to `max_tokens` tokens, and the workspace of a long chunk. The
    default is one token for each of the plan's sequences.
    """
    plan.check_serves(layer)
    heads, seqs = checks.whole("num_q_heads", num_q_heads, 1, checks.MAX_HEADS), plan.max_seqs
    tasks, task_tokens = seqs, 1
    if max_tokens is not None:
        more = checks.whole("max_tokens", max_tokens) // TASK_TOKENS
        tasks, task_tokens = min(seqs + more, seqs * SHORT_STEP // TASK_TOKENS), TASK_TOKENS
    partials = partial_rows(plan.workers, tasks, task_tokens) * heads * partial_width(layer.record.head_dim)
    _, kv_heads, _, _, head_dim = layer.recent.shape
    widened = 2 * kv_heads * head_dim * min(WORKSPACE_TOKENS, layer.table.shape[1] * PAGE)
    floats = max(partials, widened * layer.recent.element_size() // 4)
    return devices.allocate((floats,), torch.float32, layer.pages.device)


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
    plan.fill(slots, lengths, counts, floors, append, table_rows)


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
        checks.whole("known", on_host.min(initial=0), 0)
    batch = Batch(starts, ends, slots, marks, plan.num_slots, padding_slot, max_count)
    plan.fill_on_device(backends.choose(backend, plan.tensor.device), batch, on_host)


def check_tables(layer: Storage, plan: Plan) -> None:
    """Raise if the planned step would miss a page or overwrite one in use. For debugging: it syncs."""
    plan.check_serves(layer)
    entries, append = read_plan(plan.tensor)
    table, width = layer.table.cpu(), layer.table.shape[1]
    users: dict[int, tuple[int, bool]] = {}
    for entry in entries:
        end = entry.length + entry.tokens * append
        if end > width * PAGE:
            raise ValueError(
                f"slot {entry.slot} must stay within the table's {width} pages ({width * PAGE} tokens),"
                f" got {end} tokens"
            )
        oldest_kept = 0 if plan.window is None else (end - plan.window) // PAGE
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


def _check_against_plan(name: str, rows: int, has_keys: bool, plan: Plan) -> None:
    """Compiled code leaves the rows unchecked: it would recompile whenever the step's size changed."""
    if not torch.compiler.is_compiling() and rows < plan.tokens:
        raise ValueError(f"{name} must have a row for each of the step's {plan.tokens} tokens, got {rows}")
    if has_keys != plan.append:
        expected, got = ("tensors", "None") if plan.append else ("None", "tensors")
        raise ValueError(f"k and v must be {expected} in a step with append={plan.append}, got {got}")


def parse_options(
    q: Tensor, plan: Plan, scale: Any = None, softcap: Any = None, sinks: Any = None, alibi_slopes: Any = None
) -> Options:
    return Options(
        q.shape[2] ** -0.5 if scale is None else checks.positive("scale", scale),
        None if softcap is None else checks.positive("softcap", softcap),
        plan.window,
        1 if plan.aligned else None,
        None if sinks is None else _per_head("sinks", sinks, q),
        None if alibi_slopes is None else _per_head("alibi_slopes", alibi_slopes, q),
    )


def check_attend(q: Any, k: Any, v: Any, layer: Storage, plan: Plan, q_heads: int | None, *options: Any) -> Options:
    """All that a call to attend must satisfy. `options` are the scale, softcap, sinks and ALiBi slopes."""
    rows = inputs.check_attention(q, k, v, layer.recent, q_heads)
    parsed = parse_options(q, plan, *options)
    _check_against_plan("q", rows, k is not None, plan)
    return parsed


def check_store(q: Any, k: Any, v: Any, layer: Storage, plan: Plan, q_heads: int | None) -> None:
    recent = layer.recent
    if q is not None:
        inputs.check_attention(q, k, v, recent, q_heads)
    rows = k.shape[0] if isinstance(k, Tensor) and k.dim() else 0
    inputs.check_keys_values(k, v, (recent.dtype,), recent.device, (rows, recent.shape[1], recent.shape[4]))
    _check_against_plan("k", rows, True, plan)


def _per_head(name: str, x: Any, q: Tensor) -> Tensor:
    inputs.check_tensor(name, x, inputs.DTYPES, q.device)
    if x.shape != (q.shape[1],):
        raise ValueError(f"{name} must have shape [{q.shape[1]}], one per query head, got {list(x.shape)}")
    return x.detach().contiguous()
