"""Triton's interpreter patches its language again at every call of a jit function, which takes half of its time."""

from triton.runtime import interpreter

_patch, _launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
_patched = set()  # the modules whose functions have been called in this launch


def _patch_once(function):
    if id(function.__globals__) not in _patched:
        _patched.add(id(function.__globals__))
        return _patch(function)


def _launch_afresh(*args, **kwargs):
    _patched.clear()
    try:
        return _launch(*args, **kwargs)
    finally:
        _patched.clear()


def install():
    interpreter._patch_lang, interpreter.GridExecutor.__call__ = _patch_once, _launch_afresh
