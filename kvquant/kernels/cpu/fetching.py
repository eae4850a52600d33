"""Fetching the memory that is needed next, a little at a time.

A processor's own prefetcher does not follow the order in which codes are transposed, and a burst of requests stalls
it. So the loops that unpack and multiply codes ask for the next record's lines, at an even pace.
"""

from __future__ import annotations

from typing import NamedTuple

from kvquant.kernels.cpu.internals import inline
from kvquant.kernels.cpu.pointers import LINE, Address, opaque, prefetch


class Fetch(NamedTuple):
    """Each loop takes one, and returns what is left of it."""

    start: Address
    pace: int  # bytes for each of the loops' turns. A quarter of a line at most, or a line would be skipped


@inline
def spread(start: Address, size: int, turns: int) -> Fetch:
    """`size` bytes over as many turns, as far as the pace allows."""
    return Fetch(start, min(LINE // 4, (size + turns - 1) // turns))


@inline
def advance(fetch: Fetch, turns: int) -> Fetch:
    """Take up to four turns."""
    prefetch(fetch.start)
    return Fetch(opaque(fetch.start + turns * fetch.pace), fetch.pace)


@inline
def reach_for(start: Address, size: int) -> None:
    """Ask for one line in each 4 KiB, so that their addresses are translated by the time that the rest is fetched."""
    offset = 0
    while offset < size:
        prefetch(start + offset)
        offset = opaque(offset + 4096)
