"""The public ways to make and fill a plan."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvquant.format import checks
from kvquant.format.layout import PAGE, SHORT_STEP, TASK_TOKENS, partial_rows, partial_width
from kvquant.format.sizes import WORKSPACE_TOKENS, workers_for
from kvquant.kernels import backends
from kvquant.kernels.calls import Batch, Storage
from kvquant.kernels.reference.tokens import read_plan
from kvquant.kernels.settings import Settings
from kvquant.ops import inputs, memory, storage
from kvquant.ops.plan import Plan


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
    card = backends.load(memory.checked_backend(layer, backend)).card_of(layer.pages.device)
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
    memory.check_layer(layer, plan)
    heads, seqs = checks.whole("num_q_heads", num_q_heads, 1, checks.MAX_HEADS), plan.max_seqs
    tasks, task_tokens = seqs, 1
    if max_tokens is not None:
        more = checks.whole("max_tokens", max_tokens) // TASK_TOKENS
        tasks, task_tokens = min(seqs + more, seqs * SHORT_STEP // TASK_TOKENS), TASK_TOKENS
    partials = partial_rows(plan.workers, tasks, task_tokens) * heads * partial_width(layer.record.head_dim)
    _, kv_heads, _, _, head_dim = layer.recent.shape
    widened = 2 * kv_heads * head_dim * min(WORKSPACE_TOKENS, layer.table.shape[1] * PAGE)
    floats = max(partials, widened * layer.recent.element_size() // 4)
    return storage.allocate((floats,), torch.float32, layer.pages.device)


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
    memory.check_layer(layer, plan)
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
