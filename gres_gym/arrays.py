"""One spelling for NumPy arrays and torch tensors, by way of the array API."""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = Any
"""A NumPy array, or a torch tensor on any device."""


def namespace(array: Array) -> Any:
    if isinstance(array, (np.ndarray, np.generic)):
        return np
    import array_api_compat.torch

    return array_api_compat.torch


def to_numpy(array: Array) -> np.ndarray:
    return array.detach().cpu().numpy() if hasattr(array, "detach") else np.asarray(array)


def like(reference: Array, values: Array) -> Array:
    """`values` as the kind of array that `reference` is, on its device. The dtype is kept."""
    if isinstance(reference, np.ndarray):
        return to_numpy(values)
    return namespace(reference).asarray(values, device=reference.device)


def zeros(shape: tuple[int, ...], dtype: str, device: str | None) -> Array:
    """A tensor on a torch device, or a NumPy array where `device` is None."""
    if device is None:
        return np.zeros(shape, dtype)
    import torch

    return torch.zeros(shape, dtype=getattr(torch, dtype), device=device)


def on_device(values: Array, device: str | None) -> Array:
    """`values` as a tensor on a torch device, or as a NumPy array where `device` is None."""
    if device is None:
        return to_numpy(values)
    import torch

    return torch.as_tensor(values, device=device)
