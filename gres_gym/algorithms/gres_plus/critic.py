"""A small value network: least squares solves its last layer, and gradient steps shape the two before it.

The split is that of two-timescale networks (Chung et al., 2019). Values stay in the reward's own
units, and neither a factor on the rewards nor an offset on a task that never terminates changes the fit.
"""

from itertools import pairwise
from typing import ClassVar, NamedTuple

import numpy as np

from gres_gym.algorithms.arithmetic import Adam
from gres_gym.arrays import Array, like, namespace
from gres_gym.state import Stateful

BATCH = 256
_MOST_STEPS = 32
_RATE = 8e-3
_DAMPING = 200.0
"""How strongly the last layer is held to its previous weights, in rows' worth of evidence."""
_DECAY = 0.005
"""How strongly it is pulled to zero."""
_WORST_ERROR = 10.0
"""The most that the critic's errors may be, as a multiple of those of a constant."""


class TDBatch(NamedTuple):
    """Rows for which value(start) should equal reward + discount · value(end)."""

    states: Array
    """The starts, then the ends: (2, ..., inputs). The last input is always 1, and stands for a bias."""
    rewards: Array
    discounts: Array


def _spread(values: Array) -> Array:
    """The summed squares about the mean. The libraries' `var` takes several times as long on so few numbers."""
    values = values - values.sum() / len(values)
    return values @ values


class Critic(Stateful):
    checkpoint_keys: ClassVar = {"body": "body", "head": "head", "level": "level", "adam": "adam"}

    def __init__(self, inputs: int, width: int, rng: np.random.Generator, reference: Array) -> None:
        """Its arrays live where `reference` does."""
        deviations = np.repeat([(inputs - 1) ** -0.5, 0.5, width**-0.5], [inputs - 1, 1, width])
        self.body = like(reference, (rng.normal(size=(inputs + width, width)) * deviations[:, None]).astype(np.float32))
        """The first layer's rows, then the second's."""
        self.head = like(reference, np.zeros(width, np.float32))
        self.level = like(reference, np.zeros(1))  # In float64: it may dwarf the differences between states.
        self.adam = Adam(self.body, momentum=0.8)
        self._inputs, self._identity = inputs, like(reference, np.eye(width))

    def _hidden(self, inputs: Array) -> tuple[Array, Array]:
        # NumPy clips between two numbers faster than it takes a maximum with one.
        lower = (inputs @ self.body[: self._inputs]).clip(0, 1e30)
        return lower, (lower @ self.body[self._inputs :]).clip(0, 1e30)

    def values(self, inputs: Array) -> Array:
        rows = inputs.reshape(-1, self._inputs)
        return self.level + (self._hidden(rows)[1] @ self.head).reshape(inputs.shape[:-1])

    def errors(self, steps: TDBatch) -> Array:
        """Temporal-difference errors."""
        values = self.values(steps.states)
        return steps.rewards + steps.discounts * values[1] - values[0]

    def solve_head(self, batch: TDBatch) -> Array:
        """One damped step of least-squares TD (Bradtke and Barto, 1996). Returns the new targets, less the level."""
        xp, count = namespace(batch.rewards), len(batch.rewards)
        starts, differences = self._hidden(batch.states[0])[1], self._hidden(batch.states[1])[1]
        differences *= xp.astype(-batch.discounts, xp.float32)[:, None]
        differences += starts
        leaks = 1 - batch.discounts
        shares = leaks / (leak := leaks.sum())

        def settle_level() -> Array:
            """Move the level to where the errors add up to zero, and return them."""
            unexplained = batch.rewards - differences @ self.head
            self.level = unexplained.sum().reshape(1) / leak
            return xp.astype(unexplained - leaks * self.level, xp.float32)

        # Centring the features eliminates the level from the equations, so that the damping leaves it free.
        centred = starts - xp.astype(shares, xp.float32) @ starts
        # The floor stays above rounding errors where all inputs are alike.
        variance = (centred.reshape(-1) @ centred.reshape(-1) / count).clip(1e-3, 1e30) / len(self.head)
        system = centred.T @ differences + (_DAMPING + _DECAY * count) * variance * self._identity
        wanted = settle_level() @ centred - _DECAY * count * variance * self.head
        self.head = self.head + xp.astype(xp.linalg.solve(system, xp.astype(wanted, xp.float64)), xp.float32)
        errors = settle_level()
        # TD can diverge where short episodes are cut off far from where they began. Then start again from zero.
        constants_errors = batch.rewards - shares * batch.rewards.sum()
        if errors @ errors > _WORST_ERROR**2 * _spread(constants_errors):
            self.head = xp.zeros_like(self.head)
            errors = settle_level()
        return starts @ self.head + errors

    def gradient(self, inputs: Array, targets: Array, head: Array) -> Array:
        """Of half the summed squared error under this `head`, with respect to the body."""
        lower, upper = self._hidden(inputs)
        at_upper = (upper > 0) * (upper @ head - targets)[:, None]
        at_lower = at_upper @ (self.body[self._inputs :] * head).T
        at_lower *= lower > 0
        return namespace(inputs).concat([inputs.T @ at_lower, lower.T @ at_upper * head])

    def train_body(self, inputs: Array, targets: Array) -> None:
        """Adam steps on equal shares of the rows."""
        steps = min(round(len(inputs) / BATCH), _MOST_STEPS)
        unit = (_spread(targets) / len(targets) + self.head @ self.head + 1e-30) ** 0.5
        targets, head = targets / unit, self.head / unit
        for first, last in pairwise(len(inputs) * step // steps for step in range(steps + 1)):
            gradient = self.gradient(inputs[first:last], targets[first:last], head)
            self.body = self.body - self.adam.direction(gradient, _RATE)
