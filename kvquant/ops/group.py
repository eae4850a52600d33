"""The layers that share a page table and a plan, and their step: plan it, call each layer, finish.

The cache, transformers and vLLM all run their steps through this. They differ in how they plan, and in what they undo.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.compiler import is_compiling

from kvquant.format.errors import StepError
from kvquant.format.layout import PAGE
from kvquant.kernels import backends, operations
from kvquant.kernels.calls import Batch, Inputs, Options, Request, Storage
from kvquant.kernels.planning import Sequences
from kvquant.kernels.reference.tokens import count_call
from kvquant.ops import devices, inputs
from kvquant.ops.plan import Plan
from kvquant.ops.scratch import Scratch

PENDING = -1


@dataclass(eq=False)
class KVSource:
    """One layer's keys and values, which other layers may read too."""

    storage: Storage
    readers: int = 0  # its own layer included
    shared: tuple[Tensor, Tensor] | None = None  # the step's k and v, while some of those have yet to read them


@dataclass(eq=False)
class GroupLayer:
    """It does not refer to its group, so that their memory is freed without the collector."""

    name: int | str
    kv_source: KVSource
    owns_keys: bool  # whether its call brings the source's k and v
    aligned: bool  # a group may hold sliding windows and attention chunks of one size. Its plan then covers both
    q_heads: int | None
    follows: GroupLayer | None  # a layer, of any group, that each step must call first
    rows: int = PENDING  # those that it was given in this step


