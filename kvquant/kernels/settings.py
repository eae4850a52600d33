"""Launch settings as pure functions of shapes.

The constants follow from offline compiles (registers, shared memory), not from timings.
`kernels/sweep.py` times the alternatives on a GPU.
"""

from __future__ import annotations

from typing import NamedTuple

from kvquant.kernels.layout import Record


class Card(NamedTuple):
    processors: int
    shared_bytes: int  # per processor


H100 = Card(132, 233_472)
A100 = Card(108, 167_936)
# The interpreter runs programs one by one: a few workers are enough to exercise the splits.
INTERPRETER = Card(1, H100.shared_bytes)

MAX_RESIDENT = 8  # one-warp programs of 255 registers that fit a processor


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
    return Settings(16 if queries > 8 and not wide else 8, _decode_stages(record), *prefill, 8 if wide else 4)


def _decode_stages(record: Record) -> int:
    """n stages keep n - 1 records in shared memory. Large records get one buffer, so that more programs fit."""
    return 3 if record.size < 20_000 else 2


def decode_workers(record: Record, kv_heads: int, card: Card) -> int:
    """Workers per KV head such that all programs are resident at once and there is no second wave."""
    shared = (_decode_stages(record) - 1) * record.size + 2048  # with the weights' tile and the driver's share
    resident = max(1, min(MAX_RESIDENT, card.shared_bytes // shared))
    return max(1, card.processors * resident // kv_heads)


def merge_heads(rows: int, card: Card) -> int:
    """Query heads per merging program: one while every head can have its own program in the first wave."""
    return 1 if rows <= 2 * card.processors else 8
