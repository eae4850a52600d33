"""A sequence outside any cache, in host memory or in a safetensors file. docs/format.md has the layout."""

from __future__ import annotations

import json
from collections.abc import Callable
from collections.abc import Sequence as Many
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kvquant.cache import files
from kvquant.cache.files import FilePath
from kvquant.cache.layer import Layer
from kvquant.cache.sequences import NO_SLOT, PageList, ReopenedPage, Sequence
from kvquant.format import checks
from kvquant.format.layout import PAGE, RING, RING_ROWS, SAMPLES
from kvquant.format.sizes import CacheShape, first_seen_page, pages_for
from kvquant.kernels.reference.tokens import ring_slots, sample_slots
from kvquant.ops.devices import to_device

SEQUENCE = files.Kind("a sequence", "kvquant_format_version", ("1", "2", "3", "4"), files.SMALL_HEADER)
WITHOUT_QUERIES = "1", "2"  # their rings have no sampled queries
MAX_LAYOUT_BYTES = 1 << 20
DIGEST_BYTES = 32


def one_or_all(values: list[Any]) -> Any:
    """The value that all layers have, or else the list."""
    return values[0] if len(set(values)) == 1 else values


def describe(shape: CacheShape, dtype: torch.dtype, model: dict[str, Any] | None = None) -> dict[str, Any]:
    """What two caches must agree on to exchange sequences."""
    layers = shape.layers
    return {
        "num_layers": len(layers),
        "num_kv_heads": one_or_all([layer.kv_heads for layer in layers]),
        "head_dim": one_or_all([layer.record.head_dim for layer in layers]),
        "dtype": str(dtype).removeprefix("torch."),
        "format": [layer.record.name for layer in layers],
        "window": [layer.window for layer in layers],
    } | ({"model": model} if model else {})


