"""OpenAI-ES (Salimans et al., 2017): mirrored pairs, centred ranks and Adam."""

from typing import ClassVar

from gres_gym.algorithms.arithmetic import Adam
from gres_gym.algorithms.base import Method
from gres_gym.algorithms.settings import AscentSettings, Momentum, Positive
from gres_gym.arrays import Array
from gres_gym.policy.network import MLP
from gres_gym.population.low_rank import pays
from gres_gym.population.population import Population


class ESSettings(AscentSettings):
    sigma: Positive = 0.75
    """The size of the noise, in unit-scale weights."""
    momentum: Momentum = 0.5
    """Adam's first-moment decay."""

    def natural_noise_rank(self, network: MLP) -> int:
        return int(pays(network, self.groups))


class ES(Method):
    """OpenAI-ES: mirrored pairs, centred ranks, Adam."""

    Settings = ESSettings
    runs_on_tensors = True
    checkpoint_keys: ClassVar = {"adam": "adam"}

    def setup(self) -> None:
        self.adam = Adam(self.parent, self.settings.momentum)

    def update(self, population: Population, fitness: Array) -> None:
        self.ascend(population.combine(self.ranks(fitness)))

    def ascend(self, gradient: Array) -> None:
        """Adam ignores the gradient's scale, so estimates need no constant factors."""
        self.parent = self.parent + self.adam.direction(gradient, self.rate)
