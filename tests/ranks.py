"""Run under torchrun by test_examples.py: each way of dividing the cache against one whole cache."""

import sys

import torch
import torch.distributed as dist
from harness import ROOT, error

from kvquant import PagedQuantCache

sys.path.insert(0, str(ROOT / "examples"))
from distributed import SplitByContext, SplitByHeads, generate
from llama import Config, Decoder, Runner

dist.init_process_group("gloo")
# Heads are quantized apart, so dividing them changes nothing. A replicated head is rounded for each rank's own
# queries, and dividing the context changes which tokens are recent, so those differ by the format's error.
for kind, kv_heads, limit in (SplitByHeads, 3, 1e-5), (SplitByHeads, 1, 5e-3), (SplitByContext, 3, 5e-3):
    torch.manual_seed(0)
    model = Decoder(Config(layers=2, hidden=64, q_heads=3, kv_heads=kv_heads, head_dim=32, intermediate=64, vocab=50))
    for block in model.blocks:
        block.qkv.weight.data *= 3  # so that attention is neither flat nor negligible
    prompt, options = torch.randint(50, (508,)).tolist(), model.cache_arguments() | {"max_tokens": 600}
    split, whole = kind(**options), PagedQuantCache(**options)
    (tokens, logits), (want_tokens, want) = (generate(Runner(model, cache), prompt, 8) for cache in (split, whole))
    assert tokens == want_tokens
    assert error(logits, want) < limit
    assert (split.cache.memory().used_bytes < whole.memory().used_bytes) == (kv_heads > 1)
    print("agrees", flush=True)
dist.destroy_process_group()
