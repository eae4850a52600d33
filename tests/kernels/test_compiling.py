"""The kernels compiled for real GPUs, in processes without the interpreter."""

import pytest
from harness import run_python

SERVING = """
import random, sys
sys.path.insert(0, "kernels")
import torch, triton
from offline import offline
from kvquant import PagedQuantCache

compiled = []
triton.knobs.runtime.jit_post_compile_hook = lambda **about: compiled.append(about["compile"]["specialization_data"])
with offline(90) as launches:
    cache = PagedQuantCache(2, 2, 32, max_tokens=200_000, max_seqs=200, num_q_heads=16, device="cpu", backend="triton")
    cache.warm_up()
    warm, seqs, rng = len(compiled), [cache.add_sequence() for _ in range(200)], random.Random(0)
    launches.clear()
    def step(counts):
        cache.begin_step(counts)
        before = len(launches)
        for layer in cache.layers:
            layer(*torch.zeros(sum(counts.values()), 20, 32, dtype=torch.bfloat16).split([16, 2, 2], 1))
        return (len(launches) - before) // 2
    per_decode = {step(dict.fromkeys(seqs[: 1 + length % 200], 1)) for length in range(600)}
    for _ in range(200):
        step({seq: rng.choice([1, 1, 2, 3, 4, 9, 17, 300]) for seq in rng.sample(seqs, rng.choice([1, 2, 9]))})
print(*per_decode, warm, len(compiled), len({kernel.hash for kernel in launches}))
"""

GRIDS = """
import sys
sys.path.insert(0, "kernels")
import torch
from unittest import mock
from offline import offline
from kvquant import PagedQuantCache
from kvquant.kernels.triton import compiled

for max_seqs in 9, 256:
    with offline(90), mock.patch.object(compiled, "run") as run:
        cache = PagedQuantCache(1, 2, 32, max_tokens=400_000, max_seqs=max_seqs, device="cpu", backend="triton")
        cache.begin_step({cache.add_sequence(): count for count in [2048] + [1] * 8})
        cache.layers[0](*torch.empty(2056, 20, 32, dtype=torch.bfloat16).split([16, 2, 2], 1), softcap=9.0)
    print([call.args[1] for call in run.call_args_list])
"""

SIGNATURES = """
import sys
sys.path.insert(0, "kernels")
import torch
from offline import offline
from kvquant import PagedQuantCache

with offline(90) as launches:
    cache = PagedQuantCache(1, 1, 32, max_tokens=64, device="cpu", backend="triton")
    seq, memory = cache.add_sequence(), torch.empty(128, dtype=torch.bfloat16)
    plain, unaligned, strided = (x.view(1, 1, 32) for x in (memory[:32], memory[1:33], memory[:64:2]))
    for q, options in (plain, {}), (unaligned, {}), (strided, {}), (plain, {"softcap": 9.0}), (plain, {}):
        cache.begin_step({seq: 1})
        cache.layers[0](q, plain, plain, **options)
        print(len({kernel.hash for kernel in launches if kernel.name == "decode"}))
"""


@pytest.mark.slow
def test_every_kernel_compiles_and_the_decode_loop_keeps_its_budget():
    assert "every kernel compiles" in run_python("kernels/budget.py")


@pytest.mark.slow
def test_warming_up_compiles_the_seven_kernels_that_serving_needs():
    """Decode comes in two variants. Triton's compile hook gets each kernel as JSON."""
    assert run_python("-c", SERVING).split() == ["2", "7", "7", "7"]


def test_grids_follow_the_step_and_not_the_plans_capacity():
    small, large = run_python("-c", GRIDS).splitlines()
    assert small == large


def test_inputs_that_triton_specializes_on_get_kernels_of_their_own():
    """A repeated launch skips Triton's own lookup, so it must tell apart all that Triton does."""
    assert run_python("-c", SIGNATURES).split() == ["1", "2", "3", "4", "4"]
