"""Offloading, saving and loading."""

import hashlib
import os
import random
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from harness import add, checked_step, contents, make_cache, qkv, same, snapshot, store
from model_configs import config
from safetensors.torch import load_file, save_file

from kvquant import OutOfPagesError, PagedQuantCache
from kvquant.cache import files, saved

SHAPE = {"layers": 2, "heads": 1, "dim": 32, "window": [None, 90]}


def write(sequence, path):
    files.write(saved.to_tensors(sequence), path, saved.SEQUENCE)


@pytest.fixture
def cache():
    return make_cache("reference", ["int4", ("fp8", "int8")], **SHAPE)


@pytest.fixture
def path(cache, tmp_path):
    cache.save(add(cache, *qkv(cache, 300)[1:]), tmp_path / "sequence.safetensors")
    return tmp_path / "sequence.safetensors"


@pytest.mark.parametrize("length", [0, 5, 64, 330])
def test_a_moved_sequence_goes_on_like_the_original(cache, length, tmp_path):
    _, k, v = qkv(cache, 400)
    original = add(cache, k[:length], v[:length])
    cache.save(original, tmp_path / "x")
    used, fork = cache.memory().used_bytes, cache.fork(original)
    offloaded = cache.offload(fork)
    assert (cache.sequences, cache.memory().used_bytes) == ([original], used)
    seqs = [original, cache.load(str(tmp_path / "x")), cache.restore(offloaded)]
    for change in (
        lambda seq: None,
        lambda seq: cache.truncate(seq, max(0, length - 32)),
        lambda seq: store(cache, seq, k[:99], v[:99]),
    ):
        for seq in seqs:
            change(seq)
        assert all(same(contents(cache, seq), contents(cache, original)) for seq in seqs)


def test_a_restored_fork_shares_only_the_pages_that_are_the_same():
    cache = make_cache("reference", layers=2, heads=1, dim=32)
    parent = add(cache, *qkv(cache, 200)[1:])
    child = cache.fork(parent)
    for seq in parent, child:
        store(cache, seq, *qkv(cache, 100)[1:])
    stranger = add(cache, *qkv(cache, 300)[1:])
    before, used, others = contents(cache, child), cache.memory().used_bytes, contents(cache, stranger)
    parked = cache.offload(child)
    child = cache.restore(parked, prefix=parent)
    assert cache.memory().used_bytes == used
    assert same(contents(cache, child), before)
    assert same(contents(cache, cache.restore(parked, prefix=stranger)), before)
    assert same(contents(cache, stranger), others)


def test_a_file_holds_nothing_but_its_sequence(tmp_path):
    for fill in 0, 0xFF:
        cache = make_cache("reference", fill=fill, shuffle=fill, **SHAPE)
        torch.manual_seed(0)
        _, k, v = qkv(cache, 100)
        seq = add(cache, k[:70], v[:70])
        store(cache, seq, k[70:] * fill, v[70:] * fill)
        cache.truncate(seq, 70)
        cache.save(seq, tmp_path / str(fill))
    assert (tmp_path / "0").read_bytes() == (tmp_path / "255").read_bytes()


def known_tokens(cache):
    return (torch.arange(2 * 230 * 32) ** 2 % 1009 / 128 - 4).view(2, 230, 1, 32).to(cache.device, cache.dtype)


def test_the_format_is_unchanged(cache, tmp_path):
    """If this digest must change, files that users saved need a new version and a migration."""
    k, v = known_tokens(cache)
    seq = add(cache, k[:192], v[:192])
    store(cache, seq, k[192:], v[192:], q=v[192:])  # float sums would choose the codes of a page that had queries
    cache.save(seq, tmp_path / "x")
    tensors = load_file(tmp_path / "x")
    digest = hashlib.sha256(b"".join(name.encode() + tensors[name].numpy().tobytes() for name in sorted(tensors)))
    assert digest.hexdigest()[:16] == "02f0c8a87cac34cb"
    assert same(contents(cache, cache.load(tmp_path / "x")), contents(cache, 0))


