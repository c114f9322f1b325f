"""A small value network: least squares solves its last layer, and gradient steps shape the two before it.

The split is that of two-timescale networks (Chung et al., 2019). Values stay in the reward's own
units, and neither a factor on the rewards nor an offset on a task that never terminates changes the fit.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from gres_gym.arrays import Array, like, namespace
from gres_gym.methods.steps import Adam
from gres_gym.state import Stateful

WIDTH = 64
BATCH = 256
_MOST_STEPS = 32
_RATE = 3e-3
_CAUTION = 0.03
"""How strongly the last layer is held to its previous weights."""
_DECAY = 0.003
"""How strongly it is pulled to zero."""
_WORST_ERROR = 10.0
"""The most that the critic's errors may be, as a multiple of those of a constant."""


class Transitions(NamedTuple):
    """Rows for which value(start) should equal reward + discount · value(end)."""

    starts: Array
    ends: Array
    rewards: Array
    discounts: Array


class Critic(Stateful):
    def __init__(self, inputs: int, rng: np.random.Generator, reference: Array) -> None:
        """Its arrays live where `reference` does."""
        self._shapes = [(inputs, WIDTH), (1, WIDTH), (WIDTH, WIDTH), (1, WIDTH)]
        self._bounds = list(pairwise(accumulate((rows * columns for rows, columns in self._shapes), initial=0)))
        deviations = (inputs**-0.5, 0.5, WIDTH**-0.5, 0.0)
        parts = [rng.normal(0, size, shape).ravel() for size, shape in zip(deviations, self._shapes, strict=True)]
        self.body = like(reference, np.concatenate(parts, dtype=np.float32))
        self.head = like(reference, np.zeros(WIDTH, np.float32))
        self.level = like(reference, np.zeros(1))  # In float64: it may dwarf the differences between states.
        self.adam = Adam(self.body, momentum=0.8)
        self._zeros = self.head[None] * 0  # NumPy takes a maximum with a row far faster than with a number.

    def _layers(self) -> list[Array]:
        return [self.body[a:b].reshape(shape) for (a, b), shape in zip(self._bounds, self._shapes, strict=True)]

    def _hidden(self, inputs: Array) -> tuple[Array, Array]:
        xp, (first, first_bias, second, second_bias) = namespace(inputs), self._layers()
        lower = inputs @ first
        lower += first_bias
        lower = xp.maximum(lower, self._zeros)
        upper = lower @ second
        upper += second_bias
        return lower, xp.maximum(upper, self._zeros)

    def values(self, inputs: Array) -> Array:
        return self.level + self._hidden(inputs)[1] @ self.head

    def errors(self, steps: Transitions) -> Array:
        """Temporal-difference errors."""
        return steps.rewards + steps.discounts * self.values(steps.ends) - self.values(steps.starts)

    def solve_head(self, batch: Transitions) -> Array:
        """One damped step of least-squares TD (Bradtke and Barto, 1996). Returns the new targets, less the level."""
        xp = namespace(batch.starts)
        starts, ends = self._hidden(batch.starts)[1], self._hidden(batch.ends)[1]
        discounts, leaks = (xp.astype(x, xp.float32) for x in (batch.discounts, 1 - batch.discounts))
        differences = ends * -discounts[:, None]
        differences += starts

        def settle_level() -> Array:
            """Move the level to where the errors add up to zero, and return them."""
            unexplained = batch.rewards - differences @ self.head
            self.level = (xp.sum(unexplained) / xp.sum(1 - batch.discounts)).reshape(1)
            return xp.astype(unexplained - (1 - batch.discounts) * self.level, xp.float32)

        errors = settle_level()
        # Centring the features eliminates the level from the equations, so that the damping leaves it free.
        centre = leaks @ starts / xp.sum(leaks)
        centred = starts - centre
        system = xp.astype(centred.T @ differences, xp.float64)
        # The floor stays above rounding errors where all inputs are alike.
        size = xp.sum(xp.var(starts[:BATCH], axis=0)).clip(1e-3, None) * len(starts) / WIDTH
        identity = like(system, np.eye(WIDTH))
        wanted = xp.astype(errors @ centred, xp.float64) - _DECAY * size * self.head
        change = xp.astype(xp.linalg.solve(system + (_CAUTION + _DECAY) * size * identity, wanted), xp.float32)
        self.head = self.head + change
        errors = settle_level()
        # TD can diverge where short episodes are cut off far from where they began. Then start again from zero.
        if xp.var(errors) > _WORST_ERROR**2 * xp.var(batch.rewards + batch.discounts * self._flat_value(batch)):
            self.head = xp.zeros_like(self.head)
            errors = settle_level()
        return starts @ self.head + errors

    @staticmethod
    def _flat_value(batch: Transitions) -> Array:
        """The best value for a critic that cannot tell states apart."""
        xp = namespace(batch.rewards)
        return xp.sum(batch.rewards) / xp.sum(1 - batch.discounts)

    def gradient(self, inputs: Array, targets: Array) -> Array:
        """Of half the summed squared error, with respect to the body."""
        xp = namespace(inputs)
        lower, upper = self._hidden(inputs)
        errors = upper @ self.head - targets
        at_upper = errors[:, None] * self.head
        at_upper *= upper > 0
        at_lower = at_upper @ self._layers()[2].T
        at_lower *= lower > 0
        ones = xp.ones_like(errors)
        parts = (inputs.T @ at_lower, ones @ at_lower, lower.T @ at_upper, ones @ at_upper)
        return xp.concat([part.reshape(-1) for part in parts])

    def train_body(self, inputs: Array, targets: Array) -> None:
        """Adam steps on equal shares of the rows."""
        steps = min(len(inputs) // BATCH, _MOST_STEPS)
        squared_unit = namespace(targets).var(targets) + self.head @ self.head + 1e-30
        for first, last in pairwise(len(inputs) * step // steps for step in range(steps + 1)):
            gradient = self.gradient(inputs[first:last], targets[first:last]) / squared_unit
            self.body = self.body - _RATE * self.adam.direction(gradient)
