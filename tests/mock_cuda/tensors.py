"""Tensors that say `cuda:0` and hold their numbers on the CPU, and the rules for operations on them."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map

from mock_cuda import queue

aten = torch.ops.aten
COPIES = aten.copy_.default, aten._to_copy.default
INDEXING = aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default
WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, numbers):
        layout = {"strides": numbers.stride(), "storage_offset": numbers.storage_offset(), "dtype": numbers.dtype}
        x = torch.Tensor._make_wrapper_subclass(cls, numbers.shape, device="cuda:0", **layout)
        x.numbers = numbers
        return x

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})

    def __repr__(self):
        with _disable_current_modes():
            return f"cuda:{self.numbers!r}"

    def data_ptr(self):
        return self.numbers.data_ptr()

    def tolist(self):
        return self.cpu().tolist()


def pin_memory(x):
    pinned = x.clone()
    pinned.untyped_storage().is_mock_pinned = True
    return pinned


def is_pinned(x):
    return hasattr(x.untyped_storage(), "is_mock_pinned")


def _on_host(x):
    if isinstance(x, torch.device) and x.type == "cuda":
        return torch.device("cpu")
    return x.numbers if isinstance(x, OnDevice) else x


def _as_pointer(x):
    if isinstance(x, torch.Tensor) and not isinstance(x, OnDevice):
        raise ValueError("mock CUDA: a kernel cannot read a tensor on the CPU")
    return _on_host(x)


def launch(kernel, *args, **kwargs):
    args = tree_map(_as_pointer, args)
    queue.submit(lambda: kernel(*args, **kwargs))


def _flash(q, k, v, dropout_p=0.0, is_causal=False, return_debug_mask=False, *, scale=None):
    if q.dtype == torch.float32 or q.shape[-1] > 256 or q.shape[-1] % 8:
        raise RuntimeError(f"mock CUDA: flash attention has no kernel for {q.dtype} and {q.shape}")
    for x in q, k, v:
        strides = [stride for stride, size in zip(x.stride()[:-1], x.shape, strict=False) if size > 1]
        if x.stride(-1) != 1 or x.data_ptr() % 16 or any(stride % 8 for stride in strides):
            raise RuntimeError("mock CUDA: misaligned address in flash attention")
    wide = (x.float() for x in (q, k, v))
    out, lse = aten._scaled_dot_product_flash_attention_for_cpu(*wide, is_causal=is_causal, scale=scale)
    return out.to(q.dtype), lse.contiguous(), None, None, q.shape[2], k.shape[2], *(torch.empty(0) for _ in range(3))


def _check_copy(op, args, kwargs, to_device):
    """Returns whether it is a copy to the host that nobody has waited for."""
    source = args[1] if op is aten.copy_.default else args[0]
    queued = kwargs.get("non_blocking") or (op is aten.copy_.default and args[2:] == (True,))
    if isinstance(source, OnDevice) == to_device:
        return False
    if not queued or (to_device and not is_pinned(source)):
        queue.wait("a copy that blocks")
    return queued and not to_device


def _check_devices(op, args, operands):
    """A tensor on the CPU may meet one on the device only as a scalar or as an index."""
    if op in INDEXING:
        indices = [x for x in args[1] if x is not None]
        if any(not isinstance(x, OnDevice) or x.dtype == torch.bool for x in indices):
            queue.wait("indexing by a mask or from the host")
        operands = [args[0], *args[2:3]]
    elif WAITING & set(op.tags):
        queue.wait(str(op))
    written = op in INDEXING or op._schema.is_mutable
    if any(not isinstance(x, OnDevice) and (x.dim() or (written and x is args[0])) for x in operands):
        raise RuntimeError(f"mock CUDA: expected all tensors of {op} to be on the same device")


def _compute(op, args, kwargs):
    """While a graph is captured, nothing that exists is changed. Each replay fills the same results again."""
    function = _flash if op is aten._scaled_dot_product_flash_attention.default else op
    if op._schema.is_mutable:
        queue.submit(lambda: function(*args, **kwargs))
        return kwargs.get("out", args[0])
    result = function(*args, **kwargs)

    def repeat():
        for old, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
            if isinstance(old, torch.Tensor):
                old.copy_(new)

    if queue.is_capturing() and not op.is_view and "empty" not in op.name():
        queue.submit(repeat)
    return result


def _run(op, args, kwargs):
    operands = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    on_device = [x for x in operands if isinstance(x, OnDevice)]
    to_device = kwargs["device"].type == "cuda" if kwargs.get("device") else bool(on_device)
    if not (on_device or to_device):
        return op(*args, **kwargs)
    if op.namespace != "aten":  # the operations inside it are the ones to check
        with DeviceRules():
            return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
    lands_later = False
    if op in COPIES:
        to_device = isinstance(args[0], OnDevice) if op is aten.copy_.default else to_device
        lands_later = _check_copy(op, args, kwargs, to_device)
    elif not kwargs.get("device"):
        _check_devices(op, args, operands)
    result = _compute(op, *tree_map(_on_host, (args, kwargs | dict.fromkeys(kwargs.keys() & {"pin_memory"}))))
    if lands_later:
        result.untyped_storage().is_mock_pinned = True
        queue.land_later(result)
    if op._schema.is_mutable:
        target = kwargs.get("out", args[0])
        if to_device and (target.shape, target.stride()) != (result.shape, result.stride()):
            torch._functionalize_unsafe_set(target, OnDevice(result))
        return target
    return tree_map(lambda x: OnDevice(x) if to_device and isinstance(x, torch.Tensor) else x, result)


class DeviceRules(TorchDispatchMode):
    """It also sees the operations that make a tensor on the device from nothing."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return _run(op, args, kwargs or {})
