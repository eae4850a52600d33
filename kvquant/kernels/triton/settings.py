"""Launch settings as pure functions of shapes.

The constants follow from offline compiles (registers, shared memory), not from timings.
`kernels/sweep.py` times the alternatives on a GPU.
"""

from __future__ import annotations

from typing import NamedTuple

from kvquant.format.cards import A100, H100, Card, decode_stages
from kvquant.format.layout import Record


class Settings(NamedTuple):
    decode_columns: int  # (token, query head) pairs in one decode program
    decode_stages: int
    prefill_columns: int
    prefill_tokens: int  # unquantized tokens in one tile
    prefill_warps: int
    prefill_stages: int
    finish_warps: int


def launch_settings(record: Record, queries: int, element_bytes: int, card: Card) -> Settings:
    """`queries` is the number of (token, query head) pairs that a task asks of one KV head."""
    wide = record.width > 128
    if element_bytes == 2 and card.shared_bytes >= H100.shared_bytes:
        prefill = 128, 32 if wide else 64, 8, 2  # two warp groups; mma.sync would spill at this size
    elif element_bytes == 2 and card.shared_bytes >= A100.shared_bytes:
        prefill = 64, 32 if wide else 64, 4, 2
    else:  # what fits 99 KiB of shared memory, with fp32 inputs too
        prefill = (32, 16, 4, 1) if wide else (64, 32, 4, 1)
    return Settings(16 if queries > 8 and not wide else 8, decode_stages(record), *prefill, 8 if wide else 4)


def merge_heads(rows: int, card: Card) -> int:
    """Query heads per merging program: one while every head can have its own program in the first wave."""
    return 1 if rows <= 2 * card.processors else 8
