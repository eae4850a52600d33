"""Compile the kernels without a GPU, and hold the decode loop to its instruction budget.

python kernels/budget.py            # the check that CI runs
python kernels/budget.py --grid     # counts and spills for every head shape of the benchmarks
"""

from __future__ import annotations

import argparse
import math
import sys
from pathlib import Path

sys.path[1:1] = [str(Path(__file__).resolve().parent.parent / folder) for folder in ("", "benchmarks")]

import checkout
import grid
import torch
import triton
from offline import CARDS, compile_step
from sass import disassemble, serializes_products

from kvquant.format.layout import PAGE

BUDGETS = {"int4": 2.5, "int8": 2.9, "fp8": 3.5}  # instructions per element, at head_dim 128 under Triton 3.6
MERGE_REGISTERS = 96
STRAY_SPILLS = 6  # instructions, of some thousands. ptxas leaves a word or two in memory where a loop just fits


def decode_loop(
    arch: int, format: str, q_heads: int, kv_heads: int, head_dim: int, tokens: int = 1
) -> dict[str, object]:
    """Where several programs read one record, for more queries or more channels than fit one, all count."""
    launches = compile_step(arch, format, q_heads, kv_heads, head_dim, tokens)
    kernel = launches["decode"].kernel
    listing, merge = disassemble(kernel), disassemble(launches["merge"].kernel)
    loop = listing.page_loop
    waits = [int(i.operands.split(",")[1], 16) for i in loop.matching("DEPBAR") if "SB0," in i.operands]
    return {
        "arch": f"sm_{arch}",
        "format": format,
        "q_heads": q_heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "tokens": tokens,
        "per_element": round(len(loop.instructions) * 32 * launches["decode"].grid[1] / (2 * PAGE * head_dim), 2),
        "registers": listing.registers,
        "spills_in_loop": len(loop.matching("LDL|STL")),
        "shared_bytes": kernel.metadata.shared,
        "copied_by_16": 16 * 32 * len(loop.matching(r"LDGSTS.*\.128")),
        "copies_left_in_flight": min(waits, default=0),
        "loads_awaited_in_loop": len(loop.awaited_loads()),
        "uncached_loads": sum(len(x.code.matching(r"LDG.*STRONG")) for x in (listing, merge)),
        "clocks_a_page": loop.clocks(),
        "clocks_outside_loops": listing.clocks_outside_loops,
        "merge_registers": merge.registers,
        "merge_clocks_a_pass": max(x.clocks() for x in merge.loops),
    }


def check_budgets() -> list[str]:
    rows = [decode_loop(arch, name, 8 * group, 8, 128) for arch in (80, 90) for name in BUDGETS for group in (4, 8)]
    print("\n".join(" ".join(f"{key}={value}" for key, value in row.items()) for row in rows))
    faults = []
    for row in rows:
        code_bytes = 2 * PAGE * 128 // (2 if row["format"] == "int4" else 1)
        rules = {
            "is over its budget": row["per_element"] > BUDGETS[row["format"]],
            "spills": row["spills_in_loop"] > 0,
            "does not copy its codes 16 bytes at a time": row["copied_by_16"] < code_bytes,
            "waits for all its copies": row["copies_left_in_flight"] == 0,
            "waits for a load of the same iteration": row["loads_awaited_in_loop"] > 0,
            "has loads that bypass the caches": row["uncached_loads"] > 0,
        }
        faults += [
            f"{row['format']} on {row['arch']} with {row['q_heads']} heads {fault}"
            for fault, found in rules.items()
            if found
        ]
    return faults


def check_launches() -> list[str]:
    """The faults that a card would show as lost time, and Triton would not mention."""
    faults = []
    for arch, *step in (90, "int8", 32, 8, 96, 1), (90, "int4", 64, 8, 128, 4), (86, "int4", 32, 8, 128, 1):
        launches, card = compile_step(arch, *step), CARDS[arch]
        kernel, programs = launches["decode"].kernel, math.prod(launches["decode"].grid)
        fitting = min(2048 // disassemble(kernel).registers, card.shared_bytes // (kernel.metadata.shared + 1024))
        if not 0.9 < programs / (card.processors * fitting) <= 1:
            faults.append(
                f"decode of {step} on sm_{arch} has {programs} programs, where {card.processors * fitting} fit"
            )
        if (registers := disassemble(launches["merge"].kernel).registers) > MERGE_REGISTERS:
            faults.append(f"the merge of {step} on sm_{arch} needs {registers} registers")
    for step in ("int4", 32, 8, 256), ("int8", 32, 8, 256), ("int4", 32, 8, 128, 4), ("int4", 16, 2, 512):
        if (spills := decode_loop(90, *step)["spills_in_loop"]) > STRAY_SPILLS:
            faults.append(f"the decode loop of {step} has {spills} spill instructions")
    for step in ("int4/int8", 32, 8, 128), ("fp8", 32, 8, 256):
        if serializes_products(compile_step(90, *step, tokens=100, options=True)["prefill"].kernel):
            faults.append(f"the chunk kernel of {step} waits for each warp-group product")
    return faults


def compile_everything() -> None:
    """Every kernel, at the shapes that need the most shared and tensor memory. Triton raises if a card has too little.

    sm_89 has sm_86's limits.
    """
    for arch in 80, 86, 90, 100, 120:
        compile_step(arch, "fp8", head_dim=256, tokens=100, dtype=torch.float32 if arch in (86, 90) else torch.bfloat16)
    for arch, name, dtype in (86, "int8", torch.float32), (86, "exact", torch.float32), (100, "fp8", torch.bfloat16):
        compile_step(arch, name, 16, 2, 512, tokens=100, dtype=dtype)
    compile_step(100, "int4", tokens=100)
    compile_step(80, "int8/int4", 7, 1, 80, tokens=4, dtype=torch.float16, options=True)
    print("every kernel compiles for sm_80, sm_86, sm_90, sm_100 and sm_120")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--grid", action="store_true")
    if parser.parse_args().grid:
        shapes = [*((*heads, 1) for heads in (grid.MAIN, *grid.OTHER_HEADS)), (*grid.MAIN, 4), (16, 2, 512, 1)]
        rows = [decode_loop(arch, name, *shape) for arch in (90, 80) for name in BUDGETS for shape in shapes]
        checkout.write_csv(checkout.RESULTS / f"instructions-triton-{triton.__version__}.csv", rows, show=True)
        return
    compile_everything()
    if triton.__version__.startswith("3.6."):
        sys.exit("\n".join(check_budgets() + check_launches()) or None)


if __name__ == "__main__":
    main()
