"""Group Evolution Strategies (Armstrong, Jasson and Srouji): ES whose members take turns in an episode."""

from dataclasses import replace
from typing import Any, Literal

import numpy as np

from gres_gym.algorithms.arithmetic import elite_weights
from gres_gym.algorithms.es import ES, ESSettings
from gres_gym.algorithms.settings import Count, EliteShare
from gres_gym.arrays import Array, like, namespace
from gres_gym.policy.network import MLP
from gres_gym.population.perturbation import OneLayer
from gres_gym.population.population import Population


class GresSettings(ESSettings):
    group_size: Count = 4
    """Members who take turns in one episode. With layering, the default is the number of layers."""
    layering: bool = False
    """Each member perturbs, and stores, one layer only."""
    recombination: Literal["gradient", "elite"] = "gradient"
    """gradient steps as es does; elite moves to the mean of the best members."""
    elite_share: EliteShare = 0.25
    """The share of members that elite recombination keeps."""

    def natural_group_size(self, layers: int) -> int:
        return layers if self.layering else self.group_size

    def natural_noise_rank(self, network: MLP) -> int:
        return super().natural_noise_rank(network) if self.recombination == "gradient" else 0


class Gres(ES):
    """The paper's GrES: groups share whole episodes, and a credit rule shares the reward."""

    Settings = GresSettings

    def sample(self, rng: np.random.Generator) -> Population:
        population = super().sample(rng)
        if not self.settings.layering:
            return population
        bounds = self.problem.architecture.network.bounds if self.problem else (0, len(self.parent))
        # Dealing layers out in turn, on from the last generation, reaches all of them at any group size.
        dealt = (np.arange(self.directions) + self.generation * self.directions) % (len(bounds) - 1)
        dense, layers = population.perturbation, dealt.reshape(-1, population.group_size).repeat(2, axis=0)
        return replace(population, perturbation=OneLayer(dense.table, dense.offsets, dense.signs, layers, bounds))

    def update(self, population: Population, fitness: Array) -> None:
        by_gradient = self.settings.recombination == "gradient"

        def shape(members: Any) -> Array:
            if by_gradient:
                return self.ranks(fitness, members)
            return elite_weights(self.for_selection(fitness)[members], self.settings.elite_share)

        if not self.settings.layering:
            weights = shape(slice(None))
        else:  # A layer's members compete only with each other.
            weights, layers = namespace(fitness).zeros_like(fitness), population.perturbation.perturbed_layers()
            for layer in np.unique(layers):
                own = like(fitness, np.flatnonzero(layers == layer))
                weights[own] = shape(own)
        if by_gradient:
            self.ascend(population.combine(weights))
        else:
            self.parent = self.parent + population.sigma * population.combine(weights)
