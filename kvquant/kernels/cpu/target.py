"""What the processor that Numba compiles for can do. Nothing here is required: it only chooses the faster way."""

from kvquant.kernels.cpu.internals import compiles_for

_triple, _, _listed = compiles_for()
# Numba turns off AVX, and with it all that builds on it, by adding "-avx".
FEATURES = frozenset(x[1:] for x in _listed.split(",") if x.startswith("+") and "-avx" not in _listed.split(","))

# Where the processor cannot, LLVM would call a function that Numba does not link.
CONVERTS_FP16 = _triple.startswith(("aarch64", "arm64")) or "f16c" in FEATURES
# One register then holds a whole vector, and there are enough for twice as many sums.
WIDE_REGISTERS = "avx512bw" in FEATURES
