"""The steps that are timed must be right, and read what they say that they read."""

import pytest
import torch
from harness import DEVICE, FORMAT_ERROR, same

from kvquant.measure import baseline, workloads
from kvquant.measure.workloads import SDPA_WAYS, Problem, kvquant_step, sdpa_step


@pytest.mark.parametrize("way", SDPA_WAYS)
@pytest.mark.parametrize(("q_heads", "tokens"), [(2, 1), (6, 1), (10, 1), (6, 3)])
def test_every_way_to_call_sdpa_gives_the_same_attention(way, q_heads, tokens):
    problem = Problem((40, 40), q_heads, 2, 32, torch.device(DEVICE), tokens, cold=False)
    got, want = (sdpa_step(problem, x)[0].run()[0].reshape(-1, q_heads, 32) for x in (way, "enable_gqa"))
    torch.testing.assert_close(got, want, atol=0.02, rtol=0)
    assert sdpa_step(problem, way)[1] < 0.01


@pytest.mark.parametrize("way", baseline.MATMUL_WAYS)
@pytest.mark.parametrize("dtype", baseline.DTYPES.values())
@pytest.mark.parametrize(("q_heads", "tokens"), [(2, 1), (6, 1), (6, 3)])
def test_every_way_to_multiply_gives_that_attention_too(way, dtype, q_heads, tokens):
    problem = Problem((40, 40), q_heads, 2, 32, torch.device(DEVICE), tokens, cold=False)
    steps = baseline.matmul_step(problem, way, dtype), sdpa_step(problem, "enable_gqa")
    got, want = (workload.run()[0].reshape(-1, q_heads, 32).float() for workload, _ in steps)
    torch.testing.assert_close(got, want, atol=0.02, rtol=0)
    assert steps[0][1] < 0.01


@pytest.mark.parametrize(("fastest", "way"), [(0, "bf16 SDPA"), (6, "fp32 matmul, values transposed")])
def test_the_baseline_is_whichever_way_was_fastest(fastest, way, monkeypatch):
    times = iter([1e7 if turn == fastest else 2e7 for turn in range(7)])
    monkeypatch.setattr(baseline, "_microseconds", lambda *_: next(times))
    assert baseline.fastest_dense_step(Problem((40,), 4, 2, 32, torch.device("cpu"), cold=False)).way.startswith(way)


def test_rotated_copies_hold_the_same_tokens_in_memory_of_their_own(monkeypatch):
    monkeypatch.setattr(workloads, "ROTATED_BYTES", 200_000)
    monkeypatch.setattr(workloads, "GPU_COPIES", 1)
    workload, error = kvquant_step(Problem((300, 300), 4, 1, 32, torch.device(DEVICE)), "int8")
    first, *others = workload.run()
    assert workload.copies == 1 + len(others) > 2
    assert all(same(first, other) for other in others)
    assert error < FORMAT_ERROR["int8"]
