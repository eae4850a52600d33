"""Whether a model can still read a number from deep in its cache."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping
from typing import Any

import torch

from kvquant.measure.models import logits_of, opening_tokens
from kvquant.measure.quality import CacheFactory

DEPTHS = (0.1, 0.3, 0.5, 0.7)  # shares of the context; later ones would be among the recent, exact tokens
FILLER = " The tide came in and the tide went out. Boats rocked at the pier. Gulls circled the harbour."
NEEDLE = " The pass key is {key}. Remember it: {key} is the pass key."
QUESTION = " What is the pass key? The pass key is"


@torch.inference_mode()
def retrieve(
    model: Any,
    tokenizer: Any,
    factories: Mapping[str, CacheFactory],
    tokens: int,
    trials: int,
    advance: Callable[[float], object] = lambda share: None,
) -> dict[str, dict[float, float]]:
    """For each cache and depth, the share of five-digit keys that greedy decoding gives back exactly."""

    def encode(text: str) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False).input_ids)

    found = {name: dict.fromkeys(DEPTHS, 0) for name in factories}
    rng, filler = random.Random(0), encode(FILLER)
    for depth in DEPTHS * trials:
        key = rng.randrange(10_000, 100_000)
        needle, question, answer = encode(NEEDLE.format(key=key)), encode(QUESTION), encode(f" {key}")
        size = tokens - len(needle) - len(question) - len(answer) - 1
        hay, place = (filler * tokens)[:size], int(size * depth) // len(filler) * len(filler)
        context = opening_tokens(tokenizer) + hay[:place] + needle + hay[place:]
        for name, make in factories.items():
            # The question is a step of its own, so that it reads the context from the pages.
            cache = make()
            for ids, keep in (context, 1), (question + answer[:-1], len(answer)):
                logits = logits_of(model, torch.tensor([ids], device=model.device), cache, keep)
            found[name][depth] += logits[0, -len(answer) :].argmax(-1).tolist() == answer
            advance(1 / (len(DEPTHS) * trials * len(factories)))
    return {name: {depth: hits / trials for depth, hits in row.items()} for name, row in found.items()}
