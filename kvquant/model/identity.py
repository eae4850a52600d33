"""What tells one model's keys from another's: its config and its weights. Saved sequences are compared on these."""

from __future__ import annotations

import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

# Every other field counts. Layer types are left to the layout, since releases of transformers rename them.
IRRELEVANT = re.compile(
    r"^_|^(architectures|auto_map|use_cache|return_dict|id2label|label2id|problem_type|task_specific_params)\b"
    r"|^(tie_word_embeddings|max_position_embeddings|chunk_size_feed_forward|pretraining_tp|num_logits_to_keep)$"
    r"|^(quantization|compression)_config|^(summary|classifier|init|initializer)_|^output_(attentions|hidden|router)"
    r"|dtype$|_version$|token_ids?$|dropout|pdrop|layerdrop|jitter|loss|^final_logit|layer_types|block_type"
)
ROPE = "rope_parameters", "rope_scaling", "rope_theta", "partial_rotary_factor"
NEUTRAL = {"rope_type": "default", "partial_rotary_factor": 1}
LONGEST_VALUE = 200  # characters. A longer one is kept as a checksum
SAMPLED_NUMBERS = 16  # of each weight


def _flat(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _short(value: Any) -> Any:
    """As it comes back from JSON."""
    text = json.dumps(json.loads(json.dumps(value, default=str), parse_int=float), sort_keys=True)
    return json.loads(json.dumps(value, default=str)) if len(text) <= LONGEST_VALUE else f"#{zlib.crc32(text.encode())}"


def _rope(stated: dict[str, Any]) -> dict[str, Any]:
    """It is compared whole, because a field that only one side states changes the keys too."""
    given = stated.get("rope_parameters") or stated.get("rope_scaling")
    rope = {name: stated.get(name) for name in ROPE[2:]} | (given if isinstance(given, dict) else {})
    found = {}
    for name, value in _flat(rope):
        name = re.sub(r"\btype$", "rope_type", name)
        if value is not None and value != NEUTRAL.get(name.rpartition(".")[2]):
            found[name] = _short(value)
    if any(value in ("dynamic", "yarn", "longrope") for value in found.values()):
        found["max_position_embeddings"] = stated.get("max_position_embeddings")
    return found


def of_config(config: Any) -> dict[str, Any]:
    """A fine-tuned model has its base's."""
    stated = config.to_dict()
    rope, others = _rope(stated), _flat({name: value for name, value in stated.items() if name not in ROPE})
    found = {name: _short(value) for name, value in others if not IRRELEVANT.search(name)}
    found |= {"rope_theta": rope["rope_theta"]} if "rope_theta" in rope else {}
    return {"model_type": found.pop("model_type", None)} | found | {"rope": rope}


def check_config(theirs: dict[str, Any], ours: dict[str, Any], name: str) -> None:
    """Only what both state is compared, since releases add fields and older files have few."""
    for key, value in ours.items():
        if theirs.get(key, value) != value:
            raise ValueError(f"{name} must come from a model with {key} {value!r}, got {theirs[key]!r}")


def _checksum(model: Any, name: str, weight: Any) -> int | None:
    """None if the weight cannot be read."""
    if weight.is_meta:  # accelerate keeps an offloaded weight with its module's hook
        path, _, own = name.rpartition(".")
        offloaded = getattr(getattr(model.get_submodule(path), "_hf_hook", None), "weights_map", None)
        if offloaded is None:
            return None
        weight = offloaded[own]
    while hasattr(weight, "__tensor_flatten__"):  # it is packed or sharded
        weight = getattr(weight, weight.__tensor_flatten__()[0][0])
    sample = weight.detach().reshape(-1)[:: max(1, weight.numel() // SAMPLED_NUMBERS)]
    return zlib.crc32(sample.float().cpu().numpy().tobytes())


def of_weights(model: Any) -> dict[str, Any]:
    """A checksum of a few numbers of each weight, and which are the decoder's. PEFT's adapters count while active."""
    weights: dict[str, int | None] = {}
    idle, prefix, decoder = [], "", model.get_decoder()
    for path, module in model.named_modules():
        prefix = f"{path}." if module is decoder and path else prefix
        for part in getattr(module, "adapter_layer_names", ()):
            active = set() if module.disable_adapters else {*module.active_adapters} - {*module.merged_adapters}
            idle += [f"{path}.{part}.{adapter}." for adapter in getattr(module, part) if adapter not in active]
            if scaling := [x for adapter, x in getattr(module, "scaling", {}).items() if adapter in active]:
                weights[f"{path}.scaling"] = zlib.crc32(repr(scaling).encode())
    for name, weight in model.state_dict(keep_vars=True).items():
        if hasattr(weight, "is_meta") and not f"{name}.".startswith(tuple(idle)):
            weights[name] = _checksum(model, name, weight)
    return {"weights": weights, "decoder": prefix}


def _of_decoder(model: dict[str, Any]) -> dict[str, tuple[Any, ...]]:
    """Names differ with wrappers and releases, so a weight is known by the layer's number and its checksum."""
    prefix = model["decoder"]
    own = ((name, checksum) for name, checksum in model["weights"].items() if name.startswith(prefix))
    return {name: (checksum, *re.findall(r"\.(\d+)\.", name[len(prefix) :])) for name, checksum in own}


def check_weights(theirs: dict[str, Any], ours: dict[str, Any], name: str) -> None:
    """A file that does not say which are the decoder's is compared on the names that both sides could read."""
    expected = f"{name} must come from a model with these weights"
    for key, checksum in ours["weights"].items():
        if checksum is not None and theirs["weights"].get(key) not in (None, checksum):
            raise ValueError(f"{expected}, got one whose {key} differs")
    if "decoder" in theirs:
        both = _of_decoder(theirs), _of_decoder(ours)
        counts = [Counter(side.values()) for side in both]
        for key, mark in *both[1].items(), *both[0].items():
            if mark[0] is None or counts[0][mark] != counts[1][mark]:
                raise ValueError(
                    f"{expected}, got one whose {key} {'could not be read' if mark[0] is None else 'differs'}"
                )
