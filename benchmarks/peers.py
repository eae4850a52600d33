"""The kernels to compare with. Each builder returns a whole step, append included, and its error.

Peers are imported when they are built, so one that is missing costs only its own rows.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvquant.measure.timing import Workload
from kvquant.measure.workloads import SDPA_WAYS, Problem, sdpa_step

Built = tuple[Workload, float]
DTYPES = {"bf16": torch.bfloat16, "fp8": torch.float8_e4m3fn, "int8": torch.int8, "int4": torch.uint8}


class Candidate(NamedTuple):
    kernel: str
    format: str
    scales: str  # none, static or dynamic
    settings: list[Callable[[Problem], Built]]  # the fastest one counts


class Paging:
    """A problem's sequences in shuffled pages of `size` tokens."""

    def __init__(self, problem: Problem, size: int) -> None:
        self.problem, self.size, self.longest = problem, size, max(problem.lengths)
        self.counts = [-(-length // size) for length in problem.lengths]
        self.pages = torch.randperm(sum(self.counts), device=problem.device).int()
        self.table = torch.nn.utils.rnn.pad_sequence(self.pages.split(self.counts), batch_first=True)
        self.lengths = self.ints(problem.lengths)
        self.starts = self.ints(range(0, (len(problem.lengths) + 1) * problem.tokens, problem.tokens))
        self.new_slots = torch.cat([slots[-problem.tokens :] for slots in self.slots()])

    def ints(self, values: Any) -> Tensor:
        return torch.tensor(list(values), dtype=torch.int32, device=self.problem.device)

    def slots(self) -> list[Tensor]:
        places = self.table.long()[..., None] * self.size + torch.arange(self.size, device=self.table.device)
        return [row.flatten()[:length] for row, length in zip(places, self.problem.lengths, strict=True)]

    def zeros(self, dtype: torch.dtype, *width: int) -> Tensor:
        """Keys and values, or their scales: [2, pages, size, KV heads, *width]."""
        return torch.zeros(
            2, len(self.pages), self.size, self.problem.kv_heads, *width, dtype=dtype, device=self.table.device
        )

    def workload(self, tensors: list[Tensor], step: Callable[..., Tensor]) -> Built:
        size = sum(x.nbytes for x in tensors) * sum(self.problem.lengths) // (len(self.pages) * self.size)
        copies = [tensors, *([x.clone() for x in tensors] for _ in range(self.problem.copies(size) - 1))]
        return Workload(lambda: [step(*copy) for copy in copies], len(copies), size), self.problem.error(
            step(*tensors).float()
        )

    def unscaled(self, format: str, attend: Callable[[Tensor, Tensor], Tensor]) -> Built:
        """For a kernel that has no append of its own and reads bf16, or FP8 with a scale of 1. One launch appends."""
        cache = self.zeros(DTYPES[format], self.problem.head_dim)

        def write(cache: Tensor, slots: Tensor, tokens: Tensor) -> None:
            cache.view(torch.int32).flatten(1, 2).index_copy_(1, slots, tokens.view(torch.int32))

        context, new = self.problem.context.to(cache.dtype), torch.stack(self.problem.inputs[1:]).to(cache.dtype)
        for slots in self.slots():
            write(cache, slots, context[:, : len(slots)])
        return self.workload([cache], lambda cache: (write(cache, self.new_slots, new), attend(cache[0], cache[1]))[1])


def _one_token(problem: Problem) -> None:
    if problem.tokens > 1:
        raise NotImplementedError("this call takes one token a sequence")


def sdpa(backend: SDPBackend, way: str, problem: Problem) -> Built:
    with sdpa_kernel(backend):
        workload, error = sdpa_step(problem, way)
    run = workload.run

    def run_on_backend() -> None:
        with sdpa_kernel(backend):
            run()

    workload.run = run_on_backend
    return workload, error


def flash_attention_3(format: str, size: int, problem: Problem) -> Built:
    from vllm.vllm_flash_attn.flash_attn_interface import flash_attn_varlen_func, get_scheduler_metadata

    paging, batch, q = Paging(problem, size), len(problem.lengths), problem.inputs[0].to(DTYPES[format])
    sizes = batch, problem.tokens, paging.longest, problem.q_heads, problem.kv_heads, problem.head_dim
    metadata = get_scheduler_metadata(
        *sizes, paging.lengths, q.dtype, cu_seqlens_q=paging.starts, page_size=size, causal=True
    )
    options = {"seqused_k": paging.lengths, "block_table": paging.table, "scheduler_metadata": metadata}
    if format == "fp8":
        options |= dict.fromkeys(
            ["q_descale", "k_descale", "v_descale"], torch.ones(batch, problem.kv_heads, device=q.device)
        )
    rest = problem.tokens, paging.starts, paging.longest
    return paging.unscaled(
        format, lambda k, v: flash_attn_varlen_func(q, k, v, *rest, causal=True, fa_version=3, **options)
    )


def flashinfer_xqa(format: str, size: int, problem: Problem) -> Built:
    from flashinfer.decode import xqa_batch_decode_with_kv_cache as xqa

    _one_token(problem)
    paging, workspace = Paging(problem, size), torch.zeros(256 << 20, dtype=torch.uint8, device=problem.device)
    rest = workspace, paging.table, paging.lengths, paging.table.shape[1] * size
    return paging.unscaled(
        format, lambda k, v: xqa(problem.inputs[0], (k, v), *rest, bmm1_scale=problem.head_dim**-0.5)
    )


def flashinfer_fa2(format: str, size: int, problem: Problem) -> Built:
    from flashinfer import BatchDecodeWithPagedKVCacheWrapper

    _one_token(problem)
    paging, workspace = Paging(problem, size), torch.zeros(256 << 20, dtype=torch.uint8, device=problem.device)
    wrapper = BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True, backend="fa2")
    tables = paging.ints(accumulate(paging.counts, initial=0)), paging.pages, (paging.lengths - 1) % size + 1
    sizes = problem.q_heads, problem.kv_heads, problem.head_dim, size
    wrapper.plan(*tables, *sizes, q_data_type=torch.bfloat16, kv_data_type=DTYPES[format])
    return paging.unscaled(format, lambda k, v: wrapper.run(problem.inputs[0], (k, v)))


def vllm_triton(format: str, segments: int, problem: Problem) -> Built:
    from vllm.v1.attention.ops.triton_reshape_and_cache_flash import (
        triton_reshape_and_cache_flash_per_token_head_quant as write,
    )
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention
    from vllm.v1.kv_cache_interface import KVQuantMode

    paging, (q, k, v) = Paging(problem, 64), problem.inputs
    split = {}
    if segments:
        scratch = partial(torch.empty, len(q), problem.q_heads, segments, device=q.device)
        split = {
            "softmax_segm_output": scratch(problem.head_dim),
            "softmax_segm_max": scratch(),
            "softmax_segm_expsum": scratch(),
        }
        split |= {"seq_threshold_3D": len(problem.lengths), "num_par_softmax_segments": segments}

    def attend(keys: Tensor, values: Tensor, **scales: Any) -> Tensor:
        sizes = paging.starts, problem.tokens, paging.lengths, paging.longest, problem.head_dim**-0.5
        out = torch.empty_like(q)
        unified_attention(
            q,
            keys,
            values,
            out,
            *sizes,
            True,
            (-1, -1),
            paging.table,
            0,
            None,
            None,
            None,
            **split,
            **scales,
        )
        return out

    if format == "bf16":
        return paging.unscaled(format, attend)
    mode = KVQuantMode[f"{format.upper()}_PER_TOKEN_HEAD"]
    tensors = [
        paging.zeros(DTYPES[format], problem.head_dim // (2 if format == "int4" else 1)),
        paging.zeros(torch.float32),
    ]
    for slots in paging.slots():
        write(*problem.context[:, : len(slots)], *tensors[0], *tensors[1], slots, mode)

    def step(cache: Tensor, scales: Tensor) -> Tensor:
        write(k, v, *cache, *scales, paging.new_slots, mode)
        return attend(*cache, kv_quant_mode=mode, k_scale_cache=scales[0], v_scale_cache=scales[1])

    return paging.workload(tensors, step)


def lmdeploy_triton(format: str, size: int, problem: Problem) -> Built:
    from lmdeploy.messages import QuantPolicy
    from lmdeploy.pytorch.kernels.cuda.fill_kv_cache import fill_kv_cache
    from lmdeploy.pytorch.kernels.cuda.pagedattention import flash_attn_with_kvcache

    _one_token(problem)
    paging, (q, k, v), policy = Paging(problem, size), problem.inputs, QuantPolicy[format.upper()]
    tensors = [
        paging.zeros(torch.uint8, problem.head_dim // (2 if format == "int4" else 1)),
        paging.zeros(torch.bfloat16, 2),
    ]
    for row, length in zip(paging.table, problem.lengths, strict=True):
        whole = paging.ints([0]), paging.ints([length]), paging.ints([length]), length, row[None]
        fill_kv_cache(*problem.context[:, :length], *tensors[0], *whole, *tensors[1], policy)
    new = paging.starts[:-1], torch.ones_like(paging.lengths), paging.lengths, 1, paging.table

    def step(cache: Tensor, scales: Tensor) -> Tensor:
        fill_kv_cache(k, v, *cache, *new, *scales, policy)
        options = {"k_scales_zeros": scales[0], "v_scales_zeros": scales[1], "quant_policy": policy}
        return flash_attn_with_kvcache(q, *cache, paging.lengths, paging.table, **options)

    return paging.workload(tensors, step)


def _family(kernel: str, build: Any, formats: list[str], scales: str, settings: list[int]) -> list[Candidate]:
    return [
        Candidate(kernel, name, "none" if name == "bf16" else scales, [partial(build, name, x) for x in settings])
        for name in formats
    ]


PEERS = [
    Candidate("sdpa-flash", "bf16", "none", [partial(sdpa, SDPBackend.FLASH_ATTENTION, way) for way in SDPA_WAYS[:2]]),
    Candidate("sdpa-cudnn", "bf16", "none", [partial(sdpa, SDPBackend.CUDNN_ATTENTION, way) for way in SDPA_WAYS[:2]]),
    *_family("flash-attention-3", flash_attention_3, ["bf16", "fp8"], "static", [128, 256]),
    *_family("lmdeploy-triton", lmdeploy_triton, ["int4", "int8"], "dynamic", [64, 128]),
    *_family("vllm-triton", vllm_triton, ["int4", "int8", "fp8", "bf16"], "dynamic", [16, 0]),
    *_family("flashinfer-xqa", flashinfer_xqa, ["bf16", "fp8"], "static", [128, 64]),
    *_family("flashinfer-fa2", flashinfer_fa2, ["bf16", "fp8"], "static", [64]),
]
