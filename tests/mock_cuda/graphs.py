"""Graphs, which repeat the work of their capture on the same memory and run none of its Python."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import _disable_current_modes

from mock_cuda import queue


class Graph:
    def __init__(self):
        self.work = []

    def replay(self):
        with _disable_current_modes():
            for work in self.work:
                work()


@contextmanager
def capture(graph):
    queue.wait("a capture")
    queue.recording = graph.work
    try:
        yield
    finally:
        queue.recording = None


def compile_to_a_graph(function, *, mode, **options):
    """`torch.compile(mode="reduce-overhead")` without the compiler: one graph for each shape and each other argument.

    It has no guards, so it does not notice that a tensor has moved and capture anew, as the real one would.
    """
    assert mode == "reduce-overhead"
    known = {}

    def call(**arguments):
        given = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
        key = tuple(x.shape if name in given else id(x) for name, x in arguments.items())
        if key not in known:
            graph, static = Graph(), arguments | {name: x.clone() for name, x in given.items()}
            with mock.patch.object(torch.compiler, "_is_compiling_flag", True), capture(graph):
                known[key] = graph, static, function(**static)
        graph, static, result = known[key]
        for name, x in given.items():
            static[name].copy_(x)
        graph.replay()
        return result

    return call
