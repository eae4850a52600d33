"""The bits that each weight takes under a config's quantization_config, scales and zero points included."""

from __future__ import annotations

from typing import Any, NamedTuple

from kvquant.model.fields import field, first, listed
from kvquant.sizing.module_names import ModuleNames
from kvquant.sizing.parameters import Parameter

PLAIN_BITS = 16
MAX_GROUPS = 64
# Formats whose name settles their size. The 4-bit and MX ones have a one-byte scale for each 16 or 32 weights.
NAMED_BITS = {"nvfp4": 4.5, "mxfp4": 4.25, "mxfp8": 8.25, "fp4": 4.25, "fp8": 8, "int8": 8, "w8a8": 8, "eetq": 8}
EXCLUSIONS = "modules_to_not_convert", "ignored_layers", "exclude_modules", "exclude", "llm_int8_skip_modules"


class Rule(NamedTuple):
    bits: float
    targets: ModuleNames | None  # None for every matrix but the output layer's
    excluded: ModuleNames


def _number(scheme: Any, *names: str) -> float | None:
    value = first(scheme, *names)
    return value if isinstance(value, int | float) and 0 < value < 2**31 else None


def _named_bits(name: Any) -> float | None:
    return next((bits for key, bits in NAMED_BITS.items() if key in str(name).lower()), None)


def scheme_bits(scheme: Any) -> float:
    """The bits of a weight that a scheme packs.

    Raises:
        NotImplementedError: the scheme states neither its bits nor a format that is known.
    """
    if field(scheme, "load_in_4bit"):  # blocks of 64, with a scale of 32 bits or a quantized one
        return 4 + (8 if field(scheme, "bnb_4bit_use_double_quant") else 32) / 64
    if field(scheme, "load_in_8bit"):
        return 8
    if bits := _number(scheme, "num_bits", "bits", "w_bit", "nbits"):
        group = _number(scheme, "group_size", "q_group_size")
        if group is None:  # a scale for each row or each large block weighs next to nothing
            return bits
        if field(scheme, "type") == "float" and bits == 4:
            return bits + 8 / group
        if field(scheme, "num_bits"):
            return bits + (16 + (bits if field(scheme, "symmetric") is False else 0)) / group
        return bits + (16 + (bits if field(scheme, "quant_method") else 16)) / group  # MLX has no method, and a bias
    for name in "quant_algo", "quant_method", "global_quant_config.weight.dtype":
        if bits := _named_bits(field(scheme, name)):
            return bits
    raise NotImplementedError(f"the method {first(scheme, 'quant_algo', 'quant_method')!r:.60} is not understood")


def _entries(scheme: Any, name: str) -> dict[str, Any]:
    entries = field(scheme, name) or {}
    if not isinstance(entries, dict):
        raise ValueError(f"the config's {name} must be an object, got {entries!r:.60}")
    return entries


def _rules(scheme: Any, expert_dtype: Any) -> list[Rule]:
    """The first that covers a matrix decides its bits."""
    skipped = [name for key in EXCLUSIONS for name in listed(scheme, key) or ()]
    ignored = ModuleNames(skipped + (listed(scheme, "ignore") or []))
    by_bits: dict[float, list[str]] = {}
    for name, own in _entries(scheme, "quantized_layers").items():
        by_bits.setdefault(scheme_bits(own), []).append(name)
    groups = list(_entries(scheme, "config_groups").values())
    if (count := len(groups) + len(by_bits)) > MAX_GROUPS:
        raise ValueError(f"quantization_config may have {MAX_GROUPS} groups, got {count:,}")
    rules = [Rule(bits, ModuleNames(names), ignored) for bits, names in by_bits.items()]
    for group in groups:
        targets = listed(group, "targets") or ["Linear"]
        bits = scheme_bits(field(group, "weights")) if field(group, "weights") else PLAIN_BITS
        rules.append(Rule(bits, None if "Linear" in targets else ModuleNames(targets), ignored))
    if not rules:
        if expert_bits := _named_bits(expert_dtype or field(scheme, "expert_dtype")):
            rules.append(Rule(expert_bits, ModuleNames(["experts"]), ignored))
        rules.append(Rule(scheme_bits(scheme), None, ignored))
    elif base := _named_bits(field(scheme, "quant_method")):  # what the groups ignore stays as it was published
        rules.append(Rule(base, None, ModuleNames(skipped)))
    return sorted(rules, key=lambda rule: rule.targets is None)


def _bits(parameter: Parameter, rules: list[Rule]) -> float:
    module = parameter.module
    for rule in rules if parameter.is_matrix else ():
        covered = not module.endswith("lm_head") if rule.targets is None else module in rule.targets
        if covered and module not in rule.excluded:
            return rule.bits
    return PLAIN_BITS


def quantized_bytes(parameters: list[Parameter], scheme: Any, expert_dtype: Any = None) -> int:
    """Embeddings, norms, routers and the modules that the scheme leaves out keep 16 bits.

    Raises:
        NotImplementedError: the scheme's method is not understood.
    """
    rules = _rules(scheme, expert_dtype)
    return int(sum(parameter.elements * _bits(parameter, rules) for parameter in parameters) / 8)
