"""The running standardisation of observations."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gres_gym.arrays import Array, like, namespace
from gres_gym.spaces.observations import ObservationCodec
from gres_gym.state import Stateful

_CLIP, _NO_CLIP = 8.0, 1e30


class Scaling(NamedTuple):
    """A normaliser at one moment: `clip((x − mean) · scale, ±limit)`."""

    mean: Array
    scale: Array
    limit: float

    @classmethod
    def identity(cls, size: int) -> "Scaling":
        return cls(np.zeros(size, np.float32), np.ones(size, np.float32), _NO_CLIP)

    @classmethod
    def standardising(cls, moments: Array, least_variance: Array = 0.0) -> "Scaling":
        """For values with this mean and mean square, in any units."""
        xp, (mean, square) = namespace(moments), moments
        # Rounding must not pass as signal: float32's on a large constant, or float64's on what should be zero.
        size = square.sum()
        rounding = 1e-26 * size / (1 + size) + 1e-70
        variance = xp.maximum(square - mean * mean, least_variance + rounding + 1e-11 * square)
        return cls(xp.astype(mean, xp.float32), xp.astype(variance**-0.5, xp.float32), _CLIP)

    @property
    def is_standardising(self) -> bool:
        return self.limit < _NO_CLIP

    def apply(self, observations: Array) -> Array:
        scaled = (observations - like(observations, self.mean)) * like(observations, self.scale)
        return scaled.clip(-self.limit, self.limit)


class Normaliser(Stateful):
    """The running mean and variance of all observations seen in training."""

    checkpoint_keys: ClassVar = {"count": "count", "sums": "sums", "least_variance": "_least_variance"}

    def __init__(self, codec: ObservationCodec, reference: Array, first_observations: Sequence[Any] = ()) -> None:
        """Its arrays live where `reference` does."""
        self._least_variance = like(reference, codec.least_deviation(first_observations) ** 2)
        self.count, self._limit = 0.0, _CLIP
        self.sums = like(reference, np.zeros((2, codec.size)))

    def add(self, count: float, sums: Array) -> None:
        """Take in `count` observations, given as their sum and their sum of squares."""
        self.count += count
        self.sums = self.sums + like(self.sums, sums)

    def start_from(self, scaling: Scaling, count: float) -> None:
        mean, scale = scaling.mean.astype(np.float64), scaling.scale.astype(np.float64)
        # The policy must go on seeing what it saw, also if another library's normaliser had no floor.
        floor = like(self._least_variance, scale**-2)
        self._least_variance, self._limit = namespace(floor).minimum(self._least_variance, floor), scaling.limit
        self.add(count, count * np.stack([mean, mean**2 + scale**-2]))

    def scaling(self) -> Scaling:
        if not self.count:
            return Scaling.identity(self.sums.shape[1])._replace(limit=_CLIP)
        return Scaling.standardising(self.sums / self.count, self._least_variance)._replace(limit=self._limit)
