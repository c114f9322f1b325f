"""Trust-region ES, after Liu et al. (2019): several epochs of a clipped surrogate on each batch.

This is a reconstruction. We had the paper's abstract, not its equations or settings. The surrogate
is PPO's, mean min(r·F, clip(r, 1 ± λ)·F), where F is a member's centred rank and r the ratio of its
density under the new and the old parent. We take r for each coordinate apart, because over a
thousand weights the joint ratio would be clipped by any step worth taking.
"""

from typing import Any, ClassVar

from gres_gym.algorithms.es import ES, ESSettings
from gres_gym.algorithms.settings import Count, Positive
from gres_gym.arrays import Array, namespace
from gres_gym.population.population import Population


class TrustRegionSettings(ESSettings):
    needs_dense_noise: ClassVar[str] = "trust-region-es needs each weight's own normal density"

    learning_rate: Positive = 0.1
    """The step size of each epoch, in unit-scale weights."""
    epochs: Count = 3
    """Steps taken on each batch."""
    clip: Positive = 0.3
    """λ: how far a ratio may move from 1 before its member stops pulling."""


def surrogate_gradient(noise: Array, advantages: Array, moved: Array, clip: float) -> Array:
    """Of the summed surrogate, where the parent has `moved` by so many sigmas since `noise` was drawn."""
    xp = namespace(noise)
    ratios = xp.exp(moved * (noise - moved / 2))
    ratios *= (ratios - 1) * xp.sign(advantages)[:, None] < clip
    return advantages @ (ratios * (noise - moved))


class TrustRegionES(ES):
    """Several clipped-ratio epochs on each batch; our reconstruction of Liu et al.'s method."""

    Settings = TrustRegionSettings

    def update(self, population: Population, fitness: Array) -> None:
        xp = namespace(fitness)
        noise, advantages = population.noise(), xp.astype(self.ranks(fitness), xp.float32)
        self.ascend(advantages @ noise)  # In the first epoch every ratio is 1.
        for _ in range(self.settings.epochs - 1):
            moved = (self.parent - population.parent) / self.settings.sigma
            self.ascend(surrogate_gradient(noise, advantages, moved, self.settings.clip))

    @classmethod
    def memory_needed(cls, settings: Any, size: int) -> int:
        return 20 * size * (settings.population + 2)
