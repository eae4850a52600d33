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


def test_every_kernel_compiles_and_the_decode_loop_keeps_its_budget():
    assert "every kernel compiles" in run_python("kernels/budget.py")


def test_lengths_and_batches_cause_no_recompiles():
    """Decode and its finish come in two variants, for few and many rows. Prefill and its finish come in one."""
    assert run_python("-c", COUNT_VARIANTS).split() == ["2", "6"]


def test_inputs_that_triton_specializes_on_get_kernels_of_their_own():
    """A repeated launch skips Triton's own lookup, so it must tell apart all that Triton does."""
    assert run_python("-c", SIGNATURES).split() == ["1", "2", "3", "4", "4"]
