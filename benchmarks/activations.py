"""Time a CPU's decode step on real models' queries, keys and values, which need second digits more often than noise.

python benchmarks/activations.py TEXT [--models ID ...] [--tiny]
"""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

import checkout
import grid
import torch
from torch import Tensor
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kvquant import PagedQuantCache
from kvquant.format.layout import ROLLBACK
from kvquant.measure import models
from kvquant.measure.baseline import fastest_dense_step
from kvquant.measure.timing import Workload, hardware_name, measure_together
from kvquant.measure.workloads import Problem, fastest_sdpa_step, kvquant_step

CPU = torch.device("cpu")
MODELS = "HuggingFaceTB/SmolLM2-135M-Instruct", "EleutherAI/pythia-410m"
BATCH_ELEMENTS = 2**23  # of a layer's keys. All layers together are then far more than a processor's caches hold


def record(name: str, text: str, longest: int) -> list[list[Tensor]]:
    """Each layer's q, k and v [tokens, heads, head_dim] in bf16, for as many tokens as the model takes."""
    layers = []

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **options: Any) -> Any:
        layers.append([x[0].transpose(0, 1).bfloat16().contiguous() for x in (q, k, v)])
        return sdpa_attention_forward(module, q, k, v, *args, **options)

    model, tokenizer = models.load_model(name, CPU)
    AttentionInterface.register("recorded", attend)
    model.set_attn_implementation("recorded")
    with torch.no_grad():
        tokens = min(longest, model.config.max_position_embeddings)
        model.base_model(models.text_windows(tokenizer, text, 1, tokens), use_cache=False)
    return layers


def recorded_step(layers: list[list[Tensor]], batch: int, format: str) -> Workload:
    """Decoding the last ROLLBACK tokens. Every sequence has the same text, in pages of its own."""
    tokens, heads, head_dim = layers[0][1].shape
    start = tokens - ROLLBACK
    cache = PagedQuantCache(len(layers), heads, head_dim, format, max_tokens=batch * tokens, max_seqs=batch, device=CPU)
    first = cache.add_sequence()
    cache.begin_step({first: start})
    for layer, (q, k, v) in zip(cache.layers, layers, strict=True):
        layer.store(k[:start], v[:start], q=q[:start])
    seqs = [first, *(cache.restore(cache.export(first)) for _ in range(batch - 1))]
    steps = [[[x[i].expand(batch, -1, -1) for x in layer] for layer in layers] for i in range(start, tokens)]

    def run() -> None:
        inputs = steps[cache.length(first) - start]
        cache.begin_step(dict.fromkeys(seqs, 1))
        for layer, (q, k, v) in zip(cache.layers, inputs, strict=True):
            layer(q, k, v)

    def rewind() -> None:
        for seq in seqs:
            cache.truncate(seq, start)

    return Workload(run, len(layers), 0, rewind=rewind, steps=ROLLBACK)


def time_model(name: str, text: str, tiny: bool) -> list[dict[str, Any]]:
    layers = record(name, text, 256 if tiny else 8 * grid.K)
    (tokens, q_heads, head_dim), (_, kv_heads, _) = layers[0][0].shape, layers[0][1].shape
    batch = 1 if tiny else BATCH_ELEMENTS // layers[0][1].numel() // 2 * 2
    problem = Problem((tokens,) * batch, q_heads, kv_heads, head_dim, CPU, cold=not tiny)
    sdpa = fastest_sdpa_step(problem)
    workloads = [sdpa[0], fastest_dense_step(problem, sdpa).workload]
    for format in grid.OUR_LIMITS:
        workloads += [recorded_step(layers, batch, format), kvquant_step(problem, format)[0]]
    fused, dense, *ours = (x.median for x in measure_together(workloads, CPU, 1 if tiny else 3))
    return [
        {"hardware": hardware_name(CPU), "model": name, "batch": batch, "context": tokens}
        | {"q_heads": q_heads, "kv_heads": kv_heads, "head_dim": head_dim, "format": format}
        | {"microseconds": round(real, 1), "gaussian_microseconds": round(gaussian, 1)}
        | {"speed_against_sdpa": round(fused / real, 3), "speed_against_dense": round(min(fused, dense) / real, 3)}
        for format, real, gaussian in zip(grid.OUR_LIMITS, ours[0::2], ours[1::2], strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path, help="a UTF-8 file of 8,192 tokens or more")
    parser.add_argument("--models", nargs="+", default=MODELS, metavar="ID")
    parser.add_argument("--tiny", action="store_true", help="prove the script on shapes whose times mean nothing")
    parser.add_argument("--out", type=Path, default=checkout.RESULTS)
    args = parser.parse_args()
    text = models.read_text(args.text)
    rows = [row for name in args.models for row in time_model(name, text, args.tiny)]
    path = args.out / "cpu-activations.csv"
    checkout.write_csv(path, checkout.merged(checkout.read_csv(path), rows, ["hardware", "model", "format"]), show=True)


if __name__ == "__main__":
    main()
