"""The GPU back end: Triton kernels and their launchers."""
