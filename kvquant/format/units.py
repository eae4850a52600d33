"""Numbers as people type and read them."""

from __future__ import annotations

import re
from fractions import Fraction

_COUNT = re.compile(r"(\d{1,3}(?:[,_ ]\d{3})+|\d+(?:\.\d+)?) ?([kKmM]?)")
_SUFFIXES = {"": 1, "k": 2**10, "m": 2**20}


def parse_count(name: str, text: str) -> int:
    """32768, 32,768, 32k or 1M, where k is 1,024 and M is 1,048,576."""
    match = _COUNT.fullmatch(text.strip()) if len(text) < 40 else None
    if match and (match[2] or "." not in match[1]):  # 32.000 is a different number in different countries
        number = Fraction(re.sub("[,_ ]", "", match[1])) * _SUFFIXES[match[2].lower()]
        if number > 0 and number.denominator == 1:
            return int(number)
    raise ValueError(f"{name} must be a positive whole number such as 32768, 32,768, 32k or 1M, got {text!r}")


def show_count(count: int) -> str:
    for suffix, unit in (("M", 2**20), ("k", 2**10)):
        if count and count % unit == 0:
            return f"{count // unit}{suffix}"
    return f"{count:,}"


def show_bytes(size: float) -> str:
    for suffix, unit in (("TiB", 2**40), ("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(size) >= unit:
            return f"{size / unit:,.2f} {suffix}"
    return f"{size:.0f} B"
