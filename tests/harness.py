"""Caches with shuffled pages and poisoned memory, and the float64 attention that they are held to."""

import os
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import torch

from kvquant import PagedQuantCache
from kvquant.format.layout import SHORT_STEP

ROOT = Path(__file__).parent.parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FORMAT_ERROR = {"int4": 0.15, "int8": 0.01, "fp8": 0.055}  # relative, on Gaussian inputs


def make_cache(backend, fmt="int8", *, layers=1, heads=2, dim=64, fill=0xFF, shuffle=1, **options):
    """By default all unused memory reads as NaN, and unused table entries are wild."""
    options = {"max_tokens": 2048, "max_seqs": 4, "dtype": torch.float16, "device": DEVICE} | options
    cache = PagedQuantCache(layers, heads, dim, fmt, backend=backend, **options)
    if os.environ.get("KVQUANT_TEST_UNFILLED") == "1":  # compute-sanitizer's initcheck needs memory left as it came
        return cache
    for layer in cache.layers:
        layer.storage.pages.fill_(fill)
        layer.storage.recent.view(torch.uint8).fill_(fill)
        layer.storage.table.fill_(2**30 if fill else 0)
    cache._scratch.reserve(options.get("num_q_heads", 8 * heads)).view(torch.uint8).fill_(fill)
    for pool in cache._allocator.pools:
        pages = [pool.take() for _ in range(pool.size)]
        random.Random(shuffle).shuffle(pages)
        pool.release(pages)
    return cache


def randn(cache, tokens, group=1):
    _, heads, _, _, dim = cache.layers[0].storage.recent.shape
    return torch.randn(tokens, heads * group, dim).to(cache.device, cache.dtype)


def qkv(cache, tokens, group=2):
    return randn(cache, tokens, group), randn(cache, tokens), randn(cache, tokens)


def peaked(cache, tokens, group=2):
    """Sharp softmax, keys with uneven and offset channels, values with uneven tokens."""
    q, k, v = (x.float().cpu() for x in qkv(cache, tokens, group))
    channels = torch.randn(2, k.shape[2], generator=torch.Generator().manual_seed(0))
    k = k * (0.5 * channels[0]).exp() + 2 * channels[1]
    v = v * (0.5 * torch.randn(tokens, 1, 1)).exp()
    return tuple(x.to(cache.device, cache.dtype) for x in (2 * q, k, v))


def store(cache, seq, k, v, q=None):
    cache.begin_step({seq: len(k)})
    for layer in cache.layers:
        layer.store(k, v, q=q)


def add(cache, k, v, q=None):
    seq = cache.add_sequence()
    if len(k):
        store(cache, seq, k, v, q)
    return seq


def step(cache, counts, q, k, v, **options):
    """The last layer's result."""
    cache.begin_step(counts)
    return [layer(q, k, v, **options) for layer in cache.layers][-1]


def attention(q, k, v, *, window=None, aligned=None, scale=None, softcap=None, sinks=None, alibi_slopes=None):
    """Output, log-sum-exp and the scores' spread in float64, for queries at the last positions of k and v."""
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    score = torch.einsum("qhd,khd->qhk", q.double(), k) * (scale or q.shape[2] ** -0.5)
    spread = score.std(-1, correction=0)
    if softcap:
        score = softcap * (score / softcap).tanh()
    position = torch.arange(len(k), device=q.device)
    distance = (position[-len(q) :, None] - position)[:, None]
    if alibi_slopes is not None:
        score = score - alibi_slopes.double()[:, None] * distance
    score = score.masked_fill((distance < 0) | (distance >= (window or len(k))), -torch.inf)
    if aligned is not None:  # the position of the first query in its sequence
        reach = (aligned + torch.arange(len(q), device=q.device)) % window
        score = score.masked_fill(distance > reach[:, None, None], -torch.inf)
    lse = score.logsumexp(-1)
    if sinks is not None:
        lse = lse.logaddexp(sinks.double())
    return torch.einsum("qhk,khd->qhd", (score - lse[..., None]).exp(), v), lse, spread


def error(got, want):
    return float((got.double() - want.double()).norm() / want.double().norm())


def row_errors(got, want):
    return (got.double() - want).norm(dim=-1) / want.norm(dim=-1)


def assert_rows_close(got, want, spread, least=0.0, lost=0.0):
    """The rule for every format: 2e-3 * max(1, half the scores' deviation), plus the output's rounding.

    `least` is a limit that applies if it is higher, and `lost` is from `lost_by_fp32`.
    """
    limits = (2e-3 * (spread / 2).clamp_min(1) + torch.finfo(got.dtype).eps / 2).clamp_min(least) + lost
    errors = row_errors(got, want)
    assert (errors < limits).all(), f"worst row is at {(errors / limits).max():.2f} of its limit"


