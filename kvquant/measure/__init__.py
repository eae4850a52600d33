"""Measuring a cache: its error on a model and its time. The commands and the benchmarks share this code."""
