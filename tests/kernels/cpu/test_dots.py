"""Each form of the byte products: against the plain twin and whole numbers where it runs, and compiled where not."""

import ctypes

import pytest
import torch

pytest.importorskip("numba")

import llvmlite.binding as llvm
from llvmlite import ir

from kvquant.kernels.cpu.dots import FORMS, MAX_CODE_BITS
from kvquant.kernels.cpu.lanes import LANES
from kvquant.kernels.cpu.target import FEATURES

X86, ARM = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu"
INSTRUCTIONS = {  # for signed and for unsigned digits
    "AVX-512 VNNI": (X86, "vpdpbusd", "vpdpbusd"),
    "AVX-512": (X86, "vpmaddubsw", "vpmaddubsw"),
    "AVX-VNNI": (X86, "vpdpbusd", "vpdpbusd"),
    "AVX2": (X86, "vpmaddubsw", "vpmaddubsw"),
    "Arm dot product": (ARM, "sdot", "udot"),
    "plain": (X86, "pmaddwd", "pmaddwd"),
}


def summing(form, signed):
    """void sum(out, codes, digits, steps), for one step or more."""
    vector, count = ir.VectorType(ir.IntType(32), LANES), ir.IntType(64)
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [vector.as_pointer()] * 3 + [count]), "sum")
    out, codes, digits, steps = function.args
    start, loop, end = (function.append_basic_block() for _ in range(3))
    ir.IRBuilder(start).branch(loop)
    builder = ir.IRBuilder(loop)
    step, sums = builder.phi(count), builder.phi(vector)
    added = form.add_products(builder, sums, *(builder.load(builder.gep(x, [step])) for x in (codes, digits)), signed)
    following = builder.add(step, count(1))
    for phi, first, later in (step, count(0), following), (sums, vector(None), added):
        phi.add_incoming(first, start)
        phi.add_incoming(later, loop)
    builder.cbranch(builder.icmp_signed("<", following, steps), loop, end)
    builder = ir.IRBuilder(end)
    builder.store(form.read(builder, added, signed), out)
    builder.ret_void()
    return llvm.parse_assembly(str(module))


def machine(form, triple):
    return llvm.Target.from_triple(triple).create_target_machine(features=f"+{form.feature}" if form.feature else "")


def run(form, signed, codes, digits):
    engine = llvm.create_mcjit_compiler(summing(form, signed), machine(form, llvm.get_process_triple()))
    engine.finalize_object()
    out = torch.empty(LANES, dtype=torch.int32)
    call = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)(engine.get_function_address("sum"))
    call(out.data_ptr(), codes.data_ptr(), digits.data_ptr(), len(codes))
    return out


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("bits", range(2, MAX_CODE_BITS + 1))
def test_a_form_is_exact_up_to_its_capacity(name, signed, bits):
    form = FORMS[name]
    if form.feature not in {None, *FEATURES}:
        pytest.skip(f"needs {form.feature}")
    shape, dtype = (form.capacity >> bits, LANES, 4), torch.int8 if signed else torch.uint8
    least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    codes = torch.randint(2**bits, shape, dtype=torch.uint8)
    digits = torch.randint(least, most + 1, shape, dtype=dtype)
    codes[:, :4] = 2**bits - 1
    digits[:, 0], digits[:, 1] = least, most
    digits[:, 2], digits[:, 3] = torch.tensor([least, least, most, most]), torch.tensor([most, least, least, most])
    want = (codes.int() * digits.int()).sum((0, 2))
    for each in form, FORMS["plain"]:
        assert run(each, signed, codes, digits).tolist() == want.tolist()


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("signed", [True, False])
def test_a_form_compiles_to_its_instruction(name, signed):
    triple, *instructions = INSTRUCTIONS[name]
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    try:
        target = machine(FORMS[name], triple)
    except RuntimeError:
        pytest.skip(f"this build of LLVM has no target for {triple}")
    assert instructions[not signed] in target.emit_assembly(summing(FORMS[name], signed))
