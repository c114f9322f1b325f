"""A stand-in for a CUDA GPU: CPU tensors that are marked as being on one, and that are refused what CUDA refuses.

It shows that code would run on a GPU, and how often it would wait for it. It says nothing about speed.
"""

import warnings
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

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


class Graph(TorchDispatchMode):
    """As a CUDA graph does, it repeats the very operations on the very tensors, whatever Python has done since."""

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if not (function.is_view or function.__name__.startswith("_unsafe_view")):
            self._calls.append((function, args, kwargs or {}, _leaves(result)))
        return result

    def replay(self):
        with torch._C.DisableTorchFunction():
            for function, args, kwargs, results in self._calls:
                for old, new in zip(results, _leaves(function(*args, **kwargs)), strict=True):
                    if isinstance(old, torch.Tensor) and old is not new:
                        old.copy_(new)


class StandIn(TorchFunctionMode):
    syncs = 0
    """How often the host has had to wait for the device."""
    operations = 0
    _mapping = _capturing = False

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            return self._attribute(function, args)
        if name in ("_parse_to", "__deepcopy__"):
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
        if self._capturing and function.__name__ in ("to", "as_tensor", "asarray", "tensor", "cpu"):
            raise RuntimeError("a transfer is not permitted when stream is capturing")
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

    @contextmanager
    def capture(self, graph, **options):
        self._capturing, syncs = True, self.syncs
        with graph:
            yield
        self._capturing = False
        if self.syncs > syncs:
            raise RuntimeError("a wait is not permitted when stream is capturing")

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
        patch.setattr(torch.cuda, "CUDAGraph", Graph)
        patch.setattr(torch.cuda, "graph", stand_in.capture)
        yield stand_in


class Card:
    """A real GPU, with the stand-in's counts."""

    def __init__(self, warned):
        self._warned, self._earlier = warned, self._allocations()

    def _allocations(self):
        return torch.cuda.memory_stats().get("allocation.all.allocated", 0)

    @property
    def operations(self):
        return self._allocations() - self._earlier

    @property
    def syncs(self):
        return sum("synchronizing" in str(warning.message) for warning in self._warned)


@contextmanager
def any_gpu():
    """The machine's GPU if it has one, and otherwise the stand-in."""
    if not torch.cuda.is_available():
        with cuda_stand_in() as stand_in:
            yield stand_in
        return
    with warnings.catch_warnings(record=True) as warned:
        warnings.filterwarnings("always", ".*synchronizing")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield Card(warned)
        finally:
            torch.cuda.set_sync_debug_mode("default")
