"""A step's last launch. It follows every read of the step, so it may overwrite rings and reused pages."""

from __future__ import annotations

import triton
import triton.language as tl

from kvquant.kernels.calls import Options
from kvquant.kernels.triton.arguments import PAGE, SHORT_STEP, Call, Outputs, Pointers, Strided
from kvquant.kernels.triton.merge import clear_padding, merge
from kvquant.kernels.triton.tasks import CALLS, SHARE, TASKS, TOKENS, find_tile, load_task
from kvquant.kernels.triton.write import copy_to_ring, write_page, write_recent


@triton.jit(do_not_specialize=["rows", "num_pages", "table_width", "writers"])
def finish(
    q: Strided,
    k: Strided,
    v: Strided,
    layer: Pointers,
    attention: Options,
    outputs: Outputs,
    scratch_ptr: tl.tensor,
    rows: tl.tensor,
    num_pages: tl.tensor,
    table_width: tl.tensor,
    writers: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Grid: `writers` programs that store tokens, which can take longest, then those that merge splits."""
    call = Call(q, k, v, layer, rows, num_pages, table_width)
    program, tasks = tl.program_id(0), tl.load(layer.plan_ptr + TASKS)
    # Few programs of this size are resident, so in decoding the mergers append, and most writers end after one load.
    MERGERS_APPEND: tl.constexpr = SPEC.one_token and outputs.out_ptr is not None
    if (program == 0) & (tl.load(layer.plan_ptr + TOKENS) <= rows):
        tl.atomic_add(layer.plan_ptr + CALLS, 1, sem="relaxed")
    if program < writers:
        index, head = program // SPEC.kv_heads, program % SPEC.kv_heads
        if SPEC.one_token:
            task, tile, planned = load_task(layer.plan_ptr, index, rows), index * 0, index < tasks
        else:
            task, tile = find_tile(layer.plan_ptr, index, rows, 1, PAGE)
            planned = tasks > 0
        if planned & (task.offset == 0) & (task.append == 1):
            write_page(call, task, head, tile, SPEC)
            if not MERGERS_APPEND:
                # Only the first page has tokens in the ring, so its program is the one that may overwrite them.
                if tile == 0:
                    tl.debug_barrier()
                    write_recent(call, task, head, SPEC)
        if outputs.out_ptr is not None:
            clear_padding(layer.plan_ptr, outputs, rows, program, writers, SPEC)
    elif SPEC.task_tokens > 0:
        if outputs.out_ptr is not None:
            tile, pair = (program - writers) % SPEC.merge_tiles, (program - writers) // SPEC.merge_tiles
            index, token = pair // SPEC.task_tokens, pair % SPEC.task_tokens
            task, share = load_task(layer.plan_ptr, index, rows), tl.load(layer.plan_ptr + SHARE)
            if (index < tasks) & (task.offset + token < task.count) & (task.count <= SHORT_STEP):
                heads = tile * SPEC.merge_heads + tl.arange(0, SPEC.merge_heads)
                merge(task, index, token, heads, share, attention, outputs, scratch_ptr, SPEC)
                if MERGERS_APPEND:
                    if task.append == 1:
                        leads = (heads < SPEC.q_heads) & (heads % SPEC.group == 0)
                        copy_to_ring(call, task, (heads // SPEC.group)[:, None], task.length, leads[:, None], SPEC)
