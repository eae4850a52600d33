"""The kernels compiled for real GPUs, in processes without the interpreter."""

from harness import run_python

COUNT_VARIANTS = """
import random, sys
sys.path.insert(0, "kernels")
import torch
from offline import offline
from kvquant import PagedQuantCache

with offline(90) as launches:
    cache = PagedQuantCache(1, 2, 32, max_tokens=200_000, max_seqs=33, device="cpu", backend="triton")
    seqs, rng = [cache.add_sequence() for _ in range(33)], random.Random(0)
    def step(counts):
        before = len(launches)
        cache.begin_step(counts)
        cache.layers[0](*torch.empty(sum(counts.values()), 20, 32, dtype=torch.bfloat16).split([16, 2, 2], 1))
        return len(launches) - before
    per_decode = {step(dict.fromkeys(seqs[: 1 + length % 33], 1)) for length in range(5000)}
    for prompt in range(17, 400):
        cache.truncate(seqs[0], rng.randrange(64, cache.length(seqs[0]) + 1) // 64 * 64)
        step({seqs[0]: prompt})
print(*per_decode, len({kernel.hash for kernel in launches}))
"""


def test_every_kernel_compiles_and_the_decode_loop_keeps_its_budget():
    assert "every kernel compiles" in run_python("kernels/budget.py")


def test_lengths_and_batches_cause_no_recompiles():
    """Decode and its finish come in two variants, for few and many rows. Prefill and its finish come in one."""
    assert run_python("-c", COUNT_VARIANTS).split() == ["2", "6"]
