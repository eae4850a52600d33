"""The Triton back end's functions, which `calls.Backend` describes. A decode step is two launches."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvquant.format import cards
from kvquant.format.layout import PAGE, Record, partial_rows, partial_width
from kvquant.kernels.calls import Batch, Inputs, Options, Results, Schedule, Storage
from kvquant.kernels.settings import NARROW, LayerKind, Settings
from kvquant.kernels.triton import compiled, devices, interpreter, planning, tuned
from kvquant.kernels.triton import widen as widening
from kvquant.kernels.triton import write as writing
from kvquant.kernels.triton.arguments import INTERPRETED, Geometry, Outputs, Pointers, Spec, Strided, spec_for
from kvquant.kernels.triton.decode import decode
from kvquant.kernels.triton.merge import merge
from kvquant.kernels.triton.prefill import prefill

OVERLAPPING_ARCH = 90
MERGE_PASSES = 3  # tasks with more parts than the merge for many loads in as many passes get the one for few
LAYERS_PER_LAUNCH = 128  # their addresses are the kernel's arguments, which may take 4 KiB
# Fusing multiplies into adds would make the stored scales depend on the compiler's choices.
_UNFUSED = {"enable_fp_fusion": False}
_STAY = nullcontext()
_PLANNER = Spec("plan")

if INTERPRETED:
    interpreter.repair()


def card_of(device: torch.device) -> cards.Card:
    return devices.card_of(device)


def _on(device: torch.device) -> AbstractContextManager[Any]:
    """Triton launches on the current device, not on its arguments'."""
    return torch.cuda.device(device) if device.type == "cuda" and device.index != torch.cuda.current_device() else _STAY


def _call(
    q: Tensor, k: Tensor, v: Tensor, storage: Storage, plan: Tensor
) -> tuple[Strided, Strided, Strided, Pointers]:
    return Strided(q, *q.stride()), Strided(k, *k.stride()), Strided(v, *v.stride()), Pointers(plan, *storage[:3])


def _geometry(storage: Storage) -> Geometry:
    return Geometry(storage.record, storage.pages.shape[1], storage.pages.stride(0), storage.recent.stride(0))


def _bounds(storage: Storage) -> tuple[int, int, int]:
    """The last three fields of a `Call`."""
    return storage.pages.shape[0], storage.table.shape[1], storage.table.stride(0)


def _signature(q: Strided, k: Strided, v: Strided, layer: Pointers) -> tuple[Hashable, ...]:
    """Outputs and scratch are always aligned: `ops` checks those that it is given."""
    alignments = [x.data_ptr() & 15 for x in (q.ptr, k.ptr, v.ptr, *layer)]
    return q.ptr.device, q.ptr.dtype, q[1:], k[1:], v[1:], *alignments


def _signature_of_options(options: Options, lse: Tensor | None) -> tuple[Hashable, ...]:
    per_head = [x if x is None else (x.dtype, x.data_ptr() & 15) for x in (options.sinks, options.slopes)]
    return options.softcap is None, options.window, options.aligned, *per_head, lse is None


