"""A stand-in for a CUDA GPU: CPU tensors that are marked as being on one, and that are refused what CUDA refuses.

It shows that code would run on a GPU, and how often it would wait for it. It says nothing about speed.
"""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

GPU = torch.device("cuda", 0)
_MARK = "is_on_stand_in"
# These need a value on the host, or a shape that depends on values.
_WAITING = {"__bool__", "__int__", "__float__", "__index__", "item", "tolist", "nonzero", "unique", "linalg_solve"}
_PRODUCTS = {"matmul", "__matmul__", "mm", "bmm", "mv", "dot"}
_ACROSS_DEVICES = {"copy_", "_has_compatible_shallow_copy_type"}


def _leaves(value):
    if isinstance(value, dict):
        value = list(value.values())
    return [leaf for part in value for leaf in _leaves(part)] if isinstance(value, tuple | list) else [value]


def _on_gpu(value):
    return getattr(value, _MARK, False)


def _marked(result, on_gpu=True):
    for leaf in _leaves(result):
        if isinstance(leaf, torch.Tensor):
            setattr(leaf, _MARK, on_gpu)
    return result


def _device_type(value):
    is_device = isinstance(value, torch.device) or (isinstance(value, str) and value.startswith(("cpu", "cuda")))
    return torch.device(value).type if is_device else None


class StandIn(TorchFunctionMode):
    syncs = 0
    """How often the host has had to wait for the device."""
    operations = 0
    _mapping = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            return self._attribute(function, args)
        if name == "_parse_to":
            return function(*args, **kwargs)
        if name in ("numpy", "__array__") and _on_gpu(args[0]):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        targets = [_device_type(value) for value in (kwargs.get("device"), *(args[1:] if name == "to" else ()))]
        if name == "to" and isinstance(args[-1], torch.Tensor) and len(args) > 1:
            targets.append("cuda" if _on_gpu(args[-1]) else "cpu")
        if target := next(filter(None, [*targets, name if name in ("cpu", "cuda") else None]), None):
            return self._moved(function if name != "cuda" else torch.Tensor.cpu, args, kwargs, target == "cuda")
        if not any(map(_on_gpu, _leaves([args, kwargs]))):
            return function(*args, **kwargs)
        self._check(name, args, kwargs)
        result = function(*args, **kwargs)
        return result if name in _ACROSS_DEVICES else _marked(result)

    def _attribute(self, function, args):
        name, result = getattr(function.__self__, "__name__", ""), function(*args)
        if function.__name__ == "__set__":
            return setattr(args[0], _MARK, _on_gpu(args[1])) if name == "data" else None
        if not _on_gpu(args[0]):
            return result
        return GPU if name == "device" else True if name == "is_cuda" else _marked(result)

    def _moved(self, function, args, kwargs, to_gpu):
        source = args[0] if args else None
        args = [torch.device("cpu") if _device_type(value) else value for value in args]
        result = function(*args, **(kwargs | {"device": "cpu"} if "device" in kwargs else kwargs))
        if not isinstance(result, torch.Tensor) or (result is source and _on_gpu(source) == to_gpu):
            return result
        self.syncs += _on_gpu(source) and not to_gpu
        # A transfer always copies, so nothing may rely on sharing memory with the source.
        return _marked(result.clone() if to_gpu or _on_gpu(source) else result, to_gpu)

    def _check(self, name, args, kwargs):
        self.operations += 1
        operands = _leaves([args, kwargs])
        if name in ("__getitem__", "__setitem__"):
            indices = [index for index in _leaves(args[1]) if isinstance(index, torch.Tensor | np.ndarray)]
            self.syncs += any(_on_gpu(index) and index.dtype == torch.bool for index in indices)
            # An index may come from the host, and a plain slice may be filled from it.
            operands = [args[0], *(args[2:] if indices or isinstance(args[-1], np.ndarray) else ())]
            self.syncs += name == "__setitem__" and not _on_gpu(args[0])
            operands = operands if _on_gpu(args[0]) or indices else []
        for operand in () if name in _ACROSS_DEVICES else operands:
            if isinstance(operand, np.ndarray) and operand.ndim:
                raise TypeError(f"{name} got a NumPy array beside a CUDA tensor")
            if isinstance(operand, torch.Tensor) and operand.ndim and not (_on_gpu(operand) or self._mapping):
                raise RuntimeError(f"expected all tensors to be on the same device, but {name} found cuda:0 and cpu")
        if name in _PRODUCTS and not args[0].is_floating_point():
            raise RuntimeError(f"{name} is not implemented for integers on CUDA")
        self.syncs += name in _WAITING

    def vmap(self, function):
        """Within a vmap, tensors are wrapped anew and lose their marks."""

        def mapped(*tensors):
            self._check("vmap", tensors, {}) if any(map(_on_gpu, tensors)) else None
            self._mapping = True
            try:
                return _marked(torch.func.vmap(function)(*tensors), _on_gpu(tensors[0]))
            finally:
                self._mapping = False

        return mapped


@contextmanager
def cuda_stand_in(free_bytes=10**11):
    with pytest.MonkeyPatch.context() as patch, StandIn() as stand_in:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 1))  # Too old for torch.compile.
        patch.setattr(torch.cuda, "mem_get_info", lambda device=None: (free_bytes, free_bytes))
        patch.setattr(torch, "vmap", stand_in.vmap)
        yield stand_in
