"""The Triton back end: at most one decode launch, one prefill launch and one finishing launch a step."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache, lru_cache
from typing import Any

import torch
from torch import Tensor

from kvquant.format import cards
from kvquant.format.layout import PAGE, Record, partial_rows
from kvquant.kernels.calls import Options, Schedule, Storage
from kvquant.kernels.triton import interpreter, settings
from kvquant.kernels.triton.arguments import INTERPRETED, Outputs, Pointers, Spec, Strided
from kvquant.kernels.triton.decode import decode
from kvquant.kernels.triton.finish import finish
from kvquant.kernels.triton.prefill import prefill

_NO_OPTIONS = Options(1.0, None, None, None, None)
_NO_OUTPUTS = Outputs(None, None)

if INTERPRETED:
    interpreter.repair()


@cache
def card_of(device: torch.device) -> cards.Card:
    if device.type != "cuda":
        return cards.INTERPRETER
    properties = torch.cuda.get_device_properties(device)
    return cards.Card(properties.multi_processor_count, properties.shared_memory_per_multiprocessor)


@cache
def spec_for(
    record: Record,
    kv_heads: int,
    group: int,
    task_tokens: int,
    chunked: bool,
    merge_heads: int,
    element_bytes: int,
    card: cards.Card,
) -> Spec:
    chosen = settings.launch_settings(record, task_tokens * group, element_bytes, card)
    return Spec(record, kv_heads, group, task_tokens, chunked, merge_heads, chosen)


def _signature(call: tuple[Strided, Strided, Strided, Pointers], options: Options, outputs: Outputs) -> Hashable:
    """All that Triton specializes these arguments on. Outputs and scratch are always aligned."""
    q, k, v, layer = call
    tensors = [q.ptr, k.ptr, v.ptr, *layer]
    per_head = [x if x is None else (x.dtype, x.data_ptr() & 15) for x in options[3:]]
    return (
        *(q.ptr.device, q.ptr.dtype, q[1:], k[1:], v[1:], *[x.data_ptr() & 15 for x in tensors]),
        *(options.softcap is None, options.window, *per_head, outputs.out_ptr is None, outputs.lse_ptr is None),
    )


def _compile_options(kernel: Any, chosen: settings.Settings) -> dict[str, Any]:
    if kernel is decode:
        return {"num_warps": 1, "num_stages": 1, "enable_fp_fusion": True}  # its page loop sets its own stages
    if kernel is prefill:
        return {"num_warps": chosen.prefill_warps, "num_stages": chosen.prefill_stages, "enable_fp_fusion": True}
    # Fusing multiplies into adds would make the stored bytes depend on the compiler's choices.
    return {"num_warps": chosen.finish_warps, "num_stages": 1, "enable_fp_fusion": False}


def _launch(kernel: Any, known: dict[Any, Any], spec: Spec, grid: tuple[int, int, int], *args: Any) -> None:
    """A repeated launch goes straight to the compiled kernel: Triton's own lookup costs more than the launch."""
    compiled = known.get(kernel.fn)
    if compiled is None:
        known[kernel.fn] = kernel[grid](*args, spec, **_compile_options(kernel, spec.settings))
    else:
        compiled[grid](*args, spec)


@lru_cache(maxsize=256)
def known_kernels(spec: Spec, signature: Hashable) -> dict[Any, Any]:
    return {}


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    storage: Storage,
    schedule: Schedule,
    options: Options,
    outputs: Outputs,
    scratch: Tensor | None,
) -> None:
    pages, recent, table, record = storage
    device = pages.device
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with torch.cuda.device(device):  # Triton launches on the current device, not on its arguments'
            return _run(q, k, v, storage, schedule, options, outputs, scratch)
    rows, q_heads, _ = q.shape
    if rows == 0:
        return None
    plan, workers, task_tokens, chunked, _ = schedule
    num_pages, kv_heads, _ = pages.shape
    slots, table_width = table.shape
    one_token = task_tokens == 1 and not chunked
    tasks = min(rows, slots if one_token else plan.shape[0] - 2)
    card = card_of(device)
    merge_heads = settings.merge_heads(tasks * task_tokens * q_heads, card)
    spec = spec_for(record, kv_heads, q_heads // kv_heads, task_tokens, chunked, merge_heads, q.element_size(), card)

    call = (
        Strided(q, *q.stride()),
        Strided(k, *k.stride()),
        Strided(v, *v.stride()),
        Pointers(plan, pages, recent, table),
    )
    known = known_kernels(spec, _signature(call, options, outputs))
    bounds, attending = (rows, num_pages, table_width), outputs.out_ptr is not None
    partials, mergers = None, 0
    if attending and task_tokens:
        floats = partial_rows(workers, tasks, task_tokens) * q_heads * spec.partial_width
        fits = scratch is not None and scratch.numel() >= floats
        partials = scratch if fits else torch.empty(floats, dtype=torch.float32, device=device)
        mergers = tasks * task_tokens * spec.merge_tiles
        _launch(decode, known, spec, (kv_heads * spec.decode_tiles, workers, 1), *call, options, partials, *bounds)
    if attending and chunked:
        tiles = rows * spec.group // spec.settings.prefill_columns + tasks
        _launch(prefill, known, spec, (tiles, kv_heads, 1), *call, options, outputs, *bounds)
    writers = kv_heads * (tasks if one_token else rows // PAGE + tasks)
    _launch(finish, known, spec, (writers + mergers, 1, 1), *call, options, outputs, partials, *bounds, writers)
    return None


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
    _run(q, k, v, storage, schedule, options, Outputs(out, lse), scratch)


def store(k: Tensor, v: Tensor, storage: Storage, schedule: Schedule) -> None:
    _run(k, k, v, storage, schedule, _NO_OPTIONS, _NO_OUTPUTS, None)
