"""Observations as flat vectors, and their running normalisation."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from gres_gym.arrays import Array, like, namespace, to_numpy
from gres_gym.errors import UsageError
from gres_gym.policy.spaces import choices, element_count, leaves, pick
from gres_gym.state import Stateful


def _is_categorical(leaf: Any) -> bool:
    return isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)


class ObservationCodec:
    """Flattens batches of observations, in the layout of `gymnasium.spaces.flatten`."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.leaves = leaves(space)
        self.size = spaces.flatdim(space)
        if not self.size:
            raise UsageError(f"the observation space {space} is empty; give the policy something to see")

    def encode(self, batch: Any) -> Array:
        """Shape (batch, size), float32. Each leaf of `batch` is an array with a leading batch axis."""
        parts = []
        for path, leaf in self.leaves:
            values = pick(batch, path)
            xp = namespace(values)
            values = xp.reshape(values, (-1, element_count(leaf)))
            if _is_categorical(leaf):
                firsts, counts = choices(leaf)
                element = np.repeat(np.arange(len(counts)), counts)
                value = np.concatenate([np.arange(count) for count in counts]) + firsts[element]
                values = xp.astype(values, xp.int64)[:, like(values, element)] == like(values, value)
            parts.append(xp.astype(values, xp.float32))
        return xp.concat(parts, axis=1)

    def least_deviation(self) -> np.ndarray:
        """A floor under each feature's standard deviation, so that a rare flag or pixel is not blown up."""
        floors = []
        for _, leaf in self.leaves:
            if not isinstance(leaf, spaces.Box):
                floor = 0.1
            elif np.issubdtype(leaf.dtype, np.floating):
                floor = 1e-6
            else:
                floor = 25.0 if leaf.dtype == np.uint8 and leaf.high.min() == 255 else 0.1
            floors.append(np.full(spaces.flatdim(leaf), floor))
        return np.concatenate(floors)


class Scaling(NamedTuple):
    """A normaliser at one moment: `clip((x − mean) · scale, ±limit)`."""

    mean: Array
    scale: Array
    limit: float

    @classmethod
    def identity(cls, size: int) -> "Scaling":
        return cls(np.zeros(size, np.float32), np.ones(size, np.float32), 1e30)

    @classmethod
    def standardising(cls, moments: Array, least_variance: Array) -> "Scaling":
        """For values with this mean and mean square."""
        xp, (mean, square) = namespace(moments), moments
        # The last term keeps float32 rounding of a large constant feature from passing as signal.
        variance = xp.maximum(square - mean * mean, least_variance + 1e-11 * square)
        return cls(xp.astype(mean, xp.float32), xp.astype(variance**-0.5, xp.float32), Normaliser.LIMIT)

    def apply(self, observations: Array) -> Array:
        scaled = (observations - like(observations, self.mean)) * like(observations, self.scale)
        return scaled.clip(-self.limit, self.limit)


class Normaliser(Stateful):
    """The running mean and variance of all observations seen in training."""

    LIMIT = 8.0

    def __init__(self, codec: ObservationCodec) -> None:
        self._least_variance = codec.least_deviation() ** 2
        self.count = 0.0
        self.sums = np.zeros((2, codec.size))

    def add(self, count: float, sums: Array) -> None:
        """Take in `count` observations, given as their sum and their sum of squares."""
        self.count += count
        self.sums = self.sums + to_numpy(sums)

    def start_from(self, scaling: Scaling, count: float) -> None:
        mean, scale = scaling.mean.astype(np.float64), scaling.scale.astype(np.float64)
        self.add(count, count * np.stack([mean, mean**2 + scale**-2]))

    def scaling(self) -> Scaling:
        if not self.count:
            return Scaling.identity(self.sums.shape[1])._replace(limit=self.LIMIT)
        return Scaling.standardising(self.sums / self.count, self._least_variance)
