"""The processors that a step's work is dealt to. Their number decides the size of a cache's scratch."""

from __future__ import annotations

from typing import NamedTuple


class Card(NamedTuple):
    processors: int
    shared_bytes: int  # per processor
    arch: int = 0  # 90 for compute capability 9.0; 0 if it is no GPU
    name: str = ""


H100 = Card(132, 233_472, 90)
A100 = Card(108, 167_936, 80)
# The interpreter runs programs one by one: a few workers are enough to exercise the splits.
INTERPRETER = Card(1, H100.shared_bytes, name="interpreter")
# Any CPU's threads share 256 pieces of work. With a fixed number, the result's bits do not depend on the threads.
CPU = Card(32, 0)

MAX_RESIDENT = 8  # decode programs on one processor
REGISTERS = 65_536  # of a processor, in four banks that each serve whole warps
RESERVED_SHARED = 1024  # bytes that the driver keeps for each program


def decode_workers(kv_heads: int, card: Card) -> int:
    """The most workers per KV head that a launch may use."""
    return max(1, card.processors * MAX_RESIDENT // kv_heads)


def resident_programs(registers: int, shared_bytes: int, card: Card) -> int:
    """How many one-warp programs fit a processor at once. More would wait for a second wave."""
    per_warp = 32 * -(-max(registers, 1) // 8) * 8
    by_shared = card.shared_bytes // (-(-shared_bytes // 128) * 128 + RESERVED_SHARED)
    return max(1, min(REGISTERS // 4 // per_warp * 4, by_shared))
