"""kvquant's error beside its peers', on one model and text.

    python benchmarks/quality.py wikitext2-test.txt [--model ID] [--stress outliers] [--only kvquant]

Updates benchmarks/results/quality-<model>[-<stress>][-<tokens>][-stepwise].csv. QuantizedCache needs optimum-quanto.
"""

from __future__ import annotations

import argparse
import re
from functools import partial
from pathlib import Path
from typing import Any

import checkout
import torch
from emulations import SCHEMES, emulated_cache, no_exact_tokens
from transformers import QuantizedCache

from kvquant.format import checks
from kvquant.measure.models import load_model, read_text, text_windows
from kvquant.measure.quality import CONTROL, Quality, compare, kvquant_caches
from kvquant.model.rules import read_architecture
from kvquant.ops.devices import parse_device

OURS = "int4", "int8/int4", "fp8", "int8"


def scale_rope_pairs(model: Any, pairs: tuple[int, ...] = (3, 14, 27), factor: float = 40) -> None:
    """Three rotary pairs of K times 40 and of Q over 40: the model computes the same function."""
    for layer in model.model.layers:
        attention = layer.self_attn
        channels = [pair + half * attention.head_dim // 2 for pair in pairs for half in (0, 1)]
        for projection, gain in (attention.k_proj, factor), (attention.q_proj, 1 / factor):
            projection.weight.data.unflatten(0, (-1, attention.head_dim))[:, channels] *= gain


def with_key_offsets(make: Any, channels: tuple[int, ...] = (7, 30, 50), offset: float = 150) -> Any:
    """A cache that is handed keys with three channels offset. Softmax is blind to that."""
    cache = make()
    update = cache.update

    def offset_update(keys: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        keys = keys.clone()
        keys[..., list(channels)] += offset
        return update(keys, *args, **kwargs)

    cache.update = offset_update
    return cache


def candidates(model: Any) -> list[tuple[str, float, bool, Any]]:
    """Name, bits, whether it must decode token by token to be itself, and how to make it."""
    ours, head_dim = kvquant_caches(model, [CONTROL, *OURS]), read_architecture(model.config).layers[0].key_dim
    found = [(CONTROL, 16.0, False, ours[CONTROL])]
    found += [(f"kvquant {name}", checks.parse_record(head_dim, name).bits, False, ours[name]) for name in OURS]
    for name, scheme in SCHEMES.items():
        make = partial(emulated_cache, model.config.num_hidden_layers, scheme)
        bits = scheme.code_bits + scheme.token_bits / head_dim
        found.append((f"{name} (emulated)", bits, scheme.policy is not no_exact_tokens, partial(make, False)))
        found.append((f"{name} (emulated, our exact tokens)", bits, False, partial(make, True)))
    return [
        *found,
        ("transformers QuantizedCache", 4.5, True, partial(QuantizedCache, "quanto", model.config, nbits=4)),
    ]


def describe(result: Quality, bits: float) -> dict[str, Any]:
    return {
        "cache": result.name,
        "bits": bits,
        "kl_millinats": f"{1e3 * result.kl:.4g}",
        "standard_error": f"{1e3 * (result.kl_error or 0):.2g}",
        "top1": f"{result.top1:.4f}",
        "perplexity_ratio": f"{result.perplexity_ratio:.4f}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--stress", choices=["outliers", "newlines", "outliers-newlines"], default="")
    parser.add_argument("--only", default="", help="a regular expression for the caches to run")
    parser.add_argument("--stepwise", action="store_true", help="decode every cache token by token")
    parser.add_argument(
        "--in-steps", action="store_true", help="decode none so, which favours the peers that should be"
    )
    parser.add_argument("--out", type=Path, default=checkout.RESULTS)
    args = parser.parse_args()

    model, tokenizer = load_model(args.model, parse_device(None), torch.float32)
    windows = text_windows(tokenizer, read_text(args.text), args.windows, args.tokens)
    if "newlines" in args.stress:
        (newline,) = tokenizer("\n", add_special_tokens=False).input_ids
        windows = torch.cat([torch.full((args.windows, 80), newline), windows[:, :-80]], 1)
    if "outliers" in args.stress:
        scale_rope_pairs(model)

    chosen = {}
    for name, bits, stepwise, make in candidates(model):
        if re.search(args.only, name) and checkout.available(name, make):
            chosen[name] = (
                bits,
                (stepwise and not args.in_steps) or args.stepwise,
                partial(with_key_offsets, make) if "outliers" in args.stress else make,
            )
    rows = []
    for stepwise in False, True:
        factories = {name: make for name, (_, wanted, make) in chosen.items() if wanted == stepwise}
        for result in compare(model, windows, factories, stepwise=stepwise) if factories else ():
            rows.append(describe(result, chosen[result.name][0]))
    parts = ["quality", Path(args.model).name.lower(), args.stress, args.tokens != 1024 and str(args.tokens)]
    parts.append(args.stepwise and "stepwise")
    path = args.out / f"{'-'.join(filter(None, parts))}.csv"
    checkout.write_csv(path, checkout.merged(checkout.read_csv(path), rows, ["cache"]), show=True)


if __name__ == "__main__":
    main()
