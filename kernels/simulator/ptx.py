"""Translating the PTX that Triton emits into the instructions of state.h."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from enum import IntEnum, IntFlag
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Kind = IntEnum("Kind", "UNSIGNED SIGNED FP32 FP16 BF16 TF32", start=0)
Flag = IntFlag("Flag", "FLUSHES KEEPS_NAN APPROXIMATE SHARED TRANSPOSED CLAMPS A_IN_REGISTERS")

_SPECIAL = ["%tid.x", *(f"%{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz")]
_SHARED_BASE, _UNWRITTEN = 1024, 0xDEADBEEFFFFFFFFF  # the latter is a NaN at every width
_KINDS = {"b": Kind.UNSIGNED, "u": Kind.UNSIGNED, "s": Kind.SIGNED, "bf": Kind.BF16, "tf": Kind.TF32}
_FLAGS = {"ftz": Flag.FLUSHES, "NaN": Flag.KEEPS_NAN, "full": Flag.APPROXIMATE, "approx": Flag.APPROXIMATE}
_FLAGS |= {"shared": Flag.SHARED, "shared::cta": Flag.SHARED, "trans": Flag.TRANSPOSED, "clamp": Flag.CLAMPS}
# A bit each for less, equal, greater and unordered.
_COMPARISONS = {
    "lt": 1,
    "eq": 2,
    "le": 3,
    "gt": 4,
    "ne": 5,
    "ge": 6,
    "num": 7,
    "nan": 8,
    "lo": 1,
    "ls": 3,
    "hi": 4,
    "hs": 6,
}
_COMPARISONS |= {f"{name}u": _COMPARISONS[name] | 8 for name in ("lt", "eq", "le", "gt", "ne", "ge")}
_MODES = {"shfl": ["idx", "bfly", "up"], "redux": ["add", "min", "max"], "shf": ["l", "r"]}
# Launches run one after another, and products at once.
_NO_EFFECT = "fence", "bar.warp", "griddepcontrol", "wgmma.fence", "wgmma.commit", "wgmma.wait"
_UNKNOWN_MODIFIERS = {"rni", "rmi", "rpi", "rz", "sat", "local", "f64"}
_PARAMETER_FORMATS = {"u64": "Q", "b64": "Q", "u32": "I", "b32": "I", "s32": "I", "f32": "I"}


class Type(NamedTuple):
    kind: int
    bits: int
    halves: int


class Program(NamedTuple):
    instructions: NDArray[np.int32]
    operands: NDArray[np.int32]
    initial: NDArray[np.uint64]  # each register's first value. Constants and parameters are registers too
    parameters: list[tuple[str, int]]  # each one's `struct` format and register
    statements: list[str]


class _Registers(dict[str, int]):
    def __init__(self) -> None:
        super().__init__({name: number for number, name in enumerate(_SPECIAL)})
        self.initial = [0] * len(_SPECIAL)

    def __missing__(self, name: str) -> int:
        if name == "global_smem":
            value = _SHARED_BASE
        elif name.startswith("0f"):
            value = int(name[2:], 16)
        elif re.match(r"-?\d", name):
            value = int(name.rstrip("U"), 0) % 2**64
        elif re.match(r"%(r|rd|rs|p|f)\d|[^%]", name):
            value = _UNWRITTEN
        else:
            raise NotImplementedError(f"the simulator lacks the register {name}")
        self[name] = len(self.initial)
        self.initial.append(value)
        return self[name]


def _type_of(word: str) -> Type | None:
    if word == "pred":
        return Type(Kind.UNSIGNED, 1, 1)
    match = re.fullmatch(r"(b|u|s|f|bf|tf)(8|16|32|64)(x2)?", word)
    if match is None:
        return None
    kind = _KINDS.get(match[1], Kind.FP32 if match[2] == "32" else Kind.FP16)
    return Type(kind, int(match[2]), 2 if match[3] else 1)


def _statements(ptx: str) -> Iterator[tuple[list[str], str]]:
    """Each instruction of the kernel, with the labels that lead to it."""
    body = ptx[ptx.index("{", ptx.index(".entry")) + 1 :].split(".section")[0]
    labels: list[str] = []
    for piece in re.sub(r"//.*|^\s*\.(loc|file|pragma)\b.*", "", body, flags=re.MULTILINE).split(";"):
        statement = piece.lstrip("{} \t\n")
        while label := re.match(r"(\$\w+):[\s{}]*", statement):
            labels.append(label[1])
            statement = statement[label.end() :]
        if statement and not statement.startswith("."):
            yield labels, statement
            labels = []


def _operation(name: str, rest: str, result: Type) -> tuple[str, int]:
    """The operation's name in state.h, and its variant."""
    base, *words = name.split(".")
    if name.startswith(_NO_EFFECT):
        return "nop", 0
    if (
        _UNKNOWN_MODIFIERS & set(words)
        or (base == "prmt" and len(words) > 1)
        or (base == "atom" and "add" not in words)
    ):
        raise NotImplementedError(f"the simulator lacks {name}")
    if base == "ld" and "param" in words:
        return "mov", 0
    if base == "mov" and "{" in rest:
        return "unpack" if rest.startswith("{") else "pack", 0
    if base in ("mul", "mad") and words[0] in ("wide", "hi"):
        return base + words[0], 0
    if base == "cvt" and result.halves == 2:
        return "cvt2", 0
    if base == "cp":
        return {"commit_group": "commit", "wait_group": "wait"}.get(words[1], "cp"), 0
    if base == "setp":
        return base, _COMPARISONS[words[0]]
    if base == "wgmma":
        return base, int(re.findall(r"m64n(\d+)", name)[0])
    if base in _MODES:
        return base, next(_MODES[base].index(word) for word in words if word in _MODES[base])
    return base, 0


