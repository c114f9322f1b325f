"""Augmented Random Search (Mania, Guy and Recht, 2018), algorithm 2.

V2 is the default and `normalise=false` is V1; `top_directions` makes them V2-t and V1-t.
"""

from typing import Self

import numpy as np
from pydantic import model_validator

from gres_gym.algorithms.arithmetic import elite_weights
from gres_gym.algorithms.base import Method
from gres_gym.algorithms.settings import AscentSettings, Count, Positive, Share, Widths
from gres_gym.arrays import Array, like, namespace
from gres_gym.population.population import Population


class ARSSettings(AscentSettings):
    hidden: Widths = ()
    """The widths of the hidden layers. The paper's policies have none."""
    sigma: Positive = 0.05
    """The paper's ν, in ordinary weights, so that published settings carry over."""
    learning_rate: Positive = 0.03
    """The paper's α, in ordinary weights."""
    decay: Share = 0.0
    """The share of the learning rate that is gone after decay_steps."""
    top_directions: Count | None = None
    """Use only this many of the population / 2 directions: those with the best return."""

    @model_validator(mode="after")
    def _check_top(self) -> Self:
        if (self.top_directions or 0) > self.population // 2:
            raise ValueError(
                f"top_directions={self.top_directions} is more than population / 2; use {self.population // 2} or fewer"
            )
        return self


class ARS(Method):
    """Augmented Random Search: V1, V2 and their top-direction variants."""

    Settings = ARSSettings
    runs_on_tensors = True

    def setup(self) -> None:
        self._to_unit_scale = like(self.parent, 1 / self.problem.architecture.network.units()) if self.problem else 1.0

    def sample(self, rng: np.random.Generator) -> Population:
        return self.gaussian(rng, self.settings.sigma * self._to_unit_scale)

    def update(self, population: Population, fitness: Array) -> None:
        xp, (plus, minus) = namespace(fitness), population.pairs(fitness)
        top = self.settings.top_directions or len(plus)
        weights = elite_weights(
            xp.maximum(plus, minus), top / len(plus)
        )  # Directions tied at the cut share its places.
        mean = weights @ (plus + minus) / 2
        deviation = (weights @ ((plus - mean) ** 2 + (minus - mean) ** 2) / 2) ** 0.5
        step = population.combine_pairs(weights * (plus - minus) / (deviation + 1e-300))
        self.parent = self.parent + self.rate * self._to_unit_scale * step
