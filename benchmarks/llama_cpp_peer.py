"""The time of llama.cpp's attention, from `llama-bench` on a one-layer model with random weights.

A token is generated at two depths of the cache. All but attention takes the same time at both, and so drops out.
"""

from __future__ import annotations

import json
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

import grid
import numpy as np
import torch

from kvquant.measure.timing import Timing

FORMATS = "q4_0", "q8_0"
LONGEST = 8 * grid.K  # llama-bench reaches a depth by attending to all of it, which takes minutes
WIDTH, VOCABULARY, TOKENS = 256, 256, 32


def require() -> None:
    import gguf  # noqa: F401

    if not shutil.which("llama-bench"):
        raise FileNotFoundError("llama-bench is not on the PATH")


def write_model(path: Path, q_heads: int, kv_heads: int, head_dim: int) -> None:
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(2 * LONGEST)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(q_heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("none")
    matrices = {
        "token_embd": (VOCABULARY, WIDTH),
        "blk.0.attn_q": (q_heads * head_dim, WIDTH),
        "blk.0.attn_k": (kv_heads * head_dim, WIDTH),
        "blk.0.attn_v": (kv_heads * head_dim, WIDTH),
        "blk.0.attn_output": (WIDTH, q_heads * head_dim),
        **{f"blk.0.ffn_{name}": (WIDTH, WIDTH) for name in ("gate", "up", "down")},
    }
    rng = np.random.default_rng(0)
    for name, shape in matrices.items():
        writer.add_tensor(f"{name}.weight", (rng.standard_normal(shape) * shape[1] ** -0.5).astype(np.float16))
    for name in "output_norm", "blk.0.attn_norm", "blk.0.ffn_norm":
        writer.add_tensor(f"{name}.weight", np.ones(WIDTH, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def time_attention(case: grid.Case, format: str) -> Timing:
    deep = case.lengths[0]
    shallow = deep // 16
    options = {
        "--n-prompt": 0,
        "--n-gen": TOKENS,
        "--n-depth": f"{shallow},{deep}",
        "--cache-type-k": format,
        "--cache-type-v": format,
        "--flash-attn": 1,  # its other attention cannot read quantized values
        "--threads": torch.get_num_threads(),
        "--n-gpu-layers": 0,
        "--output": "json",
    }
    with tempfile.TemporaryDirectory() as folder:
        model = Path(folder) / "one-layer.gguf"
        write_model(model, *case.heads)
        command = ["llama-bench", "--model", model, *(str(x) for pair in options.items() for x in pair)]
        runs = json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)
    samples = {run["n_depth"]: [1e-3 * x / TOKENS for x in run["samples_ns"]] for run in runs}
    base = statistics.median(samples[shallow])
    times = [(x - base) * deep / (deep - shallow) for x in samples[deep]]
    return Timing(statistics.median(times), min(times), max(times))
