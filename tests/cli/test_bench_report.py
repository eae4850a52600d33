"""What `kvquant bench` concludes from its figures."""

from kvquant.cli.bench_report import verdict

DENSE = {"format": "dense", "microseconds": 100, "kl": 4e-5}
INT8 = {"format": "int8", "bytes": 54, "saving": 1.85, "microseconds": 125, "kl": 1e-5}
FP8 = INT8 | {"format": "fp8", "kl": 5e-4}
INT4 = {"format": "int4", "bytes": 29, "saving": 3.45, "microseconds": 25, "kl": 3e-3}


def conclude(*results, backend="cpu", on_gpu=False):
    return verdict({"results": [*results, DENSE], "context": 100, "hardware": "a chip", "backend": backend}, on_gpu)


def test_the_most_exact_and_the_smallest_format_with_their_costs():
    exact, small, scope = conclude(FP8, INT4, INT8)
    assert exact.startswith("Choose int8")
    assert "takes 1.2x as long" in exact
    assert small.startswith("Choose int4")
    assert all(x in small for x in ("3.5x smaller", "4.0x as fast", "KL of 3 millinats, where bf16 has 0.04"))
    assert "on a chip; they say nothing about a GPU" in scope


def test_a_format_that_is_no_smaller_and_less_exact_is_not_advised():
    choice, scope = conclude(FP8, INT8, backend="triton", on_gpu=True)
    assert choice.startswith("Choose int8")
    assert "GPU" not in scope


def test_a_context_too_short_to_save_anything():
    choice, scope = conclude(INT4 | {"saving": 0.7}, backend="reference")
    assert choice.startswith("Keep a dense cache")
    assert "with the reference" in scope
