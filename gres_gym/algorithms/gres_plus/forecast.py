"""What the action critic forecasts besides a value: how the observation changes over a row's steps.

Among many features, one value a row is too little to show which of them an action moves. Learning dynamics along with
values is the idea of OFENet (Ota et al., arXiv 2003.01629).
"""

from typing import ClassVar

import numpy as np

from gres_gym.arrays import flushed
from gres_gym.state import Stateful

FORECASTS = 32
_MEMORY = 0.9


class Changes(Stateful):
    """A fixed random mix of the features' changes, in which each counts alike unless it comes in spikes."""

    checkpoint_keys: ClassVar = {"weights": "weights", "scales": "scales"}

    def __init__(self, features: int, rng: np.random.Generator) -> None:
        self._mix = rng.standard_normal((features, FORECASTS), np.float32)
        self.weights, self.scales = self._mix[:, 0] * 0, self._mix[:, 0] * 0

    def observe(self, starts: np.ndarray, ends: np.ndarray, is_first: bool) -> None:
        """Bring the weights up to date, from standardised observations."""
        share = 1.0 if is_first else 1 - _MEMORY
        deviations = starts - np.sort(starts, axis=0)[len(starts) // 2]
        # Near 1 for a feature that varies smoothly, and near 0 for one that mostly rests, as a contact force does.
        evenness = 2 * np.mean(abs(deviations), axis=0) ** 2 / (np.mean(deviations * deviations, axis=0) + 1e-12)
        self.weights = flushed(self.weights + share * (evenness.clip(0, 1) - self.weights))
        self.scales = self.scales + share * (np.std(ends - starts, axis=0) + 0.02 - self.scales)

    def between(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Shape (rows, FORECASTS), with a deviation of about 1."""
        weights = self.weights / (self.scales * (self.weights @ self.weights + 1e-12) ** 0.5)
        return (ends - starts) @ (weights[:, None] * self._mix)
