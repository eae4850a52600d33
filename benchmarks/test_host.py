"""Host time of every public call, small and large: python -m pytest benchmarks

"large" has ten times the sequences, each ten times as long. Attention runs on the CPU back end, except
in the last two tests, where the real launcher runs and the driver is a stand-in.
"""

import itertools
import sys

import checkout
import pytest
import torch

import kvquant
from kvquant import PagedQuantCache, ops
from kvquant.model.architecture import Architecture

SIZES = {"small": (4, 1024), "large": (40, 10_240)}


@pytest.fixture(scope="module", params=SIZES)
def filled(request):
    batch, context = SIZES[request.param]
    cache = PagedQuantCache(
        1,
        2,
        64,
        "int4",
        max_tokens=(batch + 2) * (context + 2048),
        max_seqs=batch + 2,
        max_context=2 * context,
        device="cpu",
    )
    tokens = torch.randn(2, context, 2, 64).bfloat16()
    for _ in range(batch):
        cache.begin_step({cache.add_sequence(): context})
        cache.layers[0].store(*tokens)
    return cache


def inputs(tokens):
    return [torch.randn(tokens, heads, 64).bfloat16() for heads in (8, 2, 2)]


def in_step(benchmark, cache, counts, call):
    """Times `call` inside a step, which is then undone."""
    lengths = {seq: cache.length(seq) for seq in counts}

    def undo():
        if not cache.abort_step():
            for seq, length in lengths.items():
                cache.truncate(seq, length)

    benchmark.pedantic(call, setup=lambda: undo() or cache.begin_step(counts), rounds=5)
    undo()


def on_fork(benchmark, cache, call):
    forks = []

    def fresh():
        for seq in set(forks) & set(cache.sequences):
            cache.free(seq)
        forks.append(cache.fork(1))

    benchmark.pedantic(lambda: call(forks[-1]), setup=fresh, rounds=20)
    fresh()
    cache.free(forks[-1])


def test_decode(benchmark, filled):
    q, k, v = inputs(len(filled.sequences))
    in_step(benchmark, filled, dict.fromkeys(filled.sequences, 1), lambda: filled.layers[0](q, k, v))


def test_chunk_of_512(benchmark, filled):
    q, k, v = inputs(512)
    in_step(benchmark, filled, {0: 512}, lambda: filled.layers[0](q, k, v))


def test_store_512(benchmark, filled):
    _, k, v = inputs(512)
    in_step(benchmark, filled, {0: 512}, lambda: filled.layers[0].store(k, v))


def test_abort_step(benchmark, filled):
    in_step(benchmark, filled, dict.fromkeys(filled.sequences, 1), filled.abort_step)


def test_read(benchmark, filled):
    benchmark(filled.layers[0].read, 0)


@pytest.mark.parametrize("seqs", [800, 8000])
def test_query_stored_in_a_step(benchmark, seqs):
    cache = PagedQuantCache(2, 1, 32, max_tokens=seqs, max_seqs=seqs, device="cpu")
    counts, x = {cache.add_sequence(): 1 for _ in range(seqs)}, torch.randn(seqs, 1, 32).bfloat16()
    cache.begin_step(counts)
    cache.layers[0](x, x, x)
    benchmark(cache.layers[1].query_stored, x, list(counts))


def test_memory(benchmark, filled):
    benchmark(filled.memory)


def test_add_length_and_free(benchmark, filled):
    def calls():
        seq = filled.add_sequence()
        filled.length(seq)
        filled.free(seq)

    benchmark(calls)


def test_fits(benchmark, filled):
    benchmark(filled.fits, dict.fromkeys(filled.sequences, 1))


@pytest.mark.parametrize("tokens", [1024, 131_072])
@pytest.mark.parametrize("call", ["publish", "add_sequence"])
def test_prefixes(benchmark, call, tokens):
    """The target for finding 128k tokens is 10 ms. The time includes freeing the sequence again."""
    cache, ids = PagedQuantCache(1, 1, 32, max_tokens=tokens + 1, max_seqs=2, device="cpu"), list(range(tokens + 1))
    seq = cache.add_sequence()
    cache.begin_step({seq: tokens})
    pretend_to_run(cache)
    cache.publish(seq, ids)
    benchmark(lambda: cache.publish(seq, ids) if call == "publish" else cache.free(cache.add_sequence(ids)))


def test_fork_and_free(benchmark, filled):
    benchmark(lambda: filled.free(filled.fork(0)))


@pytest.mark.parametrize("dropped", [8, 500])
def test_truncate(benchmark, filled, dropped):
    on_fork(benchmark, filled, lambda seq: filled.truncate(seq, filled.length(seq) - dropped))


def test_offload_and_restore(benchmark, filled):
    on_fork(benchmark, filled, lambda seq: filled.free(filled.restore(filled.offload(seq))))


