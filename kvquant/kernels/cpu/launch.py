"""The CPU back end's functions, which `calls.Backend` describes: a call for each phase of a step."""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from kvquant.format import cards
from kvquant.format.layout import HEADER, Record, partial_floats
from kvquant.kernels.calls import Inputs, Launch, Options, Results, Schedule, Storage
from kvquant.kernels.cpu import arguments, compiled, noise, threads
from kvquant.kernels.cpu.arguments import NEXT_TILE
from kvquant.kernels.cpu.work import WORK
from kvquant.kernels.reference import launch as reference

Fields = dict[str, float]  # some of `arguments.CALL`

_CALL = struct.Struct(arguments.CALL.format)
_DTYPES = {torch.float32: arguments.FLOAT32, torch.bfloat16: arguments.BFLOAT16, torch.float16: arguments.FLOAT16}
_ABSENT: Fields = dict.fromkeys(arguments.CALL.fields, 0)  # in the order in which they are packed
_ZERO = ctypes.c_float(0)  # with strides of 0, it stands for the queries of tokens that have none
ANY_ROWS = 2**62  # without inputs, no task lacks its rows
PARALLEL_ELEMENTS = 1 << 15  # a smaller q is merged and appended sooner than threads start

widen, plan = reference.widen, reference.plan


class _Workspace:
    """The memory in which one Python thread's steps run, whichever cache they belong to."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self.area = torch.zeros(threads * WORK.size, dtype=torch.uint8, device="cpu")
        self.progress = (ctypes.c_int64 * (NEXT_TILE + 1))()
        self.fields = {"threads": threads, "work": self.area.data_ptr(), "progress": ctypes.addressof(self.progress)}

    def pack(self, call: Fields) -> bytes:
        call.update(self.fields)
        return _CALL.pack(*call.values())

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
def _describe(record: Record) -> Fields:
    keys, values = record.keys, record.values
    return _ABSENT | {
        "head_dim": record.head_dim,
        "record_size": record.size,
        "exact": record.exact,
        "key_bits": keys.bits,
        "key_floating": keys.floating,
        "key_mid": keys.mid,
        "key_top": keys.top,
        "value_codes": record.value_codes,
        "value_bits": values.bits,
        "value_floating": values.floating,
        "value_top": values.top,
        "scales": record.key_zero,
        "tolerance": noise.tolerance(record),
        "all_pages": noise.all_pages(record.head_dim),
    }


def _add_inputs(call: Fields, inputs: Inputs) -> None:
    q, k, v = inputs
    call["q"], call["k"], call["v"] = ctypes.addressof(_ZERO) if q is None else q.data_ptr(), k.data_ptr(), v.data_ptr()
    call["rows"], call["q_heads"], _ = (k if q is None else q).shape
    call["k_token_stride"], call["k_head_stride"], call["k_channel_stride"] = k.stride()
    call["v_token_stride"], call["v_head_stride"], call["v_channel_stride"] = v.stride()
    if q is not None:
        call["q_token_stride"], call["q_head_stride"], call["q_channel_stride"] = q.stride()


def _describe_layer(storage: Storage, schedule: Schedule) -> Fields:
    """All the fields, with those of the inputs, the options and the workspace still absent."""
    pages, recent, table = storage.pages, storage.recent, storage.table
    call = _describe(storage.record).copy()
    call["dtype"], call["element_bytes"] = _DTYPES[recent.dtype], recent.element_size()
    call["pages"], call["page_stride"] = pages.data_ptr(), pages.stride()[0]
    call["num_pages"], call["kv_heads"], _ = pages.shape
    call["recent"], call["ring_stride"], call["rings"] = recent.data_ptr(), recent.stride()[0], _address(storage.rings)
    call["table"], call["table_width"], call["table_stride"] = table.data_ptr(), table.shape[1], table.stride()[0]
    call["plan"], call["workers"] = schedule.plan.data_ptr(), schedule.workers
    call["task_tokens"], call["has_chunks"] = schedule.task_tokens, schedule.has_chunks
    return call


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def prepare(inputs: Inputs, storage: Storage, schedule: Schedule, options: Options, results: Results) -> Launch:
    call, (_, lse, given) = _describe_layer(storage, schedule), results
    _add_inputs(call, inputs)
    rows, heads, head_dim = int(call["rows"]), int(call["q_heads"]), storage.record.head_dim
    call["scale"], call["softcap"] = options.scale, options.softcap or 0
    call["window"], call["aligned"], call["lse"] = options.window or 0, options.aligned or 0, _address(lse)

    def launch(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
        tasks = ctypes.c_int32.from_address(schedule.plan.data_ptr() + 4 * HEADER.tasks).value
        floats = partial_floats(schedule.workers, tasks, schedule.task_tokens, heads, head_dim)
        scratch = out.new_empty(floats, dtype=torch.float32) if given is None or given.numel() < floats else given
        sinks = None if options.sinks is None else options.sinks.float()
        slopes = None if options.slopes is None else options.slopes.float()
        call["q"], call["k"], call["v"], call["out"] = q.data_ptr(), k.data_ptr(), v.data_ptr(), out.data_ptr()
        call["sinks"], call["slopes"], call["partials"] = _address(sinks), _address(slopes), scratch.data_ptr()
        packed = (workspace := _workspace()).pack(call)
        workspace.run(arguments.READ, packed, workspace.threads)
        mergers = workspace.threads if rows * heads * head_dim >= PARALLEL_ELEMENTS else 1
        workspace.run(arguments.FINISH, packed, mergers)

    return launch


def write(inputs: Inputs, storage: Storage, schedule: Schedule, counts: bool) -> None:
    if len(inputs.k):
        call, workspace = _describe_layer(storage, schedule), _workspace()
        _add_inputs(call, inputs)
        call["counts"] = counts
        workspace.run(arguments.WRITE, workspace.pack(call), workspace.threads)


def page_writer(storages: Sequence[Storage], schedule: Schedule) -> Callable[[], None]:
    return partial(_write_pages, storages, schedule)


def _write_pages(storages: Sequence[Storage], schedule: Schedule) -> None:
    workspace = _workspace()
    for storage in storages:
        call = _describe_layer(storage, schedule) | {"rows": ANY_ROWS}
        workspace.run(arguments.WRITE, workspace.pack(call), workspace.threads)
