"""A layer's operations on checked arguments. torch.compile sees each as opaque, and eager calls skip the dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kvquant.format.layout import record_layout
from kvquant.kernels import backends, settings
from kvquant.kernels.addresses import ALIGNMENT, is_aligned, plain_options
from kvquant.kernels.calls import Batch, Extent, Inputs, Options, Request, Results, Schedule, Storage


def attend(
    backend: str, inputs: Inputs, storage: Storage, schedule: Schedule, options: Options, request: Request
) -> Any:
    """The output, or that and the log-sum-exp. In a step that appends nothing, k and v are None."""
    q, k, v = inputs
    assert q is not None
    if k is None:
        k = v = q[:, : storage.pages.shape[1]]  # never read
        inputs, request = Inputs(q, k, v), request._replace(writes=False)
    if torch.compiler.is_compiling():
        layer, wishes = flatten(backend, storage, schedule), (request.scratch, request.writes, request.return_lse)
        out, lse = torch.ops.kvquant.attend(q.detach(), k.detach(), v.detach(), *layer, *options, *wishes)
    else:
        out, lse = backends.attend(backend, inputs, storage, schedule, options, request)
    if request.out is not None and out is not request.out:
        out = request.out.copy_(out)
    return (out, lse) if request.return_lse else out


def prepare(
    backend: str, inputs: Inputs, storage: Storage, schedule: Schedule, options: Options, scratch: Tensor | None
) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """`attend` with nothing to request, in eager steps without a chunk, for any q, k and v of this layout."""
    like: Any = inputs.q
    results = Results(like.new_empty(0), None, scratch)
    launch = backends.load(backend).prepare(inputs, storage, schedule, plain_options(options), results)

    def run(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        launch(q, k, v, out := torch.empty_like(q, memory_format=torch.contiguous_format))
        return out

    return run


def plan(backend: str, target: Tensor, batch: Batch, extent: Extent) -> None:
    if torch.compiler.is_compiling():
        torch.ops.kvquant.plan(target, *batch, *extent, backend)
    else:
        backends.load(backend).plan(target, batch, extent)


def store(backend: str, inputs: Inputs, storage: Storage, schedule: Schedule) -> None:
    if torch.compiler.is_compiling():
        torch.ops.kvquant.store(*[x if x is None else x.detach() for x in inputs], *flatten(backend, storage, schedule))
    else:
        backends.store(backend, inputs, storage, schedule)


def sort_alike(storages: Sequence[Storage]) -> list[list[int]]:
    """The indices of the layers that can share a `page_writer`: those of one shape and one table."""
    kinds: list[list[int]] = []
    for index, storage in enumerate(storages):
        if kind := next((kind for kind in kinds if _are_alike(storages[kind[0]], storage)), None):
            kind.append(index)
        else:
            kinds.append([index])
    return kinds


def page_writer(backend: str, storages: Sequence[Storage], schedule: Schedule) -> Callable[[], None]:
    """A function that quantizes what any step of this plan has filled."""
    if not torch.compiler.is_compiling():
        return backends.load(backend).page_writer(storages, schedule)
    _, _, _, *shared = flatten(backend, storages[0], schedule)
    own = [x.pages for x in storages], [x.recent for x in storages], [x.rings for x in storages]
    return lambda: torch.ops.kvquant.write_pages(*own, *shared)


def _are_alike(a: Storage, b: Storage) -> bool:
    if a.table is not b.table or a.record is not b.record or a.recent.dtype != b.recent.dtype:
        return False
    if (a.rings is None) != (b.rings is None):
        return False
    return (a.pages.shape, a.pages.stride(), a.recent.stride()) == (b.pages.shape, b.pages.stride(), b.recent.stride())


def flatten(backend: str, storage: Storage, schedule: Schedule) -> tuple[Any, ...]:
    """A layer's own three tensors, then the arguments of `_SHARED_SCHEMA`."""
    tensors = storage.pages, storage.recent, storage.rings, storage.table, schedule.plan
    chosen = None if schedule.settings is None else settings.to_numbers(schedule.settings)
    formats = storage.record.keys.name, storage.record.values.name
    return *tensors, schedule.workers, schedule.task_tokens, schedule.has_chunks, chosen, *formats, backend