def test_save_and_load(benchmark, filled, tmp_path):
    benchmark(lambda: (filled.save(0, tmp_path / "x"), filled.free(filled.load(tmp_path / "x"))))


@pytest.mark.parametrize("tokens", [256, 16_384])
@pytest.mark.parametrize("call", ["save_cache", "load_cache"])
def test_transformers_files(benchmark, call, tokens, tmp_path):
    """INT4, with 4 layers of 2 KV heads of 128."""
    from transformers import LlamaConfig, LlamaForCausalLM

    from kvquant import hf

    sizes = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
    model, path = LlamaForCausalLM(LlamaConfig(vocab_size=64, **sizes)).eval(), tmp_path / "x"
    cache = hf.make_cache(model, "int4")
    with torch.no_grad():
        model(torch.randint(64, (1, tokens)), past_key_values=cache)
    hf.save_cache(model, cache, path)
    benchmark(lambda: hf.save_cache(model, cache, path) if call == "save_cache" else hf.load_cache(model, path))


@pytest.mark.parametrize("size", SIZES)
def test_construct_and_grow(benchmark, size):
    batch, context = SIZES[size]
    shape = {"max_tokens": batch * context, "max_seqs": batch, "max_context": context, "device": "cpu"}
    benchmark(lambda: PagedQuantCache(1, 2, 64, "int4", **shape).grow(max_tokens=2 * batch * context))


@pytest.mark.parametrize("size", SIZES)
def test_estimate_and_dense_bytes(benchmark, size):
    batch, context = SIZES[size]
    model = Architecture.from_shape(80, 8, 128)
    benchmark(lambda: (kvquant.estimate(model, context, batch), kvquant.dense_bytes(80, 8, 128, context, batch)))


@pytest.mark.parametrize("size", SIZES)
def test_merge_attention(benchmark, size):
    benchmark(kvquant.merge_attention, torch.randn(8, SIZES[size][0], 32, 128), torch.randn(8, SIZES[size][0], 32))


def test_plan_step_and_check_tables(benchmark, filled):
    layer, count = filled.layers[0].storage, len(filled.sequences)
    plan, lists = ops.make_plan(layer), (list(range(count)), [filled.length(0) - 2] * count, [1] * count)
    benchmark(lambda: (ops.plan_step(plan, *lists), ops.check_tables(layer, plan)))


def offline(arch):
    sys.path.insert(0, str(checkout.ROOT / "kernels"))
    import offline

    return offline.offline(arch)


def pretend_to_run(cache):
    """As if every layer had been called."""
    cache.layers[0].group.close()


def ragged_decode(layers, heads, context):
    """64 sequences that fill pages at different steps. The pool's memory is never touched."""
    cache = PagedQuantCache(
        layers, heads, 128, "int4", max_tokens=64 * (context + 1200), max_seqs=64, backend="triton", device="cpu"
    )
    counts = {cache.add_sequence(): context + i for i in range(64)}
    cache.begin_step(counts)
    pretend_to_run(cache)
    return cache, dict.fromkeys(counts, 1)


@pytest.mark.parametrize("context", [1024, 131_072])
def test_begin_step_at_batch_64(benchmark, context):
    """The target is 100 us. Each step launches the writing of a page: in 32 layers at 1k, and in one at 128k."""
    with offline(90):
        cache, counts = ragged_decode(32 if context == 1024 else 1, 1, context)
        benchmark.pedantic(lambda: cache.begin_step(counts), setup=lambda: pretend_to_run(cache), rounds=1024)


def test_begin_step_with_a_new_batch_each_time(benchmark):
    with offline(90):
        cache, counts = ragged_decode(32, 1, 1024)
        batches = itertools.cycle([counts, dict(reversed(counts.items()))])
        benchmark.pedantic(lambda: cache.begin_step(next(batches)), setup=lambda: pretend_to_run(cache), rounds=1024)


def test_64_steps_at_batch_64(benchmark):
    """With those that plan ahead, which a median of single steps leaves out."""
    with offline(90):
        cache, counts = ragged_decode(32, 1, 1024)
        benchmark.pedantic(lambda: [(cache.begin_step(counts), pretend_to_run(cache)) for _ in range(64)], rounds=16)


@pytest.mark.parametrize("context", [1024, 131_072])
def test_triton_layer_call(benchmark, context):
    """The target is 30 us. The two calls into the CUDA driver are left out."""
    with offline(90):
        cache, counts = ragged_decode(1, 8, context)
        q, k, v = (torch.empty(64, heads, 128, dtype=torch.bfloat16) for heads in (32, 8, 8))
        benchmark.pedantic(
            lambda: cache.layers[0](q, k, v), setup=lambda: cache.begin_step(counts), rounds=1024, warmup_rounds=2
        )
