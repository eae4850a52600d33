"""Time and peak memory of transformers' `generate` with each cache.

python benchmarks/generate.py [--shapes 8x16384] [--layers 32]     # a random model of Llama-3-8B's attention shape
python benchmarks/generate.py --model ID --shapes 1x64 8x64 8x2048 [--dtype bfloat16 float32]
"""

from __future__ import annotations

import argparse
import math
import re
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import checkout
import torch
from report import card_name
from transformers import AutoModelForCausalLM, CompileConfig, DynamicCache, LlamaConfig, QuantizedCache, StaticCache

from kvquant.hf import make_cache
from kvquant.measure.models import load_model
from kvquant.measure.timing import device_name, hardware_name
from kvquant.ops.devices import parse_device


def measure(
    model: Any, ids: torch.Tensor, make: Callable[[], Any], new_tokens: int, compiled: bool
) -> dict[str, float]:
    ticks = []

    def tick(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        scores[0, 0].item()  # waits for the step
        ticks.append(time.perf_counter())
        return scores

    if ids.is_cuda:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    weights = torch.cuda.memory_allocated() if ids.is_cuda else 0
    cache = make()
    options = {"max_new_tokens": new_tokens, "do_sample": False, "eos_token_id": None, "prefill_chunk_size": 2048}
    if compiled and cache.is_compileable:
        options["compile_config"] = CompileConfig(mode=None if ids.is_cpu else "reduce-overhead")
        options["compile_config"]._compile_all_devices = True
    if cache.is_compileable:
        del options["prefill_chunk_size"]  # transformers would compile each chunk's shape
    options |= {"attention_mask": torch.ones_like(ids), "past_key_values": cache}
    if ids.is_cuda and cache.is_compileable:  # a graph is captured for each new cache, and a server would keep one
        model.generate(ids, **options | {"max_new_tokens": min(new_tokens, 4)})
        cache.reset()
    start = time.perf_counter()
    model.generate(ids, logits_processor=[tick], **options)
    return {
        "prefill_seconds": ticks[0] - start,
        "ms_per_step": 1e3 * (ticks[-1] - ticks[0]) / (new_tokens - 1),
        "peak_mib_over_weights": (torch.cuda.max_memory_allocated() - weights) >> 20 if ids.is_cuda else math.nan,
    }


def load(args: argparse.Namespace, dtype: torch.dtype, device: torch.device) -> Any:
    if args.model:
        return load_model(args.model, device, dtype)[0]
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 2**20}
    config = LlamaConfig(
        hidden_size=args.hidden, intermediate_size=args.hidden * 7 // 2, num_hidden_layers=args.layers, **heads
    )
    with device:
        return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def compare(model: Any, batch: int, context: int, args: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The caches take turns for some rounds, and each figure is the median of its rounds."""
    ids = torch.randint(model.config.vocab_size, (batch, context), device=model.device)
    caches = {"DynamicCache": partial(DynamicCache, config=model.config)}
    others = {f"kvquant {name}": partial(make_cache, model, name) for name in ("int4", "int8", "fp8")}
    # On a GPU, or with --compile, transformers compiles the decode step of these two.
    bound = context + args.new_tokens
    others["kvquant int4, bounded"] = partial(make_cache, model, "int4", max_cache_len=bound)
    others["StaticCache"] = partial(StaticCache, config=model.config, max_cache_len=bound)
    others["QuantizedCache"] = partial(QuantizedCache, "quanto", model.config)
    caches |= {name: make for name, make in others.items() if re.search(args.only, name)}
    warm_up = ids[:, :2304] if ids.is_cuda or args.compile else ids[:1, :130]  # compiles
    caches = {
        name: make
        for name, make in caches.items()
        if checkout.available(name, partial(measure, model, warm_up, make, 3, args.compile))
    }
    if ids.is_cuda:
        torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each length, and slow the dense caches
    rounds = [
        {name: measure(model, ids, make, args.new_tokens, args.compile) for name, make in caches.items()}
        for _ in range(args.rounds)
    ]
    for name in caches:
        medians = {key: statistics.median(x[name][key] for x in rounds) for key in rounds[0][name]}
        speed = statistics.median(x["DynamicCache"]["ms_per_step"] / x[name]["ms_per_step"] for x in rounds)
        figures = medians | {"speed_against_dynamic": speed}
        yield {"cache": name} | {key: "" if math.isnan(value) else round(value, 3) for key, value in figures.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", help="a model id or a folder")
    parser.add_argument("--shapes", nargs="+", default=["8x16384"], metavar="BATCHxCONTEXT")
    parser.add_argument("--dtype", nargs="+", default=["bfloat16"], choices=["bfloat16", "float16", "float32"])
    for name, default in ("layers", 32), ("hidden", 4096), ("new-tokens", 129), ("rounds", 1):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--compile", action="store_true", help="compile the bounded caches' steps on a CPU too")
    parser.add_argument("--only", default="", help="a regular expression for the caches to run beside DynamicCache")
    parser.add_argument("--name", default="generate", help="of the result file")
    parser.add_argument("--out", type=Path, default=checkout.RESULTS)
    args = parser.parse_args()

    device, rows = parse_device(None), []
    for dtype in args.dtype:
        model = load(args, getattr(torch, dtype), device)
        about = {
            "hardware": hardware_name(device),
            "model": args.model or f"{args.layers} random layers",
            "dtype": dtype,
        }
        for shape in args.shapes:
            batch, context = map(int, shape.split("x"))
            rows += [about | {"batch": batch, "context": context} | row for row in compare(model, batch, context, args)]
    path = args.out / f"{card_name(device_name(device))}-{args.name}.csv"
    checkout.write_csv(path, checkout.beside_other_hardware(path, rows), show=True)


if __name__ == "__main__":
    main()
