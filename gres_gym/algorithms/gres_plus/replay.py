"""The critic's replay buffer: recent n-step transitions, and the mean and spread of all its inputs."""

from typing import ClassVar, NamedTuple

import numpy as np

from gres_gym.arrays import Array, like, namespace
from gres_gym.policy.normaliser import Scaling
from gres_gym.state import Stateful


class NStepRows(NamedTuple):
    """Runs of steps, one a row."""

    states: Array
    """Where each starts, then where it ends: (2, rows, inputs)."""
    outcomes: Array
    """Its discounted reward, the discount on its end's value, and that on a termination: (3, rows)."""


class ReplayBuffer(Stateful):
    checkpoint_keys: ClassVar = {"count": "count", "tables": "tables", "sums": "sums"}

    def __init__(self, capacity: int, inputs: int, reference: Array) -> None:
        """Its arrays live where `reference` does."""
        self._capacity, self.count = capacity, 0
        blanks = np.zeros((2, capacity, inputs), np.float32), np.zeros((3, capacity))
        self.tables = [like(reference, blank) for blank in blanks]
        self.sums = like(reference, np.zeros((2, inputs)))

    def add(self, rows: NStepRows) -> None:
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

    def sample(self, count: int, latest: int, rng: np.random.Generator) -> NStepRows:
        """`count` rows drawn from the `latest`, which the capacity must hold."""
        rows = like(self.sums, rng.integers(max(self.count - latest, 0), self.count, count) % self._capacity)
        return NStepRows(*(namespace(table).take(table, rows, axis=1) for table in self.tables))

    def scaling(self) -> Scaling:
        """What standardises the inputs. The last two, the age and a bias, have units of their own."""
        scaling = Scaling.standardising(self.sums[:, :-2] / self.count)
        age, xp = Scaling.standardising(self.sums[:, -2:] / self.count, 1e-12), namespace(self.sums)
        age.mean[-1], age.scale[-1] = 0, 1
        return Scaling(xp.concat([scaling.mean, age.mean]), xp.concat([scaling.scale, age.scale]), scaling.limit)
