"""kvquant's pages inside vLLM: `vllm serve MODEL --attention-backend KVQUANT_INT4`. See docs/vllm.md.

Every vLLM process runs `register`, so this module imports nothing else until one of the names is asked for.
"""

from __future__ import annotations

import logging
import sys
from importlib.metadata import version
from typing import Any

RELEASE = "0.36"
NAMES = "KVQUANT_INT4", "KVQUANT_INT8", "KVQUANT_FP8", "KVQUANT_K8V4"


def require_release() -> None:
    """The back end relies on vLLM's internals, which change with each minor release."""
    found = version("vllm")
    if not found.startswith(f"{RELEASE}."):
        raise ImportError(
            f"kvquant's attention back ends need vLLM {RELEASE}, got {found}: pip install 'vllm=={RELEASE}.*'"
        )


def backend_named(name: str) -> Any:
    """The member of vLLM's enum of back ends, which is added if it is not there yet."""
    from vllm.v1.attention.backends import registry

    if name not in registry.AttentionBackendEnum.__members__:
        logger = logging.getLogger(registry.__name__)
        was_disabled, logger.disabled = logger.disabled, True
        try:
            registry.register_backend(name, f"kvquant.vllm.backends.{name}")
        finally:
            logger.disabled = was_disabled
        # A spawned worker unpickles its config before it loads plugins, so unpickling must register the name.
        registry.AttentionBackendEnum[name].__reduce_ex__ = lambda protocol: (backend_named, (name,))
    return registry.AttentionBackendEnum[name]


def _require_choice_of_backend() -> None:
    from vllm.platforms import current_platform

    if current_platform.get_attn_backend_cls.__module__ == "vllm.platforms.cpu":
        raise ImportError("kvquant's attention back ends need vLLM on an NVIDIA GPU: on a CPU it ignores the choice")


def register() -> None:
    """The entry point. Where the names cannot be added, only a command that asks for one is stopped.

    In Python, vLLM then refuses the name as unknown.
    """
    asked = any(name in argument.upper() for name in NAMES for argument in sys.argv)
    try:
        if asked:
            require_release()
        _require_choice_of_backend()
        for name in NAMES:
            backend_named(name)
    except Exception:  # any release may be installed, and may fail in any way
        if asked:
            raise
