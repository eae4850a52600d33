"""Random sequence operations on a small cache. Fails if a page leaks or host memory grows.

python benchmarks/soak.py [--operations 1000000]
"""

from __future__ import annotations

import argparse
import gc
import random
import resource
import sys
import time
from collections import Counter

import checkout  # noqa: F401
import torch

from kvquant import OutOfPagesError, PagedQuantCache

WEIGHTS = {"add": 3, "step": 8, "abort": 1, "fork": 2, "truncate": 3, "free": 3, "offload": 1, "restore": 1}


def operate(cache: PagedQuantCache, name: str, rng: random.Random, parked: list, tokens: torch.Tensor) -> None:
    live = cache.sequences
    if name == "add" or not live:
        cache.add_sequence()
    elif name in ("step", "abort"):
        counts = {
            seq: rng.choice([1, 1, 1, 1, 5, 40, 130]) for seq in rng.sample(live, min(len(live), rng.randint(1, 2)))
        }
        cache.begin_step(counts)
        for layer in cache.layers[: 1 if name == "abort" else None]:
            layer.store(*tokens)
        cache.abort_step()
    elif name == "truncate":
        seq = rng.choice(live)
        try:
            cache.truncate(seq, max(0, cache.length(seq) - rng.choice([1, 30, 70])))
        except ValueError:  # behind the window
            cache.truncate(seq, 0)
    elif name == "offload":
        parked[:] = [*parked[-3:], cache.offload(rng.choice(live))]
    elif name == "restore":
        if parked:
            cache.restore(rng.choice(parked))
    else:
        getattr(cache, name)(rng.choice(live))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--operations", type=int, default=1_000_000)
    operations = parser.parse_args().operations

    cache = PagedQuantCache(2, 1, 32, "int4", max_tokens=768, max_seqs=8, window=[100, None])
    rng, parked, tokens = random.Random(0), [], torch.randn(2, 260, 1, 32).to(cache.device, cache.dtype)
    empty, start = cache.memory(), time.monotonic()
    done, readings = Counter(), []
    for tenth in range(1, 11):
        for _ in range(operations // 10):
            (name,) = rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
            try:
                operate(cache, name, rng, parked, tokens)
                done[name] += 1
            except OutOfPagesError:
                done["refused"] += 1
        for seq in cache.sequences:
            cache.free(seq)
        if cache.memory().free_bytes != empty.free_bytes:
            raise SystemExit(f"pages leaked:\n{cache.memory()}")
        gc.collect()
        readings.append((sys.getallocatedblocks(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10))
        progress = f"{tenth * (operations // 10):>9,} operations, {time.monotonic() - start:.0f} s"
        print(f"{progress}: {readings[-1][0]} Python blocks, peak of {readings[-1][1]} MiB", flush=True)
    print(dict(done))
    blocks, mebibytes = (last - early for last, early in zip(readings[-1], readings[2], strict=True))
    if blocks > 1000 or mebibytes > 8:
        raise SystemExit(f"host memory grew by {blocks} Python blocks and {mebibytes} MiB")
    print("no page leaked, and host memory is flat")


if __name__ == "__main__":
    main()
