"""The CPU back end's functions, which `calls.Backend` describes: a call for each phase of a step."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from kvquant.format import cards
from kvquant.format.layout import Record, partial_rows, partial_width
from kvquant.kernels.calls import Inputs, Options, Results, Schedule, Storage
from kvquant.kernels.cpu import arguments, compiled, noise, threads
from kvquant.kernels.cpu.arguments import NEXT_TILE
from kvquant.kernels.cpu.work import WORK
from kvquant.kernels.reference import launch as reference

_CALL = struct.Struct(arguments.CALL.format)
_DTYPES = {torch.float32: arguments.FLOAT32, torch.bfloat16: arguments.BFLOAT16, torch.float16: arguments.FLOAT16}
_NO_OUTPUTS = (0,) * 9
_ZERO = ctypes.c_float(0)  # with strides of 0, it stands for the queries of tokens that have none
PARALLEL_ELEMENTS = 1 << 15  # a smaller q is merged and appended sooner than threads start

widen, plan = reference.widen, reference.plan


class _Workspace:
    """The memory in which one Python thread's steps run, whichever cache they belong to."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.area = torch.zeros(threads * WORK.size, dtype=torch.uint8, device="cpu")
        self.progress = (ctypes.c_int64 * (NEXT_TILE + 1))()
        self.fields = threads, self.area.data_ptr(), ctypes.addressof(self.progress)

    def run(self, phase: int, call: bytes, count: int) -> None:
        self.progress[:] = [phase, 0, 0]
        threads.run(compiled.entry_point(), call, count)


_local = threading.local()


def _workspace() -> _Workspace:
    workspace, count = getattr(_local, "workspace", None), torch.get_num_threads()
    if workspace is None or workspace.threads != count:
        workspace = _local.workspace = _Workspace(count)
    return workspace


def card_of(device: torch.device) -> cards.Card:
    return cards.CPU


@cache
def _describe(record: Record) -> tuple[float, ...]:
    keys, values = record.keys, record.values
    return (
        *(record.exact, keys.bits, keys.floating, keys.mid, keys.top, record.value_codes),
        *(
            values.bits,
            values.floating,
            values.top,
            record.key_zero,
            noise.tolerance(record),
            noise.all_pages(record.head_dim),
        ),
    )


def _describe_inputs(inputs: Inputs | None) -> tuple[int, ...]:
    """The fields of `arguments.CALL` before `head_dim`."""
    if inputs is None:
        return *(0,) * 12, 2**62, 0
    q, k, v = inputs
    q_ptr, k_ptr, v_ptr = ctypes.addressof(_ZERO) if q is None else q.data_ptr(), k.data_ptr(), v.data_ptr()
    q_strides, (rows, q_heads, _) = ((0, 0, 0), k.shape) if q is None else (q.stride(), q.shape)
    return q_ptr, *q_strides, k_ptr, *k.stride(), v_ptr, *v.stride(), rows, q_heads


def _pack(
    inputs: Inputs | None,
    storage: Storage,
    schedule: Schedule,
    counts: bool,
    workspace: _Workspace,
    outputs: tuple[float, ...] = _NO_OUTPUTS,
) -> bytes:
    """`outputs` are the fields of `arguments.CALL` from `scale` on."""
    pages, recent, table, record, rings = storage
    return _CALL.pack(
        *_describe_inputs(inputs),
        *(record.head_dim, _DTYPES[recent.dtype], recent.element_size()),
        *(pages.data_ptr(), *pages.shape, pages.stride(0)),
        *(recent.data_ptr(), recent.stride(0), _address(rings)),
        *(table.data_ptr(), table.shape[1], table.stride(0)),
        *_describe(record),
        *(schedule.plan.data_ptr(), schedule.workers, schedule.task_tokens, schedule.has_chunks, counts),
        *workspace.fields,
        *outputs,
    )


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def attend(inputs: Inputs, storage: Storage, schedule: Schedule, options: Options, results: Results) -> None:
    out, lse, scratch = results
    rows, heads, head_dim = out.shape
    if rows == 0:
        return
    tasks = ctypes.c_int32.from_address(schedule.plan.data_ptr() + 4 * arguments.TASKS).value
    floats = partial_rows(schedule.workers, tasks, schedule.task_tokens) * heads * partial_width(head_dim)
    if scratch is None or scratch.numel() < floats:
        scratch = out.new_empty(floats, dtype=torch.float32)
    sinks = None if options.sinks is None else options.sinks.float()
    slopes = None if options.slopes is None else options.slopes.float()
    rules = options.scale, options.softcap or 0, options.window or 0, options.aligned or 0
    addresses, workspace = map(_address, (sinks, slopes, out, lse, scratch)), _workspace()
    call = _pack(inputs, storage, schedule, True, workspace, (*rules, *addresses))
    workspace.run(arguments.READ, call, workspace.threads)
    workspace.run(arguments.FINISH, call, workspace.threads if rows * heads * head_dim >= PARALLEL_ELEMENTS else 1)


def write(inputs: Inputs, storage: Storage, schedule: Schedule, counts: bool) -> None:
    if len(inputs.k):
        workspace = _workspace()
        workspace.run(arguments.WRITE, _pack(inputs, storage, schedule, counts, workspace), workspace.threads)


def write_pages(storages: Sequence[Storage], schedule: Schedule) -> None:
    workspace = _workspace()
    for storage in storages:
        workspace.run(arguments.WRITE, _pack(None, storage, schedule, False, workspace), workspace.threads)
