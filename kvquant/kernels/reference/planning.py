"""Planning from an engine's tensors by reading them, which costs nothing where they are in host memory."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from kvquant.format.layout import PAGE
from kvquant.kernels.calls import Batch, Extent
from kvquant.kernels.planning import LONGEST, Sequences, make_rows


def plan(target: Tensor, batch: Batch, extent: Extent) -> None:
    starts, ends, slot = (x.cpu().numpy() for x in batch[:3])
    count = np.diff(starts)
    length = np.minimum(ends - count, LONGEST)
    valid = (slot >= 0) & (slot < batch.num_slots) & (slot != batch.padding_slot)
    valid &= (length >= 0) & (count >= 0) & (count <= batch.max_count)
    (row,) = np.nonzero((count > 0) & np.logical_and.accumulate(valid | (count == 0)))
    slot, length, count = slot[row], length[row], count[row]
    floor = np.zeros_like(length)
    if batch.marks is not None:
        index = torch.from_numpy(slot).to(target.device)
        marks = batch.marks[index].cpu().numpy()
        marks = np.where(marks > 0, marks, length // PAGE + 1)
        batch.marks[index] = torch.from_numpy(marks).to(target.device)
        floor = np.minimum(marks - 1, length // PAGE)
    rows = make_rows(Sequences(slots=slot, lengths=length, counts=count, floors=floor, table_rows=row), extent)
    target[: len(rows)] = torch.from_numpy(rows)
