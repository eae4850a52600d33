"""Finding a sequence's pages and exact tokens, and keeping the step's new ones."""

from __future__ import annotations

from numba import float32, int16, int32, int64, uint8

from kvquant.format.layout import BLOCK, HEADER, PAGE, RING, RING_ROWS, SAMPLE_STRIDE, SAMPLES, Task
from kvquant.kernels.cpu.arguments import BFLOAT16, FLOAT32, Call
from kvquant.kernels.cpu.fetching import Fetch, advance
from kvquant.kernels.cpu.internals import inline, jit
from kvquant.kernels.cpu.lanes import LANES, Vector, convert, load, reinterpret, store
from kvquant.kernels.cpu.numerics import from_fp16, to_bf16, to_fp16
from kvquant.kernels.cpu.pointers import Address, copy_bytes, is_set, opaque, view

KEYS, VALUES, QUERIES = range(3)


@inline
def page_number(call: Call, row: int, index: int) -> int:
    """The table's entry, or -1 if there is none or it lies outside the pool."""
    page = call.table[row * call.table_stride + index] if index < call.table_width * call.plan[HEADER.max_rows] else -1
    return page if 0 <= page < call.num_pages else -1


@inline
def record_of(call: Call, page: int, head: int) -> Address:
    return call.pages + (page * call.page_stride + head * call.record_size)


@inline
def in_exact_record(call: Call, record: Address, which: int, position: int) -> Address:
    return record + (which * PAGE + position % PAGE) * call.head_dim * call.element_bytes


@jit
def copy_channels(call: Call, target: Address, source: Address, stride: int) -> None:
    size = call.element_bytes
    if stride == 1:
        copy_bytes(target, source, call.head_dim * size)
    else:
        for channel in range(call.head_dim):
            copy_bytes(target + channel * size, source + channel * stride * size, size)


@inline
def _load_floats(dtype: int, source: Address, index: int) -> Vector:
    if dtype == FLOAT32:
        return load(view(source, float32) + index)
    bits = load(view(source, int16) + index)
    return reinterpret(convert(bits, int32) << 16, float32) if dtype == BFLOAT16 else from_fp16(bits)


@jit
def _widen_run(call: Call, target: Address, source: Address, count: int, fetch: Fetch) -> Fetch:
    """It takes a turn of the fetch for each vector."""
    index = 0
    while index < count:
        store(target + index, _load_floats(call.dtype, source, index))
        index, fetch = opaque(index + LANES), advance(fetch, 1)
    return fetch


@jit
def widen(call: Call, target: Address, source: Address, stride: int) -> None:
    """One head of one token, as floats."""
    if stride != 1:
        packed = view(target + call.head_dim, uint8) + -call.head_dim * call.element_bytes  # widened in place
        copy_channels(call, packed, source, stride)
        source = packed
    _widen_run(call, target, source, call.head_dim, Fetch(source, 0))


@jit
def place(target: Address, source: Address, dim: int) -> None:
    """A key's or a query's channels in the order of its places."""
    blocks, block = dim // BLOCK, 0
    while block < blocks:
        for lane in range(BLOCK):
            target[block * BLOCK + lane] = source[lane * blocks + block]
        block = opaque(block + 1)


@inline
def narrow(call: Call, element: int, x: Vector) -> None:
    """Store 16 elements of the output, in the model's dtype."""
    if call.dtype == FLOAT32:
        store(view(call.out, float32) + element, x)
    else:
        store(view(call.out, int16) + element, to_bf16(x) if call.dtype == BFLOAT16 else to_fp16(x))


@inline
def _ring_row(call: Call, task: Task, head: int, half: int, row: int) -> Address:
    element = task.slot * call.ring_stride + ((head * 2 + half) * RING_ROWS + row) * call.head_dim
    return call.recent + element * call.element_bytes


@inline
def in_ring(call: Call, task: Task, head: int, which: int, position: int) -> Address:
    if which == QUERIES:
        return _ring_row(call, task, head, position // PAGE % 2, RING + position % PAGE // SAMPLE_STRIDE)
    return _ring_row(call, task, head, which, position % RING)


@jit
def _in_inputs(call: Call, task: Task, head: int, which: int, position: int) -> tuple[Address, int]:
    """A new token's address, and the stride of its channels."""
    row, size = task.row - task.offset + position - task.length, call.element_bytes
    if which == KEYS:
        return call.k + (row * call.k_token_stride + head * call.k_head_stride) * size, call.k_channel_stride
    if which == VALUES:
        return call.v + (row * call.v_token_stride + head * call.v_head_stride) * size, call.v_channel_stride
    group = call.q_heads // call.kv_heads
    turn = head * group + position // SAMPLE_STRIDE % (-(-group // SAMPLES) * SAMPLES) % group
    return call.q + (row * call.q_token_stride + turn * call.q_head_stride) * size, call.q_channel_stride


@jit
def locate(call: Call, task: Task, head: int, which: int, position: int) -> tuple[Address, int]:
    """The same for any token that is not quantized: in an exact page, in the ring, or among the step's inputs."""
    if position < task.paged * PAGE:
        record = record_of(call, max(page_number(call, task.table_row, position // PAGE), 0), head)
        return in_exact_record(call, record, which, position), int64(1)
    if position < task.length or not is_set(call.k):
        return in_ring(call, task, head, which, position), int64(1)
    return _in_inputs(call, task, head, which, position)


@jit
def load_exact(
    call: Call, target: Address, task: Task, head: int, which: int, start: int, end: int, fetch: Fetch
) -> Fetch:
    """Keys or values of one page as floats [end - start, head_dim]. Those that were cached lie side by side."""
    cached = max(start, min(end, task.length) if is_set(call.k) else end)
    if start < cached:
        fetch = _widen_run(
            call, target, locate(call, task, head, which, start)[0], (cached - start) * call.head_dim, fetch
        )
    for position in range(cached, end):
        source, stride = _in_inputs(call, task, head, which, position)
        widen(call, target + (position - start) * call.head_dim, source, stride)
    return fetch


@jit
def append(call: Call, task: Task, head: int) -> None:
    """Put the sequence's newest tokens in its ring, with the queries that are sampled."""
    end = task.length + task.tokens
    for position in range(max(task.length, end - RING), end):
        for which in range(QUERIES + (position % SAMPLE_STRIDE == SAMPLE_STRIDE - 1)):
            source, stride = _in_inputs(call, task, head, which, position)
            copy_channels(call, in_ring(call, task, head, which, position), source, stride)
