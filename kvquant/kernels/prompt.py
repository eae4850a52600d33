"""First prompts through PyTorch's fused attention. Nothing is cached yet, so there is no page to read."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from kvquant.kernels.calls import Options


def can_attend(q: Tensor, longest: int, options: Options, lse: Tensor | None) -> bool:
    """SDPA has none of the options, and on a GPU it would build the whole score matrix for fp32 groups."""
    plain = lse is None and options.softcap is None and options.sinks is None and options.slopes is None
    return plain and longest <= (options.window or longest) and not (q.is_cuda and q.dtype == torch.float32)


def _attend_equal(q: Tensor, k: Tensor, v: Tensor, out: Tensor, batch: int, scale: float) -> None:
    """`batch` prompts of equal length, packed as [tokens, heads, head_dim]."""
    with torch.no_grad(), torch.autocast(q.device.type, enabled=False):
        q, k, v = ((x if x.is_cuda else x.float()).contiguous().unflatten(0, (batch, -1)) for x in (q, k, v))
        result = scaled_dot_product_attention(
            q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), is_causal=True, scale=scale, enable_gqa=True
        )
        # SDPA gives an infinite key a weight of zero. This is NaN for a head with any non-finite input, else zero.
        spoiled = 0 * (k.sum((1, 3), dtype=torch.float32) + v.sum((1, 3), dtype=torch.float32))
        spoiled = spoiled.repeat_interleave(q.shape[2] // k.shape[2], 1)[:, None, :, None]
        torch.add(
            result.transpose(1, 2), spoiled + 0 * q.sum(3, keepdim=True, dtype=torch.float32), out=out.view(q.shape)
        )


def attend(q: Tensor, k: Tensor, v: Tensor, counts: Sequence[int], scale: float, out: Tensor) -> None:
    """Packed prompts of these lengths. Neighbours of one length share a call."""
    start = 0
    for count, equal in groupby(counts):
        batch = len(list(equal))
        rows = slice(start, start + batch * count)
        _attend_equal(q[rows], k[rows], v[rows], out[rows], batch, scale)
        start = rows.stop
    out[start:] = 0
