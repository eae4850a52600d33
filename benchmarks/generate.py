"""Time and peak memory of transformers' `generate` with each cache, on a random model of Llama-3-8B's attention shape.

python benchmarks/generate.py [--context 16384] [--batch 8] [--layers 32]
"""

from __future__ import annotations

import argparse
import statistics
import time
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import checkout
import torch
from report import card_name
from transformers import AutoModelForCausalLM, DynamicCache, LlamaConfig, QuantizedCache

from kvquant.hf import make_cache
from kvquant.measure.timing import device_name
from kvquant.ops.storage import parse_device


def measure(model: Any, ids: torch.Tensor, cache: Any, new_tokens: int) -> dict[str, Any]:
    on_gpu, ticks = ids.is_cuda, []

    def tick(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[0, 0].item()  # waits for the step
        ticks.append(time.perf_counter())
        return scores

    if on_gpu:
        torch.cuda.empty_cache(), torch.cuda.reset_peak_memory_stats()
    weights, start = torch.cuda.memory_allocated() if on_gpu else 0, time.perf_counter()
    options = {"max_new_tokens": new_tokens, "do_sample": False, "prefill_chunk_size": 2048}
    model.generate(ids, attention_mask=torch.ones_like(ids), past_key_values=cache, logits_processor=[tick], **options)
    return {
        "prefill_seconds": round(ticks[0] - start, 3),
        "ms_per_step": round(1e3 * statistics.fmean(b - a for a, b in pairwise(ticks)), 2),
        "peak_mib_over_weights": (torch.cuda.max_memory_allocated() - weights) >> 20 if on_gpu else "",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in ("context", 16_384), ("batch", 8), ("layers", 32), ("hidden", 4096), ("new-tokens", 129):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--out", type=Path, default=checkout.RESULTS)
    args = parser.parse_args()

    device = parse_device(None)
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 2**20}
    config = LlamaConfig(
        hidden_size=args.hidden,
        intermediate_size=args.hidden * 7 // 2,
        num_hidden_layers=args.layers,
        eos_token_id=None,
        **heads,
    )
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    ids = torch.randint(config.vocab_size, (args.batch, args.context), device=device)
    caches = {f"kvquant {name}": partial(make_cache, model, name) for name in ("int4", "int8", "fp8")}
    caches |= {
        "DynamicCache": partial(DynamicCache, config=config),
        "QuantizedCache": partial(QuantizedCache, "quanto", config),
    }
    name_of_device, rows = device_name(device), []
    for name, make in caches.items():
        if checkout.available(name, lambda make=make: measure(model, ids[:, :2304], make(), 3)):  # also compiles
            row = {
                "device": name_of_device,
                "cache": name,
                "batch": args.batch,
                "context": args.context,
                "layers": args.layers,
            }
            rows.append(row | measure(model, ids, make(), args.new_tokens))
    checkout.write_csv(args.out / f"{card_name(name_of_device)}-generate.csv", rows, show=True)


if __name__ == "__main__":
    main()
