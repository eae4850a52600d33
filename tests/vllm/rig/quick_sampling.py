"""vLLM's kernels that sample and zero blocks, in torch. The interpreter would spend most of a step in them."""

import ctypes

import torch
from vllm.v1.worker import utils
from vllm.v1.worker.gpu.sample import logprob, sampler


def _zero_blocks(self, blocks):
    segments = [] if self._meta is None else zip(*(x.tolist() for x in self._meta[:3]), strict=True)
    for address, stride, words in segments:
        for block in blocks:
            ctypes.memset(address + 4 * block * stride, 0, 4 * words)


def _sample(logits, requests, temperature, seeds, positions, apply_temperature, *args, **kwargs):
    heat = temperature[requests.long()][:, None]
    scores = logits.float() / torch.where(heat > 0, heat, 1) if apply_temperature else logits.float()
    return (scores - (heat > 0) * torch.empty_like(scores).exponential_().log()).argmax(-1)


class _Ranks:
    def __getitem__(self, grid):
        def count(out, logits, stride, tokens, *args, **kwargs):
            out.copy_((logits >= logits.gather(1, tokens.long().view(-1, 1))).sum(1))

        return count


def install():
    logprob._ranks_kernel = _Ranks()
    logprob.compute_token_logprobs = lambda logits, tokens: logits.float().log_softmax(-1).gather(1, tokens.long())
    utils.KVBlockZeroer.zero_block_ids, sampler.gumbel_sample = _zero_blocks, _sample