@dataclass(frozen=True, repr=False)
class SavedSequence:
    """What `offload` returns and `restore` takes. It can be restored any number of times."""

    layout: dict[str, Any]
    length: int
    floor: int
    pages: Many[Tensor]  # per layer, the full pages that it keeps, ending at page length // PAGE
    recent: Many[Tensor]  # per layer, the ring with unused slots zeroed
    reopened: tuple[ReopenedPage, ...] = ()
    salt: bytes | None = None
    names: tuple[bytes, ...] = ()

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (*self.pages, *self.recent, *(x for page in self.reopened for x in page.tokens)))

    def __repr__(self) -> str:
        return f"SavedSequence(length={self.length}, nbytes={self.nbytes})"

    def outline(self, shape: CacheShape, dtype: torch.dtype, name: str) -> Sequence:
        """The sequence without a slot or pages. Raises unless a cache of this shape could have made the sequence."""
        for key, expected in describe(shape, dtype).items():
            if self.layout.get(key) != expected:
                raise ValueError(f"{name} must be for a cache with {key} {expected}, got {self.layout.get(key)}")
        sound = max(0, pages_for(self.length - RING)) <= self.floor <= self.length // PAGE
        sound &= len({page.length // PAGE for page in self.reopened}) == len(self.reopened)
        sound &= len(self.names) <= self.length // PAGE and all(page.length <= self.length for page in self.reopened)
        for page in self.reopened:
            for layer, x in zip(shape.layers, page.tokens, strict=True):
                sound &= (x.dtype, x.shape) == (dtype, (layer.kv_heads, 2, page.length % PAGE, layer.record.head_dim))
        firsts: dict[int | None, int] = {}
        for layer, pages, recent in zip(shape.layers, self.pages, self.recent, strict=True):
            sound &= (pages.dtype, pages.shape[1:]) == (torch.uint8, (layer.kv_heads, layer.record.size))
            sound &= (recent.dtype, recent.shape) == (dtype, layer.ring_shape(1)[1:])
            if sound:
                first = firsts.setdefault(layer.window, self.length // PAGE - len(pages))
                sound = 0 <= first == self.length // PAGE - len(pages) <= first_seen_page(self.length, layer.window)
        if not sound:
            raise ValueError(f"{name} is damaged: its tensors do not fit its length of {self.length} tokens")
        lists = [PageList(firsts[window]) for window in shape.windows]
        return Sequence(NO_SLOT, lists, self.length, self.floor, self.reopened, self.salt, self.names)


def bytes_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)


def to_tensors(saved: SavedSequence) -> dict[str, Tensor]:
    tensors = {
        "layout": bytes_tensor(json.dumps(saved.layout).encode()),
        "state": torch.tensor([saved.length, saved.floor], device="cpu"),
        **{f"pages.{i}": x for i, x in enumerate(saved.pages)},
        **{f"recent.{i}": x for i, x in enumerate(saved.recent)},
    }
    for name, digests in ("salt", saved.salt), ("names", b"".join(saved.names)):
        if digests:
            tensors[name] = bytes_tensor(digests).view(-1, DIGEST_BYTES)
    if saved.reopened:
        tensors["cuts"] = torch.tensor([page.length for page in saved.reopened], device="cpu")
        for i, tokens in enumerate(zip(*(page.tokens for page in saved.reopened), strict=True)):
            tensors[f"cut.{i}"] = torch.cat(tokens, 2)
    return tensors


def _read_reopened(tensors: dict[str, Tensor], layers: range, length: int) -> tuple[ReopenedPage, ...]:
    """They are copied, because a sequence keeps them after the file has gone."""
    if "cuts" not in tensors:
        return ()
    lengths = [checks.whole("cuts", x) for x in tensors["cuts"][: pages_for(length) + 1].tolist()]
    pieces = [tensors[f"cut.{i}"].clone().split([x % PAGE for x in lengths], 2) for i in layers]
    return tuple(map(ReopenedPage, lengths, zip(*pieces, strict=True)))


def _read_digests(tensors: dict[str, Tensor], name: str, most: int) -> tuple[bytes, ...]:
    return tuple(map(bytes, tensors[name].view(-1, DIGEST_BYTES)[:most].numpy())) if name in tensors else ()


def from_tensors(tensors: dict[str, Tensor], version: str) -> SavedSequence:
    """Call it within `files.reporting_damage`."""
    layout = json.loads(tensors["layout"][:MAX_LAYOUT_BYTES].numpy().tobytes())
    length, floor = (checks.whole("state", x, 0) for x in tensors["state"][:3].tolist())
    layers = range(checks.whole("num_layers", layout["num_layers"], 1, checks.MAX_LAYERS))
    pages, recent = ([tensors[f"{kind}.{i}"] for i in layers] for kind in ("pages", "recent"))
    if version in WITHOUT_QUERIES:
        recent = [torch.nn.functional.pad(x, (0, 0, 0, SAMPLES)) for x in recent]
    salt, names = _read_digests(tensors, "salt", 1), _read_digests(tensors, "names", length // PAGE + 1)
    reopened = _read_reopened(tensors, layers, length)
    return SavedSequence(layout, length, floor, pages, recent, reopened, salt[0] if salt else None, names)


def read(path: FilePath, check: Callable[[SavedSequence], object]) -> SavedSequence:
    """The tensors map the file. `check` may refuse the sequence before any of its pages is read."""
    tensors, version = files.read(path, SEQUENCE)
    with files.reporting_damage(path):
        sequence = from_tensors(tensors, version)
    check(sequence)
    files.verify(tensors, path)
    return sequence


def _full_pages(sequence: Sequence, device: torch.device) -> list[Tensor]:
    """Per group."""
    return [to_device(pages.full(sequence.length), device) for pages in sequence.lists]


def _unused_rows(sequence: Sequence, device: torch.device) -> Tensor:
    """[2, RING_ROWS, 1]: the rows of the ring that hold nothing of the sequence."""
    unused = torch.ones(2, RING_ROWS, 1, dtype=torch.bool, device="cpu")
    start = sequence.ring_floor * PAGE
    _, halves, rows = sample_slots(start, sequence.length, unused.device)
    unused[:, ring_slots(start, sequence.length, unused.device)] = False
    unused[halves, rows] = False
    return unused.to(device, non_blocking=True)


def export(sequence: Sequence, layers: Many[Layer], layout: dict[str, Any]) -> SavedSequence:
    """A GPU's copies go to pinned memory and are queued together, so the host waits once."""
    device = layers[0].storage.pages.device
    ids, unused, queued = _full_pages(sequence, device), _unused_rows(sequence, device), device.type == "cuda"
    pages = [layer.storage.pages[ids[layer.pool]].to("cpu", non_blocking=queued) for layer in layers]
    recent = [x.storage.recent[sequence.slot].masked_fill(unused, 0).to("cpu", non_blocking=queued) for x in layers]
    if queued:
        torch.cuda.current_stream(device).synchronize()
    return SavedSequence(
        layout, sequence.length, sequence.ring_floor, pages, recent, sequence.reopened, sequence.salt, sequence.names
    )


def fill(sequence: Sequence, layers: Many[Layer], saved: SavedSequence, shared: list[int]) -> None:
    """All but the leading pages that are `shared`, per group."""
    device = layers[0].storage.pages.device
    ids = _full_pages(sequence, device)
    for layer, pages, recent in zip(layers, saved.pages, saved.recent, strict=True):
        skipped = shared[layer.pool]
        uploaded = pages[skipped:].to(device, non_blocking=pages.is_pinned())
        layer.storage.pages.index_copy_(0, ids[layer.pool][skipped:], uploaded)
        layer.storage.recent[sequence.slot].copy_(recent, non_blocking=recent.is_pinned())


def share_prefix(starts: list[PageList], prefix: Sequence, layers: Many[Layer], saved: SavedSequence) -> None:
    """Add to `starts` the leading pages whose bytes `prefix` holds too, in every layer."""
    ids = _full_pages(prefix, layers[0].storage.pages.device)
    common = [len(x) if a.first == b.first else 0 for x, a, b in zip(ids, starts, prefix.lists, strict=True)]
    for layer, pages in zip(layers, saved.pages, strict=True):
        group = layer.pool
        theirs = layer.storage.pages[ids[group][: min(common[group], len(pages))]]
        equal = (theirs == pages[: len(theirs)].to(theirs.device)).flatten(1).all(1)
        common[group] = int(equal.cumprod(0).sum())
    for start, held, count in zip(starts, prefix.lists, common, strict=True):
        start.ids = held.ids[: start.first + count] if count else []
