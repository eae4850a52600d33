"""The CPU back end in processes of its own: other targets, forks, and the cache of compiled code."""

import shutil

import pytest
from harness import DEVICE, ROOT, run_python

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="the tests' tensors are on the GPU")

STEP = """
import sys, torch, kvquant
def step():
    torch.manual_seed(0)
    cache = kvquant.PagedQuantCache(1, 8, 128, "int4", max_tokens=4096, device="cpu")
    seq = cache.add_sequence()
    for count in 3007, 1:
        cache.begin_step({seq: count})
        q, k, v = torch.randn(3, count, 8, 128).bfloat16()
        out = cache.layers[0].store(k, v) if count > 1 else cache.layers[0](q, k, v)
    return out.tolist()
"""
COMPILED = "step(); print(kvquant.__file__, 'numba.np.linalg' in sys.modules)"  # only the compiler imports that
AVX2 = "+avx2,+fma,+f16c"
FILES = "tests/kernels/test_attention.py", "tests/kernels/test_faults.py", "tests/kernels/cpu/test_loop.py"
ATTENTION_TESTS = "-m", "pytest", "-q", *FILES, "-k", "cpu and not any_step"


@pytest.mark.parametrize(
    ("name", "features"), [("generic", ""), ("haswell", AVX2), ("skylake-avx512", f"{AVX2},+avx512bw")]
)
@pytest.mark.slow
def test_other_targets(name, features, monkeypatch, tmp_path):
    present = pytest.importorskip("kvquant.kernels.cpu.target").FEATURES
    if any(feature[1:] not in present for feature in features.split(",") if feature):
        pytest.skip(f"needs {features}")
    monkeypatch.setenv("NUMBA_CPU_NAME", name)
    monkeypatch.setenv("NUMBA_CPU_FEATURES", features)
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    assert " passed" in run_python(*ATTENTION_TESTS)


@pytest.mark.slow
def test_the_loop_for_the_other_width_of_register(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    script = f"""
import pytest
from kvquant.kernels.cpu import target
target.WIDE_REGISTERS = not target.WIDE_REGISTERS
raise SystemExit(pytest.main({list(ATTENTION_TESTS[2:])}))
"""
    assert " passed" in run_python("-c", script)


def test_a_forked_child_has_threads_of_its_own():
    script = """
import os, signal
torch.set_num_threads(2)
want = step()
if not os.fork():
    signal.alarm(120)
    os._exit(step() != want or torch.get_num_threads() != 2)
print(os.wait()[1], step() == want)
"""
    assert run_python("-c", STEP + script).split() == ["0", "True"]


@pytest.mark.slow
def test_a_read_only_install_compiles_once_and_again_after_an_edit(tmp_path, monkeypatch):
    package = shutil.copytree(ROOT / "kvquant", tmp_path / "kvquant", ignore=shutil.ignore_patterns("__pycache__"))
    (package / "kernels" / "cpu" / "__pycache__").touch()  # not even root can write into a file
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    script = f"import sys; sys.path.insert(0, {str(tmp_path)!r})" + STEP + COMPILED
    assert [run_python("-c", script).split() for _ in range(2)] == [
        [str(package / "__init__.py"), compiled] for compiled in ("True", "False")
    ]
    with (package / "kernels" / "cpu" / "products.py").open("a") as file:
        file.write("# an edit\n")
    assert run_python("-c", script).split()[1] == "True"

    shutil.rmtree(tmp_path / "home")
    (tmp_path / "home").touch()
    warned = "import warnings; warnings.showwarning = lambda message, *_: print(message)\n"
    assert "Set NUMBA_CACHE_DIR to a writable folder" in run_python("-c", warned + script)


@pytest.mark.slow
def test_targets_keep_files_of_their_own_and_a_damaged_one_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    script = STEP + "print(hash(str(step())), 'numba.np.linalg' in sys.modules)"
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    result, _ = run_python("-c", script).split()
    (file,) = tmp_path.rglob("loop-*")
    code = file.read_bytes()
    for damaged in b"", code[:20_000] + bytes(4096) + code[24_096:]:
        file.write_bytes(damaged)
        assert run_python("-c", script).split() == [result, "True"]
    monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
    assert run_python("-c", script).split()[1] == "True"
    monkeypatch.delenv("NUMBA_CPU_NAME")
    assert len(list(tmp_path.rglob("loop-*"))) == 2
    assert run_python("-c", script).split() == [result, "False"]


def message_of(script):
    return run_python("-c", f"{STEP}\n{script}\ntry: step()\nexcept Exception as error: print(repr(error))")


def test_with_numbas_compiler_off_the_error_names_the_variable(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    assert "NUMBA_DISABLE_JIT forbids: unset it, or pass backend='reference'" in message_of("")


def test_a_numba_whose_private_interfaces_differ_is_refused():
    message = message_of("from numba.core import codegen; del codegen.CPUCodeLibrary._optimize_final_module")
    assert "does not fit Numba" in message
    assert "it has no JITCodeLibrary._optimize_final_module" in message


def test_without_numba_the_error_names_the_way_on():
    script = """
import sys
sys.modules["numba"] = None
import kvquant.hf, kvquant.ops
kvquant.PagedQuantCache(1, 1, 32, max_tokens=64, device="cpu", backend="reference")
try:
    kvquant.PagedQuantCache(1, 1, 32, max_tokens=64, device="cpu")
except ImportError as error:
    print(error)
"""
    assert "needs the numba package" in run_python("-c", script)
