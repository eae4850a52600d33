"""Time and memory per cached token at ten times the context and the sequences: python benchmarks/scaling.py"""

from __future__ import annotations

import time
import tracemalloc
from collections.abc import Callable

import checkout
import torch
from report import card_name

from kvquant import PagedQuantCache
from kvquant.measure.timing import device_name, hardware_name
from kvquant.ops.devices import parse_device


def seconds(call: Callable[[], object], device: torch.device) -> float:
    """The best of three, so that a first compile does not count."""
    times = []
    for _ in range(3):
        start = time.perf_counter()
        call()
        if device.type == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return min(times)


def measure(batch: int, context: int, device: torch.device) -> dict[str, object]:
    past, (q, k, v) = (
        torch.randn(2, context, 2, 64).bfloat16().to(device),
        torch.randn(3, batch, 2, 64).bfloat16().to(device),
    )

    def fill() -> None:
        for seq in seqs:
            cache.truncate(seq, 0)
            cache.begin_step({seq: context})
            cache.layers[0].store(*past)

    def decode() -> None:
        cache.begin_step(dict.fromkeys(seqs, 1))
        cache.layers[0](q, k, v)

    tracemalloc.start()
    cache = PagedQuantCache(1, 2, 64, "int4", max_tokens=batch * (context + 3), max_seqs=batch, device=device)
    seqs = [cache.add_sequence() for _ in range(batch)]
    fill()
    host_bytes, tokens = tracemalloc.get_traced_memory()[0], batch * context
    tracemalloc.stop()
    per_token = {"fill_ns": 1e9 * seconds(fill, device), "decode_ns": 1e9 * seconds(decode, device)}
    per_token |= {"device_bytes": cache.memory().allocated_bytes, "host_bytes": host_bytes}
    return {"batch": batch, "context": context} | {name: round(x / tokens, 2) for name, x in per_token.items()}


def main() -> None:
    device = parse_device(None)
    measure(1, 256, device)  # imports and compiles
    about = {"hardware": hardware_name(device)}
    rows = [about | measure(batch, context, device) for batch in (8, 80) for context in (4096, 40_960)]
    name = device_name(device)
    path = checkout.RESULTS / f"{card_name(name)}-scaling.csv"
    checkout.write_csv(path, checkout.beside_other_hardware(path, rows), show=True)


if __name__ == "__main__":
    main()
