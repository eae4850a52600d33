"""The verdict of `kvquant quality`."""

import math

from kvquant.cli.quality_report import verdict


def result(name, bits, kl, found=4):
    return {"name": name, "format": name, "page_bits": bits, "kl": kl, "top1": 0.98, "passkeys_found": found}


CONTROL = result("unquantized", 16, 0)


def openings(*results):
    return [sentence.split(":")[0] for sentence in verdict([CONTROL, *results])]


def test_the_smallest_and_the_most_exact_are_named():
    assert openings(result("int8", 8.5, 1e-5), result("fp8", 8.5, 3e-4), result("int4", 4.5, 2e-3, found=3)) == [
        "Choose int4 for the most tokens",
        "Choose int8 for the least error",
    ]


def test_a_cache_that_harms_the_model_is_never_chosen():
    for harmful in result("int4", 4.5, 0.2), result("int4", 4.5, math.nan), result("int4", 4.5, 1e-3, found=2):
        assert openings(harmful, result("int8", 8.5, 1e-5)) == ["Choose int8 for the most tokens", "Avoid int4"]
        assert openings(harmful)[0].startswith("None of these caches")
