"""Other caches' quantization schemes, emulated: each rounds as its source describes, with none of its code.

Tensors are [batch, heads, tokens, head_dim], and scales are rounded to fp16.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from kvquant.kernels.planning import paged_count

Rounding = Callable[[Tensor], Tensor]


def asymmetric(x: Tensor, bits: int, dim: int = -1) -> Tensor:
    low = x.amin(dim, keepdim=True).half().float()
    step = ((x.amax(dim, keepdim=True) - low) / (2**bits - 1)).half().float().clamp_min(2**-24)
    return ((x - low) / step).round().clamp(0, 2**bits - 1) * step + low


def symmetric_int8(x: Tensor) -> Tensor:
    step = (x.abs().amax(-1, keepdim=True) / 127).half().float().clamp_min(2**-24)
    return (x / step).round().clamp(-127, 127) * step


def static_fp8(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def hadamard_q4_0(x: Tensor) -> Tensor:
    """Rotate each head, then give each block of 32 one scale, which maps its largest number to -8."""
    rotation = torch.ones(1, 1, device=x.device)
    while len(rotation) < x.shape[-1]:
        rotation = torch.kron(rotation, rotation.new_tensor([[1, 1], [1, -1]]) / 2**0.5)
    blocks = (x @ rotation).unflatten(-1, (-1, 32))
    step = (blocks.gather(-1, blocks.abs().argmax(-1, keepdim=True)) / -8).half().float()
    return ((blocks / step).nan_to_num().round().clamp(-8, 7) * step).flatten(-2) @ rotation


def kivi_keys(x: Tensor) -> Tensor:
    return asymmetric(x.unflatten(-2, (-1, 64)), 4, dim=-2).flatten(-3, -2)


def kivi_values(x: Tensor) -> Tensor:
    return asymmetric(x.unflatten(-1, (-1, 64)), 4).flatten(-2)


# A policy says how many keys and values are read quantized, from the tokens cached before and after a step.
def no_exact_tokens(before: int, after: int) -> tuple[int, int]:
    return after, after


def kivi_residual(before: int, after: int) -> tuple[int, int]:
    return before // 128 * 128, max(0, before - 128)


def our_recent_tokens(before: int, after: int) -> tuple[int, int]:
    return (64 * paged_count(before, 0),) * 2


class Scheme(NamedTuple):
    code_bits: float  # per element, with the scales of any groups that have a fixed size
    token_bits: int  # the scales of a whole head
    keys: Rounding
    values: Rounding
    policy: Callable[[int, int], tuple[int, int]] = no_exact_tokens


SCHEMES = {
    "static FP8": Scheme(8, 0, static_fp8, static_fp8),
    "per-token INT8": Scheme(8, 16, symmetric_int8, symmetric_int8),
    "per-token INT4": Scheme(4, 32, lambda x: asymmetric(x, 4), lambda x: asymmetric(x, 4)),
    "Hadamard + q4_0": Scheme(4.5, 0, hadamard_q4_0, hadamard_q4_0),
    "KIVI": Scheme(4.5, 0, kivi_keys, kivi_values, kivi_residual),
}


class EmulatedLayer(DynamicLayer):
    """A dense layer whose older tokens are rounded in place. A first prompt attends exactly, as it does in ours."""

    def __init__(self, scheme: Scheme, ours: bool) -> None:
        super().__init__()
        self.scheme, self.ours, self.rounded = scheme, ours, (0, 0)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        before = self.get_seq_length()
        both = super().update(key_states, value_states)
        if before:
            ends = (our_recent_tokens if self.ours else self.scheme.policy)(before, self.get_seq_length())
            for x, rounding, start, end in zip(
                both, (self.scheme.keys, self.scheme.values), self.rounded, ends, strict=True
            ):
                if end > start:
                    skip = int(self.ours and start == 0)  # the first token, the usual sink, stays exact
                    x[:, :, start + skip : end] = rounding(x[:, :, start:end].float())[:, :, skip:]
            self.rounded = ends
        return both


def emulated_cache(layers: int, scheme: Scheme, ours: bool) -> Cache:
    """With `ours`, the scheme gets kvquant's recent tokens and an exact first token instead of its own exact tokens."""
    return Cache(layers=[EmulatedLayer(scheme, ours) for _ in range(layers)])
