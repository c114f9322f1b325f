"""One spelling for NumPy arrays and torch tensors, by way of the array API."""

from collections.abc import Sequence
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


def on_host(arrays: Sequence[Array]) -> list[np.ndarray]:
    """Several arrays or numbers in NumPy. From a device they travel together, so that it is waited for only once."""
    if isinstance(arrays[0], np.ndarray):
        return [np.asarray(array) for array in arrays]
    xp, tensors = namespace(arrays[0]), [like(arrays[0], array) for array in arrays]
    flat = to_numpy(xp.concat([xp.astype(tensor.reshape(-1), xp.float64) for tensor in tensors]))
    parts = np.split(flat, np.cumsum([tensor.numel() for tensor in tensors[:-1]]))
    return [x.astype(str(t.dtype).removeprefix("torch.")).reshape(t.shape) for x, t in zip(parts, tensors, strict=True)]


def like(reference: Array, values: Array) -> Array:
    """`values` as the kind of array that `reference` is, on its device. The dtype is kept."""
    if isinstance(reference, np.ndarray):
        return to_numpy(values)
    return on_device(values, reference.device)


def flushed(values: Array, least: float = 1e-12) -> Array:
    """With 0 for whatever is smaller than `least`.

    A running mean that gets no more input, as a dead ReLU's, decays to a subnormal number and stays there. Intel
    processors multiply those about a hundred times more slowly.
    """
    return namespace(values).where(abs(values) < least, 0.0, values)


def zeros(shape: tuple[int, ...], dtype: str, device: str | None) -> Array:
    """A tensor on a torch device, or a NumPy array where `device` is None."""
    if device is None:
        return np.zeros(shape, dtype)
    import torch

    return torch.zeros(shape, dtype=getattr(torch, dtype), device=device)


def on_device(values: Array, device: Any) -> Array:
    """`values` as a tensor on a torch device, or as a NumPy array where `device` is None."""
    if device is None:
        return to_numpy(values)
    import torch

    # A blocking upload waits for all the device's work. A download has to, or the host would read too early.
    return torch.as_tensor(values).to(device, non_blocking=str(device) != "cpu")
