"""PGPE with symmetric sampling (Sehnke et al., 2010), stepping by ClipUp (Toklu et al., 2020).

Step lengths are root mean squares over the weights: ClipUp's own, divided by √parameters.
"""

from typing import Any, ClassVar

import numpy as np

from gres_gym.algorithms.base import Method
from gres_gym.algorithms.settings import AscentSettings, Momentum, NonNegative, Positive, Share
from gres_gym.arrays import Array, namespace
from gres_gym.population.population import Population


class PGPESettings(AscentSettings):
    needs_dense_noise: ClassVar[str] = "pgpe adapts a sigma for each weight"

    learning_rate: Positive = 0.1
    """The length of ClipUp's normalised step."""
    max_speed: Positive = 0.2
    """The length to which ClipUp clips its velocity. It decays with the learning rate."""
    momentum: Momentum = 0.9
    """The share of the velocity that is kept."""
    sigma_rate: NonNegative = 0.1
    """The learning rate of each parameter's own sigma."""
    sigma_change: Share = 0.2
    """The most that a sigma may change in a generation."""


def _root_mean_square(vector: Array) -> float:
    return float((vector * vector).mean()) ** 0.5


class PGPE(Method):
    """Parameter-exploring policy gradients with ClipUp; each weight adapts its own sigma."""

    Settings = PGPESettings
    runs_on_tensors = True
    checkpoint_keys: ClassVar = {"velocity": "velocity", "sigma": "sigma"}

    def setup(self) -> None:
        self.velocity, self.sigma = self.parent * 0, self.parent * 0 + self.settings.sigma

    def sample(self, rng: np.random.Generator) -> Population:
        return self.gaussian(rng, self.sigma)

    def update(self, population: Population, fitness: Array) -> None:
        xp, settings = namespace(fitness), self.settings
        if xp.any(self._is_ruined):
            # A normalised step cannot weigh −inf, and momentum would carry the parent further in.
            is_lost, step = bool(xp.all(self._is_ruined)), self.velocity * (self.rate / settings.learning_rate)
            self.parent, self.velocity = self.parent - is_lost * step, self.velocity * 0
        plus, minus = population.pairs(xp.astype(self.ranks(fitness), xp.float32))
        noise = population.pair_noise()
        gradient = self.sigma * ((plus - minus) @ noise)
        # Centred ranks add up to zero, so the baseline and the −1 of (ε² − 1) drop out.
        growth = settings.sigma_rate * ((plus + minus) @ (noise * noise)) / len(population)
        self.sigma = self.sigma * (1 + growth.clip(-settings.sigma_change, settings.sigma_change))

        velocity = settings.momentum * self.velocity + settings.learning_rate * gradient / (
            _root_mean_square(gradient) or 1
        )
        self.velocity = velocity * (settings.max_speed / max(_root_mean_square(velocity), settings.max_speed))
        self.parent = self.parent + self.velocity * (self.rate / settings.learning_rate)

    def diagnostics(self) -> dict[str, float]:
        return {"sigma": _root_mean_square(self.sigma)}

    @classmethod
    def memory_needed(cls, settings: Any, size: int) -> int:
        return 8 * size * (settings.population + 4)
