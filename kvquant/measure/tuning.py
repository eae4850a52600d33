"""Timing the Triton kernels' launch settings on this card, each checked against the reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.errors import TritonError

from kvquant import ops
from kvquant.format.layout import PAGE, TASK_TOKENS
from kvquant.format.sizes import pages_for
from kvquant.kernels import backends, settings
from kvquant.kernels.reference import codec
from kvquant.kernels.settings import NARROW, LayerKind, Settings
from kvquant.measure.timing import Workload, measure
from kvquant.measure.workloads import copies_for

LEAST_GAIN = 1.02  # a smaller lead over the default could be noise
MOST_ERROR = 0.01  # against the reference. Rounding to bf16 gives a third of that, and a wrong kernel far more
DISTINCT_PAGES = 8
KEY_ELEMENTS = 1 << 28  # in a large step: 32 sequences of 8k tokens at Llama-3-8B's shape


class Shape(NamedTuple):
    batch: int
    context: int
    tokens: int


@dataclass(frozen=True)
class Trial:
    field: str  # of `Settings`
    setting: Any
    microseconds: float | None
    fault: str | None = None


class _Step:
    """One step, which `ops` can repeat, on layers of random pages."""

    def __init__(self, kind: LayerKind, shape: Shape, dtype: torch.dtype, device: torch.device, cold: bool) -> None:
        record, heads, self._shape = kind.record, kind.kv_heads, shape
        random = partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(0))
        count = shape.batch * pages_for(shape.context + shape.tokens)
        table = torch.arange(count, dtype=torch.int32, device=device).view(shape.batch, -1)
        layer = ops.allocate(table, count, heads, record.head_dim, record.name, dtype)
        k, v = random(2, DISTINCT_PAGES, heads, PAGE, record.head_dim)
        torch.index_select(
            codec.encode(k, v, record, dtype=dtype), 0, table.flatten() % DISTINCT_PAGES, out=layer.pages
        )
        layer.recent.copy_(random(layer.recent.shape))
        copies = copies_for(layer.pages.nbytes, device) if cold else 1
        self._layers = [layer, *(layer._replace(pages=layer.pages.clone()) for _ in range(copies - 1))]
        rows = random(shape.batch * shape.tokens, (kind.group + 2) * heads, record.head_dim).to(dtype)
        self._inputs = rows.split([kind.group * heads, heads, heads], 1)

    def _calls(self, backend: str, chosen: Settings | None, batch: int) -> list[Callable[[], Any]]:
        plan = ops.make_plan(self._layers[0], backend=backend, settings=chosen)
        ops.plan_step(plan, range(batch), [self._shape.context] * batch, [self._shape.tokens] * batch)
        plan.chunks = ()  # SDPA would take them
        q, k, v = self._inputs
        return [partial(ops.attend, q, k, v, x, plan, defer_pages=True, backend=backend) for x in self._layers]

    def first_sequence(self, backend: str, chosen: Settings | None, batch: int) -> Tensor:
        """Its output. A chunk's step overwrites tokens that it reads, so those are put back."""
        recent = self._layers[0].recent.clone()
        out: Tensor = self._calls(backend, chosen, batch)[0]()[: self._shape.tokens].float()
        self._layers[0].recent.copy_(recent)
        return out

    def workload(self, chosen: Settings) -> Workload:
        calls = self._calls("triton", chosen, self._shape.batch)
        return Workload(lambda: [call() for call in calls], len(calls), 0)


def _shapes(kind: LayerKind, on_gpu: bool) -> dict[str, Shape]:
    """For each field of the settings, a step whose time depends on it. The interpreter gets the least that will do."""
    if on_gpu:
        context = min(8192, KEY_ELEMENTS // (32 * kind.kv_heads * kind.record.head_dim) // PAGE * PAGE)
        batch = KEY_ELEMENTS // (context * kind.kv_heads * kind.record.head_dim)
        large, drafts = Shape(batch, context, 1), Shape(batch, context, TASK_TOKENS)
        shapes = {
            "few": Shape(1, context, 1),
            "many": Shape(4 * batch, context // 8, 1),
            "overlap": Shape(8, context, 1),
            "prefill": Shape(1, context, 512),
        }
    else:
        large, drafts = Shape(1, 2 * PAGE, 1), Shape(1, 2 * PAGE, TASK_TOKENS)
        shapes = {"few": large, "many": Shape(2, 2 * PAGE, 1), "overlap": large, "prefill": Shape(1, 2 * PAGE, 17)}
    if kind.group > NARROW:
        return {"wide": large} | shapes
    return {"narrow": large} | ({"wide": drafts} if kind.group * TASK_TOKENS > NARROW else {}) | shapes


def _trials(step: _Step, batch: int, field: str, candidates: list[Settings], device: torch.device) -> Iterator[Trial]:
    want = step.first_sequence("reference", None, 1)
    once = {} if device.type == "cuda" else {"steps": 1, "samples": 1}
    outputs: list[Tensor | str] = []
    for chosen in candidates:
        try:
            outputs.append(step.first_sequence("triton", chosen, batch))
        except TritonError as error:  # such as too little shared memory
            outputs.append(str(error).splitlines()[0])
    for chosen, got in zip(candidates, outputs, strict=True):
        if isinstance(got, str):
            yield Trial(field, getattr(chosen, field), None, got)
            continue
        distance = float((got - want).norm() / want.norm())
        if distance <= MOST_ERROR:
            yield Trial(field, getattr(chosen, field), measure(step.workload(chosen), device, **once).median)
        else:  # or NaN
            yield Trial(field, getattr(chosen, field), None, f"its result is {distance:.2g} away from the reference's")


def winner(trials: list[Trial]) -> Trial:
    """The first is the default, and stays unless another is clearly faster."""
    timed = [(trial.microseconds * (LEAST_GAIN if i else 1), i) for i, trial in enumerate(trials) if trial.microseconds]
    if not timed:
        raise ValueError(f"no setting of the {trials[0].field} kernel works on this card: {trials[0].fault}")
    return trials[min(timed)[1]]


def tune(
    kind: LayerKind, dtype: torch.dtype, device: torch.device, advance: Callable[[float], object] = lambda share: None
) -> tuple[Settings, list[Trial]]:
    """One field at a time, each with the winners so far."""
    card, on_gpu = backends.load("triton").card_of(device), device.type == "cuda"
    best, alternatives, shapes = settings.defaults(kind, card), settings.alternatives(kind, card), _shapes(kind, on_gpu)
    every_trial = []
    for field, shape in shapes.items():
        candidates = [best._replace(**{field: x}) for x in alternatives[field]]
        step = _Step(kind, shape, dtype, device, cold=on_gpu and field != "prefill")
        trials = list(_trials(step, shape.batch, field, candidates, device))
        del step  # before the next one is made
        best = best._replace(**{field: winner(trials).setting})
        every_trial += trials
        advance(1 / len(shapes))
    return best, every_trial
