"""Cards that the kernels cannot serve, and how many programs fit one that they can."""

import pytest
import torch

from kvquant.format import cards
from kvquant.kernels.triton import devices


@pytest.mark.parametrize(
    ("name", "capability", "hip", "message"),
    [
        ("Tesla T4", (7, 5), None, r"compute capability 8.0 .* got Tesla T4 with 7.5"),
        ("MI300X", (9, 4), "6.4", "need an NVIDIA GPU, got MI300X under ROCm"),
    ],
)
def test_a_card_that_cannot_be_served_is_told_a_way_on(name, capability, hip, message, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", hip)
    with pytest.raises(ValueError, match=f"{message}.*--device cpu.*backend='reference'"):
        devices.check_device(torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("registers", "shared", "programs"),
    [(255, 19_456, 8), (255, 35_840, 6), (200, 0, 8), (168, 0, 12), (255, 10**6, 1)],
)
def test_resident_programs(registers, shared, programs):
    assert cards.resident_programs(registers, shared, cards.H100) == programs