def _write_warps(record: Record) -> int:
    return max(4, record.width // 32)


class _Step(NamedTuple):
    """All that a step's launches depend on, apart from what Triton specializes on."""

    geometry: Geometry
    q_heads: int
    most_workers: int
    tasks: int
    task_tokens: int
    settings: Settings | None


class _Launches(NamedTuple):
    """They are kept for each kind of step, because choosing them takes as long as launching them."""

    decode: compiled.Compiled
    decode_grid: compiled.Grid
    merge: compiled.Compiled
    merge_grid: compiled.Grid
    prefill: Spec


def _choose(step: _Step, known: dict[Any, Any], decoding: tuple[Any, ...], merging: tuple[Any, ...]) -> _Launches:
    """`decoding` and `merging` are the kernels' arguments. The merge's lack the last, which is chosen here."""
    geometry, q_heads, most_workers, tasks, task_tokens, settings = step
    record, kv_heads = geometry.record, geometry.kv_heads
    q, group = decoding[0].ptr, q_heads // kv_heads
    card = devices.card_of(q.device)
    settings = settings or tuned.settings_for(LayerKind(record, kv_heads, group, q.element_size()), card)
    overlaps = card.arch >= OVERLAPPING_ARCH

    split = settings.narrow if task_tokens * group <= NARROW else settings.wide
    decoder = compiled.find(decode, known, spec_for(geometry, group, split, overlaps), decoding, 1)
    tiles = -(-task_tokens * group // split.columns) * decoder.spec.spans
    resident = min(split.resident, cards.resident_programs(decoder.registers, decoder.shared_bytes, card))
    workers = max(1, min(most_workers, card.processors * resident // (kv_heads * tiles)))

    join = settings.few if workers > MERGE_PASSES * settings.many.parts * tasks else settings.many
    if tasks == 1 and workers > join.parts:
        workers -= workers % join.parts  # a few more parts would cost the merge another pass
    spec = spec_for(geometry, group, join, overlaps)
    merger = compiled.find(merge, known, spec, (*merging, workers), join.warps)
    merge_grid = tasks * task_tokens, -(-q_heads // join.heads), -(-record.head_dim // join.channels)
    chunk_spec = spec_for(geometry, group, settings.prefill)
    return _Launches(decoder, (kv_heads, tiles, workers), merger, merge_grid, chunk_spec)


def attend(inputs: Inputs, storage: Storage, schedule: Schedule, options: Options, results: Results) -> None:
    (q, k, v), (out, lse, scratch) = inputs, results
    assert q is not None
    rows, q_heads, head_dim = q.shape
    if rows == 0:
        return
    geometry, bounds, device = _geometry(storage), _bounds(storage), q.device
    tasks, task_tokens = schedule.most_tasks(rows, storage.table.shape[0]) or 1, schedule.task_tokens or 1
    floats = partial_rows(schedule.workers, tasks, task_tokens) * q_heads * partial_width(head_dim)
    if scratch is None or scratch.numel() < floats:
        scratch = torch.empty(floats, dtype=torch.float32, device=device)

    call, outputs = _call(q, k, v, storage, schedule.plan), Outputs(out, lse)
    decoding = *call, options, scratch, rows, *bounds, task_tokens
    merging = *call, options, outputs, scratch, rows, task_tokens
    known = compiled.known_for(_signature(*call) + _signature_of_options(options, lse))
    step = _Step(geometry, q_heads, schedule.workers, tasks, task_tokens, schedule.settings)
    with _on(device):
        launches = known.get(step) or known.setdefault(step, _choose(step, known, decoding, merging))
        compiled.run(launches.decode, launches.decode_grid, *decoding)
        compiled.run(launches.merge, launches.merge_grid, *merging, launches.decode_grid[2])
        if schedule.chunked:
            spec, args = launches.prefill, (*call, options, outputs, rows, *bounds)
            kernel = compiled.find(prefill, known, spec, args, spec.tile.warps, num_stages=spec.tile.stages)
            compiled.run(kernel, (rows * spec.group // spec.tile.columns + tasks, geometry.kv_heads, 1), *args)


def write(inputs: Inputs, storage: Storage, schedule: Schedule, counts: bool) -> None:
    (q, k, v), (pages, _, table, record) = inputs, storage
    rows, kv_heads, _ = k.shape
    if rows == 0:
        return
    call = _call(k if q is None else q, k, v, storage, schedule.plan)
    args = *call, rows, *_bounds(storage), 0 if q is None else q.shape[1] // kv_heads, int(counts)
    with _on(pages.device):
        known, spec = compiled.known_for(_signature(*call)), spec_for(_geometry(storage))
        kernel = compiled.find(writing.write, known, spec, args, _write_warps(record), **_UNFUSED)
        compiled.run(kernel, (rows // PAGE + max(1, schedule.most_tasks(rows, len(table))), kv_heads, 1), *args)


def write_pages(storages: Sequence[Storage], schedule: Schedule) -> None:
    table, spec, bounds = storages[0].table, spec_for(_geometry(storages[0])), _bounds(storages[0])
    device = table.device
    for start in range(0, len(storages), LAYERS_PER_LAUNCH):
        pages, recent, _, _ = zip(*storages[start : start + LAYERS_PER_LAUNCH], strict=True)
        args = pages, recent, schedule.plan, table, *bounds
        alignments = bytes([x.data_ptr() & 15 for x in (*pages, *recent, schedule.plan, table)])
        turns = min(table.shape[0], -(-4 * devices.card_of(device).processors // (spec.kv_heads * len(pages))))
        with _on(device):
            known = compiled.known_for((device, recent[0].dtype, alignments))
            kernel = compiled.find(writing.write_pages, known, spec, args, _write_warps(spec.record), **_UNFUSED)
            compiled.run(kernel, (spec.kv_heads, len(pages), turns), *args)


def widen(storage: Storage, plan: Tensor, task: int, first: int, out: Tensor) -> None:
    _, kv_heads, tokens, head_dim = out.shape
    layer = Pointers(plan, *storage[:3])
    args = layer, out, task, first, *_bounds(storage), out.stride(1) // head_dim
    with _on(out.device):
        known = compiled.known_for((out.device, out.dtype, *(x.data_ptr() & 15 for x in layer)))
        kernel = compiled.find(widening.widen, known, spec_for(_geometry(storage)), args, widening.WARPS.value)
        compiled.run(kernel, (tokens // PAGE, kv_heads, 1), *args)


def plan(target: Tensor, batch: Batch, window: int | None, aligned: bool) -> None:
    starts, ends, slots, marks, *limits = batch
    strides = slots.stride(0), 0 if marks is None else marks.stride(0)
    args = target, starts, ends, slots, marks, len(slots), *strides, *limits, window, 1 if aligned else None
    with _on(target.device):
        known = compiled.known_for((target.device, marks is None, window, aligned))
        compiled.run(compiled.find(planning.plan, known, _PLANNER, args, planning.WARPS), (1, 1, 1), *args)
