"""The back end classes that vLLM chooses from. It tells `customize_spec` nothing else, so each format is a class."""

from __future__ import annotations

from kvquant.vllm import require_release

require_release()

from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

import torch
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.kv_cache_interface import KVQuantMode

from kvquant import ops
from kvquant.format.layout import EXACT, PAGE
from kvquant.vllm import refusals
from kvquant.vllm.attention import Attention
from kvquant.vllm.blocks import InBlocks


class _Backend(InBlocks):
    format: ClassVar[str]
    dtype: ClassVar[torch.dtype] = torch.bfloat16  # only exact pages depend on it

    @classmethod
    @cache
    def exact(cls, dtype: torch.dtype) -> type[_Backend]:
        """For the layers that are to stay unquantized."""
        return type(f"{cls.name}_EXACT", (cls,), {"format": EXACT, "dtype": dtype})

    @staticmethod
    def get_impl_cls() -> type[Attention]:
        return Attention

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        """vLLM counts bytes for each token, so a record is rounded up to a multiple of 64."""
        record = ops.record_bytes(spec.head_size, cls.format, cls.dtype)
        return replace(
            spec,
            dtype=torch.uint8,
            kv_quant_mode=KVQuantMode.CUSTOM,
            state_content_bytes=-(-record // PAGE),
            block_stride_alignment=MultipleOf(PAGE),
        )

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        """In place of the many `supports_` methods that vLLM's own asks."""
        return refusals.of_layer(layer)

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False


class KVQUANT_INT4(_Backend):
    name, format = "KVQUANT_INT4", "int4"


class KVQUANT_INT8(_Backend):
    name, format = "KVQUANT_INT8", "int8"


class KVQUANT_FP8(_Backend):
    name, format = "KVQUANT_FP8", "fp8"


class KVQUANT_K8V4(_Backend):
    name, format = "KVQUANT_K8V4", "int8/int4"
