"""What the action critic forecasts besides a value: how the observation changes over a row's steps.

Among many features, one value a row is too little to show which of them an action moves. Learning dynamics along with
values is the idea of OFENet (Ota et al., arXiv 2003.01629).
"""

from typing import ClassVar

import numpy as np

from gres_gym.arrays import Array, flushed, like, namespace
from gres_gym.state import Stateful

FORECASTS = 32
_MEMORY = 0.9


class Changes(Stateful):
    """A fixed random mix of the features' changes, in which each counts alike unless it comes in spikes."""

    checkpoint_keys: ClassVar = {"weights": "weights", "scales": "scales"}

    def __init__(self, features: int, rng: np.random.Generator, reference: Array) -> None:
        self._mix = like(reference, rng.standard_normal((features, FORECASTS), np.float32))
        self.weights, self.scales = self._mix[:, 0] * 0, self._mix[:, 0] * 0

    def observe(self, starts: Array, ends: Array, is_first: bool) -> None:
        """Bring the weights up to date, from standardised observations."""
        xp, share = namespace(starts), 1.0 if is_first else 1 - _MEMORY
        deviations = starts - xp.sort(starts, axis=0)[len(starts) // 2]
        # Near 1 for a feature that varies smoothly, and near 0 for one that mostly rests, as a contact force does.
        evenness = 2 * xp.mean(abs(deviations), axis=0) ** 2 / (xp.mean(deviations * deviations, axis=0) + 1e-12)
        self.weights = flushed(self.weights + share * (evenness.clip(0, 1) - self.weights))
        self.scales = self.scales + share * (xp.std(ends - starts, axis=0) + 0.02 - self.scales)

    def between(self, starts: Array, ends: Array) -> Array:
        """Shape (rows, FORECASTS), with mean 0 and a deviation of about 1."""
        weights = self.weights / (self.scales * (self.weights @ self.weights + 1e-12) ** 0.5)
        changes = (ends - starts) @ (weights[:, None] * self._mix)
        return changes - namespace(changes).mean(changes, axis=0)
