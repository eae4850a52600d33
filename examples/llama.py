"""A small Llama-style decoder whose attention is a cache's layer, and the loop that steps it."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Config(NamedTuple):
    layers: int
    hidden: int
    q_heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    vocab: int
    rope_theta: float = 10_000.0
    eps: float = 1e-5


class Block(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.heads = config.q_heads, config.kv_heads, config.kv_heads
        self.attention_norm, self.mlp_norm = (nn.RMSNorm(config.hidden, config.eps) for _ in range(2))
        self.qkv = nn.Linear(config.hidden, sum(self.heads) * config.head_dim, bias=False)
        self.out = nn.Linear(config.q_heads * config.head_dim, config.hidden, bias=False)
        self.gate_up = nn.Linear(config.hidden, 2 * config.intermediate, bias=False)
        self.down = nn.Linear(config.intermediate, config.hidden, bias=False)
        self.attend: Any = None  # the layer object itself, not its index: that is what lets blocks compile once

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(1, (sum(self.heads), -1)).split(self.heads, 1)
        q, k = (y * cos + y.roll(y.shape[-1] // 2, -1) * sin for y in (q, k))
        x = x + self.out(self.attend(q, k, v).flatten(1))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(nn.functional.silu(gate) * up)


class Decoder(nn.Module):
    """Takes the packed tokens of any number of sequences: there is no batch axis and no mask."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        self.embed = nn.Embedding(config.vocab, config.hidden)
        self.blocks = nn.ModuleList(Block(config) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.hidden, config.eps)
        self.head = nn.Linear(config.hidden, config.vocab, bias=False)

    def forward(self, tokens: Tensor, positions: Tensor, wanted: Tensor | slice = slice(None)) -> Tensor:
        """Logits for the `wanted` rows."""
        x, dim = self.embed(tokens), self.config.head_dim
        angle = positions[:, None, None] * self.config.rope_theta ** (-torch.arange(0, dim, 2, device=x.device) / dim)
        cos, sin = torch.cat([angle.cos(), angle.cos()], -1).to(x), torch.cat([-angle.sin(), angle.sin()], -1).to(x)
        for block in self.blocks:
            x = block(x, cos, sin)
        return self.head(self.norm(x[wanted]))

    def cache_arguments(self) -> dict[str, Any]:
        config, weight = self.config, self.head.weight
        shape = {"num_layers": config.layers, "num_kv_heads": config.kv_heads, "head_dim": config.head_dim}
        return shape | {"num_q_heads": config.q_heads, "dtype": weight.dtype, "device": weight.device}


def load(name: str = MODEL, device: str | None = None) -> tuple[Decoder, Any]:
    """A checkpoint with plain rotary embeddings and no biases, and its tokenizer: bf16 on a GPU, else fp32."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from transformers import AutoTokenizer

    spec = json.loads(Path(hf_hub_download(name, "config.json")).read_bytes())
    hidden, heads = spec["hidden_size"], spec["num_attention_heads"]
    sizes = (
        spec["num_hidden_layers"],
        hidden,
        heads,
        spec["num_key_value_heads"],
        hidden // heads,
        spec["intermediate_size"],
    )
    config = Config(*sizes, spec["vocab_size"], spec["rope_theta"], spec["rms_norm_eps"])
    sources = {"embed": ["model.embed_tokens"], "norm": ["model.norm"]}
    sources["head"] = sources["embed"] if spec["tie_word_embeddings"] else ["lm_head"]
    parts = {
        "attention_norm": ["input_layernorm"],
        "mlp_norm": ["post_attention_layernorm"],
        "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "out": ["self_attn.o_proj"],
        "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
        "down": ["mlp.down_proj"],
    }
    for i in range(config.layers):
        sources |= {f"blocks.{i}.{ours}": [f"model.layers.{i}.{x}" for x in theirs] for ours, theirs in parts.items()}
    weights = load_file(hf_hub_download(name, "model.safetensors"))
    with torch.device("meta"):
        model = Decoder(config)
    state = {f"{ours}.weight": torch.cat([weights[f"{x}.weight"] for x in theirs]) for ours, theirs in sources.items()}
    model.load_state_dict(state, assign=True)
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    return model.to(device, torch.float32 if device == "cpu" else torch.bfloat16), AutoTokenizer.from_pretrained(name)


class Runner:
    """Steps a decoder over a cache. With `graph_rows`, a decode step on a GPU is one CUDA-graph replay."""

    def __init__(self, model: Decoder, cache: Any, graph_rows: int | None = None) -> None:
        self.model, self.cache, self.device = model.requires_grad_(False), cache, model.head.weight.device
        for block, layer in zip(model.blocks, cache.layers, strict=True):
            block.attend = layer
        self.graph_rows = graph_rows if self.device.type == "cuda" else None
        if self.graph_rows:
            self.inputs = torch.zeros(2, self.graph_rows, dtype=torch.long, device=self.device)
            cache.begin_step({}, graph_rows=graph_rows)  # all padding, so warming up and capturing store nothing
            model(*self.inputs)
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self.graph):
                self.logits = model(*self.inputs)

    def step(self, new: dict[int, list[int]]) -> Tensor:
        """Feed each sequence its new tokens. Returns the logits after each one's last."""
        counts = {seq: len(tokens) for seq, tokens in new.items()}
        positions = [self.cache.length(seq) + i for seq, count in counts.items() for i in range(count)]
        inputs = torch.tensor([[token for tokens in new.values() for token in tokens], positions])
        if self.graph_rows and len(positions) == len(counts):
            self.cache.begin_step(counts, graph_rows=self.graph_rows)
            self.inputs[:, : len(counts)] = inputs
            self.graph.replay()
            return self.logits[: len(counts)]
        self.cache.begin_step(counts)
        last = torch.tensor(list(counts.values())).cumsum(0) - 1
        return self.model(*inputs.to(self.device), last.to(self.device))


def chat_tokens(tokenizer: Any, question: str, system: str | None = None) -> list[int]:
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": question}]
    return tokenizer(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)).input_ids
