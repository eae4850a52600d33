"""The processors that a step's work is dealt to. Their number decides the size of a cache's scratch."""

from __future__ import annotations

from typing import NamedTuple

from kvquant.format.layout import Record


class Card(NamedTuple):
    processors: int
    shared_bytes: int  # per processor


H100 = Card(132, 233_472)
A100 = Card(108, 167_936)
# The interpreter runs programs one by one: a few workers are enough to exercise the splits.
INTERPRETER = Card(1, H100.shared_bytes)
# Any CPU's threads share 256 pieces of work. With a fixed number, the result's bits do not depend on the threads.
CPU = Card(32, 1 << 20)

MAX_RESIDENT = 8  # one-warp programs of 255 registers that fit a processor


def decode_stages(record: Record) -> int:
    """n stages keep n - 1 records in shared memory. Large records get one buffer, so that more programs fit."""
    return 3 if record.size < 20_000 else 2


def decode_workers(record: Record, kv_heads: int, card: Card) -> int:
    """Workers per KV head such that all programs are resident at once and there is no second wave."""
    shared = (decode_stages(record) - 1) * record.size + 2048  # with the weights' tile and the driver's share
    resident = max(1, min(MAX_RESIDENT, card.shared_bytes // shared))
    return max(1, card.processors * resident // kv_heads)
