"""The CUDA wheel has no CPU extension, so the little that the worker needs of it is replaced."""

import quick_interpreter
import quick_sampling
import torch
from vllm.v1.sample.ops import topk_topp_sampler as sampler
from vllm.v1.worker.cpu_worker import CPUWorker

quick_interpreter.install()
quick_sampling.install()
torch.ops._C.init_cpu_memory_env = lambda nodes: None
sampler.apply_top_k_top_p_cpu = sampler.apply_top_k_top_p_pytorch


class Worker(CPUWorker):
    pass
