"""What the critic remembers: recent transitions, and the mean and spread of all its inputs."""

from typing import NamedTuple

import numpy as np

from gres_gym.arrays import Array, like, namespace
from gres_gym.policy.observations import Scaling
from gres_gym.state import Stateful


class Stretches(NamedTuple):
    """Runs of steps, one a row."""

    states: Array
    """Where each starts, then where it ends: (2, rows, inputs)."""
    outcomes: Array
    """Its discounted reward, the discount on its end's value, and that on a termination: (3, rows)."""


class Replay(Stateful):
    def __init__(self, capacity: int, inputs: int, reference: Array) -> None:
        """Its arrays live where `reference` does."""
        self._capacity, self.count = capacity, 0
        blanks = np.zeros((2, capacity, inputs), np.float32), np.zeros((3, capacity))
        self.tables = [like(reference, blank) for blank in blanks]
        self.sums = like(reference, np.zeros((2, inputs)))

    def add(self, rows: Stretches) -> None:
        """Take in at most `capacity` rows, in place of the oldest."""
        xp, count = namespace(self.sums), rows.states.shape[1]
        first = self.count % self._capacity
        fitting = min(count, self._capacity - first)
        for table, values in zip(self.tables, rows, strict=True):
            table[:, first : first + fitting], table[:, : count - fitting] = values[:, :fitting], values[:, fitting:]
        inputs = xp.astype(rows.states[0], xp.float64)
        ones = inputs[:, -1]
        self.sums[0] += ones @ inputs
        self.sums[1] += ones @ (inputs * inputs)
        self.count += count

    def sample(self, count: int, latest: int, rng: np.random.Generator) -> Stretches:
        """`count` rows drawn from the `latest`, which the capacity must hold."""
        rows = like(self.sums, rng.integers(max(self.count - latest, 0), self.count, count) % self._capacity)
        return Stretches(*(namespace(table).take(table, rows, axis=1) for table in self.tables))

    def scaling(self) -> Scaling:
        """What standardises the inputs but the last, a bias."""
        scaling = Scaling.standardising(self.sums / self.count, least_variance=1e-12)
        scaling.mean[-1], scaling.scale[-1] = 0, 1
        return scaling
