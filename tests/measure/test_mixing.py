"""Weighing a model's layers, and choosing their formats."""

import math
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny_models import tiny, tokens

from kvquant.measure import models
from kvquant.measure.mixing import CHOICES, best_mix
from kvquant.measure.quality import compare, kvquant_caches
from kvquant.measure.sensitivity import Cost, layer_costs

BYTES = {"int4": 9, "int8/int4": 13, "int4/int8": 13, "int8": 17}


@given(st.lists(st.lists(st.floats(0, 1), min_size=4, max_size=4), min_size=1, max_size=5), st.floats(4.5, 9))
def test_no_list_within_the_bits_is_better(kls, bits):
    costs = {
        2 * i: {
            name: Cost(kl, BYTES[name] * (1 + i % 2), 16 * (1 + i % 2)) for name, kl in zip(CHOICES, row, strict=True)
        }
        for i, row in enumerate(kls)
    }

    def total(names):
        kl, size, elements = map(
            sum, zip(*(x[name] for x, name in zip(costs.values(), names, strict=True)), strict=True)
        )
        return kl if 8 * size <= bits * elements else math.inf

    chosen = best_mix(costs, bits)
    assert chosen.keys() == costs.keys()
    assert total(chosen.values()) == pytest.approx(min(map(total, product(CHOICES, repeat=len(kls)))))


def test_a_gradient_that_is_not_finite_is_refused():
    with pytest.raises(ValueError, match="pass --dtype float32"):
        best_mix({0: {"int4": Cost(math.nan, 9, 16)}}, 5)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_the_estimates_are_near_each_layers_measured_kl(kind):
    model, windows = tiny(kind), tokens(4, 330)
    costs = layer_costs(model, windows, ["int4"], 200)
    lists = {str(i): ["int4" if j == i else "int8" for j in range(model.config.num_hidden_layers)] for i in costs}
    for result in compare(model, windows, kvquant_caches(model, lists), first=200):
        assert costs[int(result.name)]["int4"].kl == pytest.approx(result.kl, rel=0.5, abs=1e-9)
    assert max(cost["int4"].kl for cost in costs.values()) > 1e-7


@pytest.mark.parametrize("length", [4000, 100_000])
def test_the_windows_to_choose_on_never_overlap_those_to_score(length):
    def tokenizer(text, **options):
        return type("Encoding", (), {"input_ids": list(range(len(text)))})

    tokenizer.bos_token_id = None
    scored, others = models.two_sets_of_windows(tokenizer, "x" * length, 4, 500)
    assert len({*scored.flatten().tolist(), *others.flatten().tolist()}) == 4000
    assert length < 100_000 or scored.equal(models.text_windows(tokenizer, "x" * length, 4, 500))
