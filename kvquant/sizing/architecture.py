"""What a model must cache, layer by layer."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

from kvquant.format import checks


@dataclass(frozen=True)
class Attention:
    """A layer that caches keys and values of its own."""

    q_heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    window: int | None = None
    chunked: bool = False  # the window is a fixed chunk of positions, not a sliding one
    latent: int | None = None  # latent attention caches this many numbers a token, for all heads

    @property
    def token_elements(self) -> int:
        return self.latent or self.kv_heads * (self.key_dim + self.value_dim)

    @property
    def obstacle(self) -> str | None:
        """Why the cache cannot store this layer."""
        if self.latent:
            return "latent attention"
        if self.key_dim != self.value_dim:
            return f"keys of {self.key_dim} channels with values of {self.value_dim}"
        return None if checks.storable_head_dim(self.key_dim) else f"a head_dim of {self.key_dim}"


@dataclass(frozen=True)
class Architecture:
    name: str
    num_layers: int  # with those that have no attention, or use another layer's keys
    layers: tuple[Attention, ...]
    hidden_size: int
    intermediate_size: int
    identity: dict[str, Any] = field(default_factory=dict, compare=False)  # what tells it from others of its shape

    @classmethod
    def from_shape(cls, num_layers: int, kv_heads: int, head_dim: int, q_heads: int | None = None) -> Architecture:
        num_layers = checks.whole("layers", num_layers, 1, checks.MAX_LAYERS)
        q_heads = kv_heads if q_heads is None else q_heads
        if q_heads % kv_heads:
            raise ValueError(f"q-heads must be a multiple of the {kv_heads} KV heads, got {q_heads}")
        layers = (Attention(q_heads, kv_heads, head_dim, head_dim),) * num_layers
        return cls(
            f"{num_layers} x {kv_heads} x {head_dim}", num_layers, layers, q_heads * head_dim, 4 * q_heads * head_dim
        )

    def with_layers(self, **changes: Any) -> Architecture:
        return replace(self, layers=tuple(replace(layer, **changes) for layer in self.layers))

    def per_rank(self, tp: int) -> Architecture:
        """The fullest of `tp` ranks. KV heads divide down to one each, and a latent cache is replicated."""
        tp = checks.whole("tp", tp, 1, checks.MAX_HEADS)
        layers = (replace(x, q_heads=-(-x.q_heads // tp), kv_heads=-(-x.kv_heads // tp)) for x in self.layers)
        return replace(self, layers=tuple(layers)) if tp > 1 else self

    def formula_bytes(self, tokens: int) -> int:
        """The flat formula, as if every layer were the commonest one, with full attention and all its heads."""
        widths = [layer.kv_heads * (layer.key_dim + layer.value_dim) for layer in self.layers]
        return 2 * self.num_layers * max(sorted(set(widths)), key=widths.count) * tokens

    def dense_bytes(self, tokens: int) -> int:
        """What one sequence really needs at 16 bits."""
        return sum(2 * layer.token_elements * min(tokens, layer.window or tokens) for layer in self.layers)

    def cache_arguments(self) -> dict[str, Any]:
        """The shape of the PagedQuantCache that serves these layers."""
        for layer in self.layers:
            if obstacle := "chunked attention" if layer.chunked else layer.obstacle:
                raise NotImplementedError(f"PagedQuantCache cannot serve {self.name} yet: it has {obstacle}")
        shapes = sorted({(layer.kv_heads, layer.key_dim) for layer in self.layers})
        if len(shapes) > 1:
            raise NotImplementedError(f"{self.name} has layers of (KV heads, head_dim) {shapes}: make a cache for each")
        windows = [layer.window for layer in self.layers]
        return {"num_layers": len(windows), "num_kv_heads": shapes[0][0], "head_dim": shapes[0][1], "window": windows}