def translate(ptx: str, operations: Mapping[str, int]) -> Program:
    statements, registers = list(_statements(ptx)), _Registers()
    targets = {label: number for number, (labels, _) in enumerate(statements) for label in labels}
    instructions, operands = [], []
    for _, statement in statements:
        negated, predicate, name, rest = re.findall(r"(?s)(?:@(!?)(%?\w+)\s+)?([\w.:]+)\s*(.*)", statement)[0]
        types = [x for x in map(_type_of, name.split(".")[1:]) if x] or [Type(Kind.UNSIGNED, 0, 1)]
        operation, variant = _operation(name, rest, types[0])
        if operation not in operations:
            raise NotImplementedError(f"the simulator lacks {name}")
        flags = Flag(sum({_FLAGS.get(word, 0) for word in name.split(".")}))
        names = re.findall(r"[-%$\w.]+", re.sub(r"\[([^\]+]*)\]", r"[\1+0]", rest))
        if operation == "bra":
            variant, names = targets[names[0]], []
        if operation == "wgmma" and rest.count("{") == 2:
            flags |= Flag.A_IN_REGISTERS
        own = types[1] if operation in ("mma", "wgmma") else types[0]
        guard = registers[predicate] if predicate else -1, bool(negated)
        instructions.append(
            [operations[operation], *own, *types[-1][:2], variant, flags, *guard, len(names), len(operands)]
        )
        operands += [registers[x] for x in names] + [0] * 3  # arithmetic reads three sources, however many it has
    declared = re.findall(r"\.param \.(\w+)[^,]*?(\w+_param_\d+)", ptx[: ptx.index("{", ptx.index(".entry"))])
    parameters = [(_PARAMETER_FORMATS[kind], registers[name]) for kind, name in declared]
    arrays = np.array(instructions, np.int32), np.array(operands, np.int32), np.array(registers.initial, np.uint64)
    return Program(*arrays, parameters, [statement for _, statement in statements])
