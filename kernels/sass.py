"""A compiled kernel's registers, spills and loops, read from its machine code.

A loop runs from a backward branch's target to the branch. Counts are static: a predicated
instruction, and each arm of a branch, counts once.
"""

from __future__ import annotations

import re
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from triton import knobs
from triton.compiler import CompiledKernel

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);[^\n]*\s*/\* (0x\w+)")
# Clocks: round figures from published microbenchmarks. A global load counts as a miss in L1.
_LATENCY = {"LDG": 500, "LDL": 35, "LDS": 30, "LDSM": 33, "SHFL": 25, "MUFU": 20, "S2R": 25, "LDC": 30}
_OTHER_LATENCY, _OPERAND_READ, _BARRIER = 20, 12, 25
_USAGE = re.compile(r"REG:(\d+) STACK:(\d+)")


class Instruction(NamedTuple):
    address: int
    predicate: str
    opcode: str  # with modifiers, such as LDGSTS.E.BYPASS.128
    operands: str
    control: int  # from its lowest bit: stall:4, yield:1, write barrier:3, read barrier:3, barriers waited for:6


class Code(NamedTuple):
    instructions: list[Instruction]

    def matching(self, pattern: str) -> list[Instruction]:
        """Instructions whose opcode starts with `pattern`, without the padding that never runs."""
        return [i for i in self.instructions if re.match(pattern, i.opcode) and i.predicate != "@!PT"]

    def clocks(self) -> int:
        """A model, not a timing: the stalls and waits that ptxas encoded, for one warp that takes no branch."""
        now, ready = 0, [0] * 8
        for instruction in self.instructions:
            name, control = instruction.opcode.split(".")[0], instruction.control
            now = max([now, *(ready[barrier] for barrier in range(6) if control >> (11 + barrier) & 1)])
            written, read = control >> 5 & 7, control >> 8 & 7
            ready[written] = max(ready[written], now + _LATENCY.get(name, _OTHER_LATENCY))
            ready[read] = max(ready[read], now + _OPERAND_READ)
            now += max(1, control & 15) + _BARRIER * (name == "BAR")
        return now

    def awaited_loads(self) -> list[Instruction]:
        """The loads from global memory into registers that a later instruction of this code waits for."""

        def is_awaited(load: Instruction) -> bool:
            barrier = load.control >> 5 & 7
            return any(i.control >> (11 + barrier) & 1 for i in self.instructions if i.address > load.address)

        return list(filter(is_awaited, self.matching(r"LDG\.")))

    def mix(self) -> Counter[str]:
        return Counter(
            i.opcode if re.match("LD|ST|HG?MMA", i.opcode) else i.opcode.split(".")[0] for i in self.instructions
        )


class Listing(NamedTuple):
    registers: int
    stack_bytes: int
    code: Code
    loops: list[Code]  # innermost loops only

    @property
    def clocks_outside_loops(self) -> int:
        return self.code.clocks() - sum(loop.clocks() for loop in self.loops)

    @property
    def page_loop(self) -> Code:
        """The loop over pages: the one whose products are fp16 and that has the most of them."""
        return max(self.loops, key=lambda loop: len(loop.matching(r"HG?MMA(?!.*(BF16|TF32))")))


def _dump(cubin: bytes, option: str) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(cubin)
        command = [knobs.nvidia.cuobjdump.path, option, str(path)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def usage(cubin: bytes) -> tuple[int, int]:
    """A thread's registers and bytes of stack."""
    registers, stack_bytes = _USAGE.findall(_dump(cubin, "-res-usage"))[0]
    return int(registers), int(stack_bytes)


def serializes_products(kernel: CompiledKernel) -> bool:
    """Whether ptxas makes each warp-group product wait for the one before. Triton hides that warning."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.ptx").write_text(kernel.asm["ptx"])
        command = [knobs.nvidia.ptxas.path, "-v", "--gpu-name=sm_90a", "kernel.ptx"]
        return "serialized" in subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr


def disassemble(kernel: CompiledKernel) -> Listing:
    text = _dump(kernel.asm["cubin"], "-sass")
    code = [
        Instruction(int(m[1], 16), (m[2] or "").strip(), m[3], m[4].strip(), int(m[5], 16) >> 41)
        for m in _INSTRUCTION.finditer(text)
    ]
    ends = {}
    for instruction in Code(code).matching("BRA"):
        target = re.search(r"0x([0-9a-f]+)$", instruction.operands)
        if target and int(target[1], 16) < instruction.address:
            ends[int(target[1], 16)] = instruction.address
    inner = [(start, end) for start, end in ends.items() if not any(start < other <= end for other in ends)]
    registers, stack_bytes = usage(kernel.asm["cubin"])
    return Listing(
        registers,
        stack_bytes,
        Code(code),
        [Code([i for i in code if start <= i.address <= end]) for start, end in inner],
    )
