"""The cards that can be named, and their memory."""

from __future__ import annotations

import re

GPU_MEBIBYTES = {  # the totals that nvidia-smi reports
    "a10g-24gb": 23_028,
    "l4-24gb": 23_034,
    "rtx4090-24gb": 24_564,
    "rtx5090-32gb": 32_607,
    "a100-40gb": 40_960,
    "l40s-48gb": 46_068,
    "a100-80gb": 81_920,
    "h100-80gb": 81_559,
    "rtxpro6000-96gb": 97_887,
    "h200-141gb": 143_771,
    "b200-180gb": 183_359,
    "b300-288gb": 275_040,
}


def parse_gpu(name: str) -> int:
    """A card's bytes, from a size such as 48GiB or from its name, with any case, spaces and hyphens.

    Raises:
        ValueError: the name is unknown, or means cards of several sizes.
    """
    text = name.strip().lower()
    if size := re.fullmatch(r"([1-9]\d{0,5}(?:\.\d+)?) ?(gi?b)", text):
        return int(float(size[1]) * (2**30 if size[2] == "gib" else 10**9))
    key = re.sub("nvidia|geforce|[ _-]", "", text)
    matches = [card for card in GPU_MEBIBYTES if key in (card.replace("-", ""), card.split("-")[0])]
    if len(matches) != 1:
        raise ValueError(f"--gpu must be one of {', '.join(GPU_MEBIBYTES)} or a size such as 48GiB, got {name!r}")
    return GPU_MEBIBYTES[matches[0]] << 20
