"""A model's parameters, from its config alone."""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from kvquant.model import fields
from kvquant.model.architecture import Attention
from kvquant.model.config_files import require_transformers
from kvquant.model.fields import PlainConfig, field, first, optional, size
from kvquant.model.rules import NOTHING, layers_of, read_architecture, recurrent_shape

MAX_MODULES = 50_000
EXPERTS = "n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts", "moe.num_experts"
EXPERT_INPUT = "routed_expert_hidden_size", "moe_latent_size"  # where experts work in a narrower space
# Fields of the models whose MLP has a gate, and so three matrices: they came with SwiGLU and RMSNorm.
SIGNS_OF_A_GATE = "rms_norm_eps", "rmsnorm", "norm_eps", "moe_intermediate_size"


class Parameter(NamedTuple):
    module: str  # its dotted name
    elements: int
    is_matrix: bool = True  # of a linear layer or of experts, which is what weight quantization packs


def _build(kind: Any, config: Any) -> Any:
    """The model without storage, or None if it cannot be built."""
    import torch

    modules = 0

    def count_module(*_: Any) -> None:
        nonlocal modules
        modules += 1
        if modules > MAX_MODULES:
            raise OverflowError

    try:
        with torch.device("meta"), torch.nn.modules.module.register_module_module_registration_hook(count_module):
            return kind._from_config(copy.deepcopy(config))
    except Exception:  # a partial config or a missing optional package; the caller says how it counted instead
        if modules > MAX_MODULES:
            raise ValueError(f"the config may describe {MAX_MODULES:,} modules, got more: pass --params") from None
        return None


def from_transformers(config: Any) -> list[Parameter] | None:
    """Those of transformers' model for the config. None if it has none, or one that ignores the experts' sizes."""
    if isinstance(config, PlainConfig):
        return None
    transformers = require_transformers()
    mappings = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    kind = next((mapping[type(config)] for mapping in mappings if type(config) in mapping), None)
    model = kind and _build(kind, config)
    if model is None:
        return None
    parameters = []
    expert_sizes: set[int] = set()
    for name, tensor in model.named_parameters():
        owner, _, leaf = name.rpartition(".")
        classes = {x.__name__ for x in type(model.get_submodule(owner)).__mro__}
        of_experts = "experts" in owner.split(".")
        is_matrix = tensor.ndim > 1 and "bias" not in leaf and (of_experts or bool(classes & {"Linear", "Conv1D"}))
        parameters.append(Parameter(name.removesuffix(".weight"), tensor.numel(), is_matrix))
        expert_sizes.update(tensor.shape if of_experts else ())
    narrow = first(config.get_text_config(decoder=True), *EXPERT_INPUT)
    return None if narrow and narrow not in expert_sizes else parameters


def _attention(config: Any, layer: Attention, hidden: int) -> int:
    queries, outputs = layer.q_heads * layer.key_dim, layer.q_heads * layer.value_dim
    rank = optional(config, "q_lora_rank")
    count = rank * (hidden + queries) if rank else hidden * queries
    count += hidden * (layer.token_elements + outputs)
    return count + optional(config, "kv_lora_rank") * (queries + outputs)


def _has_experts(config: Any, index: int) -> bool:
    if not first(config, *EXPERTS) or index < optional(config, "first_k_dense_replace"):
        return False
    if types := fields.listed(config, "mlp_layer_types"):
        return types[index : index + 1] != ["dense"]
    every = field(config, "moe_layer_freq")
    if isinstance(every, list):
        return any(every[index : index + 1])
    return (index + 1) % (optional(config, "moe_layer_freq", "interleave_moe_layer_step") or 1) == 0


def _mlp(config: Any, index: int, hidden: int) -> Iterator[Parameter]:
    activation = str(first(config, "mlp_hidden_act", "hidden_act"))
    gated = activation in ("silu", "swiglu") or ("relu" not in activation and first(config, *SIGNS_OF_A_GATE))
    matrices, name = 3 if gated else 2, f"model.layers.{index}.mlp"
    if not _has_experts(config, index):
        names = "dense_intermediate_size", *fields.INTERMEDIATE
        width = size(config, *names, low=0, default=None if gated else 4 * hidden)
        yield Parameter(f"{name}.up_proj", matrices * hidden * width)
        return
    experts, width = size(config, *EXPERTS), size(config, "moe_intermediate_size", *fields.INTERMEDIATE)
    shared = optional(config, "n_shared_experts", "num_shared_experts") * width
    narrow = optional(config, *EXPERT_INPUT)
    yield Parameter(f"{name}.experts.up_proj", math.prod((experts, matrices, narrow or hidden, width)))
    yield Parameter(f"{name}.shared_experts.up_proj", hidden * (matrices * shared + 2 * narrow))
    yield Parameter(f"{name}.gate", experts * hidden, is_matrix=False)


def from_fields(config: Any) -> list[Parameter]:
    """The large matrices of an ordinary decoder of the config's sizes, without any vision or audio part.

    Raises:
        ValueError: the config lacks one of the sizes.
    """
    attention = {layer.index: layer for layer in read_architecture(config).layers}
    per_layer, kinds = layers_of(config.get_text_config(decoder=True))
    hidden = size(per_layer[0], *fields.HIDDEN)
    embedding = size(per_layer[0], *fields.VOCABULARY) * hidden
    parameters = [Parameter("model.embed_tokens", embedding, is_matrix=False)]
    if not first(per_layer[0], "tie_word_embeddings", "tied_embeddings"):
        parameters.append(Parameter("lm_head", embedding))
    # Where some layers are only an MLP, the others have none. A pruned layer is not such a layer.
    mlps_apart = NOTHING in kinds and not first(config, "block_configs")
    for index, (layer, kind) in enumerate(zip(per_layer, kinds, strict=True)):
        count = _attention(layer, attention[index], hidden) if index in attention else 0
        if kind.recurrent and (shape := recurrent_shape(layer, beside_attention=index in attention)):
            count += hidden * (shape.conv_channels + 2 * shape.width)
        parameters.append(Parameter(f"model.layers.{index}.self_attn.o_proj", count))
        if kind == NOTHING or not mlps_apart:
            parameters.extend(_mlp(layer, index, hidden))
    return parameters
