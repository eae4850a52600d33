"""The CPU back end: one reading loop, compiled by Numba, that serves every format, shape and option."""
