"""Making a call fail at each of its lines, or at each of its tensor operations, in turn."""

import io
import itertools
import pickle
import sys
import zlib
from contextlib import contextmanager

import torch
from harness import ROOT
from torch.utils._python_dispatch import TorchDispatchMode

PURE = str(ROOT / "kvquant" / "format"), "codec.py"  # they change nothing, so the line that calls them stands for them


@contextmanager
def interrupt_at_line(number, within=""):
    """Ctrl-C just before kvquant's line of this number, counted as they run in the folder `within`."""
    lines, source = itertools.count(), str(ROOT / "kvquant" / within)

    def on_line(frame, event, argument):
        if event == "line" and next(lines) == number:
            raise KeyboardInterrupt
        return on_line

    def on_call(frame, event, argument):
        name = frame.f_code.co_filename
        return on_line if name.startswith(source) and not any(part in name for part in PURE) else None

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)


class fail_at_allocation(TorchDispatchMode):
    """MemoryError from the tensor operation of this number, among those that are not views."""

    def __init__(self, number):
        super().__init__()
        self.left = number

    def __exit__(self, kind, error, traceback):
        super().__exit__(kind, error, traceback)
        if self.left < 0 and kind is ValueError:  # what torch makes of it while safetensors reads a file
            raise MemoryError from error

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.left -= not function.is_view
        if self.left == -1 and not function.is_view:
            raise MemoryError
        return function(*args, **kwargs or {})


class _Fingerprint(pickle.Pickler):
    def persistent_id(self, x):
        return zlib.crc32(x.contiguous().view(torch.uint8).numpy()) if isinstance(x, torch.Tensor) else None


def distinct(caches):
    """Most lines change nothing, and a cache that is the same in every bit need not be examined twice."""
    seen = set()
    for cache in caches:
        cache.tensors()  # finishes a repair
        _Fingerprint(state := io.BytesIO()).dump(cache)
        if state.getvalue() not in seen:
            seen.add(state.getvalue())
            yield cache


def failed_runs(fault, build, call):
    """For each point at which `call(state)` can fail, the state that `build()` made and the failure left."""
    for number in itertools.count():
        state = build()
        try:
            with fault(number):
                call(state)
        except (KeyboardInterrupt, MemoryError):
            yield state
        else:
            return
