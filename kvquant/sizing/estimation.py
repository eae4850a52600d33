"""A model's cache sizes, without allocating."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from kvquant.format import checks
from kvquant.format.checks import FormatSpec
from kvquant.format.layout import record_layout
from kvquant.format.sizes import CacheShape, LayerShape
from kvquant.model.rules import read_architecture

MAX_COUNT = 2**40  # tokens or sequences; it is only arithmetic


@dataclass(frozen=True)
class Estimate:
    """Bytes per GPU for a batch of equally long sequences of a 16-bit model.

    `quantized_bytes` is what `from_config(config, format, max_tokens=tokens * batch, max_seqs=batch,
    max_context=tokens)` allocates, scratch aside, and `used_bytes` what the sequences hold of that.
    Both are None if the cache can store none of the model's layers; `notes` says why.
    """

    tokens: int
    batch: int
    formula_bytes: int  # the flat formula
    dense_bytes: int  # the architecture's true need at 16 bits
    quantized_bytes: int | None
    used_bytes: int | None
    notes: tuple[str, ...]
    state_bytes: int = 0  # recurrent state, which no format changes and no other figure includes

    @property
    def saving(self) -> float | None:
        """Against `dense_bytes`, so that quantization gets no credit for the architecture."""
        return None if self.quantized_bytes is None else self.dense_bytes / self.quantized_bytes


def estimate(
    config: Any, tokens: int, batch: int = 1, format: FormatSpec | list[FormatSpec] = "int8", tp: int = 1
) -> Estimate:
    """The bytes that one GPU needs to cache `batch` sequences of `tokens` tokens. Nothing is allocated.

    Args:
        config: a model id, a folder, a config file, a GGUF file, a dict of fields or a transformers config.
        tokens: the length of each sequence.
        batch: the number of sequences.
        format: one for all layers, or a list with one for each attention layer or each that has keys of its own.
        tp: the number of tensor-parallel ranks.

    Raises:
        ValueError: the config is invalid, a number is out of range, or the heads do not split over `tp` ranks.
        NotImplementedError: the model caches in a way that is not understood.
    """
    tokens, batch = checks.whole("tokens", tokens, 1, MAX_COUNT), checks.whole("batch", batch, 1, MAX_COUNT)
    model = read_architecture(config).per_rank(tp)
    specs = model.formats_per_layer(format) if isinstance(format, list) else format  # one spec is parsed only once
    formats = checks.per_layer("format", specs, len(model.layers), checks.parse_format)
    stored = tuple(
        LayerShape(layer.kv_heads, record_layout(layer.key_dim, *pair), layer.window)
        for layer, pair in zip(model.layers, formats, strict=True)
        if layer.reads_from is None and not layer.obstacle
    )
    rest = replace(model, layers=tuple(layer for layer in model.layers if layer.obstacle))
    outcome = "those layers are counted at 16 bits" if stored else "there are only dense figures"
    notes = [
        f"The cache cannot store {why} yet, so {outcome}." for why in sorted({str(x.obstacle) for x in rest.layers})
    ]
    if model.max_context and tokens > model.max_context:
        notes.append(f"A context of {tokens:,} is beyond the {model.max_context:,} tokens that the model is made for.")
    allocated = used = None
    if stored:
        shape = CacheShape(stored, tokens * batch, batch, tokens, element_bytes=2)
        allocated = shape.storage_bytes() + batch * rest.dense_bytes(tokens)
        used = batch * (shape.sequence_bytes(tokens) + rest.dense_bytes(tokens))
    return Estimate(
        tokens,
        batch,
        batch * model.formula_bytes(tokens),
        batch * model.dense_bytes(tokens),
        allocated,
        used,
        (*notes, *model.notes),
        batch * model.state_bytes,
    )
