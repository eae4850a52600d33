"""ONNX Runtime's GroupQueryAttention on a CPU, with one buffer as both its past and its present cache.

Its quantized caches take static scales. They get the best ones for Gaussian inputs, which real use would calibrate.
"""

from __future__ import annotations

import os
from functools import partial
from typing import Any

import numpy as np
import torch

from kvquant.measure.timing import Workload
from kvquant.measure.workloads import Problem

BITS = {"fp16": 16, "int8": 8, "int4": 4}
SCALES = {8: 3.9 / 127, 4: 0.4}  # a smaller 4-bit step clips unevenly, and that bias shows in long contexts


def _past(problem: Problem, bits: int) -> torch.Tensor:
    """[2, batch, KV heads, length, bytes or channels]. The step's own token is zero, so the peer has to append it."""
    x = problem.context.transpose(1, 2).float()
    x[:, :, -1] = 0
    if bits == 16:
        x = x.half()
    else:
        x = (x / SCALES[bits]).round().clamp(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1).to(torch.int8)
    if bits == 4:
        codes = (x + 8).view(torch.uint8)
        x = codes[..., 0::2] | codes[..., 1::2] << 4
    return x[:, None].expand(-1, len(problem.lengths), -1, -1, -1)


def _model(problem: Problem, bits: int, inputs: dict[str, np.ndarray], outputs: dict[str, np.ndarray]) -> bytes:
    from onnx import helper, numpy_helper

    names, constants, attributes = list(inputs), [], {"num_heads": problem.q_heads, "kv_num_heads": problem.kv_heads}
    if bits < 16:
        constants = [numpy_helper.from_array(np.float32([SCALES[bits]]), name) for name in ("k_scale", "v_scale")]
        names += [""] * 5 + ["k_scale", "v_scale"]  # after the rotary tables and other optional inputs
        attributes |= {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": bits}

    def describe(arrays: dict[str, np.ndarray]) -> list[Any]:
        kind = helper.np_dtype_to_tensor_dtype
        return [helper.make_tensor_value_info(name, kind(x.dtype), x.shape) for name, x in arrays.items()]

    node = helper.make_node("GroupQueryAttention", names, list(outputs), domain="com.microsoft", **attributes)
    graph = helper.make_graph([node], "attention", describe(inputs), describe(outputs), constants)
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=versions, ir_version=10).SerializeToString()


def step(problem: Problem, format: str, flash: bool) -> tuple[Workload, float]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    os.environ["ORT_GQA_DISABLE_FLASH_ATTENTION"] = str(int(not flash))  # read when a session is made
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    bits, batch, length = BITS[format], len(problem.lengths), problem.lengths[0]
    dtype, size, past = np.float16 if bits == 16 else np.float32, problem.dense_bytes * bits // 16, _past(problem, bits)
    layers = [past.clone(memory_format=torch.contiguous_format).numpy() for _ in range(problem.copies(size))]
    q, k, v = (x.float().numpy().astype(dtype).reshape(batch, 1, -1) for x in problem.inputs)
    out, lengths, total = np.zeros_like(q), np.full(batch, length - 1, np.int32), np.int32([length])

    def arrays(layer: np.ndarray) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
        inputs = {"q": q, "k": k, "v": v, "past_k": layer[0], "past_v": layer[1], "lengths": lengths, "total": total}
        return inputs, {"out": out, "present_k": layer[0], "present_v": layer[1]}

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads = torch.get_num_threads(), 1
    model = _model(problem, bits, *arrays(layers[0]))
    session = onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    bindings = [session.io_binding() for _ in layers]
    for binding, layer in zip(bindings, layers, strict=True):
        for bind, named in zip((binding.bind_input, binding.bind_output), arrays(layer), strict=True):
            for name, x in named.items():
                bind(name, "cpu", 0, x.dtype, x.shape, x.ctypes.data)

    def run() -> Any:
        for binding in bindings:
            session.run_with_iobinding(binding)
        return arrays, layers  # the bindings hold only their addresses

    run()
    return Workload(run, len(layers), size), problem.error(torch.from_numpy(out).float())


SETTINGS = {
    format: {name: partial(step, format=format, flash=name == "flash") for name in ("plain", "flash")}
    for format in BITS
}
