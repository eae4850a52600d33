"""Tokens per second of the example decoder at Llama-3-8B's shape, with INT4 and bf16 caches of equal memory.

    python benchmarks/throughput.py [--gib 40] [--context 8192]

Weights and cached tokens are random. The bf16 cache is dense, and runs SDPA with each group folded into the queries.
"""

from __future__ import annotations

import argparse
import sys
from functools import partial
from pathlib import Path

import checkout
import torch
from report import card_name

from kvquant import PagedQuantCache, dense_bytes, estimate
from kvquant.measure.timing import Workload, device_name, measure
from kvquant.model.architecture import Architecture
from kvquant.ops.devices import parse_device

sys.path.insert(0, str(checkout.ROOT / "examples"))
from llama import Config, Decoder

LLAMA_3_8B = Config(layers=32, hidden=4096, q_heads=32, kv_heads=8, head_dim=128, intermediate=14_336, vocab=128_256)
TINY = Config(layers=2, hidden=64, q_heads=4, kv_heads=1, head_dim=32, intermediate=64, vocab=50)
STEPS = 64


def dense_attend(cache: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    cache[0, :, :, -1], cache[1, :, :, -1] = k, v
    return torch.nn.functional.scaled_dot_product_attention(q.unflatten(1, (k.shape[1], -1)), *cache).flatten(1, 2)


def tokens_per_second(model: Decoder, format: str, batch: int, context: int) -> float:
    config, weight = model.config, model.head.weight
    random = partial(torch.randn, dtype=weight.dtype, device=weight.device)
    inputs = torch.full((2, batch), 1, device=weight.device)
    workload = Workload(lambda: model(*inputs), 1, 0)
    if format == "bf16":
        layers = [
            partial(dense_attend, random(2, batch, config.kv_heads, context, config.head_dim)) for _ in model.blocks
        ]
    else:
        cache = PagedQuantCache(**model.cache_arguments(), format=format, max_tokens=batch * context, max_seqs=batch)
        layers, seqs = cache.layers, [cache.add_sequence() for _ in range(batch)]
        past = random(2, context - STEPS - 1, config.kv_heads, config.head_dim)
        for seq in seqs:
            cache.begin_step({seq: past.shape[1]})
            for layer in layers:
                layer.store(*past)
        workload.before = partial(cache.begin_step, dict.fromkeys(seqs, 1), graph_rows=batch)
    for block, layer in zip(model.blocks, layers, strict=True):
        block.attend = layer
    microseconds = measure(workload, weight.device, STEPS, samples=1).median
    for block in model.blocks:
        block.attend = None
    return 1e6 * batch / microseconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gib", type=float, default=40, help="memory for the cache")
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--tiny", action="store_true", help="a toy model, to prove the script on a CPU")
    parser.add_argument("--out", type=Path, default=checkout.RESULTS)
    args = parser.parse_args()

    config, device = TINY if args.tiny else LLAMA_3_8B, parse_device(None)
    torch.set_default_dtype(torch.bfloat16)
    with device:
        model = Decoder(config).requires_grad_(False)
    torch.set_default_dtype(torch.float32)
    shape = config.layers, config.kv_heads, config.head_dim
    each = {
        "bf16": dense_bytes(*shape, args.context),
        "int4": estimate(Architecture.from_shape(*shape), args.context, format="int4").quantized_bytes,
    }
    name_of_device, rows = device_name(device), []
    for name, size in each.items():
        batch = max(1, int(args.gib * 2**30 / size))
        rate = round(tokens_per_second(model, name, batch, args.context), 1)
        rows.append(
            {
                "device": name_of_device,
                "format": name,
                "batch": batch,
                "context": args.context,
                "tokens_per_second": rate,
            }
        )
        torch.cuda.empty_cache()
    checkout.write_csv(args.out / f"{card_name(name_of_device)}-throughput.csv", rows, show=True)
    dense, ours = (row["tokens_per_second"] for row in rows)
    print(f"INT4 gives {ours / dense:.2f} times the tokens per second; the target is 2.5")


if __name__ == "__main__":
    main()
