"""Whether a model can still read numbers from deep in its cache. All the keys hide in one context."""

from __future__ import annotations

import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvquant.measure.models import logits_of, opening_tokens
from kvquant.measure.quality import CacheFactory

DEPTHS = (0.1, 0.3, 0.5, 0.7)  # shares of the context; later ones would be among the recent, exact tokens
FILLER = " The tide came in and the tide went out. Boats rocked at the pier. Gulls circled the harbour."
CUE = " The pass key is {place}"  # a key follows it. The name comes last, because the smallest models need that
PLACES = (  # noqa: SIM905
    "garden tower cellar library kitchen stable chapel bakery school museum prison castle market station theatre"
    " hospital factory bridge office palace temple garage studio hotel farm bank mill barn attic vault lab shed"
).split()


class Haystack(NamedTuple):
    context: list[int]
    questions: list[int]  # each is followed by its right answer, so that one step asks them all
    answers: list[slice]  # where those are, in the order of the depths

    def found(self, logits: Tensor) -> list[bool]:
        """From the logits [questions' tokens, vocabulary]: the keys that greedy decoding gives back exactly."""
        guesses = [None, *logits.argmax(-1).tolist()]
        return [guesses[answer] == self.questions[answer] for answer in self.answers]


def hide_keys(
    tokenizer: Any,
    hay: list[int],
    tokens: int,
    depths: Sequence[float],
    distractors: int,
    rng: random.Random,
    cue: str = CUE,
) -> Haystack:
    """About `tokens` in all, with a five-digit key at each depth of the hay, and more that are never asked for."""

    def encode(text: str) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False).input_ids)

    count = len(depths) + distractors
    pairs = list(zip(rng.sample(PLACES, count), rng.sample(range(10_000, 100_000), count), strict=True))
    needles = [encode(f"{cue.format(place=place)} {key}.") for place, key in pairs]
    questions: list[int] = []
    answers = {}
    for asked in rng.sample(range(len(depths)), len(depths)):
        place, key = pairs[asked]
        questions += encode(cue.format(place=place))
        answer = encode(f" {key}")
        answers[asked] = slice(len(questions), len(questions) + len(answer))
        questions += answer + encode(".")

    opening = opening_tokens(tokenizer)
    size = max(0, tokens - len(opening) - len(questions) - sum(map(len, needles)))
    context, (stop,) = (hay * (size // len(hay) + 1))[:size], encode(FILLER)[-1:]
    all_depths = [*depths, *(rng.uniform(0, max(depths)) for _ in range(distractors))]
    for depth, needle in sorted(zip(all_depths, needles, strict=True), reverse=True):
        start = int(size * depth)
        sentence_end = next((i for i in range(start, max(0, start - 64), -1) if context[i - 1] == stop), start)
        context[sentence_end:sentence_end] = needle
    return Haystack(opening + context, questions, [answers[i] for i in range(len(depths))])


@torch.inference_mode()
def retrieve(
    model: Any,
    tokenizer: Any,
    factories: Mapping[str, CacheFactory],
    tokens: int,
    trials: int,
    advance: Callable[[float], object] = lambda share: None,
) -> dict[str, dict[float, int]]:
    """For each cache and depth, how many keys were found in `trials` contexts."""
    found = {name: dict.fromkeys(DEPTHS, 0) for name in factories}
    rng, filler = random.Random(0), tokenizer(FILLER, add_special_tokens=False).input_ids
    for _ in range(trials):
        haystack = hide_keys(tokenizer, filler, tokens, DEPTHS, 0, rng)
        context, questions = (torch.tensor([ids], device=model.device) for ids in haystack[:2])
        for name, make in factories.items():
            # The questions are a step of their own, so that they read the context from the pages.
            cache = make()
            logits_of(model, context, cache, 1)
            for depth, hit in zip(DEPTHS, haystack.found(logits_of(model, questions, cache, 0)[0]), strict=True):
                found[name][depth] += hit
            advance(1 / (trials * len(factories)))
    return found