def _unflatten(
    pages: Tensor, recent: Tensor, rings: Tensor | None, table: Tensor, *rest: Any
) -> tuple[str, Storage, Schedule]:
    plan, workers, task_tokens, has_chunks, chosen, keys, values, backend = rest
    if not (is_aligned(pages) and is_aligned(recent)):  # tracing cannot check this
        raise ValueError(f"pages and recent must start at a multiple of {ALIGNMENT} bytes, got views that do not")
    storage = Storage(pages, recent, table, record_layout(recent.shape[-1], keys, values, recent.element_size()), rings)
    return backend, storage, Schedule(plan, workers, task_tokens, has_chunks, chosen and settings.from_numbers(chosen))


def _fake_attend(q: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    """An operation cannot return None, so the log-sum-exp is empty if it was not asked for."""
    return_lse = args[-1]
    return q.new_empty(q.shape), q.new_empty(q.shape[:2] if return_lse else 0, dtype=torch.float32)


def _attend(q: Tensor, k: Tensor, v: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    *layer, scale, softcap, window, aligned, sinks, slopes, scratch, writes, return_lse = args
    backend, storage, schedule = _unflatten(*layer)
    options = Options(scale, softcap, window, aligned, sinks, slopes)
    request = Request(writes=writes, return_lse=return_lse, scratch=scratch)
    out, lse = backends.attend(backend, Inputs(q, k, v), storage, schedule, options, request)
    return out, q.new_empty(0, dtype=torch.float32) if lse is None else lse


def _plan(target: Tensor, *args: Any) -> None:
    *batch, window, aligned, table_pages, backend = args
    backends.load(backend).plan(target, Batch(*batch), Extent(window, aligned, table_pages))


def _store(q: Tensor | None, k: Tensor, v: Tensor, *layer: Any) -> None:
    backend, storage, schedule = _unflatten(*layer)
    backends.store(backend, Inputs(q, k, v), storage, schedule)


def _write_pages(pages: list[Tensor], recent: list[Tensor], rings: list[Tensor | None], *shared: Any) -> None:
    layers = [_unflatten(*own, *shared) for own in zip(pages, recent, rings, strict=True)]
    (backend, _, schedule), storages = layers[0], [storage for _, storage, _ in layers]
    backends.load(backend).page_writer(storages, schedule)()


_SHARED_SCHEMA = (
    "Tensor table, Tensor(c!) plan, int workers, int task_tokens, bool has_chunks, int[]? settings,"
    " str keys, str values, str backend"
)
_LAYER_SCHEMA = f"Tensor(a!) pages, Tensor(b!) recent, Tensor? rings, {_SHARED_SCHEMA}"
# Library.define costs about 2 us a call, against 20 to 35 us for a mutating custom_op.
_library = torch.library.Library("kvquant", "DEF")
_library.define(
    f"attend(Tensor q, Tensor k, Tensor v, {_LAYER_SCHEMA}, float scale, float? softcap, int? window, int? aligned,"
    " Tensor? sinks, Tensor? slopes, Tensor(d!)? scratch, bool writes, bool return_lse) -> (Tensor, Tensor)"
)
_library.define(f"store(Tensor? q, Tensor k, Tensor v, {_LAYER_SCHEMA}) -> ()")
_library.define(f"write_pages(Tensor(a!)[] pages, Tensor[] recent, Tensor?[] rings, {_SHARED_SCHEMA}) -> ()")
_library.define(
    "plan(Tensor(a!) plan, Tensor starts, Tensor ends, Tensor slots, Tensor(b!)? marks, int num_slots,"
    " int padding_slot, int max_count, int? window, bool aligned, int? table_pages, str backend) -> ()"
)
for _name, _function in {"attend": _attend, "store": _store, "write_pages": _write_pages, "plan": _plan}.items():
    _library.impl(_name, _function, "CompositeExplicitAutograd")
    _fake = _fake_attend if _name == "attend" else lambda *args: None
    torch.library.register_fake(f"kvquant::{_name}", _fake, lib=_library)
