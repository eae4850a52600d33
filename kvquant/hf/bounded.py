"""Decoding on the device alone, for a cache with `max_cache_len`. The pools learn of those steps only when asked."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvquant.cache.static import StaticDecode
from kvquant.hf.layers import QuantLayer
from kvquant.hf.pool import BatchPool
from kvquant.ops import devices


def sizes_of(pools: list[BatchPool]) -> list[Any]:
    """An `OnDevice` serves its pools while these stay the same."""
    return [(x.paged, len(x.rows), x.paged.max_seqs, x.paged.max_tokens, x.rollback) for x in pools]


class OnDevice:
    def __init__(self, pools: list[BatchPool], max_cache_len: int) -> None:
        self.sizes, self.batch, self.max_cache_len = sizes_of(pools), len(pools[0].rows), max_cache_len
        self._pools, self._leases = pools, [StaticDecode(pool.paged, self.batch) for pool in pools]
        device = pools[0].paged.device
        self.position = devices.allocate((), torch.int64, device)
        self._real = devices.allocate((self.batch, max_cache_len), torch.bool, device)  # with the positions to come
        torch._dynamo.mark_static_address(self.position)
        torch._dynamo.mark_static_address(self._real)
        self.active = False

    def start(self) -> None:
        """It stays inactive if forks leave a window's pool too few pages."""
        stored = self._pools[0].real
        self._real.fill_(True)[:, : stored.shape[1]] = torch.from_numpy(stored)
        self.position.fill_(stored.shape[1])
        self.active = True
        for lease, pool in zip(self._leases, self._pools, strict=True):
            if not lease.start(pool.rows, self.max_cache_len - stored.shape[1]):
                self.stop()
                return

    def steps(self) -> int:
        """Those that the pools do not know of."""
        return int(self.position) - self._pools[0].real.shape[1] if self.active else 0

    def stop(self) -> None:
        """It may be repeated."""
        if self.active:
            for lease, pool in zip(self._leases, self._pools, strict=True):
                lease.end()
                pool.real = np.pad(
                    pool.real, ((0, 0), (0, int(self.position) - pool.real.shape[1])), constant_values=True
                )
            self.active = False

    def accepts(self, mask: Tensor | None) -> Tensor:
        """Whether there is room, and the mask shows exactly the cached tokens and the new one."""
        width = self.max_cache_len if mask is None else min(mask.shape[1], self.max_cache_len)
        shown = True if mask is None else mask[:, :width].to(self._real.device, torch.bool)
        past = torch.arange(width, device=self._real.device) <= self.position
        return ~((self._real[:, :width] != shown) & past).any() & (self.position < width)

    def begin(self, mask: Tensor | None) -> Tensor:
        """Returns the positions that were cached before."""
        message = (
            "the cache must be below max_cache_len, and attention_mask must show exactly its tokens and the new one"
        )
        torch._assert_async(self.accepts(mask), message)
        for lease in self._leases:
            lease.begin()
        return self.position.clone()

    def attend(self, layer: QuantLayer, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        lease = next(lease for lease, pool in zip(self._leases, self._pools, strict=True) if pool is layer.pool)
        out: Tensor = lease.attend(layer.index, layer.pool.pack(q), layer.pool.pack(k), layer.pool.pack(v), options)
        return out[:, None].to(q.device)

    def finish(self) -> None:
        for lease in self._leases:
            lease.finish()
        self.position.add_(1)
