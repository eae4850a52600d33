"""The bytes of a model's weights, from the best source that there is."""

from __future__ import annotations

from dataclasses import dataclass, replace

from kvquant.model import gguf_files
from kvquant.model.configs import Model
from kvquant.model.fields import field
from kvquant.sizing import parameters, quantization, safetensors_files
from kvquant.sizing.quantization import PLAIN_BITS


@dataclass(frozen=True)
class Weights:
    bytes: int | None = None  # of the whole model; None if they are not counted
    parameters: int | None = None
    source: str | None = None  # in words
    notes: tuple[str, ...] = ()


def at_bits(count: int, bits: float) -> Weights:
    return Weights(int(count * bits / 8), count, f"{count:,} parameters at {bits:g} bits")


def _not_counted(reason: str, count: int | None = None) -> Weights:
    return Weights(parameters=count, notes=(f"Weights are not counted: {reason}.",))


def _from_config(model: Model, bits: float | None) -> Weights:
    found, notes = parameters.from_transformers(model.config), []
    if found is None:
        try:
            found = parameters.from_fields(model.config)
        except ValueError as error:
            return _not_counted(f"{error}, so pass --params")
        notes.append("The parameters are a rough count, as for an ordinary language model of the config's sizes.")
    elif model.language_only:
        notes.append("Only the language model's parameters are counted.")
    count = sum(parameter.elements for parameter in found)
    weights = replace(at_bits(count, bits or PLAIN_BITS), notes=tuple(notes))
    if bits is not None:
        return weights
    if not model.quantization:
        return replace(weights, source=f"{weights.source}, since the config has no quantization_config")
    try:
        size = quantization.quantized_bytes(found, model.quantization, field(model.config, "expert_dtype"))
    except NotImplementedError as error:
        return _not_counted(f"in quantization_config, {error}, so pass --weight-bits", count)
    source = f"estimated from quantization_config: {count:,} parameters at {8 * size / count:.2f} bits on average"
    return replace(weights, bytes=size, source=source)


def _from_count(model: Model | None, count: int, bits: float | None) -> Weights:
    if bits is None and model is not None and (model.quantization or isinstance(model.checkpoint, gguf_files.Tensors)):
        own = read_weights(model)
        if own.bytes is None or own.parameters is None:
            return _not_counted("the model is quantized, so pass --weight-bits with --params", count)
        bits = round(8 * own.bytes / own.parameters, 2)
    return at_bits(count, bits or PLAIN_BITS)


def _from_headers(model: Model) -> Weights:
    """From a safetensors checkpoint if there is one, and else from the config."""
    assert not isinstance(model.checkpoint, gguf_files.Tensors), "a GGUF model has no safetensors"
    try:
        sizes = safetensors_files.bytes_by_dtype(model.checkpoint) if model.checkpoint else None
    except OSError as error:
        weights = _from_config(model, None)
        return replace(weights, notes=(f"The checkpoint's headers could not be read: {error}", *weights.notes))
    if not sizes:
        return _from_config(model, None)
    wide = "The checkpoint holds 32-bit weights. If you load them at 16 bits, pass --weight-bits 16."
    notes = (wide,) if 2 * sizes["F32"] > sizes.total() else ()
    # Packed tensors hold several parameters in an element, so the headers cannot say how many there are.
    count = _from_config(model, PLAIN_BITS).parameters
    return Weights(sizes.total(), count, "the tensors' sizes in the checkpoint's safetensors headers", notes)


def read_weights(model: Model | None, count: int | None = None, bits: float | None = None) -> Weights:
    """A model's weights: its checkpoint's own size where that can be read, and else what its config implies.

    Args:
        model: None for a bare shape.
        count: the number of parameters, in place of the model's own.
        bits: the bits of every weight, in place of the model's own.

    Raises:
        ValueError: the config is beyond a limit, or its quantization_config is invalid.
    """
    if count is not None:
        return _from_count(model, count, bits)
    if model is None:
        return _not_counted("pass --params")
    if isinstance(model.checkpoint, gguf_files.Tensors):
        tensors = model.checkpoint
        if not tensors.parameters:
            return _not_counted("the file has no tensors, so pass --params and --weight-bits")
        own = Weights(tensors.bytes, tensors.parameters, "the tensors' sizes in the GGUF file")
        return own if bits is None else at_bits(tensors.parameters, bits)
    return _from_headers(model) if bits is None else _from_config(model, bits)
