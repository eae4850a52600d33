"""Run the kernel tests on the PTX that Triton compiles for a card, through Triton's real launcher, without a GPU.

    python kernels/simulate.py 90              # every kernel test, for sm_90
    python kernels/simulate.py 80 -k ragged    # any other argument goes to pytest

It needs gcc and g++. It checks results, bounds, alignment and barriers. It does not see what ptxas does afterwards,
runs launches one after another, and gives no times.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
TESTS = [f"tests/kernels/test_{name}.py" for name in ("attention", "chunks", "codec", "faults", "graphs", "rounding")]
TESTS.append("tests/ops/test_engines.py")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("arch", choices=["80", "86", "89", "90"])
    parser.add_argument("-k", default="", help="pytest's expression, within the tests of the Triton back end")
    args, others = parser.parse_known_args()
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    env |= {"KVQUANT_SIMULATED_ARCH": args.arch, "CUDA_VISIBLE_DEVICES": ""}
    env["PYTHONPATH"] = os.pathsep.join([str(HERE), str(HERE.parent)])
    chosen = "(triton or replay or captured)" + (f" and ({args.k})" if args.k else "")
    command = [sys.executable, "-m", "pytest", "-p", "simulator.plugin", "-n", "auto", "-k", chosen, *others, *TESTS]
    sys.exit(subprocess.run(command, cwd=HERE.parent, env=env).returncode)


if __name__ == "__main__":
    main()
