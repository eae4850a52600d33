"""The shapes that are timed, and the errors that they may have."""

from __future__ import annotations

import random
from typing import NamedTuple

K = 1024
MAIN = 32, 8, 128
OTHER_HEADS = [(64, 8, 128), (28, 4, 128), (32, 32, 128), (8, 1, 128), (32, 8, 64), (32, 8, 256)]
# A kernel that is this far from unquantized attention is wrong, and its time does not count.
OUR_LIMITS = {"int4": 0.15, "int8": 0.01, "fp8": 0.055}
PEER_LIMITS = {"bf16": 0.01, "int8": 0.03, "fp8": 0.1, "int4": 0.3}


class Case(NamedTuple):
    group: str
    lengths: tuple[int, ...]
    heads: tuple[int, int, int] = MAIN  # query heads, KV heads, head_dim
    tokens: int = 1

    @property
    def even(self) -> bool:
        return len(set(self.lengths)) == 1


def even(group: str, batch: int, context: int, heads: tuple[int, int, int] = MAIN, tokens: int = 1) -> Case:
    return Case(group, (context,) * batch, heads, tokens)


def same_bytes(heads: tuple[int, int, int]) -> Case:
    """As many bytes as 32 sequences of 8k at the main shape."""
    return even("other heads", 32 * MAIN[1] * MAIN[2] // (heads[1] * heads[2]), 8 * K, heads)


_rng = random.Random(0)
SKEWED = Case("skewed", (128 * K,) + (2 * K,) * 63)
UNSKEWED = even("unskewed", 64, sum(SKEWED.lengths) // 64)
QUICK = [
    even("large", 32, 8 * K),
    even("large", 8, 32 * K),
    even("batch 1", 1, K),
    even("batch 1", 1, 4 * K),
    SKEWED,
    UNSKEWED,
    even("drafts", 8, 32 * K, tokens=4),
    even("chunk", 1, 32 * K, tokens=2 * K),
]
# No launch setting was chosen on the "held out" shapes.
FULL = [
    *QUICK,
    *(even("large", batch, context * K) for batch, context in [(64, 8), (256, 8), (16, 32), (4, 128)]),
    *(even("batch 1", 1, context) for context in (512, 8 * K, 32 * K, 128 * K)),
    *(
        even("small", batch, context)
        for batch, context in [(4, 2 * K), (16, 2 * K), (64, 512), (256, 512), (256, 2 * K)]
    ),
    *map(same_bytes, OTHER_HEADS),
    *(even("small", 1, 8 * K, heads) for heads in OTHER_HEADS),
    even("held out", 3, 50_000, (40, 8, 128)),
    even("held out", 48, 6000, (24, 8, 128)),
    even("held out", 100, 3000, (16, 2, 64)),
    even("held out", 12, 20_000, (16, 8, 256)),
    Case("ragged", tuple(int(_rng.lognormvariate(8, 1)) + 64 for _ in range(96))),
]
_SMALL = 4, 1, 64
TINY = [
    even("large", 1, 170, _SMALL),
    Case("skewed", (170, 40), _SMALL),
    even("unskewed", 2, 105, _SMALL),
    even("drafts", 1, 170, _SMALL, tokens=4),
    even("chunk", 1, 170, _SMALL, tokens=20),
]

# Batch x KV heads is even throughout, because SDPA on a CPU cannot divide one head between threads.
CPU = [
    *(even("large", 1, context * K) for context in (8, 16, 32, 128)),
    even("short", 32, 512),
    even("short", 1, K),
    *(even("other heads", 2, 16 * K * MAIN[1] * MAIN[2] // (heads[1] * heads[2]), heads) for heads in OTHER_HEADS),
    even("held out", 3, 10_000, (40, 8, 128)),
    even("held out", 6, 5000, (24, 8, 96)),
    even("held out", 20, 3000, (14, 2, 64)),
    even("held out", 2, 20_000, (8, 4, 256)),
    even("wide", 1, 32 * K, (16, 2, 512)),
    even("drafts", 1, 32_000 + 16, tokens=4),
    even("chunk", 1, 8 * K, tokens=512),
]
CPU_TINY = [even("large", 1, 512, _SMALL), even("drafts", 1, 512, _SMALL, tokens=4)]
