"""Guided ES (Maheswaranathan et al., 2019): noise stretched along a subspace where the gradient probably lies.

With n parameters and an orthonormal basis U of k guides, ε = √α·z + √((1 − α)·n / k)·U·z′.
Ours is the paper's ε times √n, so that `sigma` is per weight, as in every other method.
"""

from typing import Any, ClassVar

import numpy as np

from gres_gym.algorithms.fd import GradientAscent, GradientSettings
from gres_gym.algorithms.settings import Count, Function, Share
from gres_gym.errors import UsageError
from gres_gym.population.population import Population


class GuidedSettings(GradientSettings):
    needs_dense_noise: ClassVar[str] = "guided-es draws its own directions"

    subspace: Count = 4
    """How many recent gradients span the guiding subspace."""
    alpha: Share = 0.5
    """The share of the noise variance that is spread over all directions."""
    surrogate: Function = None
    """Your module:function from parameters to a rough gradient. Without one, recent estimates guide."""


class GuidedES(GradientAscent):
    """Antithetic ES that searches mostly along recent gradients, or along a surrogate gradient."""

    Settings = GuidedSettings
    runs_on_tensors = False
    checkpoint_keys: ClassVar = {"guides": "guides"}

    def setup(self) -> None:
        super().setup()
        self.guides = np.zeros((0, len(self.parent)), np.float32)
        if self.settings.surrogate:
            self._remember(None)

    def _remember(self, estimate: np.ndarray | None) -> None:
        surrogate = self.settings.surrogate
        guide = np.asarray(surrogate(self.parent.copy()) if surrogate else estimate, np.float32)
        if guide.shape != self.parent.shape:
            raise UsageError(f"the surrogate returned shape {guide.shape}; return {len(self.parent)} numbers")
        if 0 < (norm := np.linalg.norm(guide)) < np.inf:
            self.guides = np.vstack([guide / norm, self.guides[: self.settings.subspace - 1]])

    def sample(self, rng: np.random.Generator) -> Population:
        if not len(self.guides):
            return super().sample(rng)
        strengths, mixes = np.linalg.eigh(self.guides @ self.guides.T)
        distinct, alpha = strengths > 1e-4, self.settings.alpha
        basis = (mixes[:, distinct] / np.sqrt(strengths[distinct])).T @ self.guides
        stretch = ((1 - alpha) * len(self.parent) / len(basis)) ** 0.5
        guided = (stretch * rng.standard_normal((self.directions, len(basis)), np.float32)) @ basis
        return self.along(alpha**0.5 * self.normal_rows(rng) + guided, self.settings.sigma)

    def update(self, population: Population, fitness: np.ndarray) -> None:
        estimate = self.estimate(population, fitness)
        self.ascend(estimate)
        self._remember(estimate)

    @classmethod
    def memory_needed(cls, settings: Any, size: int) -> int:
        return 8 * size * (settings.population + 2 * settings.subspace + 4)
