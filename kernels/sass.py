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

_INSTRUCTION = re.compile(r"/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);")
_USAGE = re.compile(r"REG:(\d+) STACK:(\d+)")


class Instruction(NamedTuple):
    address: int
    predicate: str
    opcode: str  # with modifiers, such as LDGSTS.E.BYPASS.128
    operands: str


class Code(NamedTuple):
    instructions: list[Instruction]

    def matching(self, pattern: str) -> list[Instruction]:
        """Instructions whose opcode starts with `pattern`, without the padding that never runs."""
        return [i for i in self.instructions if re.match(pattern, i.opcode) and i.predicate != "@!PT"]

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
    code = [Instruction(int(m[1], 16), (m[2] or "").strip(), m[3], m[4].strip()) for m in _INSTRUCTION.finditer(text)]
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
