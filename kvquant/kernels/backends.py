"""Choosing a back end, and the opaque operations through which torch.compile reaches it."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvquant.format import cards
from kvquant.format.layout import record_layout
from kvquant.kernels import prompt
from kvquant.kernels.calls import Options, Schedule, Storage
from kvquant.kernels.cpu import threads
from kvquant.kernels.reference import attention, tokens


class Backend(NamedTuple):
    attend: Callable[..., None]
    store: Callable[[Tensor, Tensor, Storage, Schedule], None]
    card_of: Callable[[torch.device], cards.Card]


NAMES = "triton", "cpu", "reference"
_DEFAULTS = {"cuda": "triton", "cpu": "cpu"}  # by the type of device

threads.prepare_for_forks()  # here, because a child may be the first to load the CPU back end


@cache
def load(name: str) -> Backend:
    """A compiled back end is imported only when it is asked for."""
    if name == "reference":
        return Backend(attention.attend, tokens.store, lambda device: cards.INTERPRETER)
    package = "numba" if name == "cpu" else "triton"
    try:
        import_module(package)
    except ImportError as error:
        raise ImportError(
            f"backend={name!r} needs the {package} package ({error}): install it, or pass backend='reference'"
        ) from error
    launch = import_module(f"kvquant.kernels.{name}.launch")
    return Backend(launch.attend, launch.store, launch.card_of)


def choose(name: str | None, device: torch.device) -> str:
    """The back end's name, once it is known to run on `device`."""
    if name is None:
        name = _DEFAULTS.get(device.type, "reference")
    if name not in NAMES:
        raise ValueError(f"backend must be 'triton', 'cpu' or 'reference', got {name!r}")
    if name == "cpu" and device.type != "cpu":
        raise ValueError(f"backend='cpu' needs device 'cpu', got {device}")
    if name == "triton" and not torch.compiler.is_compiling():
        check_triton(device)
    return name


@cache
def check_triton(device: torch.device) -> None:
    load("triton")
    from kvquant.kernels.triton.arguments import INTERPRETED

    if device.type != "cuda" and not INTERPRETED:
        raise ValueError(f"backend='triton' needs CUDA, or TRITON_INTERPRET=1 before Triton is imported, got {device}")
    if device.type == "cuda" and (found := torch.cuda.get_device_capability(device)) < (8, 0):
        raise ValueError(f"backend='triton' needs compute capability 8.0, got {found}: pass backend='reference'")


def _outputs(q: Tensor, return_lse: bool) -> tuple[Tensor, Tensor | None]:
    return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None


def _run(
    backend: Backend,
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
    if schedule.prompts and prompt.can_attend(q, max(schedule.prompts), options, lse):
        prompt.attend(q, k, v, schedule.prompts, options.scale, out)
        backend.store(k, v, storage, schedule)
    else:
        backend.attend(q, k, v, storage, schedule, options, out, lse, scratch)


def attend(
    backend: str,
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    storage: Storage,
    schedule: Schedule,
    options: Options,
    return_lse: bool,
    scratch: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Run checked arguments. Eager calls skip the dispatcher."""
    if k is None or v is None:
        k = v = q[:, : storage.pages.shape[1]]  # never read: the step appends nothing
    if torch.compiler.is_compiling():
        out, lse = torch.ops.kvquant.attend(
            q.detach(), k.detach(), v.detach(), *flatten(backend, storage, schedule), *options, scratch, return_lse
        )
    else:
        out, lse = _outputs(q, return_lse)
        _run(load(backend), q, k, v, storage, schedule, options, out, lse, scratch)
    return (out, lse) if return_lse else out


def store(backend: str, k: Tensor, v: Tensor, storage: Storage, schedule: Schedule) -> None:
    torch.ops.kvquant.store(k.detach(), v.detach(), *flatten(backend, storage, schedule))


def flatten(backend: str, storage: Storage, schedule: Schedule) -> tuple[Tensor | str | int | bool, ...]:
    """The arguments of `_LAYER_SCHEMA`."""
    tensors = storage.pages, storage.recent, storage.table, schedule.plan
    formats = storage.record.keys.name, storage.record.values.name
    return *tensors, schedule.workers, schedule.task_tokens, schedule.chunked, *formats, backend


def _unflatten(pages: Tensor, recent: Tensor, table: Tensor, *rest: Any) -> tuple[Backend, Storage, Schedule]:
    plan, workers, task_tokens, chunked, keys, values, backend = rest
    record = record_layout(recent.shape[-1], keys, values)
    return load(backend), Storage(pages, recent, table, record), Schedule(plan, workers, task_tokens, chunked)


def _fake_attend(q: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    """An operation cannot return None, so the log-sum-exp is empty if it was not asked for."""
    out, lse = _outputs(q, return_lse=args[-1])
    return out, q.new_empty(0, dtype=torch.float32) if lse is None else lse


def _attend(q: Tensor, k: Tensor, v: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    *layer, scale, softcap, window, sinks, slopes, scratch, return_lse = args
    backend, storage, schedule = _unflatten(*layer)
    out, lse = _fake_attend(q, *args)
    options = Options(scale, softcap, window, sinks, slopes)
    backend.attend(q, k, v, storage, schedule, options, out, lse if return_lse else None, scratch)
    return out, lse


def _store(k: Tensor, v: Tensor, *args: Any) -> None:
    backend, storage, schedule = _unflatten(*args)
    backend.store(k, v, storage, schedule)


_LAYER_SCHEMA = (
    "Tensor(a!) pages, Tensor(b!) recent, Tensor table, Tensor(c!) plan, int workers, int task_tokens, bool chunked,"
    " str keys, str values, str backend"
)
# Library.define costs about 2 us a call, against 20 to 35 us for a mutating custom_op.
_library = torch.library.Library("kvquant", "DEF")
_library.define(
    f"attend(Tensor q, Tensor k, Tensor v, {_LAYER_SCHEMA}, float scale, float? softcap, int? window, Tensor? sinks,"
    " Tensor? slopes, Tensor(d!)? scratch, bool return_lse) -> (Tensor, Tensor)"
)
_library.define(f"store(Tensor k, Tensor v, {_LAYER_SCHEMA}) -> ()")
_library.impl("attend", _attend, "CompositeExplicitAutograd")
_library.impl("store", _store, "CompositeExplicitAutograd")
torch.library.register_fake("kvquant::attend", _fake_attend, lib=_library)
torch.library.register_fake("kvquant::store", lambda *args: None, lib=_library)
