"""The CPU back end's Python side: a call for each phase of a step, whatever its number of sequences."""

from __future__ import annotations

import ctypes
import threading

import torch
from torch import Tensor

from kvquant.format import cards
from kvquant.format.layout import PAGE, Header, partial_width
from kvquant.kernels.calls import Options, Schedule, Storage
from kvquant.kernels.cpu import arguments, compiled, threads
from kvquant.kernels.cpu.tokens import GATHERED_FLOATS
from kvquant.kernels.reference import codec

_Fields = arguments.CALL.as_ctypes()
_DTYPES = {torch.float32: arguments.FLOAT32, torch.bfloat16: arguments.BFLOAT16, torch.float16: arguments.FLOAT16}
_GATHER_FLOATS = GATHERED_FLOATS + 1024  # with a 64-bit row for each record
PARALLEL_ELEMENTS = 1 << 15  # smaller inputs are merged and appended sooner than threads start


class _Memory(threading.local):
    """The work areas of the steps that one Python thread runs, for any cache."""

    area = torch.empty(0, device="cpu")

    def reserve(self, threads: int) -> Tensor:
        floats = max(threads * arguments.WORK_FLOATS, _GATHER_FLOATS)
        if self.area.shape[0] < floats:
            self.area = torch.empty(floats, dtype=torch.float32, device="cpu")
        return self.area


_memory = _Memory()


def card_of(device: torch.device) -> cards.Card:
    return cards.CPU


class _Launch:
    """One layer's step. It holds the tensors' addresses, so it must not outlive them."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, storage: Storage, schedule: Schedule) -> None:
        pages, recent, table, record = self.storage = storage
        self.threads = torch.get_num_threads()
        self.light_threads = self.threads if q.numel() >= PARALLEL_ELEMENTS else 1
        self.area = _memory.reserve(self.threads)
        self.progress = (ctypes.c_int64 * 4)()
        keys, values = record.keys, record.values
        self.call = _Fields(
            *(q.data_ptr(), *q.stride()),
            *(k.data_ptr(), *k.stride()),
            *(v.data_ptr(), *v.stride()),
            *(*q.shape, _DTYPES[q.dtype], q.element_size()),
            *(pages.data_ptr(), *pages.shape),
            *(recent.data_ptr(), table.data_ptr(), table.shape[1]),
            *(keys.bits, keys.floating, keys.mid, record.value_codes),
            *(values.bits, values.floating, values.top, record.key_zero),
            *(schedule.plan.data_ptr(), schedule.task_tokens),
            *(self.area.data_ptr(), ctypes.addressof(self.progress)),
        )

    def run(self, phase: int, count: int) -> None:
        self.call.phase, self.progress[arguments.NEXT_ITEM] = phase, 0
        threads.run(compiled.entry_point().address, ctypes.addressof(self.call), count)

    def write(self) -> None:
        """Quantize the pages that the step fills. That needs the ring as it was, so the new tokens go there last."""
        pages, record = self.storage.pages, self.storage.record
        while True:
            self.run(arguments.GATHER, 1)
            count = self.progress[arguments.GATHERED]
            if not count:
                break
            tokens = self.area[: count * 2 * PAGE * record.head_dim].view(count, 2, PAGE, -1)
            rows = self.area[GATHERED_FLOATS:_GATHER_FLOATS].view(torch.int64)[:count]
            pages.view(-1, record.size).index_copy_(0, rows, codec.encode(tokens[:, 0], tokens[:, 1], record))
        self.run(arguments.APPEND, self.light_threads)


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
    launch = _Launch(q, k, v, storage, schedule)
    call = launch.call
    tasks = ctypes.c_int32.from_address(call.plan + 4 * Header.TASKS).value
    floats = (schedule.workers + tasks) * schedule.task_tokens * call.q_heads * partial_width(call.head_dim)
    if scratch is None or scratch.shape[0] < floats:
        scratch = q.new_empty(floats, dtype=torch.float32)
    wide = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    sinks = None if options.sinks is None else options.sinks.float()
    slopes = None if options.slopes is None else options.slopes.float()

    call.scale, call.softcap, call.window = options.scale, options.softcap or 0, options.window or 0
    call.sinks, call.slopes = _address(sinks), _address(slopes)
    call.out, call.lse, call.partials = wide.data_ptr(), _address(lse), scratch.data_ptr()
    launch.run(arguments.READ, launch.threads)
    launch.run(arguments.MERGE, launch.light_threads)
    if wide is not out:
        out.copy_(wide)
    launch.write()


def store(k: Tensor, v: Tensor, storage: Storage, schedule: Schedule) -> None:
    _Launch(k, k, v, storage, schedule).write()
