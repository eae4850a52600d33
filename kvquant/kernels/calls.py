"""What a back end is called with. The Triton launchers and their PyTorch twins take the same arguments."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from kvquant.format.layout import Record


class Storage(NamedTuple):
    """One layer's tensors."""

    pages: Tensor  # uint8 [pages, KV heads, record bytes]
    recent: Tensor  # [slots, KV heads, 2, RING, head_dim]; the token at position p is at p % RING
    table: Tensor  # int32 [slots, pages per sequence]
    record: Record


class Schedule(NamedTuple):
    """A step's plan on the device, and what the host must know of it to launch. All decode steps look alike."""

    plan: Tensor  # int32 [rows, PLAN_WIDTH]
    workers: int
    task_tokens: int
    chunked: bool
    prompts: Sequence[int] = ()  # the counts, if the step holds nothing but first prompts


class Options(NamedTuple):
    """Inside a kernel the tensors are pointers, and an option that is None is compiled out."""

    scale: Any
    softcap: Any
    window: Any
    sinks: Any
    slopes: Any
