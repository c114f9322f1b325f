"""Finite-difference gradient estimates, as Sigaud's slides on direct policy search list them."""

from typing import Literal

import numpy as np

from gres_gym.algorithms.es import ES, ESSettings
from gres_gym.arrays import Array
from gres_gym.policy.network import MLP
from gres_gym.population.population import Population


class GradientSettings(ESSettings):
    optimiser: Literal["adam", "sgd"] = "adam"
    """sgd is plain gradient ascent, whose learning rate must suit the scale of the rewards."""

    def natural_noise_rank(self, network: MLP) -> int:
        return 0


class FiniteDifferenceSettings(GradientSettings):
    estimator: Literal["antithetic", "vanilla", "forward"] = "antithetic"
    """antithetic compares mirrored pairs, forward compares members with the parent, vanilla with nothing."""

    @property
    def mirrored(self) -> bool:  # type: ignore[override]
        return self.estimator == "antithetic"

    @property
    def fewest_groups(self) -> int:  # type: ignore[override]
        return 2 if self.estimator == "forward" else 1


class GradientAscent(ES):
    """Steps along an estimate of the smoothed gradient, made from unshaped fitness."""

    Settings = GradientSettings

    def estimate(self, population: Population, fitness: Array) -> Array:
        """Σ J·ε / (Nσ) over N members. For N/2 pairs that is Σ (J₊ − J₋)·ε / (2σ · N/2), with the ½ the slides omit."""
        return population.combine(fitness) / (len(population) * self.settings.sigma)

    def update(self, population: Population, fitness: Array) -> None:
        self.ascend(self.estimate(population, fitness))

    def ascend(self, gradient: Array) -> None:
        if self.settings.optimiser == "adam":
            super().ascend(gradient)
        else:
            self.parent = self.parent + self.rate * gradient


class FiniteDifferences(GradientAscent):
    """Vanilla, antithetic or forward finite differences, under Adam or plain gradient ascent."""

    Settings = FiniteDifferenceSettings

    def sample(self, rng: np.random.Generator) -> Population:
        population = super().sample(rng)
        if self.settings.estimator == "forward":
            population.perturbation.signs[0] = 0  # The first group is the parent itself.
        return population

    def estimate(self, population: Population, fitness: Array) -> Array:
        if self.settings.estimator != "forward":
            return super().estimate(population, fitness)
        parents = population.group_size
        differences = fitness - fitness[:parents].mean()
        return population.combine(differences) / ((len(population) - parents) * self.settings.sigma)
