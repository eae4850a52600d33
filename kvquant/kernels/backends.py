"""Choosing a back end, and a layer's step in terms of its functions."""

from __future__ import annotations

from functools import cache
from importlib import import_module

import torch
from torch import Tensor

from kvquant.kernels import chunks
from kvquant.kernels.addresses import overlap, plain_inputs, plain_options
from kvquant.kernels.calls import Backend, Inputs, Options, Request, Results, Schedule, Storage
from kvquant.kernels.cpu import threads

NAMES = "triton", "cpu", "reference"
_DEFAULTS = {"cuda": "triton", "cpu": "cpu"}  # by the type of device
_PACKAGES = {"triton": "triton", "cpu": "numba", "reference": "torch"}

threads.prepare_for_forks()  # here, because a child may be the first to load the CPU back end


@cache
def load(name: str) -> Backend:
    """A compiled back end is imported only when it is asked for."""
    try:
        import_module(_PACKAGES[name])
    except ImportError as error:
        raise ImportError(
            f"backend={name!r} needs the {_PACKAGES[name]} package ({error}): install it, or pass backend='reference'"
        ) from error
    launch = import_module(f"kvquant.kernels.{name}.launch")
    return Backend._make(getattr(launch, function) for function in Backend._fields)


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
    from kvquant.kernels.triton.devices import check_device

    check_device(device)


def attend(
    name: str, inputs: Inputs, storage: Storage, schedule: Schedule, options: Options, request: Request
) -> tuple[Tensor, Tensor | None]:
    """Attend, and keep the short tasks' tokens. Returns the output, and the log-sum-exp if it was asked for."""
    backend, inputs, options = load(name), plain_inputs(inputs), plain_options(options)
    q, out = inputs.q, request.out
    assert q is not None
    if out is None or any(overlap(out, x) for x in (*inputs, options.sinks, options.slopes)):
        out = torch.empty_like(q, memory_format=torch.contiguous_format)  # inputs are read until the call ends
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if request.return_lse else None
    results, batches = Results(out, lse, request.scratch), []
    if schedule.chunks and chunks.can_attend(out, schedule.chunks, options, lse):
        batches = chunks.choose(name, out, storage.pages.shape[1], schedule.chunks)
    if batches:
        some_left, shortest = sum(map(len, batches)) < len(schedule.chunks), min(x[0].tokens for x in batches)
        the_rest = schedule._replace(has_chunks=some_left, longest=shortest - 1)
        backend.prepare(inputs, storage, the_rest, options, results)(*inputs, out)
        chunks.attend(backend, inputs, storage, schedule.plan, batches, options.scale, out, request.workspace)
    elif q.shape[0]:
        backend.prepare(inputs, storage, schedule, options, results)(*inputs, out)
    if request.writes:
        backend.write(inputs, storage, schedule, counts=False)
    return out, lse


def store(name: str, inputs: Inputs, storage: Storage, schedule: Schedule) -> None:
    load(name).write(plain_inputs(inputs), storage, schedule, counts=True)
