"""Stateless operations on plain tensors, for engines that have their own allocator. See docs/engines.md."""

from kvquant.kernels.calls import Storage
from kvquant.ops.plan import Plan
from kvquant.ops.stateless import (
    allocate,
    attend,
    check_tables,
    make_plan,
    merge_attention,
    plan_step,
    read,
    store,
    write_pages,
)

__all__ = [
    "Plan",
    "Storage",
    "allocate",
    "attend",
    "check_tables",
    "make_plan",
    "merge_attention",
    "plan_step",
    "read",
    "store",
    "write_pages",
]
