"""Updates for dense layers that use what the layers saw. The policy is only run forward."""

from typing import ClassVar

import numpy as np

from gres_gym.arrays import Array, flushed, like, namespace
from gres_gym.state import Stateful

MOST_WHITENED = 512
"""A layer with more inputs is not whitened: the cost grows with their cube."""
_COVARIANCE_DECAY = 0.85
_COVARIANCE_ROWS = 160
"""Neighbouring steps see much the same, so a generation adds only about this many to the covariance."""


def with_ones(rows: Array) -> Array:
    """`rows` and a last column of ones, which stands for a bias."""
    xp = namespace(rows)
    return xp.concat([rows, xp.ones_like(rows[..., :1])], axis=-1)


def clipped_change(parent: Array, member: Array, limits: Array) -> Array:
    """How far a member's clipped outputs lie from those of its mirror image about the parent.

    Noise that the clip swallows counts for nothing, and the mirror keeps the mean at zero.
    """
    xp, (low, high) = namespace(parent), limits
    return xp.minimum(xp.maximum(member, low), high) - xp.minimum(xp.maximum(2 * parent - member, low), high)


def projected(inputs: Array, changes: Array, credit: Array) -> Array:
    """Σ credit · x (x·E) / |x|² over the steps, for inputs x and output changes x·E.

    That is each step's credit times the one part of the noise E that acted in that step.
    """
    xp = namespace(inputs)
    return inputs.T @ (changes * (credit / xp.vecdot(inputs, inputs))[:, None])


class Whitener(Stateful):
    """Turns one layer's gradient into a step that moves its outputs by 1, root mean square."""

    checkpoint_keys: ClassVar = {"covariance": "covariance", "weight": "weight"}

    def __init__(self, inputs: int, damping: float, reference: Array) -> None:
        size = inputs if inputs <= MOST_WHITENED else 0
        self._ridge = like(reference, np.eye(size, dtype=np.float32) * (damping / inputs))
        self.covariance, self.weight = self._ridge * 0, 0.0

    def step(self, gradient: Array, inputs: Array) -> Array:
        """`inputs` has one row a step. The layer divides its outputs by √(columns), and the step allows for that."""
        xp, (count, fan_in) = namespace(inputs), inputs.shape
        if len(self.covariance):
            self.weight = _COVARIANCE_DECAY * self.weight + 1
            spaced = inputs[:: max(count // _COVARIANCE_ROWS, 1)]
            change = (spaced.T @ spaced / len(spaced) - self.covariance) / self.weight
            self.covariance = flushed(self.covariance + change)
            step = xp.linalg.solve(self.covariance + xp.linalg.trace(self.covariance) * self._ridge, gradient)
            moved = xp.sum(step * (self.covariance @ step))
        else:
            step, moved = gradient, xp.sum((inputs @ gradient) ** 2) / count
        return step / (xp.sqrt(moved / (fan_in * step.shape[1])) + 1e-30)
