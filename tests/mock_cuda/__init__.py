"""An imitation of CUDA on a CPU, for the Python that only runs beside a GPU: KVQUANT_MOCK_CUDA=1 pytest ...

It keeps CUDA's rules for devices, captures and copies. The reference back end stands in for the Triton kernels, so it
says nothing about them, or about time.
"""

from functools import partial
from types import SimpleNamespace

import torch
import torch._dynamo
from torch.nn.attention import bias  # noqa: F401, it cannot be imported under a dispatch mode

from kvquant.kernels.calls import Inputs
from kvquant.kernels.reference import launch as reference
from kvquant.kernels.triton import launch
from mock_cuda import graphs, queue, tensors

CARD = SimpleNamespace(
    name="Mock H100",
    major=9,
    minor=0,
    total_memory=80 << 30,
    multi_processor_count=132,
    shared_memory_per_multiprocessor=233_472,
)


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")

    def __init__(self, device="cpu"):
        pass


class Device:
    def __init__(self, index):
        pass

    def __enter__(self):
        pass

    def __exit__(self, *failure):
        pass


def _prepare(inputs, storage, schedule, options, results):
    def launch(q, k, v, out):
        tensors.launch(reference.attend, Inputs(q, k, v), storage, schedule, options, results._replace(out=out))

    return launch


def install():
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(..., device="cuda") then copies through the dispatcher
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # `parameter.data = x` would lose x's numbers
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": CARD,
        "get_device_name": CARD.name,
        "get_device_capability": (CARD.major, CARD.minor),
    } | dict.fromkeys(["_lazy_init", "empty_cache", "manual_seed_all"])
    for name, answer in answers.items():
        setattr(torch.cuda, name, lambda *args, answer=answer, **kwargs: answer)
    torch.cuda.device, torch.cuda.Event, torch.cuda.current_stream = Device, queue.Event, queue.Stream
    torch.cuda.synchronize, torch.cuda._sleep = queue.Stream.synchronize, queue.keep_busy
    torch.cuda.CUDAGraph, torch.cuda.graph = graphs.Graph, graphs.capture
    torch.cuda.is_current_stream_capturing = queue.is_capturing
    torch.Generator, torch.compile = Generator, graphs.compile_to_a_graph
    torch.Tensor.pin_memory, torch.Tensor.is_pinned = tensors.pin_memory, tensors.is_pinned
    for name in "write", "widen", "plan":
        setattr(launch, name, partial(tensors.launch, getattr(reference, name)))
    launch.page_writer = lambda *args: partial(tensors.launch, reference.write_pages, *args)
    launch.prepare = _prepare
    tensors.DeviceRules().__enter__()
