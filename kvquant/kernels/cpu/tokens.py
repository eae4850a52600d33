"""Finding a sequence's pages and exact tokens, and keeping the step's new ones."""

from __future__ import annotations

from numba import float32, int16, int32, int64, uint8

from kvquant.format.layout import PAGE, RING
from kvquant.kernels.cpu.arguments import (
    BFLOAT16,
    FLOAT32,
    GATHERED,
    NEXT_RECORD,
    NEXT_TASK,
    REACH,
    TASKS,
    Call,
    Span,
    load_task,
)
from kvquant.kernels.cpu.functions import inline, jit
from kvquant.kernels.cpu.lanes import LANES, Vector, convert, load, reinterpret, store
from kvquant.kernels.cpu.numerics import from_fp16, to_bf16, to_fp16
from kvquant.kernels.cpu.pointers import Address, copy_bytes, view

GATHERED_FLOATS = 1 << 19  # keys and values that the encoder gets at once


@inline
def page_number(call: Call, row: int, index: int) -> int:
    """The table's entry, or -1 if there is none or it lies outside the pool."""
    page = call.table[row * call.table_width + index] if index < call.table_width * call.plan[REACH] else -1
    return page if 0 <= page < call.num_pages else -1


@jit
def _copy_channels(call: Call, target: Address, source: Address, stride: int) -> None:
    size = call.element_bytes
    if stride == 1:
        copy_bytes(target, source, call.head_dim * size)
    else:
        for channel in range(call.head_dim):
            copy_bytes(target + channel * size, source + channel * stride * size, size)


@jit
def widen(call: Call, target: Address, source: Address, stride: int) -> None:
    """One head of one token, as floats."""
    if stride != 1:
        packed = view(target + call.head_dim, uint8) + -call.head_dim * call.element_bytes  # widened in place
        _copy_channels(call, packed, source, stride)
        source = packed
    for channel in range(0, call.head_dim, LANES):
        if call.dtype == FLOAT32:
            x = load(view(source, float32) + channel)
        elif call.dtype == BFLOAT16:
            x = reinterpret(convert(load(view(source, int16) + channel), int32) << 16, float32)
        else:
            x = from_fp16(load(view(source, int16) + channel))
        store(target + channel, x)


@inline
def narrow(call: Call, element: int, x: Vector) -> None:
    """Store 16 elements of the output, in the model's dtype."""
    if call.dtype == FLOAT32:
        store(view(call.out, float32) + element, x)
    else:
        store(view(call.out, int16) + element, to_bf16(x) if call.dtype == BFLOAT16 else to_fp16(x))


@inline
def in_ring(call: Call, task: Span, head: int, values: int, position: int) -> Address:
    ring = (task.slot * call.kv_heads + head) * 2 + values
    return call.recent + (ring * RING + position % RING) * call.head_dim * call.element_bytes


@inline
def _in_inputs(call: Call, task: Span, head: int, values: int, position: int) -> tuple[Address, int]:
    """A new token's address, and the stride of its channels."""
    row = task.row - task.offset + position - task.length
    if values:
        return call.v + (
            row * call.v_token_stride + head * call.v_head_stride
        ) * call.element_bytes, call.v_channel_stride
    return call.k + (row * call.k_token_stride + head * call.k_head_stride) * call.element_bytes, call.k_channel_stride


@jit
def load_exact(call: Call, target: Address, task: Span, head: int, values: int, start: int, end: int) -> None:
    """Keys or values [end - start, head_dim]: from the ring before the step's first position, from its inputs after."""
    for position in range(start, end):
        if position < task.length:
            source, stride = in_ring(call, task, head, values, position), 1
        else:
            source, stride = _in_inputs(call, task, head, values, position)
        widen(call, target + (position - start) * call.head_dim, source, stride)


@inline
def fills_page(task: Span) -> bool:
    return task.length % PAGE + task.tokens >= PAGE


@jit
def append(call: Call, task: Span) -> None:
    """Put the sequence's newest tokens in its ring."""
    end = task.length + task.tokens
    for ring in range(2 * call.kv_heads):
        head, values = ring // 2, ring % 2
        for position in range(max(task.length, end - RING), end):
            source, stride = _in_inputs(call, task, head, values, position)
            _copy_channels(call, in_ring(call, task, head, values, position), source, stride)


@jit
def gather(call: Call) -> None:
    """Copy out the next records that the step fills and the table keeps, for the encoder.

    A page may start in the ring, so a sequence's new tokens go there only once its pages are copied.
    The work area gets their tokens [records, 2, PAGE, head_dim], and after GATHERED_FLOATS their rows in the pool.
    """
    floats, progress = 2 * PAGE * call.head_dim, call.progress
    rows, count = view(call.work + GATHERED_FLOATS, int64), 0
    while progress[NEXT_TASK] < call.plan[TASKS] and (count + 1) * floats <= GATHERED_FLOATS:
        task = load_task(call, progress[NEXT_TASK])
        index, head = (
            task.length // PAGE + progress[NEXT_RECORD] // call.kv_heads,
            progress[NEXT_RECORD] % call.kv_heads,
        )
        if task.offset > 0 or (index + 1) * PAGE > task.length + task.tokens:
            if task.offset == 0 and fills_page(task):
                append(call, task)
            progress[NEXT_TASK] += 1
            progress[NEXT_RECORD] = 0
            continue
        progress[NEXT_RECORD] += 1
        page = page_number(call, task.table_row, index)
        if page >= 0:
            for values in range(2):
                target = call.work + (count * floats + values * floats // 2)
                load_exact(call, target, task, head, values, index * PAGE, (index + 1) * PAGE)
            rows[count] = page * call.kv_heads + head
            count += 1
    progress[GATHERED] = count
