"""The state that transformers keeps in a recurrent or unquantized layer, as the named tensors of docs/format.md."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

# Our name for each attribute of transformers' layers. One holds a tensor, or a dict of them.
FIELDS = {
    "keys": "keys",
    "values": "values",
    "conv_states": "conv",
    "recurrent_states": "recurrent",
    "indexer_keys": "index_keys",
    "idx_keys": "index_keys",
    "compressed_states": "compressed",
    "compression_tails": "tail",
    "compressed_kv": "entries",
    "buffer_kv": "open_entry",
    "buffer_gate": "open_gate",
    "overlap_kv": "last_entry",
    "overlap_gate": "last_gate",
}


def export(layer: Any) -> dict[str, Tensor]:
    """By "field" or "field.part"."""
    found = {}
    for attribute, value in vars(layer).items():
        for part, x in value.items() if isinstance(value, dict) else [(None, value)]:
            if not isinstance(x, Tensor) or not x.dim():
                continue
            if attribute not in FIELDS:
                raise NotImplementedError(f"kvquant cannot save the {attribute} of a {type(layer).__name__}")
            if attribute == "conv_states":  # a layer that records its past has more or fewer than the kernel's tokens
                x = torch.nn.functional.pad(x, (layer.conv_kernel_size[part] - x.shape[-1], 0))
            name = FIELDS[attribute] if part is None else f"{FIELDS[attribute]}.{part}"
            found[name] = x.detach().to("cpu", copy=True).contiguous()
    return found


def restore(layer: Any, fields: dict[str, Tensor], positions: int) -> None:
    """Into a new layer, through its own methods where it has them."""
    attributes = {field: attribute for attribute, field in FIELDS.items() if attribute in vars(layer)}
    if "keys" in fields:
        layer.update(fields.pop("keys"), fields.pop("values"))
    for name, x in fields.items():
        field, _, part = name.partition(".")
        if field == "conv":
            layer.update_conv_state(x, state_idx=int(part))
        elif field == "recurrent":
            layer.update_recurrent_state(x, state_idx=int(part))
        elif field not in attributes:
            raise NotImplementedError(f"this release of transformers keeps no {field}: use the one that saved the file")
        elif attributes[field] == "indexer_keys":
            layer.update_indexer(x)
        elif part:
            getattr(layer, attributes[field])[part] = x
        else:
            setattr(layer, attributes[field], x)
        if field == "entries":
            layer.entry_count[part] = x.shape[1]
    if hasattr(layer, "cumulative_length"):
        layer.cumulative_length = positions


def from_version_1(value: Any, tensors: dict[str, Tensor], device: torch.device) -> Any:
    """Such a file has a layer's attributes themselves, as JSON that names its tensors."""
    if isinstance(value, list):
        return [from_version_1(x, tensors, device) for x in value]
    if not isinstance(value, dict):
        return value
    if "items" in value:
        return {name: from_version_1(x, tensors, device) for name, x in value["items"]}
    if "only" in value:
        return device if value["only"] == "device" else tensors[value["tensor"]].dtype
    return tensors[value["tensor"]].to("cpu" if value["on_host"] else device, copy=True)
