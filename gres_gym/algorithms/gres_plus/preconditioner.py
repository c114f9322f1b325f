"""The whitened momentum step that trains replay's critic and its policy."""

from typing import ClassVar

import numpy as np

from gres_gym.arrays import flushed
from gres_gym.kernels.replay import advance, blend
from gres_gym.state import Stateful

_MOMENTUM = 0.8
_COVARIANCE_DECAY = 0.7


class Preconditioner(Stateful):
    """For a dense layer, or a stack of them: the inverse covariance of its inputs, and its gradient's momentum."""

    checkpoint_keys: ClassVar = {"covariance": "covariance", "inverse": "inverse", "momentum": "momentum"}

    def __init__(self, weights: np.ndarray, damping: float = 1.0) -> None:
        self.covariance = np.zeros((weights.shape[-2],) * 2, np.float32)
        """A stack too, unless all its layers get the same inputs."""
        self.inverse, self.momentum, self._damping = self.covariance.copy(), np.zeros_like(weights), damping

    def observe(self, inputs: np.ndarray, is_first: bool) -> None:
        size, share = inputs.shape[-1], 1.0 if is_first else 1 - _COVARIANCE_DECAY
        self.covariance = flushed((1 - share) * self.covariance + share / inputs.shape[-2] * (inputs.mT @ inputs))
        self.momentum = flushed(self.momentum)
        ridge = self._damping / size * np.linalg.trace(self.covariance)[..., None, None] + 1e-9
        inverse = np.linalg.inv(self.covariance + ridge * np.eye(size, dtype=inputs.dtype))
        # A checkpoint hands arrays back in row order, and BLAS may round another order differently.
        self.inverse = np.ascontiguousarray(inverse)

    def move(self, weights: np.ndarray, inputs: np.ndarray, slopes: np.ndarray, distance: float) -> None:
        """Change `weights` so that the layer's outputs go up these slopes by about `distance`, root mean square."""
        blend(self.momentum.ravel(), _MOMENTUM, (inputs.mT @ slopes).ravel(), 1.0)
        step, (rows, columns) = self.inverse @ self.momentum, weights.shape[-2:]
        flat = -1, rows * columns
        advance(weights.reshape(flat), step.reshape(flat), self.momentum.reshape(flat), distance * columns**0.5)
