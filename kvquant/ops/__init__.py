"""Stateless operations on plain tensors, for engines that have their own allocator. See docs/engines.md."""

from kvquant.kernels.calls import Storage
from kvquant.ops.plan import Plan, check_tables, make_plan, plan_on_device, plan_step
from kvquant.ops.scratch import make_scratch
from kvquant.ops.stateless import attend, merge_attention, read, store, write_pages
from kvquant.ops.storage import allocate, record_bytes, ring_shape, wrap

__all__ = [
    "Plan",
    "Storage",
    "allocate",
    "attend",
    "check_tables",
    "make_plan",
    "make_scratch",
    "merge_attention",
    "plan_on_device",
    "plan_step",
    "read",
    "record_bytes",
    "ring_shape",
    "store",
    "wrap",
    "write_pages",
]
