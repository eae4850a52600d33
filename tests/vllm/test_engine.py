"""The real engine. The rig's mirror compares every attention output with dense attention, over a pool of NaN."""

import pytest

pytestmark = pytest.mark.vllm

# The worst row's relative error. INT8 gives about 0.006, and INT4 values 0.08.
RIGHT, WRONG = 0.015, 0.1


def assert_right(outcome, limit=RIGHT):
    for rank in outcome["ranks"]:
        assert rank["compared"] > 50
        assert rank["worst"] < limit


def assert_needed(outcome):
    assert outcome["ranks"][0]["worst"] > WRONG


def test_prefix_hits_chunks_and_preemption_need_each_safeguard(engine):
    rounds = None, "zeroing", "floors", "deferral"
    found = engine("plain", rounds, block_size=64, num_gpu_blocks_override=13)
    assert found["async"]
    assert found["intact"]["ranks"][0]["rings that lie apart under one plan"] > 0
    assert found["intact"]["cached"][1:5] == [128] * 4
    assert found["intact"]["counters"]["num_preemptions"] > 0
    assert_right(found["intact"])
    for safeguard in rounds[1:]:
        assert_needed(found[safeguard])


def test_a_draft_model_beside_sliding_windows_needs_the_devices_lengths(engine):
    drafting = {"method": "draft_model", "model": "draft", "num_speculative_tokens": 3}
    found = engine(
        "windows", (None, "device lengths"), 6, speculative_config=drafting, async_scheduling=True, block_size=64
    )
    (rank,) = found["intact"]["ranks"]
    assert rank["window"] > 0
    assert rank["wrong host lengths"] > 0
    assert rank["rollbacks into a full page"] > 0
    assert max(found["intact"]["cached"]) == 128
    assert_right(found["intact"])
    assert_needed(found["device lengths"])


def test_eagle(engine):
    found = engine(
        "plain", new_tokens=6, speculative_config={"method": "eagle", "model": "eagle", "num_speculative_tokens": 3}
    )
    assert found["intact"]["counters"]["spec_decode_num_drafts"] > 0
    assert_right(found["intact"])


@pytest.mark.parametrize("drafts", [None, {"method": "eagle", "model": "eagle", "num_speculative_tokens": 3}])
def test_vllms_own_capture_loop_and_dispatch(engine, drafts):
    found = engine(
        "plain", new_tokens=7, graphs=True, block_size=64, **{"speculative_config": drafts} if drafts else {}
    )
    assert found["intact"]["ranks"][0]["replays"] > 3
    assert_right(found["intact"])


def test_the_triton_kernels_with_ngram_drafts_read_nothing_back_and_copy_no_ring(engine):
    drafting = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_max": 2}
    found = engine("plain", new_tokens=7, triton=True, speculative_config=drafting)["intact"]
    (rank,) = found["ranks"]
    assert found["counters"]["spec_decode_num_accepted_tokens"] > 0
    assert min(rank["launches"], rank["operations"]) > 50
    assert rank["host reads"] == 0
    assert rank.get("largest allocation", 0) <= 4 * 150 * 4 * 64  # the step's queries in fp32
    assert_right(found)


def test_sinks_softcap_alibi_chunks_and_shared_keys(engine):
    found = engine("options", (None, "shared keys"), 7)
    assert {"sinks", "softcap", "alibi_slopes", "window", "chunk", "kv_source"} <= found["intact"]["ranks"][0].keys()
    assert_right(found["intact"])
    assert_needed(found["shared keys"])


def test_layers_that_run_in_another_order_than_they_were_built(engine):
    found = engine("dory", new_tokens=4, load_format="dummy")
    assert set(found["profiled"]) == {150}
    assert_right(found["intact"])


@pytest.mark.parametrize(("skipped", "exact"), [("1", [1]), ("sliding_window", [0, 2])])
def test_skipped_layers_are_exact(engine, skipped, exact):
    found = engine("windows", new_tokens=7, kv_cache_dtype_skip_layers=[skipped])["intact"]
    assert [i for i in range(3) if f"model.layers.{i}.self_attn.attn as exact" in found["ranks"][0]] == exact
    assert_right(found)


def test_a_checkpoint_with_scales_for_each_kv_head(engine):
    scales = {"num_bits": 8, "type": "float", "strategy": "attn_head", "symmetric": True, "dynamic": False}
    scheme = {"quant_method": "compressed-tensors", "format": "dense", "config_groups": {}, "kv_cache_scheme": scales}
    found = engine("plain", new_tokens=4, kv_cache_dtype="bfloat16", hf_overrides={"quantization_config": scheme})
    assert_right(found["intact"])


def test_gemma_4(engine):
    found = engine("gemma4", new_tokens=7, kv_cache_memory_bytes=1 << 27, attention_backend="KVQUANT_FP8")["intact"]
    assert found["ranks"][0]["kv_source"] > 0
    assert_right(found, 0.06)


def test_a_hybrid_with_linear_attention_has_several_pages_in_a_block(engine):
    found = engine("qwen3_5", enable_prefix_caching=True)["intact"]
    assert found["ranks"][0]["pages in a block"] > 1
    assert_right(found)


def test_two_ranks_of_each_kind_of_parallelism(engine):
    options = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "block_size": 64}
    found = engine("plain", new_tokens=7, attention_backend="KVQUANT_K8V4", **options)["intact"]
    assert len(found["ranks"]) == 4
    assert max(found["cached"]) == 128
    assert_right(found, 0.15)


@pytest.mark.parametrize(("name", "least"), [("KVQUANT_INT4", 3.4), ("KVQUANT_INT8", 1.8)])
def test_the_capacity_that_vllm_logs(engine, name, least):
    """A bf16 cache holds 32 layers x 2 heads x 128 x 4 bytes a token."""
    found = engine("deep", (), attention_backend=name, max_model_len=32768, kv_cache_memory_bytes=1 << 30)
    assert f"{found['capacity']:,} tokens" in found["log"]
    assert found["capacity"] >= least * (1 << 30) / (32 * 2 * 128 * 4)
