"""python engine.py JSON: starts vLLM on a tiny model, runs rounds of requests, and prints what the mirror found."""

import json
import random
import sys
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import models
from vllm import LLM, SamplingParams

DEFAULTS = {
    "attention_backend": "KVQUANT_INT8",
    "enforce_eager": True,
    "kv_cache_memory_bytes": 1 << 25,
    "max_model_len": 384,
    "max_num_seqs": 4,
    "max_logprobs": 0,
    "max_num_batched_tokens": 150,
    "skip_tokenizer_init": True,
    "disable_log_stats": False,
    "kernel_config": {"enable_jit_warmup": False},
    "worker_extension_cls": "mirror.Mirror",
}


def without(safeguard, llm):
    """Only for an engine in this process."""
    from kvquant.kernels import operations
    from kvquant.ops.group import LayerGroup
    from kvquant.vllm import blocks, metadata

    if safeguard == "deferral":
        return mock.patch.object(blocks._WrittenAfterReads, "defers_hit", return_value=False)
    if safeguard == "floors":
        begin = LayerGroup.begin_on_device
        return mock.patch.object(
            LayerGroup, "begin_on_device", lambda self, batch, known: begin(self, batch._replace(marks=None), known)
        )
    if safeguard == "zeroing":
        return mock.patch.object(blocks.RingManager, "take_new_block_ids", return_value=[])
    if safeguard == "device lengths":
        build = metadata.MetadataBuilder.build_for_cudagraph_capture

        def from_host(self, common):
            return build(self, common)._replace(ends=common.seq_lens_cpu_upper_bound)

        return mock.patch.object(metadata.MetadataBuilder, "build_for_cudagraph_capture", from_host)
    if safeguard == "shared keys":
        attend = operations.attend

        def write_at_once(backend, inputs, storage, schedule, options, request):
            return attend(backend, inputs, storage, schedule, options, request._replace(writes=True))

        return mock.patch.object(operations, "attend", write_at_once)
    assert safeguard is None
    return nullcontext()


def one_round(llm, seed, new_tokens):
    """Five prompts share two pages. One adds a single token, so that its first step looks like decoding."""
    rng = random.Random(seed)

    def tokens(count):
        return [rng.randrange(2, 16) for _ in range(count)]

    prefix = tokens(128)
    prompts = [prefix + tokens(count) for count in (3, 1, 58, 60, 120)] + [tokens(59), tokens(315)]
    params = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    counters = {metric.name.removeprefix("vllm:"): getattr(metric, "value", None) for metric in llm.get_metrics()}
    return {
        "ranks": llm.collective_rpc("findings"),
        "cached": [output.num_cached_tokens for output in outputs],
        "tokens": [output.outputs[0].token_ids for output in outputs],
        "counters": counters,
    }


def main(folder, model, arguments, rounds=(None,), new_tokens=10, triton=False, graphs=False):
    path = (models.save_looped if model == "dory" else models.save)(model, Path(folder))
    if model == "windows":
        models.give_two_layers_a_window()
    if model == "options":
        models.give_each_layer_an_option()
    if model == "qwen3_5":
        models.skip_linear_attention()
    drafting = arguments.get("speculative_config", {})
    if "model" in drafting:
        drafting["model"] = models.save(drafting["model"], Path(folder))
    if triton:
        import mirror

        mirror.Mirror().use_triton()
    if graphs:
        import capture

        capture.install()
    llm = LLM(path, **DEFAULTS | arguments)
    if model == "dory":
        llm.apply_model(models.fill_weights)
    config = llm.llm_engine.vllm_config
    found = {"async": config.scheduler_config.async_scheduling, "capacity": config.cache_config.kv_cache_size_tokens}
    if model == "dory":
        (found["profiled"],) = llm.collective_rpc("profile_memory")
    if graphs:
        capture.run_dummy_batches(llm)
    llm.collective_rpc("findings")
    for seed, safeguard in enumerate(rounds):
        with without(safeguard, llm):
            found[safeguard or "intact"] = one_round(llm, seed, new_tokens)
    print("FOUND", json.dumps(found), flush=True)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
