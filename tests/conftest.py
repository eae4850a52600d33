import importlib
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

from kvquant.format.layout import FORMATS
from kvquant.kernels import backends

MOCK_CUDA = os.environ.get("KVQUANT_MOCK_CUDA") == "1"
if MOCK_CUDA:
    importlib.import_module("mock_cuda").install()
if not torch.cuda.is_available() and "KVQUANT_SIMULATED_ARCH" not in os.environ:
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported
    importlib.import_module("quick_interpreter").install()
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that start compilers or whole scripts")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("slow: pass --slow")
    if item.get_closest_marker("gpu") and (MOCK_CUDA or not torch.cuda.is_available()):
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, or KVQUANT_MOCK_CUDA=1")
    torch.manual_seed(0)


@pytest.fixture(params=backends.NAMES)
def backend(request):
    if request.param == "cpu" and torch.cuda.is_available():
        pytest.skip("the tests' tensors are on the GPU: hide it with CUDA_VISIBLE_DEVICES=")
    return request.param


@pytest.fixture(params=list(FORMATS))
def fmt(request):
    return request.param
