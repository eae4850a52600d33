"""OpenVINO's PagedAttention on a CPU, which is what its serving library runs. It quantizes with dynamic scales."""

from __future__ import annotations

import sys
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from kvquant.measure.timing import Workload
from kvquant.measure.workloads import Problem

BLOCK = 32  # tokens
FILL_TOKENS = 2048
Q, K, V, KEY_CACHE, VALUE_CACHE, PAST, STARTS, BLOCKS, BLOCK_STARTS, LONGEST = range(10)  # the model's inputs


@cache
def _openvino() -> tuple[Any, Any]:
    sys.modules["openvino.tools.ovc"] = None  # the model converter, whose import would start OpenVINO's telemetry
    import openvino

    return openvino, openvino.Core()


def _compile(problem: Problem, q_heads: int, precision: str, by: str | None) -> Any:
    openvino, core = _openvino()
    from openvino import opset13
    from openvino.op import _PagedAttentionExtension

    def zeros(dtype: type, *shape: int) -> Any:
        return opset13.constant(np.zeros(shape, dtype))

    heads, dim, f32, i32 = problem.kv_heads, problem.head_dim, np.float32, np.int32
    inputs = [
        *(opset13.parameter([-1, n * dim], f32) for n in (q_heads, heads, heads)),
        *(opset13.parameter([-1] * 4, openvino.Type.dynamic, name=f"{x}_cache.0") for x in ("key", "value")),
        *(opset13.parameter([-1], i32) for _ in (PAST, STARTS, BLOCKS, BLOCK_STARTS)),
        opset13.parameter([], i32),
    ]
    scale_window_and_slopes = opset13.constant(f32(dim**-0.5)), zeros(i32), zeros(f32, 0)
    unused = [  # score outputs, cache rotation, sparse prefill, sinks, eviction and token types
        *(zeros(i32, 0), zeros(i32, 0), zeros(i32, 0), zeros(f32, 0), zeros(f32, 0), zeros(i32), zeros(i32)),
        *(zeros(f32, 0, 0, 0, 0), zeros(i32), *(zeros(i32, 0) for _ in range(4)), zeros(np.uint8, 0), zeros(i32, 0)),
    ]
    arguments = [*inputs[:LONGEST], *scale_window_and_slopes, inputs[LONGEST], *unused]
    node = _PagedAttentionExtension([x.output(0) for x in arguments])
    for name, value in {"num_k_heads": heads, "k_head_size": dim, "num_v_heads": heads, "v_head_size": dim}.items():
        node.get_rt_info()[name] = value
    config = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "NUM_STREAMS": 1,
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
        "KEY_CACHE_PRECISION": precision,
        "VALUE_CACHE_PRECISION": precision,
    }
    config |= {"KEY_CACHE_QUANT_MODE": by} if by else {}
    return core.compile_model(openvino.Model([node.output(0)], inputs), "CPU", config)


def _block_shape(port: Any) -> list[int]:
    return [size.get_length() for size in list(port.get_partial_shape())[1:]]


def _as_cache(port: Any, memory: torch.Tensor) -> Any:
    """`memory` is uint8 [blocks, bytes], from PyTorch's allocator as kvquant's pages are."""
    openvino, _ = _openvino()
    shape = openvino.Shape([len(memory), *_block_shape(port)])
    return openvino.Tensor(memory.numpy().reshape(-1), shape, port.get_element_type())


def _feed(request: Any, arrays: dict[int, Any]) -> None:
    openvino, _ = _openvino()
    for index, x in arrays.items():
        request.set_input_tensor(index, openvino.Tensor(np.array(x, np.float32 if index <= V else np.int32)))


def _past(problem: Problem, precision: str, by: str | None) -> list[torch.Tensor]:
    """One sequence's keys and values, as OpenVINO writes them. Each block is a prompt of its own, which is quicker."""
    model, length = _compile(problem, problem.kv_heads, precision, by), problem.lengths[0]
    request, memories = model.create_infer_request(), []
    for index in KEY_CACHE, VALUE_CACHE:
        port = model.input(index)
        size = int(np.prod(_block_shape(port))) * port.get_element_type().bitwidth // 8
        memories.append(torch.zeros(-(-length // BLOCK), size, dtype=torch.uint8))
        request.set_input_tensor(index, _as_cache(port, memories[-1]))
    for start in range(0, length - 1, FILL_TOKENS):
        k, v = problem.context[:, start : min(start + FILL_TOKENS, length - 1)].float().flatten(2).numpy()
        counting = np.arange(-(-len(k) // BLOCK) + 1)
        tables = {STARTS: np.minimum(BLOCK * counting, len(k)), BLOCKS: counting[:-1] + start // BLOCK}
        _feed(request, {Q: k, K: k, V: v, PAST: 0 * counting[:-1], BLOCK_STARTS: counting, LONGEST: BLOCK} | tables)
        request.infer()
    return memories


def step(problem: Problem, precision: str, by: str | None = None) -> tuple[Workload, float]:
    openvino, _ = _openvino()
    batch, length, past = len(problem.lengths), problem.lengths[0], _past(problem, precision, by)
    model, size, blocks = (
        _compile(problem, problem.q_heads, precision, by),
        batch * sum(map(torch.numel, past)),
        len(past[0]),
    )
    memories = [[x.repeat(batch, 1) for x in past] for _ in range(problem.copies(size))]
    layers = [[_as_cache(model.input(KEY_CACHE + i), x) for i, x in enumerate(layer)] for layer in memories]
    request, counting = model.create_infer_request(), np.arange(batch + 1)
    _feed(request, {index: x.float().flatten(1).numpy() for index, x in enumerate(problem.inputs)})
    tables = {STARTS: counting, BLOCKS: np.arange(batch * blocks), BLOCK_STARTS: counting * blocks}
    _feed(request, {PAST: [length - 1] * batch, LONGEST: length} | tables)
    infer = super(openvino.InferRequest, request).infer  # without the Python layer that converts inputs and outputs

    def run() -> Any:
        for keys, values in layers:
            request.set_input_tensor(KEY_CACHE, keys)
            request.set_input_tensor(VALUE_CACHE, values)
            infer({}, True, False)
        return memories  # the layers hold only their addresses

    run()
    return Workload(run, len(layers), size), problem.error(torch.tensor(request.get_output_tensor(0).data))


SETTINGS = {
    "16 bits": {precision: partial(step, precision=precision) for precision in ("bf16", "f16")},
    "int8": {by: partial(step, precision="u8", by=by) for by in ("BY_TOKEN", "BY_CHANNEL")},
    "int4": {by: partial(step, precision="u4", by=by) for by in ("BY_TOKEN", "BY_CHANNEL")},
}
