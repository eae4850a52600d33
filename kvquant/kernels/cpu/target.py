"""What the processor that Numba compiles for can do. Nothing here is required: it only chooses the faster way."""

from numba.core.registry import cpu_target

_triple, _, _listed = cpu_target.target_context.codegen().magic_tuple()
_features = _listed.split(",")

# Where the processor cannot, LLVM would call a function that Numba does not link.
CONVERTS_FP16 = _triple.startswith(("aarch64", "arm64")) or ("+f16c" in _features and "-avx" not in _features)
# One register then holds a whole vector, so four rows' sums are too few to keep the multipliers busy.
WIDE_REGISTERS = "+avx512bw" in _features
