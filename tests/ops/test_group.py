"""Each rule of a step, on every host of a layer group. Layer 2 reads the keys of layer 0."""

from types import SimpleNamespace

import pytest
import torch
from harness import DEVICE, FORMAT_ERROR, attention, error

from kvquant import PagedQuantCache, StepError, ops
from kvquant.cache.static import StaticDecode
from kvquant.kernels.calls import Inputs
from kvquant.ops.scratch import fixed_scratch
from kvquant.vllm.groups import RING_SUFFIX, BlockGroup

SOURCES, LONGEST = [None, None, 0], 512


def ints(*numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=DEVICE)


class Cache:
    def __init__(self, window):
        sizes = {"max_tokens": LONGEST, "window": window, "reads_from": SOURCES}
        self.cache = PagedQuantCache(3, 1, 32, dtype=torch.float16, device=DEVICE, **sizes)
        self.seq = self.cache.add_sequence()

    def begin(self, length, count):
        self.cache.begin_step({self.seq: count})

    def call(self, index, *inputs):
        return self.cache.layers[index](*inputs)

    def end(self):
        pass


class GraphSteps(Cache):
    def begin(self, length, count):
        self.cache.begin_step({self.seq: count}, graph_rows=1 if count == 1 else None)


class StaticSteps(Cache):
    static = None

    def begin(self, length, count):
        if count > 1:
            self.static = None
            return super().begin(length, count)
        if self.static is None:
            self.static = StaticDecode([self.cache], 1)
            assert self.static.start([[self.seq]], length, LONGEST)
        return self.static.begin()

    def end(self):
        if self.static is not None:
            self.static.finish()


class VllmLayer:
    """What `BlockGroup` reads of one."""

    def __init__(self, index, source, window):
        self.name, self.kv_source, self.window, self.attention_chunk = str(index), source or self, window, None
        self.num_heads, self.head_size, self.format, self.options = 2, 32, "int8", {}
        blocks = torch.full((10, 1, 64, ops.record_bytes(32) // 64), 0xFF, dtype=torch.uint8, device=DEVICE)
        recent, marks = torch.zeros(2, *ops.ring_shape(1, 32), dtype=torch.float16, device=DEVICE), ints(0, 0)
        self.layer = SimpleNamespace(kv_cache=blocks)
        self.ring = SimpleNamespace(dtype=torch.float16, recent=lambda: recent, marks=lambda: marks)
        self.scratch = lambda device: fixed_scratch(recent, 200, 1, LONGEST, LONGEST)


class Vllm:
    def __init__(self, window):
        self.layers, self.tables, self.group = [], (ints(range(9, 0, -1)), ints([1])), None
        for index, source in enumerate(SOURCES):
            self.layers.append(VllmLayer(index, None if source is None else self.layers[source], window))

    def begin(self, length, count):
        builder = SimpleNamespace(vllm_config=SimpleNamespace(scheduler_config=SimpleNamespace(max_num_seqs=1)))
        step = {"builder": builder, "starts": ints(0, count), "ends": ints(length + count), "max_count": count}
        pages, rings = (SimpleNamespace(table=table, known=None, **step) for table in self.tables)
        self.steps = {x.name + suffix: own for x in self.layers for suffix, own in (("", pages), (RING_SUFFIX, rings))}
        self.group = self.group or BlockGroup(self.layers, self.steps)

    def call(self, index, q, k=None, v=None):
        self.group.attend(self.layers[index], Inputs(q, k, v), out := torch.empty_like(q), self.steps)
        return out

    def end(self):
        pass


HOSTS = Cache, GraphSteps, StaticSteps, Vllm


def run(host, counts, window, order=(0, 1, 2), before_call=lambda index, *inputs: None):
    """Each layer's buffers are reused after its call."""
    q, k, v = torch.randn(3, 3, sum(counts), 1, 32, device=DEVICE).half()
    q, length = q.repeat(1, 1, 2, 1), 0
    for count in counts:
        host.begin(length, count)
        for index in order:
            source, end = index if SOURCES[index] is None else SOURCES[index], length + count
            inputs = [x[index, length:end].clone() for x in ((q, k, v) if source == index else (q,))]
            before_call(index, *inputs)
            out = host.call(index, *inputs)
            want = attention(inputs[0], k[source, :end], v[source, :end], window=window)[0]
            assert error(out, want) < 2 * FORMAT_ERROR["int8"]
            for x in inputs:
                x.fill_(torch.nan)
        host.end()
        length += count


@pytest.mark.parametrize("window", [None, 70])
@pytest.mark.parametrize("host", HOSTS)
def test_pages_that_decoding_fills_and_chunks_that_another_layer_reads(host, window):
    run(host(window), [60, *[1] * 40, 150, 9, *[1] * 110], window)


@pytest.mark.parametrize("order", [(1, 0, 2), (0, 2, 1)])
def test_vllms_layers_may_come_in_any_order(order):
    run(Vllm(None), [60, *[1] * 40, 150, 1], None, order)


@pytest.mark.parametrize("host", [Cache, StaticSteps, Vllm])
def test_a_layer_out_of_turn_is_refused_and_the_step_goes_on(host):
    host = host(None)

    def out_of_turn(index, q, *keys):
        if index == 0:
            with pytest.raises(StepError, match="layer 2 was called before layer"):
                host.call(2, q)
        if index == 1:
            with pytest.raises(StepError, match="layer 0 was already called"):
                host.call(0, q, *keys)

    run(host, [63, 1, 1, 40, 1], None, before_call=out_of_turn)


@pytest.mark.parametrize("host", HOSTS)
def test_a_bad_call_is_refused_and_the_step_goes_on(host):
    host = host(None)

    def bad_call(index, q, *keys):
        with pytest.raises(ValueError, match="q must have dtype"):
            host.call(index, q.float(), *keys)
        with pytest.raises(ValueError, match="k and v must be"):
            host.call(index, q, *([] if keys else [q[:, :1]] * 2))

    run(host, [63, 1, 1, 40, 1], None, before_call=bad_call)
