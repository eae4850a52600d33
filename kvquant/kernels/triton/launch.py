"""The Triton back end's functions, which `calls.Backend` describes. A decode step is two launches."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvquant.format import cards
from kvquant.format.layout import PAGE, Record, partial_floats
from kvquant.kernels.calls import Batch, Extent, Inputs, Launch, Options, Results, Schedule, Storage
from kvquant.kernels.settings import NARROW, LayerKind, Merge
from kvquant.kernels.triton import compiled, devices, interpreter, planning, tuned
from kvquant.kernels.triton import merge as merging
from kvquant.kernels.triton import widen as widening
from kvquant.kernels.triton import write as writing
from kvquant.kernels.triton.arguments import INTERPRETED, Geometry, Spec, spec_for
from kvquant.kernels.triton.decode import decode
from kvquant.kernels.triton.prefill import prefill

MERGE_PASSES = 3  # tasks with more parts than the tile for many loads in as many passes get the one for few
MERGE_RESIDENT = 4  # programs that fit a processor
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
    index = device.index
    return _STAY if index is None or index == torch.cuda.current_device() else torch.cuda.device(index)


def _call(q: Tensor, k: Tensor, v: Tensor, storage: Storage, plan: Tensor) -> tuple[Any, ...]:
    """The first arguments of every kernel that takes a step's inputs."""
    pages, recent, table, _, rings = storage
    return q, k, v, q.stride() + k.stride() + v.stride(), plan, pages, recent, table, rings


def _signature(call: tuple[Any, ...]) -> tuple[Any, ...]:
    """What Triton specializes those on. The other tensors are known to be aligned."""
    q, k, v, strides, _, _, _, table, rings = call
    offsets = q.data_ptr() % 16, k.data_ptr() % 16, v.data_ptr() % 16, table.data_ptr() % 16
    return q.device, q.dtype, strides, offsets, rings is None


def _signature_of_options(options: Options) -> tuple[Hashable, ...]:
    _, softcap, window, aligned, sinks, slopes = options
    if sinks is None and slopes is None:
        return softcap is None, window, aligned
    per_head = [x if x is None else (x.dtype, x.data_ptr() % 16) for x in (sinks, slopes)]
    return softcap is None, window, aligned, *per_head


def _geometry(storage: Storage) -> Geometry:
    return Geometry(storage.record, storage.pages.shape[1], storage.pages.stride()[0], storage.recent.stride()[0])


def _bounds(storage: Storage) -> tuple[int, int, int]:
    """The last three fields of a `Call`."""
    return storage.pages.shape[0], storage.table.shape[1], storage.table.stride()[0]


