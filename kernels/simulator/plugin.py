"""`pytest -p simulator.plugin`: the tests' Triton back end runs on a simulated card instead of the interpreter."""

from __future__ import annotations

import os

import pytest
from simulator.card import SimulatedCard

CARD = SimulatedCard(int(os.environ["KVQUANT_SIMULATED_ARCH"]))


def pytest_sessionfinish(session: pytest.Session) -> None:
    if session.testscollected and not CARD.launches and not session.config.getoption("numprocesses", None):
        raise pytest.UsageError("no kernel was simulated")
