"""The device's one stream. Work runs at once, but a queued copy to the host lands only when the host waits for it."""

import time

from torch.utils._python_dispatch import _disable_current_modes

recording = None  # the work of the graph that is being captured
_busy = False
_landing = []


def is_capturing():
    return recording is not None


def submit(work):
    if is_capturing():
        recording.append(work)
    else:
        with _disable_current_modes():
            work()


def land_later(target):
    """Until then it holds NaN, or ones in every bit."""
    arrived = target.clone()
    target.fill_(float("nan") if target.is_floating_point() else -1)
    _landing.append((target, arrived))


def _land(copies):
    with _disable_current_modes():
        for target, arrived in copies:
            target.copy_(arrived)


def _refuse_under_capture(call):
    if is_capturing():
        raise RuntimeError(f"mock CUDA: {call} is not permitted while the stream is capturing")


def wait(call):
    global _busy
    _refuse_under_capture(call)
    _land(_landing)
    _landing.clear()
    _busy = False


def keep_busy(cycles):
    """Until the host next waits for all that is queued."""
    global _busy
    _busy = True


class Stream:
    def __init__(self, device=None):
        pass

    def query(self):
        _refuse_under_capture("a query")
        return not _busy

    def synchronize(self=None):
        wait("synchronize")


class Event:
    def __init__(self, enable_timing=False):
        self._copies, self._time = [], None

    def record(self, stream=None):
        self._copies, self._time = list(_landing), time.perf_counter()

    def synchronize(self):
        _refuse_under_capture("synchronize")
        _land(self._copies)

    def elapsed_time(self, end):
        return 1e3 * (end._time - self._time)