def _write_warps(record: Record) -> int:
    return max(4, record.width // 32)


class _Launches(NamedTuple):
    """They are kept for each kind of step, because choosing them takes longer than launching them."""

    decode: compiled.Compiled
    decode_grid: compiled.Grid
    merge: compiled.Compiled
    merge_grid: compiled.Grid
    few_tasks: int  # the most that the merge takes its tile for few with
    prefill: Spec
    floats: int  # of scratch


def _choose(
    call: tuple[Any, ...],
    storage: Storage,
    schedule: Schedule,
    options: Options,
    results: Results,
    known: dict[Any, Any],
) -> _Launches:
    q, geometry, record = call[0], _geometry(storage), storage.record
    (rows, q_heads, _), kv_heads, card = q.shape, geometry.kv_heads, devices.card_of(q.device)
    tasks, task_tokens = schedule.most_tasks(rows, len(storage.table)) or 1, schedule.task_tokens or 1
    group = q_heads // kv_heads
    settings = schedule.settings or tuned.settings_for(LayerKind(record, kv_heads, group, q.element_size()), card)
    scratch = torch.empty(0, dtype=torch.float32, device=q.device)  # compiling needs only its type

    split = settings.narrow if task_tokens * group <= NARROW else settings.wide
    args = *call, options, scratch, rows, *_bounds(storage), task_tokens
    decoder = compiled.find(decode, known, spec_for(geometry, group, split, settings.overlap), args, 1)
    tiles = -(-task_tokens * group // split.columns) * decoder.spec.spans
    resident = min(split.resident, cards.resident_programs(decoder.registers, decoder.shared_bytes, card))
    workers = max(1, min(schedule.workers, card.processors * resident // (kv_heads * tiles)))

    few, many = settings.few, settings.many
    if tasks == 1 and workers > few.parts:
        workers -= workers % few.parts  # a few more parts would cost the merge another pass

    def programs(tile: Merge) -> int:
        return task_tokens * -(-q_heads // tile.heads) * -(-record.head_dim // tile.channels)

    few_tasks = min(tasks, (workers - 1) // (MERGE_PASSES * many.parts))
    if few_tasks < tasks:  # most such steps leave those programs idle, so they are kept to one wave
        few_tasks = min(few_tasks, max(1, MERGE_RESIDENT * card.processors // programs(few)))
    args = *call, options, results.out, results.lse, scratch, rows, task_tokens, workers, few_tasks
    both = merging.Tiles(*(spec_for(geometry, group, tile, settings.overlap) for tile in (few, many)))
    spec = spec_for(geometry, group, both, settings.overlap)
    merger = compiled.find(merging.merge, known, spec, args, merging.WARPS.value)
    merge_grid = max(few_tasks * programs(few), tasks * programs(many)), 1, 1
    floats = partial_floats(schedule.workers, tasks, task_tokens, q_heads, record.head_dim)
    chunk_spec = spec_for(geometry, group, settings.prefill)
    return _Launches(decoder, (kv_heads, tiles, workers), merger, merge_grid, few_tasks, chunk_spec, floats)


def prepare(inputs: Inputs, storage: Storage, schedule: Schedule, options: Options, results: Results) -> Launch:
    (q, k, v), (_, lse, given), (pages, recent, table, record, _) = inputs, results, storage
    assert q is not None
    rows, q_heads, _ = q.shape
    call, (num_pages, kv_heads, _), (slots, width) = _call(q, k, v, storage, schedule.plan), pages.shape, table.shape
    tasks, bounds = schedule.most_tasks(rows, slots), (num_pages, width, table.stride()[0])
    signature, task_tokens = _signature(call), schedule.task_tokens or 1
    known = compiled.known_for((signature, _signature_of_options(options), lse is None))
    layout = record, kv_heads, pages.stride(), recent.stride(), q_heads
    step = *layout, schedule.workers, tasks, task_tokens, schedule.settings
    if step not in known:
        with _on(q.device):
            known[step] = _choose(call, storage, schedule, options, results, known)
    decoder, decode_grid, merger, merge_grid, few_tasks, spec, floats = known[step]
    device, shared, fits = q.device, (*call[3:], options), given is not None and given.numel() >= floats

    def launch(q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
        with _on(device):
            scratch = given if fits else torch.empty(floats, dtype=torch.float32, device=device)
            compiled.run(decoder, decode_grid, (q, k, v, *shared, scratch, rows, *bounds, task_tokens))
            args = q, k, v, *shared, out, lse, scratch, rows, task_tokens, decode_grid[2], few_tasks
            compiled.run(merger, merge_grid, args)
            if schedule.has_chunks:
                args = q, k, v, *shared, out, lse, rows, *bounds, schedule.longest or rows
                kernel = compiled.find(prefill, known, spec, args, spec.tile.warps, num_stages=spec.tile.stages)
                compiled.run(kernel, (rows * spec.group // spec.tile.columns + max(tasks, 1), kv_heads, 1), args)

    return launch


def write(inputs: Inputs, storage: Storage, schedule: Schedule, counts: bool) -> None:
    (q, k, v), (pages, _, table, record, _) = inputs, storage
    rows, kv_heads, _ = k.shape
    if rows == 0:
        return
    call = _call(k if q is None else q, k, v, storage, schedule.plan)
    args = *call, rows, *_bounds(storage), 0 if q is None else q.shape[1] // kv_heads, int(counts)
    with _on(pages.device):
        known, spec = compiled.known_for(_signature(call)), spec_for(_geometry(storage))
        kernel = compiled.find(writing.write, known, spec, args, _write_warps(record), **_UNFUSED)
        compiled.run(kernel, (rows // PAGE + max(1, schedule.most_tasks(rows, len(table))), kv_heads, 1), args)


def page_writer(storages: Sequence[Storage], schedule: Schedule) -> Callable[[], None]:
    first, launches = storages[0], []
    table, spec, bounds = first.table, spec_for(_geometry(first)), _bounds(first)
    device = table.device
    for start in range(0, len(storages), LAYERS_PER_LAUNCH):
        pages, recent, _, _, rings = zip(*storages[start : start + LAYERS_PER_LAUNCH], strict=True)
        args = pages, recent, None if first.rings is None else rings, schedule.plan, table, *bounds
        turns = min(table.shape[0], -(-4 * devices.card_of(device).processors // (spec.kv_heads * len(pages))))
        known = compiled.known_for((device, recent[0].dtype, len(pages), table.data_ptr() % 16, first.rings is None))
        with _on(device):
            kernel = compiled.find(writing.write_pages, known, spec, args, _write_warps(spec.record), **_UNFUSED)
        launches.append((kernel, (spec.kv_heads, len(pages), turns), args))

    def write_pages() -> None:
        with _on(device):
            for launch in launches:
                compiled.run(*launch)

    return write_pages


def widen(storage: Storage, plan: Tensor, task: int, first: int, out: Tensor) -> None:
    _, kv_heads, tokens, head_dim = out.shape
    pages, recent, table, _, rings = storage
    args = plan, pages, recent, table, rings, out, task, first, *_bounds(storage), out.stride(1) // head_dim
    with _on(out.device):
        known = compiled.known_for((out.device, out.dtype, table.data_ptr() % 16, rings is None))
        kernel = compiled.find(widening.widen, known, spec_for(_geometry(storage)), args, widening.WARPS.value)
        compiled.run(kernel, (tokens // PAGE, kv_heads, 1), args)


def plan(target: Tensor, batch: Batch, extent: Extent) -> None:
    window, aligned, pages = extent
    starts, ends, slots, marks, *limits = batch
    strides = slots.stride(0), 0 if marks is None else marks.stride(0)
    args = target, starts, ends, slots, marks, len(slots), *strides, *limits, window, 1 if aligned else None, pages
    with _on(target.device):
        known = compiled.known_for((target.device, marks is None, window, aligned, pages is None))
        compiled.run(compiled.find(planning.plan, known, _PLANNER, args, planning.WARPS), (1, 1, 1), args)
