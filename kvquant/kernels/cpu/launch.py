"""The CPU back end's Python side: a call for each phase of a step, whatever its number of sequences."""

from __future__ import annotations

import ctypes
import struct
import threading
from functools import cache

import torch
from torch import Tensor

from kvquant.format import cards
from kvquant.format.layout import PAGE, Record, partial_rows, partial_width
from kvquant.kernels.calls import Options, Schedule, Storage
from kvquant.kernels.cpu import arguments, compiled, threads
from kvquant.kernels.cpu.arguments import FILLS_PAGES, GATHERED, NEXT_ITEM, NEXT_RECORD, NEXT_TASK, PHASE
from kvquant.kernels.cpu.tokens import GATHERED_FLOATS
from kvquant.kernels.reference import codec

_CALL = struct.Struct(arguments.CALL.format)
_DTYPES = {torch.float32: arguments.FLOAT32, torch.bfloat16: arguments.BFLOAT16, torch.float16: arguments.FLOAT16}
_NO_OUTPUTS = (0,) * 8
_GATHER_FLOATS = GATHERED_FLOATS + 1024  # with a 64-bit row number for each record
PARALLEL_ELEMENTS = 1 << 15  # a smaller q is merged and appended sooner than threads start


class _Workspace:
    """The memory in which one Python thread's steps run, whichever cache they belong to."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        floats = max(threads * arguments.WORK_FLOATS, _GATHER_FLOATS)
        self.area = torch.empty(floats, dtype=torch.float32, device="cpu")
        self.progress = (ctypes.c_int64 * (GATHERED + 1))()
        self.addresses = self.area.data_ptr(), ctypes.addressof(self.progress)

    def run(self, phase: int, call: bytes, count: int) -> None:
        self.progress[PHASE], self.progress[NEXT_ITEM] = phase, 0
        threads.run(compiled.entry_point(), call, count)

    def write_pages(self, call: bytes, storage: Storage) -> None:
        """Quantize the records that the step fills, of all sequences together."""
        record = storage.record
        self.progress[NEXT_TASK] = self.progress[NEXT_RECORD] = 0
        self.run(arguments.GATHER, call, 1)
        while count := self.progress[GATHERED]:
            tokens = self.area[: count * 2 * PAGE * record.head_dim].view(count, 2, PAGE, record.head_dim)
            rows = self.area[GATHERED_FLOATS:_GATHER_FLOATS].view(torch.int64)[:count]
            storage.pages.view(-1, record.size).index_copy_(0, rows, codec.encode(tokens[:, 0], tokens[:, 1], record))
            self.run(arguments.GATHER, call, 1)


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
        *(keys.bits, keys.floating, keys.mid, record.value_codes),
        *(values.bits, values.floating, values.top, record.key_zero),
    )


def _run(q: Tensor, k: Tensor, v: Tensor, storage: Storage, schedule: Schedule, outputs: tuple[float, ...]) -> None:
    """`outputs` are the fields of `arguments.CALL` from `scale` on."""
    pages, recent, table, record = storage
    q_ptr, k_ptr, v_ptr = q.data_ptr(), k.data_ptr(), v.data_ptr()
    if not (q_ptr and k_ptr and v_ptr) and len(q):  # such as a DTensor
        kinds = [type(x).__name__ for x in (q, k, v)]
        raise TypeError(f"q, k and v must have memory of their own, got {kinds[0]}, {kinds[1]} and {kinds[2]}")
    workspace = _workspace()
    call = _CALL.pack(
        *(q_ptr, *q.stride(), k_ptr, *k.stride(), v_ptr, *v.stride()),
        *(*q.shape, _DTYPES[q.dtype], q.element_size()),
        *(pages.data_ptr(), *pages.shape, recent.data_ptr(), table.data_ptr(), table.shape[1]),
        *_describe(record),
        *(schedule.plan.data_ptr(), schedule.task_tokens, *workspace.addresses),
        *outputs,
    )
    if outputs is not _NO_OUTPUTS:
        workspace.run(arguments.READ, call, workspace.threads)
    workspace.progress[FILLS_PAGES] = 0
    workspace.run(arguments.FINISH, call, workspace.threads if q.numel() >= PARALLEL_ELEMENTS else 1)
    if workspace.progress[FILLS_PAGES]:
        workspace.write_pages(call, storage)


def _address(x: Tensor | None) -> int:
    return 0 if x is None else x.data_ptr()


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    storage: Storage,
    schedule: Schedule,
    options: Options,
    out: Tensor,
    lse: Tensor | None,
    scratch: Tensor | None,
) -> None:
    """Attend into contiguous `out` and `lse`, then store k and v."""
    _, heads, head_dim = q.shape
    tasks = ctypes.c_int32.from_address(schedule.plan.data_ptr() + 4 * arguments.TASKS).value
    floats = partial_rows(schedule.workers, tasks, schedule.task_tokens) * heads * partial_width(head_dim)
    if scratch is None or scratch.numel() < floats:
        scratch = q.new_empty(floats, dtype=torch.float32)
    sinks = None if options.sinks is None else options.sinks.float()
    slopes = None if options.slopes is None else options.slopes.float()
    rules = options.scale, options.softcap or 0, options.window or 0, _address(sinks), _address(slopes)
    _run(q, k, v, storage, schedule, (*rules, out.data_ptr(), _address(lse), scratch.data_ptr()))


def store(k: Tensor, v: Tensor, storage: Storage, schedule: Schedule) -> None:
    _run(k, k, v, storage, schedule, _NO_OUTPUTS)
