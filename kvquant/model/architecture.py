"""What a model must cache, layer by layer."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from kvquant.format import checks
from kvquant.format.checks import FormatSpec


class Extra(NamedTuple):
    """Vectors that a layer keeps for the whole context, besides its keys and values."""

    width: int
    stride: int  # there is one vector for this many tokens


@dataclass(frozen=True)
class Attention:
    """An attention layer. One that reads another's keys has that layer's KV heads, widths and window."""

    q_heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    window: int | None = None
    aligned: bool = False  # the window is a fixed chunk of positions, not a sliding one
    latent: int | None = None  # latent attention caches this many numbers a token, for all heads
    index: int = 0  # its number among all the model's layers
    reads_from: int | None = None  # the position in `Architecture.layers` of the layer whose keys it reads
    indexer: Extra | None = None  # the keys with which sparse attention chooses its tokens
    compressed: Extra | None = None  # keys that each stand for several tokens

    @property
    def token_elements(self) -> int:
        """The numbers that it adds to the cache for each token."""
        if self.reads_from is not None:
            return 0
        return self.latent or self.kv_heads * (self.key_dim + self.value_dim)

    def dense_bytes(self, tokens: int) -> int:
        """What it keeps for one sequence, at 16 bits."""
        elements = self.token_elements * min(tokens, self.window or tokens)
        for extra in self.indexer, self.compressed:
            if extra:
                elements += extra.width * (tokens // extra.stride)
        return 2 * elements

    def splits_over(self, tp: int) -> bool:
        """Ranks get equal shares of the query heads. KV heads are shared out equally too, or copied equally."""
        return self.q_heads % tp == 0 and (self.kv_heads % tp == 0 or tp % self.kv_heads == 0)

    @property
    def obstacle(self) -> str | None:
        """Why the cache cannot store this layer."""
        if self.latent:
            return "latent attention"
        if self.indexer:
            return "sparse attention with an indexer"
        if self.key_dim != self.value_dim:
            return f"keys of {self.key_dim} channels with values of {self.value_dim}"
        return None if checks.storable_head_dim(self.key_dim) else f"a head_dim of {self.key_dim}"


@dataclass(frozen=True)
class Architecture:
    """A model's layers, and the few other sizes that its memory depends on."""

    name: str
    num_layers: int  # with those that have no attention
    layers: tuple[Attention, ...]  # every attention layer, in order
    hidden_size: int
    intermediate_size: int
    identity: dict[str, Any] = field(default_factory=dict, compare=False)  # what tells it from others of its shape
    state_bytes: int = 0  # one sequence's state in all recurrent layers, whatever its length
    max_context: int | None = None  # the positions that the model is made for
    notes: tuple[str, ...] = field(default=(), compare=False)  # what was assumed in reading the config

    @classmethod
    def from_shape(cls, num_layers: int, kv_heads: int, head_dim: int, q_heads: int | None = None) -> Architecture:
        num_layers = checks.whole("layers", num_layers, 1, checks.MAX_LAYERS)
        q_heads = kv_heads if q_heads is None else q_heads
        if q_heads % kv_heads:
            raise ValueError(f"q-heads must be a multiple of the {kv_heads} KV heads, got {q_heads}")
        layers = tuple(Attention(q_heads, kv_heads, head_dim, head_dim, index=i) for i in range(num_layers))
        return cls(
            f"{num_layers} x {kv_heads} x {head_dim}", num_layers, layers, q_heads * head_dim, 4 * q_heads * head_dim
        )

    @property
    def owners(self) -> tuple[Attention, ...]:
        """The layers that have keys of their own."""
        return tuple(layer for layer in self.layers if layer.reads_from is None)

    def with_layers(self, **changes: Any) -> Architecture:
        return replace(self, layers=tuple(replace(layer, **changes) for layer in self.layers))

    def rank_counts(self) -> list[int]:
        """The numbers of tensor-parallel ranks that every layer's heads can be split over."""
        most = min(checks.MAX_HEADS, *(layer.q_heads for layer in self.layers))
        return [tp for tp in range(1, most + 1) if all(layer.splits_over(tp) for layer in self.layers)]

    def per_rank(self, tp: int) -> Architecture:
        """One of `tp` ranks. KV heads divide down to one each. A latent cache and an indexer's keys are copied.

        Raises:
            ValueError: `tp` is not among `rank_counts()`.
        """
        tp = checks.whole("tp", tp, 1, checks.MAX_HEADS)
        if tp == 1:
            return self
        for layer in self.layers:
            if not layer.splits_over(tp):
                raise ValueError(
                    f"tp must split {layer.q_heads} query heads and {layer.kv_heads} KV heads evenly, so it must be"
                    f" one of {', '.join(map(str, self.rank_counts()))}, got {tp}"
                )
        layers = tuple(replace(x, q_heads=x.q_heads // tp, kv_heads=max(1, x.kv_heads // tp)) for x in self.layers)
        return replace(self, layers=layers, state_bytes=-(-self.state_bytes // tp))

    def formula_bytes(self, tokens: int) -> int:
        """The flat formula, as if every layer were the commonest one, with full attention and all its heads."""
        widths = [layer.kv_heads * (layer.key_dim + layer.value_dim) for layer in self.owners]
        return 2 * self.num_layers * max(sorted(set(widths)), key=widths.count) * tokens

    def dense_bytes(self, tokens: int) -> int:
        """What one sequence really needs at 16 bits, recurrent state aside."""
        return sum(layer.dense_bytes(tokens) for layer in self.layers)

    def cache_arguments(self) -> dict[str, Any]:
        """The shape of the PagedQuantCache that serves these layers, as its keyword arguments.

        Raises:
            NotImplementedError: a layer has an `obstacle`.
        """
        for layer in self.layers:
            if layer.obstacle:
                raise NotImplementedError(f"PagedQuantCache cannot serve {self.name} yet: it has {layer.obstacle}")
        return {
            "num_layers": len(self.layers),
            "num_kv_heads": [layer.kv_heads for layer in self.layers],
            "head_dim": [layer.key_dim for layer in self.layers],
            "window": [None if layer.aligned else layer.window for layer in self.layers],
            "attention_chunk": [layer.window if layer.aligned else None for layer in self.layers],
            "reads_from": [layer.reads_from for layer in self.layers],
        }

    def formats_per_layer(self, format: FormatSpec | list[FormatSpec]) -> list[FormatSpec]:
        """One format for each of `layers`.

        Args:
            format: one for all layers, or a list. The list has an entry for each attention layer, or only for each
                that has keys of its own. A layer that reads another's keys then gets that layer's entry.

        Raises:
            ValueError: the list has neither length.
        """
        if not isinstance(format, list):
            return [format] * len(self.layers)
        if len(format) == len(self.layers):
            return list(format)
        owners = len(self.owners)
        if len(format) != owners:
            expected = f"each of {len(self.layers)} layers"
            if owners < len(self.layers):
                expected += f", or for each of the {owners} that have keys of their own"
            raise ValueError(f"format as a list must have one entry for {expected}, got {len(format)}")
        given = iter(format)
        formats: list[FormatSpec] = []
        for layer in self.layers:
            formats.append(next(given) if layer.reads_from is None else formats[layer.reads_from])
        return formats
