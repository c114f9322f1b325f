"""What the critic remembers: recent transitions, and the mean and spread of all its inputs."""

import numpy as np

from gres_gym.arrays import Array, like, namespace
from gres_gym.methods.critic import Transitions
from gres_gym.state import Stateful


class Replay(Stateful):
    def __init__(self, capacity: int, inputs: int, reference: Array) -> None:
        """Its arrays live where `reference` does."""
        self._capacity, self.count = capacity, 0
        blanks = [*np.zeros((2, capacity, inputs), np.float32), *np.zeros((2, capacity))]
        self.columns = [like(reference, blank) for blank in blanks]
        self.sums = like(reference, np.zeros((2, inputs)))

    def add(self, transitions: Transitions) -> None:
        """Take in at most `capacity` rows, in place of the oldest."""
        xp, count = namespace(self.sums), len(transitions.rewards)
        first = self.count % self._capacity
        fitting = min(count, self._capacity - first)
        for column, values in zip(self.columns, transitions, strict=True):
            column[first : first + fitting], column[: count - fitting] = values[:fitting], values[fitting:]
        inputs, ones = xp.astype(transitions.starts, xp.float64), xp.ones_like(transitions.rewards)
        self.sums = self.sums + xp.stack([ones @ inputs, ones @ (inputs * inputs)])
        self.count += count

    def sample(self, count: int, latest: int, rng: np.random.Generator) -> Transitions:
        """`count` rows drawn from the `latest`, which the capacity must hold."""
        back = rng.integers(min(self.count, latest), size=count)
        rows = like(self.sums, (self.count - 1 - back) % self._capacity)
        return Transitions(*(take_rows(column, rows) for column in self.columns))

    def mean_and_scale(self) -> tuple[Array, Array]:
        """What standardises the inputs. Rounding in a large constant input does not pass as spread."""
        xp = namespace(self.sums)
        mean, square = self.sums / self.count
        variance = (square - mean * mean).clip(0, None) + 1e-11 * square + 1e-12
        return xp.astype(mean, xp.float32), xp.astype(variance**-0.5, xp.float32)


def take_rows(values: Array, rows: Array) -> Array:
    """`values[rows]`, several times faster in NumPy where rows are short."""
    return namespace(values).take(values, rows, axis=0)
