"""The CPU loop's own conversions and functions, against PyTorch's."""

import ctypes

import pytest
import torch
from harness import same

numba = pytest.importorskip("numba")

from kvquant.kernels.cpu import numerics  # noqa: E402
from kvquant.kernels.cpu.lanes import LANES, load, store  # noqa: E402
from kvquant.kernels.cpu.pointers import Pointer  # noqa: E402

HALVES = torch.arange(-(2**15), 2**15).short()
KINDS = {torch.int16: Pointer(numba.int16), torch.float32: Pointer(numba.float32)}


def apply(function, x, dtype):
    @numba.cfunc(numba.void(KINDS[x.dtype], KINDS[dtype], numba.int64))
    def each(source, target, count):
        for i in range(0, count, LANES):
            store(target + i, function(load(source + i)))

    y, call = torch.empty(len(x), dtype=dtype), ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3)(each.address)
    call(x.data_ptr(), y.data_ptr(), len(x))
    return y


def assert_same_numbers(got, want):
    assert torch.equal(got.isnan(), want.isnan())
    assert same(got[~want.isnan()], want[~want.isnan()])


@pytest.mark.parametrize("name", ["from_fp16", "_assemble_halves"])
def test_every_fp16_number_widens_exactly(name):
    assert_same_numbers(apply(getattr(numerics, name), HALVES, torch.float32), HALVES.view(torch.float16).float())


@pytest.mark.parametrize(("name", "dtype"), [("to_fp16", torch.float16), ("to_bf16", torch.bfloat16)])
def test_narrowing_rounds_to_even_at_and_around_every_tie(name, dtype):
    exact, following = (x.view(dtype).double() for x in (HALVES, HALVES + 1))
    ties = ((exact + following) / 2).float().view(torch.int32)
    anything = torch.randint(-(2**31), 2**31, (2**16,), dtype=torch.int32)
    x = torch.cat([ties - 1, ties, ties + 1, anything]).view(torch.float32)
    x = torch.cat([x, exact.float(), torch.linspace(65_504, 65_536, 64)])
    assert_same_numbers(apply(getattr(numerics, name), x, torch.int16).view(dtype), x.to(dtype))


def test_exp2():
    x = torch.linspace(-80, 0, 2**16)
    torch.testing.assert_close(apply(numerics.exp2, x, torch.float32).double(), x.double().exp2(), rtol=3e-7, atol=0)
    edges = apply(numerics.exp2, torch.tensor([0, -81, -torch.inf, torch.nan] * 4), torch.float32)
    assert_same_numbers(edges, torch.tensor([1, 0, 0, torch.nan] * 4))


def test_tanh_keeps_its_relative_error_near_zero():
    x = torch.logspace(-20, 20, 2**16)
    x = torch.cat([x, -x])
    torch.testing.assert_close(apply(numerics.tanh, x, torch.float32).double(), x.double().tanh(), rtol=1e-6, atol=0)
