"""Triton kernels and their launchers. `layout` and `settings` import neither torch nor Triton."""
