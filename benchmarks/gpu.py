"""The first thing to run on a GPU, from an uninstalled checkout: the kernel tests, then decode against SDPA.

python benchmarks/gpu.py [--sanitize]
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import checkout

PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
# Every kernel and every kind of step, without the tests that are large on purpose.
SANITIZED = "(ragged_decode or share_a_step or options or past_the_table) and triton and not (int8 or fp8)"


def run(label: str, command: list[str], **env: str) -> bool:
    start = time.monotonic()
    code = subprocess.run(command, cwd=checkout.ROOT, env=os.environ | env).returncode
    print(f"== {label}: {'FAILED' if code else 'passed'} in {time.monotonic() - start:.0f} s", flush=True)
    return code == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--sanitize", action="store_true", help="also run compute-sanitizer, which takes some minutes more"
    )
    parser.add_argument("--out", type=Path, default=checkout.ROOT / "out")
    args = parser.parse_args()

    import torch

    if not torch.cuda.is_available():
        parser.error("there is no CUDA device")
    # Compiles take most of the time, so the tests run in many processes. One of them has a pool beyond 4 GiB.
    workers = min(14, os.cpu_count() or 1, torch.cuda.get_device_properties(0).total_memory // (5 << 30))
    passed = [
        run(
            "kernel tests",
            [
                *PYTEST,
                f"-n{workers}",
                "tests/kernels",
                "tests/ops",
                "tests/cache/test_memory.py",
                "-k",
                "not reference and not test_compiling",
            ],
        )
    ]
    decode = "benchmarks/decode.py", "--quick", "--only=kvquant|sdpa", "--seconds=90", f"--out={args.out.resolve()}"
    passed.append(run("decode against SDPA", [sys.executable, *decode]))
    for tool in ("memcheck", "racecheck", "initcheck") if args.sanitize else ():
        # Kernels are named so as to leave PyTorch's own out. `initcheck` must see those write, so it takes them all.
        only_ours = (
            [] if tool == "initcheck" else ["--kernel-name", "regex=^(decode|merge|prefill|widen|write|write_pages)$"]
        )
        command = [
            "compute-sanitizer",
            f"--tool={tool}",
            "--error-exitcode=1",
            *only_ours,
            *PYTEST,
            "tests/kernels",
            "-k",
            SANITIZED,
        ]
        passed.append(
            run(tool, command, PYTORCH_NO_CUDA_MEMORY_CACHING="1", KVQUANT_TEST_UNFILLED=str(int(tool == "initcheck")))
        )
    raise SystemExit(not all(passed))


if __name__ == "__main__":
    main()
