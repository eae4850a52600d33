"""A step's last launch. It follows every read of the step, so it may overwrite rings and reused pages."""

from __future__ import annotations

import triton
import triton.language as tl

from kvquant.kernels.arguments import PAGE, Layer, Outputs, Step, Strided
from kvquant.kernels.calls import Options
from kvquant.kernels.merge import clear_padding, merge
from kvquant.kernels.tasks import TASKS, find_tile, load_task
from kvquant.kernels.write import write


@triton.jit(do_not_specialize=["rows", "num_pages", "table_width", "writers"])
def finish(
    q: Strided,
    k: Strided,
    v: Strided,
    layer: Layer,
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
    step = Step(q, k, v, layer, rows, num_pages, table_width)
    program = tl.program_id(0)
    if program < writers:
        index, head = program // SPEC.kv_heads, program % SPEC.kv_heads
        if SPEC.one_token:
            task, tile = load_task(layer.plan_ptr, index, rows), index * 0
            planned = index < tl.load(layer.plan_ptr + TASKS)
        else:
            task, tile = find_tile(layer.plan_ptr, index, rows, 1, PAGE)
            planned = tl.load(layer.plan_ptr + TASKS) > 0
        if planned & (task.offset == 0) & (task.append == 1):
            write(step, task, head, tile, SPEC)
        if outputs.out_ptr is not None:
            clear_padding(layer.plan_ptr, outputs, rows, program, writers, SPEC)
    elif SPEC.task_tokens > 0:
        if outputs.out_ptr is not None:
            merge(layer.plan_ptr, attention, outputs, scratch_ptr, rows, program - writers, SPEC)
