"""The reference back end's functions, which `calls.Backend` describes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import product

import torch
from torch import Tensor

from kvquant.format import cards
from kvquant.format.layout import PAGE, SHORT_STEP
from kvquant.kernels.calls import Inputs, Launch, Options, Results, Schedule, Storage
from kvquant.kernels.reference import attention, planning, tokens

plan = planning.plan


def card_of(device: torch.device) -> cards.Card:
    return cards.INTERPRETER


@contextmanager
def _plain_mode(storage: Storage) -> Iterator[None]:
    with torch.no_grad(), torch.autocast(storage.pages.device.type, enabled=False):
        yield


def attend(inputs: Inputs, storage: Storage, schedule: Schedule, options: Options, results: Results) -> None:
    out, lse, _ = results
    entries, append = tokens.read_plan(schedule.plan, len(out))
    out.zero_()
    if lse is not None:
        lse.fill_(-torch.inf)
    with _plain_mode(storage):
        for entry in entries:
            if entry.tokens <= SHORT_STEP or schedule.has_chunks:
                attention.attend(inputs, storage, entry, append, options, results)
            if entry.tokens <= SHORT_STEP and append:
                tokens.keep_recent(inputs, storage, entry)
    tokens.count_call(schedule.plan, len(out))


def prepare(inputs: Inputs, storage: Storage, schedule: Schedule, options: Options, results: Results) -> Launch:
    _, lse, scratch = results
    return lambda q, k, v, out: attend(Inputs(q, k, v), storage, schedule, options, Results(out, lse, scratch))


def write(inputs: Inputs, storage: Storage, schedule: Schedule, counts: bool) -> None:
    entries, append = tokens.read_plan(schedule.plan, len(inputs.k))
    with _plain_mode(storage):
        for entry in entries if append else ():
            tokens.quantize_pages(inputs, storage, entry)
            tokens.keep_recent(inputs, storage, entry)
    if counts:
        tokens.count_call(schedule.plan, len(inputs.k))


def page_writer(storages: Sequence[Storage], schedule: Schedule) -> Callable[[], None]:
    return partial(write_pages, storages, schedule)


def write_pages(storages: Sequence[Storage], schedule: Schedule) -> None:
    entries, append = tokens.read_plan(schedule.plan)
    short = [entry for entry in entries if append and entry.tokens <= SHORT_STEP]
    with _plain_mode(storages[0]):
        for entry, storage in product(short, storages):
            tokens.quantize_pages(None, storage, entry)


def widen(storage: Storage, plan: Tensor, task: int, first: int, out: Tensor) -> None:
    entry = tokens.read_entry(plan, task)
    end = first * PAGE + min(out.shape[2], max(0, entry.length - first * PAGE))
    tokens.read_cached(storage, entry.slot_in(storage), entry.pages_in(storage.table), first, entry.paged, end, out)
    unchecked = out if storage.record.exact else out[:, :, max(0, entry.paged - first) * PAGE :]
    unchecked += tokens.nan_if_spoiled(unchecked, (3,))