def lost_by_fp32(q, k, scale=None):
    """The most that fp32's own rounding moves each row's scores by."""
    k = k.double().abs().repeat_interleave(q.shape[1] // k.shape[1], 1)
    largest = torch.einsum("qhd,khd->qhk", q.double().abs(), k).amax(-1) * (scale or q.shape[2] ** -0.5)
    return 2.0**-24 * q.shape[2] ** 0.5 * largest


def digits_limit(backend, fmt):
    """INT4 on a CPU multiplies bytes, and may have an eighth of the format's Gaussian error."""
    return 0.016 if (backend, fmt) == ("cpu", "int4") else 0.0


def worst_row_of_sdpa(q, k, v):
    """The error of PyTorch's attention in the model's dtype. A chunk may have twice that."""
    mask = torch.ones(len(q), len(k), dtype=torch.bool, device=q.device).tril(len(k) - len(q))
    dense = (x.to(q.dtype).repeat_interleave(q.shape[1] // x.shape[1], 1).transpose(0, 1)[None] for x in (q, k, v))
    got = torch.nn.functional.scaled_dot_product_attention(*dense, mask)[0].transpose(0, 1)
    return float(row_errors(got, attention(q, k, v)[0]).max())


def checked_step(cache, counts, q, k, v, **options):
    """Run a step, holding every layer's rows to float64 attention over the values that it stores."""
    stored = [{seq: layer.read(seq) for seq in counts} for layer in cache.layers]
    cache.begin_step(counts)
    for layer, past in zip(cache.layers, stored, strict=True):
        result = layer(q, k, v, **options)
        out, lse = result if options.get("return_lse") else (result, None)
        start = 0
        for seq, count in counts.items():
            rows = slice(start, start + count)
            keys, values = (torch.cat([old, new[rows]]) for old, new in zip(past[seq], (k, v), strict=True))
            rules = {name: value for name, value in options.items() if name != "return_lse"}
            rules["aligned"] = cache.length(seq) - count if layer.member.aligned else None
            want, want_lse, spread = attention(q[rows], keys, values, window=layer.window, **rules)
            dense_error = worst_row_of_sdpa(q[rows], keys, values) if count > SHORT_STEP else 0
            least = digits_limit(cache.backend, layer.format)
            assert_rows_close(out[rows], want, spread, max(least, 2 * dense_error))
            if lse is not None:
                assert ((lse[rows] - want_lse).abs() < (2e-3 * spread.clamp_min(1)).clamp_min(least)).all()
            start += count
        assert not out[start:].any()
        assert lse is None or (lse[start:] == -torch.inf).all()
    return out


def same(a, b):
    """Whether two nests of tensors and plain values are equal, bit for bit."""
    if isinstance(a, torch.Tensor):
        return a.shape == b.shape and torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same, a, b))
    return a == b


def contents(cache, seq):
    return [cache.length(seq), *(layer.read(seq) for layer in cache.layers)]


def snapshot(cache):
    """All that a user can observe of a cache."""
    report = cache.memory()
    return [report.used_bytes, report.free_bytes, cache.sequences, *(contents(cache, seq) for seq in cache.sequences)]


def assert_accounts_add_up(cache):
    """Each page is referenced as often as it is held, and all others can be taken."""
    allocator = cache._settled()
    sequences = allocator.sequences.values()
    held = [Counter(page for x in sequences for page in x.lists[i].held(x.length)) for i in range(len(allocator.pools))]
    for pool, pages in zip(
        [*allocator.pools, allocator._slots], [*held, Counter(x.slot for x in sequences)], strict=True
    ):
        assert Counter(dict(enumerate(pool.references))) == pages
        assert sorted([*pool._released, *pool.kept, *pages, *range(len(pool.references), pool.size)]) == list(
            range(pool.size)
        )


def page_bytes(cache, seq):
    cache.end_step()
    sequence = cache._allocator[seq]
    return cache.layers[0].storage.pages[sequence.lists[0].ids[: sequence.length // 64]]


def run_python(*arguments, interpret=False):
    """Run a script of the checkout in a process of its own, and return what it prints."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env |= {"PYTHONPATH": str(ROOT), "COLUMNS": "200"} | (
        {"TRITON_INTERPRET": "1"} if interpret and DEVICE == "cpu" else {}
    )
    result = subprocess.run([sys.executable, *map(str, arguments)], cwd=ROOT, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout
