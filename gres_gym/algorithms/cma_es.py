"""CMA-ES (Hansen, 2016) from the cmaes library. Its stopping rules are not used, so it spends its budget."""

import logging
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

import cmaes
import numpy as np

from gres_gym import internals
from gres_gym.algorithms.base import Method
from gres_gym.algorithms.settings import EpisodeSettings, Widths
from gres_gym.population.population import Population
from gres_gym.state import State, prefixed, section

# The library decomposes the full matrix every generation, which beyond this costs more than most rollouts.
MOST_PARAMETERS_FOR_FULL = 400


class CMASettings(EpisodeSettings):
    mirrored: ClassVar[bool] = False
    needs_dense_noise: ClassVar[str] = "cma-es draws members from its own covariance"
    fewest_groups: ClassVar[int] = 4

    hidden: Widths = (16,)
    """The widths of the hidden layers; small, so that the full covariance is affordable."""
    covariance: Literal["auto", "diagonal", "full"] = "auto"
    """auto is full up to 400 parameters, and diagonal (separable CMA-ES) beyond."""

    def is_full(self, size: int) -> bool:
        return self.covariance == "full" or (self.covariance == "auto" and size <= MOST_PARAMETERS_FOR_FULL)


class CMAES(Method):
    """Covariance matrix adaptation; separable for large policies."""

    Settings = CMASettings

    def setup(self) -> None:
        settings, size = self.settings, len(self.parent)
        if settings.covariance == "auto" and not settings.is_full(size):
            logging.getLogger("gres_gym").warning(
                "cma-es goes separable: %d parameters are too many for a full covariance matrix", size
            )
        library: Any = cmaes.CMA if settings.is_full(size) else cmaes.SepCMA
        self._cma = library(self.parent.astype(np.float64), settings.sigma, population_size=settings.population)
        self._cma.ask()  # Decomposes the covariance now, so that `sample` changes nothing.

    def sample(self, rng: np.random.Generator) -> Population:
        self._cma.reseed_rng(int(rng.integers(2**32)))
        self._candidates = np.array([self._cma.ask() for _ in range(self.directions)])
        return self.along(self._candidates - self.parent)

    def update(self, population: Population, fitness: np.ndarray) -> None:
        if np.ptp(fitness := self.for_selection(fitness)) > 0:  # Flat fitness would only let the step size drift.
            with internals.cma_ties_shared(self._cma, -fitness):
                self._cma.tell(list(zip(self._candidates, -fitness, strict=True)))
            self._cma.ask()
            self.parent = self._cma.mean

    def diagnostics(self) -> dict[str, float]:
        return {"sigma": internals.cma_sigma(self._cma)}

    def state(self) -> State:
        return super().state() | prefixed("cma", internals.cma_state(self._cma))

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        super().restore(state)
        internals.restore_cma(self._cma, section("cma", state))

    @classmethod
    def memory_needed(cls, settings: Any, size: int) -> int:
        return 16 * size * (settings.population + 4) * (size if settings.is_full(size) else 3)
