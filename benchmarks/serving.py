"""Throughput and time per token inside vLLM: kvquant beside vLLM's own bf16, FP8 and 4-bit caches, at equal memory.

    python benchmarks/serving.py Qwen/Qwen3-8B [--context 16384] [--cache-gib 40]
    python benchmarks/serving.py Qwen/Qwen3-8B --chat --cache-gib 0     # short prompts, on vLLM's default pool

Each cache gets an engine in a process of its own. Every request has a random prompt of its own, so nothing is shared.
"""

from __future__ import annotations

import argparse
import json
import multiprocessing
import random
import re
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import chat
import checkout
from report import card_name

CACHES: dict[str, dict[str, str]] = {
    "bf16": {},
    "fp8": {"kv_cache_dtype": "fp8"},
    "int4 per token": {"kv_cache_dtype": "int4_per_token_head"},
    "TurboQuant 4-bit": {"kv_cache_dtype": "turboquant_4bit_nc"},
    "nvfp4": {"kv_cache_dtype": "nvfp4"},
    "kvquant int8": {"attention_backend": "KVQUANT_INT8"},
    "kvquant int4": {"attention_backend": "KVQUANT_INT4"},
}
LONG = {"context": 16_384, "new_tokens": 2048, "requests": 64}
CHAT = {"context": chat.LONGEST, "new_tokens": 64, "requests": 2000}
TARGET = 2.0  # kvquant int4's tokens per second over fp8's, at 16k


def measure(args: argparse.Namespace, cache: dict[str, str]) -> dict[str, Any]:
    """The same queue of requests for every cache. One that holds more of them at once runs larger batches."""
    import torch
    from vllm import LLM, SamplingParams

    from kvquant.measure.timing import device_name

    pool = int(args.cache_gib * 2**30) or None
    options = {"kv_cache_memory_bytes": pool, "max_model_len": args.context + args.new_tokens}
    llm = LLM(args.model, disable_log_stats=False, **options | cache | json.loads(args.engine))
    config, rng = llm.llm_engine.vllm_config, random.Random(0)

    def run(requests: int, new_tokens: int) -> list[Any]:
        vocabulary = range(config.model_config.get_vocab_size())
        lengths = chat.prompt_lengths(requests, args.context) if args.chat else [args.context] * requests
        prompts = [{"prompt_token_ids": rng.choices(vocabulary, k=length)} for length in lengths]
        params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
        return list(llm.generate(prompts, params, use_tqdm=False))

    def ms_per_token(outputs: list[Any]) -> float:
        spans = [x.metrics.last_token_ts - x.metrics.first_token_ts for x in outputs]
        return round(1e3 * statistics.median(spans) / (args.new_tokens - 1), 3)

    run(2, 4)  # warms up
    alone = run(1, args.new_tokens)
    start = time.perf_counter()
    outputs = run(args.requests, args.new_tokens)
    seconds = time.perf_counter() - start
    return {
        "device": device_name(torch.device("cuda" if torch.cuda.is_available() else "cpu")),
        "capacity_tokens": config.cache_config.kv_cache_size_tokens,
        "tokens_per_second": round(args.requests * args.new_tokens / seconds, 2),
        "ms_per_token": ms_per_token(outputs),
        "ms_per_token_alone": ms_per_token(alone),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    for name in LONG:
        parser.add_argument(f"--{name.replace('_', '-')}", type=int)
    parser.add_argument("--chat", action="store_true", help="many prompts, of all lengths from 20 up to --context")
    parser.add_argument("--cache-gib", type=float, default=40, help="0 leaves the size to vLLM")
    parser.add_argument("--only", default="", help="a regular expression for the caches to run")
    parser.add_argument("--engine", default="{}", help="more arguments for vLLM's LLM, as JSON")
    parser.add_argument("--out", type=Path, default=checkout.RESULTS)
    parser.set_defaults(**CHAT if parser.parse_args().chat else LONG)
    args = parser.parse_args()

    rows = []
    about = {name: getattr(args, name) for name in ("model", "chat", "context", "new_tokens", "requests", "cache_gib")}
    for name in filter(re.compile(args.only).search, CACHES):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            try:
                rows.append(about | {"cache": name} | process.submit(measure, args, CACHES[name]).result())
            except Exception as error:  # such as a format that this card lacks
                print(f"{name} is left out. {checkout.first_line(error)}")
    if not rows:
        raise SystemExit("no engine started")
    path = args.out / f"{card_name(rows[0]['device'])}-serving.csv"
    checkout.write_csv(path, checkout.merged(checkout.read_csv(path), rows, [*about, "cache"]), show=True)
    speeds = {row["cache"]: row["tokens_per_second"] for row in rows}
    if {"fp8", "kvquant int4"} <= speeds.keys():
        print(f"kvquant int4 is {speeds['kvquant int4'] / speeds['fp8']:.2f}x fp8. The target at 16k is {TARGET}x.")


if __name__ == "__main__":
    main()
