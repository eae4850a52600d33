"""An imitation of a GPU's start-up and full decode graphs, around vLLM's own capture loop and dispatch.

A replay runs the forward pass again on the metadata of its capture, as a graph holds those tensors.
"""

import ctypes
import mmap
from contextlib import contextmanager

import cpu_worker
import mirror
import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.config.compilation import CompilationConfig
from vllm.platforms import current_platform
from vllm.v1.worker import utils
from vllm.v1.worker.gpu import cudagraph_utils, model_runner, warmup
from vllm.v1.worker.worker_base import CompilationTimes

REQUESTS, TOKENS = [1, 4], [1, 4, 16, 20]  # the sizes that are captured
pools = []


class Graph:
    def __init__(self, forward):
        self._forward = forward

    def replay(self):
        mirror.seen["replays"] += 1
        self._forward(CUDAGraphMode.NONE)


@torch.inference_mode()
def _capture(manager, make_forward, *args, **kwargs):
    for size in manager._capture_descs.get(CUDAGraphMode.FULL, []):
        manager.graphs[size] = Graph(make_forward(size))
        manager.graphs[size].replay()
    manager._graphs_captured = True


def _choose_sizes(config, *args, **kwargs):
    config.decode_cudagraph_capture_request_sizes, config.max_decode_cudagraph_capture_requests = REQUESTS, REQUESTS[-1]
    config.cudagraph_capture_sizes, config.max_cudagraph_capture_size = TOKENS, TOKENS[-1]
    config.max_decode_cudagraph_capture_tokens, config.cudagraph_mode = 128, CUDAGraphMode.FULL_DECODE_ONLY
    return config.cudagraph_mode


def _allocate(*args):
    pools.append(mirror.allocate(*args))
    return pools[-1]


@contextmanager
def _unmapped(x):
    """Touching it ends the process, as it would on a GPU."""
    start = -(-x.data_ptr() // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = ctypes.c_void_p(start), ctypes.c_size_t((x.data_ptr() + x.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(*pages, 0) == 0
    yield
    assert ctypes.CDLL(None).mprotect(*pages, mmap.PROT_READ | mmap.PROT_WRITE) == 0


def _start_up(worker):
    """Until it has captured, vLLM has mapped only two blocks of its pool. The first is for padding, and stays zero."""
    runner = worker.model_runner
    blocks = pools[-1].view(runner.kv_cache_config.num_blocks, -1)
    blocks[:2].zero_()
    with _unmapped(blocks[2:]):
        with warmup.preserve_serving_state(runner):
            warmup.run_kv_cache_sizing_warmup(runner, worker.execute_model, worker.sample_tokens)
        runner.capture_model()
    assert not blocks[0].any()
    return CompilationTimes(language_model=0, encoder=0)


def install():
    utils._allocate_kv_cache_buffer, cpu_worker.Worker.compile_or_warm_up_model = _allocate, _start_up
    cudagraph_utils.CudaGraphManager.capture = _capture
    cudagraph_utils.decode_cudagraph_capture_max_tokens = lambda config: 128
    CompilationConfig.resolve_cudagraph_mode_and_sizes = _choose_sizes
    VllmConfig.get_draft_decode_cudagraph_request_sizes = lambda config: REQUESTS
    type(current_platform).get_global_graph_pool = lambda platform: None
    model_runner.lock_workspace = lambda: None


def run_dummy_batches(llm):
    """After each step, as an idle rank of data parallelism does."""
    step = llm.llm_engine.step

    def step_and_idle():
        outputs = step()
        llm.collective_rpc("execute_dummy_batch")
        return outputs

    llm.llm_engine.step = step_and_idle