def test_a_failed_save_keeps_the_old_file(cache, path, monkeypatch):
    def fail(descriptor):
        raise OSError(28, "No space left on device")

    before = path.read_bytes()
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match=r"No space left.*sequence.safetensors"):
        cache.save(cache.add_sequence(), path)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_missing_paths(cache, tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        cache.load(tmp_path / "nowhere")
    with pytest.raises(FileNotFoundError, match="nowhere"):
        cache.save(cache.add_sequence(), tmp_path / "nowhere" / "x")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"fmt": "int4"}, "format"),
        ({"dim": 64}, "head_dim 64, got 32"),
        ({"heads": 2}, "num_kv_heads 2, got 1"),
        ({"window": None}, "window"),
        ({"dtype": torch.bfloat16}, "dtype bfloat16, got float16"),
    ],
)
def test_a_file_for_another_cache_is_refused(path, change, message):
    other = make_cache("reference", **{"fmt": ["int4", ("fp8", "int8")]} | SHAPE | change)
    with pytest.raises(ValueError, match=f"sequence.safetensors.* must be for a cache with {message}"):
        other.load(path)
    assert not other.sequences


def test_foreign_and_future_files_are_refused(cache, path):
    tensors = {name: x.clone() for name, x in load_file(path).items()}
    for metadata, message in (None, "saved by kvquant"), ({saved.SEQUENCE.key: "5"}, "version up to 4, got '5'"):
        save_file(tensors, path, metadata)
        with pytest.raises(ValueError, match=message):
            cache.load(path)


def test_a_file_that_contradicts_itself_is_refused(cache, path):
    good = saved.read(path, lambda sequence: None)
    for length, floor in (364, 4), (300, 0), (300, 5), (2**60, 2**54):
        write(saved.SavedSequence(good.layout, length, floor, good.pages, good.recent), path.with_name("bad"))
        with pytest.raises(ValueError, match="is damaged"):
            cache.load(path.with_name("bad"))


def test_loading_into_a_full_pool_changes_nothing(cache, path):
    add(cache, *qkv(cache, 1800)[1:])
    before = snapshot(cache)
    with pytest.raises(OutOfPagesError):
        cache.load(path)
    assert same(snapshot(cache), before)


def test_a_damaged_file_is_refused_or_harmless(cache, path):
    data, before, rng, refused = path.read_bytes(), snapshot(cache), random.Random(0), 0
    for trial in range(600):
        damaged = bytearray(data)
        place = rng.randrange(800 if trial % 2 else len(data))
        if trial % 5 == 0:
            del damaged[place:]
        else:
            damaged[place] = (
                rng.choice(b'0123456789",[]FIU') if trial % 5 == 1 else damaged[place] ^ 1 << rng.randrange(8)
            )
        path.unlink()
        path.write_bytes(damaged)
        try:
            seq = cache.load(path)
        except ValueError:
            refused += 1
        else:
            assert same(contents(cache, seq), contents(cache, 0))
            cache.free(seq)
    assert refused > 550
    assert same(snapshot(cache), before)


@pytest.mark.parametrize(
    ("version", "distances"),
    [
        (1, [18.482, 15.359, 3.52, 0.505]),
        (2, [18.78, 15.362, 3.52, 0.505]),
        (3, [19.704, 12.494, 3.758, 0.439]),
        (4, [19.704, 12.494, 3.758, 0.439]),
    ],
)
def test_a_file_of_each_version_opens_whole(cache, version, distances, tmp_path):
    """Each release wrote its file from `known_tokens`, and read it back at these distances. From version 2 on,
    a page was reopened.
    """
    path = Path(__file__).with_name(f"version-{version}.safetensors")
    seq = cache.load(path)
    pairs = [pair for layer in cache.layers for pair in zip(layer.read(seq), known_tokens(cache), strict=True)]
    assert [float((got - want[-len(got) :]).norm()) for got, want in pairs] == pytest.approx(distances, abs=1e-3)

    cache.save(seq, tmp_path / "again")
    old, new = load_file(path), load_file(tmp_path / "again")
    assert old.keys() == new.keys()
    for name in old.keys() - {"checksum"}:
        sampled = 16 if name.startswith("recent") and version < 3 else 0  # the queries that it lacks are zero
        assert same(torch.nn.functional.pad(old[name], (0, 0, 0, sampled)) if sampled else old[name], new[name])
    cache.truncate(seq, 200)
    checked_step(cache, {seq: 70}, *qkv(cache, 70))


