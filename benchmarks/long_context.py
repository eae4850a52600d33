"""Error and retrieval at the end of a long prompt, for kvquant beside its peers.

    python benchmarks/long_context.py wikitext2-test.txt [--model ID] [--tokens 8192]

The prompt is text with pass keys in it, half of them distractors. Every cache attends exactly within a first prompt, so
that is computed once and stored in each. Then each cache reads on in the text, and is asked for the keys.
It serves models whose layers all have plain, full attention. Writes benchmarks/results/long-<model>-<tokens>.csv.
"""

from __future__ import annotations

import argparse
import random
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import checkout
import torch
from quality import OURS, candidates, describe
from torch import Tensor
from transformers import AttentionInterface, DynamicCache

from kvquant import PagedQuantCache
from kvquant.measure.models import load_model, read_text
from kvquant.measure.passkey import Haystack, hide_keys
from kvquant.measure.quality import CONTROL, score, step_edges, summarize
from kvquant.measure.workloads import attend_densely
from kvquant.ops.devices import parse_device

KEYS = 12
CUE = " The pass key of the {place} is"
DEPTHS = [(i + 0.5) / KEYS * 0.95 for i in range(KEYS)]

Attend = Callable[
    [int, Tensor, Tensor, Tensor], Tensor
]  # a layer's number, and q, k and v [1, heads, tokens, head_dim]


def forward(model: Any, ids: Tensor, start: int, attend: Attend, keep: int = 0) -> Tensor:
    def attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, None]:
        return attend(module.layer_idx, q, k, v), None

    AttentionInterface.register("long_context", attention)
    model.config._attn_implementation = "long_context"
    positions = torch.arange(start, start + ids.shape[1], device=ids.device)[None]
    return model(ids, position_ids=positions, use_cache=False, logits_to_keep=keep).logits


def rows_of(*tensors: Tensor) -> list[Tensor]:
    return [x[0].transpose(0, 1) for x in tensors]


class Prompt:
    """The prompt's exact keys and values, and a kvquant cache of each format that holds it."""

    def __init__(self, model: Any, ids: Tensor, tokens: int, formats: list[str]) -> None:
        self.length, self.exact = ids.shape[1], []
        sizes = {"max_tokens": tokens, "dtype": model.dtype, "device": model.device}
        self.ours = {f"kvquant {x}": PagedQuantCache.from_config(model.config, x, **sizes) for x in formats}
        for cache in self.ours.values():
            cache.begin_step({cache.add_sequence(): self.length})
        forward(model, ids, 0, self._attend, keep=1)

    def _attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.exact.append((k, v))
        for cache in self.ours.values():
            cache.layers[layer].store(*rows_of(k, v), q=rows_of(q)[0])
        return attend_densely(q, k, v, "enable_gqa")

    def steps(self, model: Any, ids: Tensor, name: str, make: Callable[[], Any]) -> Iterator[Tensor]:
        """The logits of the tokens after the prompt, in the steps of the quality protocol."""
        paged = self.ours.pop(name, None)
        dense = None if paged else make()
        for layer, both in enumerate(self.exact if dense is not None else ()):
            dense.update(*both, layer)

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            if paged:
                return paged.layers[layer](*rows_of(q, k, v))[None]
            return attend_densely(q, *dense.update(k, v, layer), "enable_gqa")

        for start, end in pairwise(step_edges(self.length, ids.shape[1], False)[1:]):
            if paged:
                paged.begin_step({0: end - start})
            yield forward(model, ids[:, start:end], start, attend)


def retrieval(haystack: Haystack, logits: Tensor) -> dict[str, Any]:
    """From the logits of the questions: the keys found, and the mean probability of a key's right digits."""
    log_p = logits[:-1].float().log_softmax(-1).gather(1, logits.new_tensor(haystack.questions[1:]).long()[:, None])
    chances = [float(log_p[answer.start - 1 : answer.stop - 1].sum().exp()) for answer in haystack.answers]
    return {"keys_found": sum(haystack.found(logits)), "keys": KEYS, "probability": f"{sum(chances) / KEYS:.4f}"}


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--scored", type=int, default=512, help="tokens of text after the prompt")
    parser.add_argument("--only", default="", help="a regular expression for the caches to run")
    parser.add_argument("--out", type=Path, default=checkout.RESULTS)
    args = parser.parse_args()

    model, tokenizer = load_model(args.model, parse_device(None), torch.float32)
    text = tokenizer(read_text(args.text)[: 16 * args.tokens], add_special_tokens=False, verbose=False).input_ids
    haystack = hide_keys(tokenizer, text, args.tokens, DEPTHS, KEYS, random.Random(0), CUE)
    ids = torch.tensor([haystack.context + haystack.questions], device=model.device)
    first, asked = len(haystack.context) - args.scored, len(haystack.questions)
    chosen = {
        name: (bits, make)
        for name, bits, _, make in candidates(model)
        if name == CONTROL or (re.search(args.only, name) and checkout.available(name, make))
    }
    prompt = Prompt(model, ids[:, :first], ids.shape[1], [x for x in OURS if f"kvquant {x}" in chosen])

    rows, base = [], None
    for name, (bits, make) in chosen.items():
        logits = torch.cat(list(prompt.steps(model, ids, name, make)), 1)
        base = logits[:, :-asked].log_softmax(-1) if base is None else base
        scores = score(base, logits[:, :-asked], ids[:, first + 1 : -asked])
        result = summarize(name, scores, DynamicCache(), [], model.dtype)
        rows.append(describe(result, bits) | retrieval(haystack, logits[0, -asked:]))
        print(*rows[-1].values(), flush=True)
        checkout.write_csv(args.out / f"long-{Path(args.model).name.lower()}-{args.tokens}.csv", rows, quiet=True)


if __name__ == "__main__":
    main()
