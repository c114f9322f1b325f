"""Pictures: telling them from grids of category codes, and averaging them over blocks of pixels."""

import math
from collections.abc import Sequence
from itertools import count
from typing import Any

import numpy as np
from gymnasium import spaces

from gres_gym.arrays import Array, like, to_numpy

_LEAST_SIDE, _LEAST_FLOAT_SIDE = 16, 48
"""A narrower array is more likely a table, or a stack of memories, whose neighbours have nothing in common."""
_MOST_CODES = 32


def _plane(shape: tuple[int, ...]) -> int:
    """The first of the two neighbouring axes that span a picture."""
    return max(range(len(shape) - 1), key=lambda first: min(shape[first : first + 2]))


def is_picture(leaf: Any, samples: Sequence[Any] = ()) -> bool:
    """Whether it is a large array of brightnesses, as far as its bounds and these samples show."""
    if not isinstance(leaf, spaces.Box) or len(leaf.shape) < 2:
        return False
    side = min(leaf.shape[_plane(leaf.shape) :][:2])
    if leaf.dtype.kind == "f":  # As frames are once they have been scaled.
        return side >= _LEAST_FLOAT_SIDE and not leaf.low.any() and np.unique(leaf.high).tolist() in ([1], [255])
    return side >= _LEAST_SIDE and holds_brightness(leaf, samples)


def holds_brightness(leaf: Any, samples: Sequence[Any]) -> bool:
    """Grid worlds often declare their codes as bytes from 0 to 255. A blank screen says nothing."""
    if leaf.dtype != np.uint8 or leaf.high.min() < 255:
        return False
    return not 0 < max((to_numpy(sample).max() for sample in samples), default=0) < _MOST_CODES


def _averaging(length: int, side: int) -> np.ndarray:
    """A row for each run of about `side` places, which takes their mean."""
    blocks = -(-length // side)
    belongs = np.arange(length) * blocks // length == np.arange(blocks)[:, None]
    return (belongs / belongs.sum(axis=1, keepdims=True)).astype(np.float32)


class Blocks:
    """Means over the smallest square blocks that leave at most `most` numbers. Colours and frames stay apart."""

    def __init__(self, shape: tuple[int, ...], most: int) -> None:
        axis = _plane(shape)
        (height, width), self._depth = shape[axis : axis + 2], math.prod(shape[axis + 2 :])
        planes = math.prod(shape) // (height * width)
        self.side = next(
            side
            for side in count(1)
            if planes * -(-height // side) * -(-width // side) <= most or side >= max(height, width)
        )
        self._rows, self._columns = _averaging(height, self.side), _averaging(width, self.side)
        self.size = planes * len(self._rows) * len(self._columns)

    def means(self, pictures: Array) -> Array:
        """Shape (pictures, size), from any number of them in float32."""
        height, width = self._rows.shape[1], self._columns.shape[1]
        strips = like(pictures, self._rows) @ pictures.reshape(-1, height, width * self._depth)
        return (like(pictures, self._columns) @ strips.reshape(-1, width, self._depth)).reshape(-1, self.size)
