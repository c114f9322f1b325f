"""The cross-entropy method, with the extra noise of Szita and Lőrincz (2006)."""

from typing import Any, ClassVar, Literal

import numpy as np

from gres_gym.algorithms.arithmetic import elite_weights
from gres_gym.algorithms.base import Method
from gres_gym.algorithms.settings import EliteShare, EpisodeSettings, Positive, Share
from gres_gym.population.population import Population


class CEMSettings(EpisodeSettings):
    mirrored: ClassVar[bool] = False
    needs_dense_noise: ClassVar[str] = "cem fits a deviation to each weight"

    covariance: Literal["diagonal", "full"] = "diagonal"
    """full needs memory for parameters² numbers."""
    elite_share: EliteShare = 0.25
    """The share of members that the next distribution is fitted to."""
    noise_floor: Positive = 0.05
    """A deviation added to the fitted one, so that the search never collapses."""
    smoothing: Share = 0.7
    """The share of the old covariance that each generation keeps."""


class CEM(Method):
    """The cross-entropy method, with a diagonal or a full covariance."""

    Settings = CEMSettings
    checkpoint_keys: ClassVar = {"covariance": "covariance"}

    def setup(self) -> None:
        self._is_full = self.settings.covariance == "full"
        self._identity = np.eye(len(self.parent)) if self._is_full else np.ones(len(self.parent))
        self.covariance = self.settings.sigma**2 * self._identity

    def sample(self, rng: np.random.Generator) -> Population:
        if self._is_full:
            return self.along(self.normal_rows(rng) @ np.linalg.cholesky(self.covariance).T)
        return self.gaussian(rng, np.sqrt(self.covariance).astype(np.float32))

    def update(self, population: Population, fitness: np.ndarray) -> None:
        weights, settings = elite_weights(self.for_selection(fitness), self.settings.elite_share), self.settings
        elite, weights = population.vectors()[weights > 0], weights[weights > 0]
        self.parent = weights @ elite
        spread = elite - self.parent
        fitted = (spread.T * weights) @ spread if self._is_full else weights @ spread**2
        fitted += settings.noise_floor**2 * self._identity
        self.covariance = settings.smoothing * self.covariance + (1 - settings.smoothing) * fitted

    def diagnostics(self) -> dict[str, float]:
        return {"sigma": float(np.mean(self.covariance.diagonal() if self._is_full else self.covariance) ** 0.5)}

    @classmethod
    def memory_needed(cls, settings: Any, size: int) -> int:
        return 16 * size * settings.population + 48 * size * (size if settings.covariance == "full" else 1)
