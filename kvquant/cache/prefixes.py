"""Naming full pages by the tokens up to their end, and finding the longest prefix that has all its pages.

A page's name is the SHA-256 of the name before it and its own tokens, so no two prefixes share one.
"""

from __future__ import annotations

from array import array
from hashlib import sha256
from typing import Any

import numpy as np
import torch

from kvquant.cache.allocator import Allocator
from kvquant.cache.sequences import NO_PAGE, PageList, Sequence
from kvquant.format import checks
from kvquant.format.layout import PAGE

Salt = str | bytes | int | None
_PAGE_BYTES = 8 * PAGE


def parse_tokens(token_ids: Any) -> memoryview:
    """As int64, so that a list, an array and a tensor give the same names."""
    if isinstance(token_ids, torch.Tensor) and not token_ids.is_floating_point():
        token_ids = token_ids.cpu().numpy()
    expected = "token_ids must be a list, or an array or tensor of one axis, of integers"
    if not isinstance(token_ids, list | tuple | range | np.ndarray):
        raise TypeError(f"{expected}, got {getattr(token_ids, 'dtype', type(token_ids).__name__)}")
    if isinstance(token_ids, np.ndarray) and (token_ids.ndim != 1 or token_ids.dtype.kind not in "iu"):
        raise ValueError(f"{expected}, got {token_ids.dtype} of shape {list(token_ids.shape)}")
    checks.whole("the length of token_ids", len(token_ids), 0, checks.MAX_CONTEXT)
    if isinstance(token_ids, np.ndarray):
        return np.ascontiguousarray(token_ids, np.int64).data
    try:
        return memoryview(array("q", token_ids))
    except (TypeError, OverflowError) as error:
        raise TypeError(f"{expected}, got a list with another entry ({error})") from None


def names_of(tokens: memoryview, pages: int, salt: Any) -> list[bytes]:
    if not isinstance(salt, Salt):
        raise TypeError(f"salt must be a str, bytes, an int or None, got {type(salt).__name__}")
    # 1, "1" and b"1" are different salts. The prefix keeps a salt from posing as a page.
    name, names = sha256(b"salt" + sha256(ascii(salt).encode()).digest()).digest(), []
    data = tokens[: pages * PAGE].tobytes()
    for start in range(0, len(data), _PAGE_BYTES):
        name = sha256(name + data[start : start + _PAGE_BYTES]).digest()
        names.append(name)
    return names


def publish(allocator: Allocator, sequence: Sequence, names: list[bytes]) -> None:
    for pool, pages in zip(allocator.pools, sequence.lists, strict=True):
        for index in range(pages.first, len(names)):
            pool.name(pages.ids[index], names[index])


def _starts_of_runs(pages: list[int]) -> list[int]:
    """For each prefix of `pages`, the empty one included, where its last unbroken run starts."""
    starts = [0]
    for end, page in enumerate(pages, 1):
        starts.append(end if page == NO_PAGE else starts[-1])
    return starts


def find(allocator: Allocator, names: list[bytes]) -> tuple[int, list[PageList]]:
    """The most leading pages that a sequence can start on, and each pool's. A window needs only its last ones."""
    windows = allocator.shape.windows
    found = [[pool.named.get(name, NO_PAGE) for name in names] for pool in allocator.pools]
    runs = [_starts_of_runs(pages) for pages in found]
    count = len(names)
    while any(run[count] > _first_needed(count, window) for run, window in zip(runs, windows, strict=True)):
        count -= 1
    lists = []
    for pages, run, window in zip(found, runs, windows, strict=True):
        first = max(run[count], allocator.shape.first_kept_page(count * PAGE, window))
        lists.append(PageList(first, pages[:count]))
    return count, lists


def _first_needed(pages: int, window: int | None) -> int:
    return 0 if window is None else max(0, pages * PAGE - window) // PAGE
