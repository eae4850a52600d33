"""Which devices the Triton kernels can serve, and what they need to know of one."""

from __future__ import annotations

from functools import cache

import torch

from kvquant.format import cards
from kvquant.kernels.triton.arguments import INTERPRETED

LEAST_ARCH = 80
_WAY_ON = (
    "Use the CPU (device='cpu', or --device cpu), or the slow reference (backend='reference', or --backend reference)"
)


@cache
def card_of(device: torch.device) -> cards.Card:
    if device.type != "cuda":
        return cards.INTERPRETER
    about = torch.cuda.get_device_properties(device)
    arch = 0 if INTERPRETED else 10 * about.major + about.minor
    return cards.Card(about.multi_processor_count, about.shared_memory_per_multiprocessor, arch, about.name)


def check_device(device: torch.device) -> None:
    if device.type != "cuda":
        if not INTERPRETED:
            raise ValueError(
                f"backend='triton' needs CUDA, or TRITON_INTERPRET=1 before Triton is imported, got {device}"
            )
        return
    name = torch.cuda.get_device_name(device)
    if torch.version.hip:
        raise ValueError(f"the Triton kernels need an NVIDIA GPU, got {name} under ROCm. {_WAY_ON}")
    major, minor = torch.cuda.get_device_capability(device)
    if 10 * major + minor < LEAST_ARCH:
        raise ValueError(
            f"the Triton kernels need compute capability 8.0 (Ampere) or later, got {name} with {major}.{minor}."
            f" {_WAY_ON}"
        )
