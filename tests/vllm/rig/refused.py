"""python refused.py FOLDER: prints why each of these engines does not start, as JSON."""

import json
import sys
from pathlib import Path
from unittest import mock

import models
import torch
from engine import DEFAULTS
from vllm import LLM
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.v1.attention.selector import AttentionSelectorConfig

from kvquant.vllm import refusals
from kvquant.vllm.attention import Attention
from kvquant.vllm.backends import KVQUANT_INT4
from kvquant.vllm.metadata import MetadataBuilder

CASES = {
    "dtype": {"kv_cache_dtype": "fp8"},
    "blocks": {"block_size": 16},
    "hits": {"prefix_match_unit": 16},
    "head_dim": {"hf_overrides": {"head_dim": 24}},
    "encoder": {"hf_overrides": {"is_causal": False}},
    "drafts": {"speculative_config": {"method": "ngram", "num_speculative_tokens": 40, "prompt_lookup_max": 2}},
    "loader": {"load_format": "safetensors"},  # made to skip our hook, as Tensorizer does
    "one kind": {"disable_hybrid_kv_cache_manager": True},
}

if __name__ == "__main__":
    path, found = models.save("plain", Path(sys.argv[1])), {}
    CASES["twice"] = {"model": models.save_looped("iquest", Path(sys.argv[1])), "load_format": "dummy"}
    for name, arguments in CASES.items():
        hook = Attention.process_weights_after_loading if name != "loader" else lambda *args: None
        try:
            with mock.patch.object(Attention, "process_weights_after_loading", hook):
                LLM(**{"model": path} | DEFAULTS | arguments)
        except ValueError as error:
            found[name] = str(error)
        cleanup_dist_env_and_memory()
    with mock.patch.object(refusals, "CALL_TWICE", set()):
        llm = LLM(**DEFAULTS | CASES["twice"])
    try:
        llm.collective_rpc("profile_memory")
    except ValueError as error:
        found["twice, unknown"] = str(error)
    layer = AttentionSelectorConfig(64, torch.bfloat16, "auto", None)._asdict() | {"device_capability": None}
    features = [name for name in layer if name.startswith("use_")]
    found["features"] = {name: KVQUANT_INT4.validate_configuration(**layer | {name: True}) for name in features}
    found["served"] = found["features"].pop("use_per_head_quant_scales")
    found["unknown"] = KVQUANT_INT4.validate_configuration(**layer, use_news=True, use_other_news=False)
    found["graphs"] = MetadataBuilder.get_cudagraph_support(None, None).name
    print("FOUND", json.dumps(found), flush=True)
