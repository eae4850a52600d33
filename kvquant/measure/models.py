"""The model and the text that errors are measured on."""

from __future__ import annotations

import io
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor

from kvquant.model.config_files import read_limited, require_transformers

MAX_TEXT_BYTES = 64 << 20
SPACING = 20_000  # tokens from the start of one window of text to the next
CHARACTERS_PER_TOKEN = 16  # more than any tokenizer packs, so that a huge text need not be tokenized whole


def load_model(name: str, device: torch.device, dtype: torch.dtype | None = None) -> tuple[Any, Any]:
    """The model and its tokenizer: fp32 on a CPU and the checkpoint's own dtype on a GPU, unless `dtype` is given."""
    transformers = require_transformers()
    transformers.logging.disable_progress_bar()
    if name.startswith(("/", ".")) and not Path(name).is_dir():
        raise FileNotFoundError(f"MODEL must be a model id or a folder, got {name!r}, which is not a folder")
    chosen = dtype or (torch.float32 if device.type == "cpu" else "auto")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=chosen, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise ValueError(f"the model {name!r} could not be loaded: {str(error).splitlines()[0]}") from None
    if getattr(model.config.get_text_config(decoder=True), "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # SDPA would drop the cap from the baseline
    return model.to(device).eval().requires_grad_(False), tokenizer


def logits_of(model: Any, ids: Tensor, cache: Any, keep: int) -> Tensor:
    """The last `keep` positions' logits, or all for 0."""
    from kvquant.hf.wrappers import cache_keyword

    keywords = {cache_keyword(model): cache}
    logits: Tensor = model(input_ids=ids, use_cache=True, logits_to_keep=keep, **keywords).logits
    return logits


def read_text(path: Path | None) -> str:
    """A UTF-8 file, or by default Python's own language reference."""
    if path is None:
        return "\n".join(dict.fromkeys(topics.values()))
    data = read_limited(path, MAX_TEXT_BYTES, "--text")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(f"--text must be UTF-8, but {path} is not (byte {error.start}): save it as UTF-8") from None
    if "\0" in text:
        raise ValueError(f"--text must be UTF-8 text, but {path} has NUL bytes, as UTF-16 does: save it as UTF-8")
    return text


def check_context(model: Any, tokens: int) -> None:
    limit = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
    if limit and tokens > limit:
        raise ValueError(f"--tokens must be at most the model's {limit:,} positions, got {tokens:,}")


def text_windows(tokenizer: Any, text: str, count: int, tokens: int, spacing: int = SPACING) -> Tensor:
    """[count, tokens], starting every `spacing` tokens, or closer if the text is short. Each opens like a prompt."""
    spacing = max(spacing, tokens)
    ids = tokenizer(text[: count * spacing * CHARACTERS_PER_TOKEN], add_special_tokens=False, verbose=False).input_ids
    if len(ids) < count * tokens:
        raise ValueError(
            f"--text must have {count * tokens:,} tokens for {count} windows of {tokens:,}, got {len(ids):,}"
        )
    spacing = min(spacing, (len(ids) - tokens) // max(1, count - 1))
    return torch.tensor(
        [(opening_tokens(tokenizer) + ids[i * spacing : i * spacing + tokens])[:tokens] for i in range(count)]
    )


def two_sets_of_windows(tokenizer: Any, text: str, count: int, tokens: int) -> tuple[Tensor, Tensor]:
    """`text_windows` to score, and as many that lie between them, to choose on. No two overlap."""
    both = text_windows(tokenizer, text, 2 * count, tokens, SPACING // 2)
    return both[0::2], both[1::2]


def opening_tokens(tokenizer: Any) -> list[int]:
    """The beginning-of-sequence token, if the tokenizer adds one."""
    return [token for token in tokenizer("a").input_ids[:1] if token == tokenizer.bos_token_id]