def test_a_file_of_version_4_keeps_its_salt_and_its_pages_names(cache):
    seq = cache.load(Path(__file__).with_name("version-4.safetensors"))
    with pytest.raises(ValueError, match="salt must be"):
        cache.publish(seq, range(230), "another")
    with pytest.raises(ValueError, match="token_ids must start"):
        cache.publish(seq, range(1, 231))
    cache.publish(seq, range(230))
    assert cache.length(cache.add_sequence(range(230), "tenant")) == 192


def cache_of(kind, **more):
    fields = config(kind, 1, 2, 1, 64, vocab_size=99, head_dim=32, **more)
    return PagedQuantCache.from_config(fields, max_tokens=256, max_seqs=4)


def rope(**full):
    return {"sliding_attention": {"rope_theta": 1e4}, "full_attention": {"rope_theta": 1e6} | full}


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.mark.parametrize(
    ("kind", "before", "after", "field"),
    [
        ("llama", {}, {"model_type": "qwen2"}, "model_type 'qwen2', got 'llama'"),
        ("llama", {}, {"rope_theta": 5e5}, "rope_theta 500000.0, got 10000.0"),
        ("llama", {}, {"rope_scaling": YARN}, "rope .*yarn"),
        ("llama", {"rope_scaling": YARN}, {}, "rope .*got .*yarn"),
        ("llama", {"rope_scaling": YARN}, {"rope_scaling": YARN | {"beta_fast": 8.0}}, "rope .*beta_fast"),
        ("llama", {}, {"partial_rotary_factor": 0.5}, "rope .*partial_rotary_factor"),
        ("llama", {}, {"rms_norm_eps": 0.1}, "rms_norm_eps"),
        ("llama", {}, {"hidden_act": "gelu"}, "hidden_act"),
        ("gemma3_text", {"rope_parameters": rope()}, {"rope_parameters": rope(rope_theta=1e5)}, "rope"),
        ("gemma3_text", {}, {"query_pre_attn_scalar": 7}, "query_pre_attn_scalar"),
    ],
)
def test_another_models_sequence_is_refused(kind, before, after, field, tmp_path):
    first, other = cache_of(kind, **before), cache_of(after.pop("model_type", kind), **after)
    first.save(add(first, *qkv(first, 70)[1:]), tmp_path / "x")
    for bring in lambda: other.load(tmp_path / "x"), lambda: other.restore(first.export(0)):
        with pytest.raises(ValueError, match=f"must come from a model with {field}"):
            bring()
    assert cache_of(kind, **before).load(tmp_path / "x") == 0


def test_what_leaves_the_keys_alone_and_what_is_not_known_is_not_compared():
    llama, unnamed = cache_of("llama"), PagedQuantCache(1, 1, 32, max_tokens=256)
    sequence = llama.export(add(llama, *qkv(llama, 70)[1:]))
    harmless = {"use_cache": False, "eos_token_id": 7, "attention_dropout": 0.1, "max_position_embeddings": 99}
    assert cache_of("llama", rope_theta=10_000, dtype="float32", **harmless).restore(sequence) == 0
    assert cache_of("qwen2").restore(unnamed.offload(unnamed.restore(sequence))) == 0
    of_version_3 = sequence.layout | {"model": {"model_type": "llama", "hidden_size": 64, "rope_theta": 10000.0}}
    assert cache_of("llama", rope_scaling=YARN).restore(replace(sequence, layout=of_version_3)) == 0


def test_a_huge_header_is_refused_unread(cache, path, monkeypatch):
    entry = '{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
    header = ("{" + ",".join(f'"{i}":{entry}' for i in range(30_000)) + "}").encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header)
    monkeypatch.setattr(files, "safe_open", None)
    for kind in saved.SEQUENCE, saved.SEQUENCE._replace(most_header_bytes=1 << 30):
        with pytest.raises(ValueError, match=f"header of at most 1,048,576 bytes, got {len(header):,}"):
            files.read(path, kind)


def test_reopened_pages_that_do_not_fit_their_sequence_are_refused(cache, path):
    cache.truncate(seq := add(cache, *qkv(cache, 180)[1:]), 60)
    good = cache.offload(seq)
    (cut,) = good.reopened
    for cuts in (cut, cut), (cut._replace(length=124),), (cut._replace(tokens=[x.float() for x in cut.tokens]),):
        write(replace(good, reopened=cuts), path)
        with pytest.raises(ValueError, match="is damaged"):
            cache.load(path)
