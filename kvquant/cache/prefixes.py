"""Naming full pages by the tokens up to their end, and finding the longest prefix that has all its pages.

A page's name is the SHA-256 of the name before it and its own tokens, so no two prefixes share one.
"""

from __future__ import annotations

from array import array
from hashlib import sha256
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from kvquant.cache.allocator import Allocator
from kvquant.cache.sequences import MOST_REOPENED, NO_PAGE, NO_SLOT, PageList, Sequence
from kvquant.format import checks
from kvquant.format.layout import PAGE
from kvquant.format.sizes import first_seen_page

Salt = str | bytes | int | None
Names = tuple[bytes, ...]
PUBLISHED_REOPENED = 16  # reopened pages that are kept with published ones, or one for each sequence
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


def parse_salt(salt: Any) -> bytes | None:
    """A digest of its value, whatever its class makes of that. 1, "1" and b"1" are different salts."""
    if salt is None:
        return None
    if isinstance(salt, str):
        return sha256(b"s" + str.encode(salt, errors="surrogatepass")).digest()
    if isinstance(salt, bytes):
        return sha256(b"b" + bytes.hex(salt).encode()).digest()
    if isinstance(salt, int | np.integer):
        return sha256(b"i" + hex(salt).encode()).digest()
    raise TypeError(f"salt must be a str, bytes, an int or None, got {type(salt).__name__}")


def _names_of(tokens: memoryview, pages: int, salt: bytes | None) -> Names:
    name, names = sha256(b"salt" + (salt or b"")).digest(), []  # the prefix keeps a salt from posing as a page
    data = tokens[: pages * PAGE].tobytes()
    for start in range(0, len(data), _PAGE_BYTES):
        name = sha256(name + data[start : start + _PAGE_BYTES]).digest()
        names.append(name)
    return tuple(names)


def check_publication(sequence: Sequence, tokens: memoryview, salt: bytes | None) -> tuple[bytes | None, Names]:
    """The sequence's salt and names once it has published these tokens."""
    if salt not in (None, sequence.salt) and (sequence.salt is not None or sequence.names):
        own = "the one that the sequence has" if sequence.salt else "None, as the sequence shares pages that have none"
        raise ValueError(f"salt must be {own}, got another")
    salt = salt or sequence.salt
    names = _names_of(tokens, min(len(tokens), sequence.length) // PAGE, salt)
    known = min(len(names), len(sequence.names))
    if known and names[known - 1] != sequence.names[known - 1]:
        page = next(page for page in range(known) if names[page] != sequence.names[page])
        raise ValueError(
            "token_ids must start with the tokens that the sequence has found or published, got others among"
            f" positions {page * PAGE} to {page * PAGE + PAGE - 1}"
        )
    return salt, names


def publish(allocator: Allocator, sequence: Sequence, salt: bytes | None, names: Names) -> None:
    """It may be repeated. A page that was reopened takes its first tokens along, for whoever finds and reopens it."""
    sequence.salt, sequence.names = salt, max(sequence.names, names, key=len)
    for pool, pages in zip(allocator.pools, sequence.lists, strict=True):
        for index in range(pages.first, len(names)):
            pool.name(pages.ids[index], names[index])
    if own := {names[x.length // PAGE]: x for x in sequence.reopened if x.length // PAGE < len(names)}:
        kept = [*((name, x) for name, x in allocator.reopened.items() if name not in own), *own.items()]
        allocator.reopened = dict(kept[-max(PUBLISHED_REOPENED, allocator.shape.max_seqs) :])


def _starts_of_runs(pages: list[int]) -> list[int]:
    """For each prefix of `pages`, the empty one included, where its last unbroken run starts."""
    return list(accumulate((end if page == NO_PAGE else 0 for end, page in enumerate(pages, 1)), max, initial=0))


def find(allocator: Allocator, tokens: memoryview, salt: bytes | None) -> Sequence:
    """A start on the most leading pages that leave a token to compute. A window needs only its last ones."""
    names = _names_of(tokens, (min(max(len(tokens), 1), allocator.shape.context_limit) - 1) // PAGE, salt)
    windows = allocator.shape.windows
    found = [[pool.named.get(name, NO_PAGE) for name in names] for pool in allocator.pools]
    runs = [_starts_of_runs(pages) for pages in found]
    count = len(names)
    while any(run[count] > first_seen_page(count * PAGE, window) for run, window in zip(runs, windows, strict=True)):
        count -= 1
    lists = []
    for pages, run, window in zip(found, runs, windows, strict=True):
        first = max(run[count], allocator.shape.first_kept_page(count * PAGE, window))
        lists.append(PageList(first, pages[:count]))
    names, known = names[:count], allocator.reopened
    reopened = tuple(known[name] for name in names if name in known)[-MOST_REOPENED:] if known else ()
    return Sequence(NO_SLOT, lists, count * PAGE, floor=count, reopened=reopened, salt=salt, names=names)