class LayerGroup:
    """Eager calls are counted here. The kernels count those of compiled code and graphs in the plan."""

    def __init__(self, layers: list[GroupLayer], plan: Plan, backend: str, scratch: Scratch) -> None:
        self.layers, self.plan, self.backend, self.scratch = layers, plan, backend, scratch
        self.sources = [layer.kv_source for layer in layers if layer.owns_keys]
        for layer in layers:
            layer.kv_source.readers += 1
        kinds = operations.sort_alike([source.storage for source in self.sources])
        self._alike = [[self.sources[index] for index in kind] for kind in kinds]
        self._start(waiting=0)

    @property
    def table(self) -> Tensor:
        return self.sources[0].storage.table

    def _start(self, waiting: int, *, replayable: bool = False, on_device: bool = False) -> None:
        self.planned = waiting > 0
        self.waiting = waiting  # the eager calls that would complete the step
        self.replayable = replayable  # whether its layers may be called or replayed any number of times
        self.on_device = on_device
        self.compiled_call = False  # compiled code only writes this and a layer's rows, so that it adds no guard
        self._pages_due = self.plan.fills_pages and not self.plan.has_chunks  # with a chunk, each layer writes its own
        for layer in self.layers:
            layer.rows, layer.kv_source.shared = PENDING, None

    def begin(self, sequences: Sequences, *, append: bool, max_rows: int, replayable: bool) -> None:
        self.plan.fill(sequences, append, max_rows)
        self._start(len(self.layers), replayable=replayable)

    def begin_on_device(self, batch: Batch, known: NDArray[np.integer] | None = None) -> None:
        """It can be captured and compiled with the layers' calls. `known` is as for `Plan.fill_on_device`."""
        self.plan.fill_on_device(self.backend, batch, known)
        self._start(len(self.layers), on_device=True)

    def _page_writers(self, plan: Plan) -> list[Callable[[], None]]:
        return [operations.page_writer(self.backend, [x.storage for x in kind], plan.schedule) for kind in self._alike]

    def finish(self) -> None:
        """Quantize the pages that short tasks have filled, before the plan or the table changes. It may be repeated."""
        if self._pages_due:
            kept = {} if is_compiling() else self.plan.prepared
            for write in kept.get("pages") or kept.setdefault("pages", self._page_writers(self.plan)):
                write()
            self._pages_due = self.replayable

    def close(self) -> None:
        """Take the step as complete, once the plan's count has shown that it is. A replayable one stays open."""
        if not self.replayable:
            self.waiting, self.compiled_call = 0, False

    def stop(self) -> None:
        """A graph replayed from here until the next step sees only padding."""
        self.plan.clear()
        self._start(waiting=0)

    def missing_call(self) -> str | None:
        """Why the step is not complete, as far as the host knows."""
        for layer in self.layers if self.waiting else ():
            if PENDING < layer.rows < self.plan.tokens:
                return f"layer {layer.name} got {layer.rows} of its {self.plan.tokens} tokens"
            if layer.rows == PENDING and not self.replayable:
                return f"layer {layer.name} has not been called"
        return None

    def has_stored(self, source: KVSource) -> bool:
        """Whether the host has seen its layers take the step's tokens, in calls that were not merely captured."""
        ran = self.waiting < len(self.layers) or self.compiled_call
        return ran and all(x.rows >= self.plan.tokens for x in self.layers if x.kv_source is source)

    def _take_turn(self, layer: GroupLayer, k: Any, v: Any) -> tuple[Any, Any]:
        """Returns the k and v that the layer is to read."""
        if not (is_compiling() or self.replayable):
            name, before = layer.name, layer.follows
            if not self.planned:
                raise StepError(f"layer {name} was called outside a step: call cache.begin_step(counts) first")
            if layer.rows != PENDING or not self.waiting:
                raise StepError(f"layer {name} was already called in this step: each step calls each layer once")
            if before is not None and before.rows == PENDING:
                raise StepError(f"layer {name} was called before layer {before.name}: a step calls them in order")
        if layer.owns_keys:
            return k, v
        if k is not None or v is not None:
            raise ValueError(f"k and v must be None for layer {layer.name}, which reads another layer's, got tensors")
        return layer.kv_source.shared or (None, None)

    def _stores(self, layer: GroupLayer) -> bool:
        """The last call to read a source stores its tokens, as a chunk overwrites what the others must read."""
        if layer.kv_source.readers == 1:
            return True
        readers = [x for x in self.layers if x.kv_source is layer.kv_source]
        if is_compiling() or self.replayable:  # the order is not checked, and is taken to be the list's
            return layer is readers[-1]
        return all(x is layer or x.rows != PENDING for x in readers)

    def _end_turn(self, layer: GroupLayer, k: Tensor | None, v: Tensor | None, rows: int) -> None:
        source = layer.kv_source
        if source.readers > 1 and layer.owns_keys and k is not None and v is not None:
            source.shared = k.detach().clone(), v.detach().clone()  # the caller may reuse their memory
        if is_compiling():
            layer.rows, self.compiled_call = rows, True
        elif layer.rows == PENDING:
            # A call that is captured without its planning has stored nothing yet.
            ran = self.on_device or not devices.is_capturing(self.plan.tensor)
            layer.rows, self.waiting = rows, self.waiting - ran
        if not layer.owns_keys and self._stores(layer) and (is_compiling() or not self.replayable):
            source.shared = None

    def options(self, layer: GroupLayer, q: Any, k: Any, v: Any, given: dict[str, Any]) -> Options:
        """Check a call's tensors, and parse its `scale`, `softcap`, `sinks` and `alibi_slopes`."""
        inputs.check_attention(q, k, v, layer.kv_source.storage.recent, layer.q_heads)
        return inputs.parse_options(q, self.plan.extent.window, layer.aligned, **given)

    def _prepare(self, layer: GroupLayer, call: Inputs, given: dict[str, Any], request: Request, key: Any) -> Any:
        """Check a call, and return it as a function of q, k and v. With a `key`, later calls like it skip this."""
        q: Any = call.q
        options, schedule, scratch = self.options(layer, q, call.k, call.v, given), self.plan.schedule, self.scratch
        if is_compiling():  # a scratch that appeared later would make it compile again
            partials, workspace = scratch.tensor if scratch.fixed else None, None
        else:
            partials, workspace = scratch.for_call(q, self.plan), scratch.workspace
        arguments = self.backend, call, layer.kv_source.storage, schedule, options
        if key is None:
            writes = schedule.has_chunks and self._stores(layer)
            request = Request(writes, request.return_lse, request.out, partials, workspace)
            return lambda *_: operations.attend(*arguments, request)
        self.plan.prepared[layer] = key, operations.prepare(*arguments, partials)
        return self.plan.prepared[layer][1]

    def attend(self, layer: GroupLayer, call: Inputs, given: dict[str, Any], request: Request | None = None) -> Any:
        """`request` may ask for the log-sum-exp, or give `out`."""
        q: Any = call.q
        plan, (k, v) = self.plan, self._take_turn(layer, call.k, call.v)
        key = None if is_compiling() or request or plan.has_chunks else inputs.key_of(q, k, v, given)
        key = key and (key, plan.schedule[1:])  # all but the tensor
        last_key, launch = plan.prepared.get(layer, (None, None)) if key else (None, None)
        if launch is None or key != last_key:
            launch = self._prepare(layer, Inputs(q, k, v), given, request or Request(), key)
        plan.check_call("q", rows := q.shape[0], k is not None)
        result = launch(q, k, v)
        self._end_turn(layer, k, v, rows)
        return result

    def store(self, layer: GroupLayer, call: Inputs) -> None:
        """In place of `attend`."""
        k, v = self._take_turn(layer, call.k, call.v)
        storage = layer.kv_source.storage
        rows = inputs.check_store(call.q, k, v, storage.recent, layer.q_heads)
        self.plan.check_call("k", rows, has_keys=True)
        if self._stores(layer):
            operations.store(self.backend, Inputs(call.q, k, v), storage, self.plan.schedule)
        else:
            count_call(self.plan.tensor, rows)
        self._end_turn(layer, k, v, rows)

    def warm_up(self, given: list[dict[str, Any]], q_heads: Any = None, return_lse: bool = False) -> None:
        """Launch every kernel on a plan of padding. `given` has the options of each layer."""
        plan = self.plan.empty_copy()
        for layer, own in zip(self.layers, given, strict=True):
            storage = layer.kv_source.storage
            _, kv_heads, _, _, head_dim = storage.recent.shape
            heads: Any = q_heads or layer.q_heads
            q, k, v = (storage.recent.new_zeros(1, count, head_dim) for count in (heads, kv_heads, kv_heads))
            options = self.options(layer, q, k, v, own)
            for schedule in plan.schedule, plan.any_schedule:
                request = Request(writes=schedule.has_chunks, return_lse=return_lse, scratch=self.scratch.tensor)
                operations.attend(self.backend, Inputs(q, k, v), storage, schedule, options, request)
            backends.load(self.backend).widen(storage, plan.tensor, 0, 0, k.new_empty(2, kv_heads, PAGE, head_dim))
        for write in self._page_writers(plan):
            write()
