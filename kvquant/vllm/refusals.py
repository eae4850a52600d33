"""What the back end cannot serve. Each is refused at start-up, by name and with what to do."""

from __future__ import annotations

from typing import Any

from vllm.model_executor.layers.attention import Attention, ChunkedLocalAttention

from kvquant.format.layout import PAGE, ROLLBACK
from kvquant.kernels.triton.devices import LEAST_ARCH
from kvquant.model.architecture import Attention as Description
from kvquant.ops.inputs import DTYPES

OTHER = "use another attention back end"
DRAFTERS = "ngram", "ngram_gpu", "suffix", "draft_model", "eagle", "eagle3", "mtp"
CALL_TWICE = {"IQuestLoopCoderForCausalLM"}  # those that are known to. vLLM's profiling pass shows any other
TWICE = f"a model that calls an attention layer twice in a pass: {OTHER}"
DRAFTER_LEAD = 2  # a draft model runs this many tokens further than the drafts that may be rejected

# The fields of vLLM's AttentionSelectorConfig that must be false.
_FEATURES = {
    "use_mla": f"latent attention (MLA): {OTHER}",
    "use_sparse": f"sparse attention: {OTHER}",
    "use_hisparse": f"HiSparse: {OTHER}",
    "use_rswa": f"reference sliding windows: {OTHER}",
    "use_non_causal": f"attention that is not causal: {OTHER}",
    "use_mm_prefix": f"image tokens that see each other both ways: pass --language-model-only, or {OTHER}",
    "use_batch_invariant": "batch invariance: unset VLLM_BATCH_INVARIANT",
    "use_kv_connector": "KV connectors, offloading included: drop --kv-transfer-config and --kv-offloading-size",
    "use_pcp": "prefill context parallelism: use tensor or pipeline parallelism",
    "use_dcp": "decode context parallelism: use tensor or pipeline parallelism",
    "use_adaptive_verification": "adaptive verification of drafts: turn enable_adaptive_verification off",
}
# Its other fields, and the card. A checkpoint's own scales for its keys are served, by not using them.
_KNOWN = {"head_size", "dtype", "kv_cache_dtype", "block_size", "attn_type", "has_sink", "has_sliding_window"}
_KNOWN |= {"use_per_head_quant_scales", "device_capability"}


def _said(reasons: list[str | None]) -> list[str]:
    return [f"kvquant cannot serve {reason}" for reason in reasons if reason]


def _of_shape(key_dim: int, value_dim: int) -> str | None:
    obstacle = Description(1, 1, key_dim, value_dim).obstacle
    return obstacle and f"{obstacle}: {OTHER}"


def of_layer(layer: dict[str, Any]) -> list[str]:
    """`layer` is what vLLM knows when it chooses a layer's back end."""
    reasons: list[str | None] = [
        _FEATURES.get(field, f"{field}, which it does not know: {OTHER}")
        for field, value in layer.items()
        if field not in _KNOWN and value
    ]
    if not layer["use_mla"]:
        reasons.append(_of_shape(layer["head_size"], layer["head_size"]))
    if layer["attn_type"] != "decoder":
        reasons.append(f"{layer['attn_type']} attention: {OTHER}")
    if layer["dtype"] not in DTYPES:
        reasons.append(f"a model in {layer['dtype']}: pass --dtype bfloat16")
    if layer["kv_cache_dtype"] not in (None, "auto", "bfloat16", "float16"):
        reasons.append(
            f"a KV cache dtype of {layer['kv_cache_dtype']}, as its own name gives the format: pass --kv-cache-dtype"
            " bfloat16"
        )
    if (layer["block_size"] or PAGE) % PAGE:
        reasons.append(f"blocks of {layer['block_size']} tokens: drop --block-size, or pass a multiple of {PAGE}")
    card = layer["device_capability"]
    if card is not None and card.to_int() < LEAST_ARCH:
        reasons.append(f"compute capability {card.as_version_str()}, which is below 8.0: {OTHER}")
    return _said(reasons)


def _of_drafting(config: Any) -> str | None:
    if (drafting := config.speculative_config) is None:
        return None
    if drafting.method not in DRAFTERS or drafting.parallel_drafting or drafting.use_multi_module_mtp():
        return f"this form of {drafting.method} speculation: use one of {', '.join(DRAFTERS)}, drafting token by token"
    # A streaming request that stops drops all but one token of each step in flight, and the ring must bear that.
    in_flight = config.max_concurrent_batches
    most = (ROLLBACK - DRAFTER_LEAD + 1) // in_flight - 1
    if drafting.num_speculative_tokens > most:
        fewer = (
            ", or have fewer in flight, with --no-async-scheduling or fewer pipeline stages" if in_flight > 1 else ""
        )
        return (
            f"{drafting.num_speculative_tokens} draft tokens with {in_flight} steps in flight: lower"
            f" num_speculative_tokens to {max(most, 0)}{fewer}"
        )
    return None


def check(config: Any, layer: Any, options: dict[str, Any]) -> None:
    """Once the model is built. `options` are those of the layer that the kernels do not know."""
    reasons = [_of_drafting(config), _of_shape(layer.head_size, layer.head_size_v)]
    reasons += [f"attention with {name}: {OTHER}" for name, value in options.items() if value is not None]
    if type(layer) not in (Attention, ChunkedLocalAttention):
        reasons.append(f"layers of the class {type(layer).__name__}: {OTHER}")
    if CALL_TWICE & {*config.model_config.architectures}:
        reasons.append(TWICE)
    if layer.is_draft_layer and layer.kv_sharing_target_layer_name:
        reasons.append("a drafter that reads the main model's keys: use another drafter")
    if config.parallel_config.use_ubatching:
        reasons.append("dual-batch overlap: drop --enable-dbo")
    if config.cache_config.kv_sharing_fast_prefill:
        reasons.append("fast prefill of shared keys: drop --kv-sharing-fast-prefill")
    if (config.cache_config.prefix_match_unit or PAGE) % PAGE:
        reasons.append(f"prefix hits inside a page: drop --prefix-match-unit, or pass a multiple of {PAGE}")
    if config.scheduler_config.disable_hybrid_kv_cache_manager:
        reasons.append("a single kind of block, as its rings are a second: drop --disable-hybrid-kv-cache-manager")
    if found := _said(reasons):
        raise ValueError("; ".join(found))


def check_others(config: Any, ours: type) -> None:
    """A model may give some layers a back end of its own, which would leave them unquantized in silence."""
    if config.attention_config.backend_per_kind:
        return
    for name, layer in config.compilation_config.static_forward_context.items():
        other = isinstance(layer, Attention) and layer.attn_type == "decoder" and not isinstance(layer.impl, ours)
        if other and not layer.is_draft_layer:
            raise ValueError(f"kvquant cannot serve {name}, which chooses {layer.attn_backend.get_name()}: {OTHER}")


def check_hooked(config: Any, layer_names: list[str]) -> None:
    """Our layers are set up by a hook that vLLM's loaders call, all but some."""
    layers = (config.compilation_config.static_forward_context.get(name) for name in layer_names)
    if any(getattr(getattr(layer, "impl", None), "awaits_hook", False) for layer in layers):
        raise ValueError(
            f"kvquant cannot serve this model with --load-format {config.load_config.load_format}, which never calls"
            " its layers' process_weights_after_loading: use another load format"
        )
