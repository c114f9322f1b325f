"""The noise of gres-plus: how large it is, and the part that a whole group shares."""

import math
from typing import ClassVar

import numpy as np

from gres_gym.algorithms.settings import Count, EvolutionSettings, NonNegative, Positive, Share
from gres_gym.arrays import Array
from gres_gym.population.population import NOISE_OFFSETS, noise_rows, normal_table
from gres_gym.state import Stateful

_EARLY_STEPS = 10_000
_ADAPTING_STEPS, _LEAST_FACTOR = 3000, 0.1
_GROWTH_SLOWDOWN = 20
"""Beyond its planned size, noise adapts this many times more slowly: a task that is quickly learnt needs no more."""


class ExplorationSettings(EvolutionSettings):
    sigma: Positive = 1.0
    """The size of the noise, in unit-scale weights. In the last layer it is divided by √(numbers in an action)."""
    sigma_decay: Share = 0.5
    """The share of sigma that is gone after decay_steps."""
    noise_cost: Positive = 0.12
    """Sigma shrinks, by up to tenfold, while large noise costs more credit than this, and else grows back."""
    early_noise: NonNegative = 1.0
    """At first, sigma is larger by this many times itself. It fades over 10,000 steps, or ends at a positive reward."""
    curiosity: NonNegative = 0.5
    """The weight of credit for moving away from the usual observations. It fades and ends as early_noise does."""
    late_noise: NonNegative = 0.5
    """While noise is cheap, sigma may grow by this share of itself, over about 300,000 steps."""
    drift: Share = 0.4
    """The share of the noise's variance that a whole group has in common, and that changes only slowly."""
    drift_steps: Count = 200
    """The steps for which a group's common noise lasts."""


def harm_of_noise(changes: Array, credit: Array) -> Array:
    """How far the mean credit falls when each step is weighted by the square of its output change."""
    squares = changes * changes
    return credit.sum() / len(credit) - (credit @ squares).sum() / (squares.sum() + 1e-30)


class Exploration(Stateful):
    checkpoint_keys: ClassVar = {
        "drifts": "drifts",
        "factor": "factor",
        "earliness": "earliness",
        "is_unrewarded": "is_unrewarded",
    }

    def __init__(self, settings: ExplorationSettings, seed: int, parent: Array) -> None:
        self._settings, self._table, self._size = settings, normal_table(seed, parent), len(parent)
        self.drifts = self._group_noise(np.random.default_rng([seed, 2, 2]))
        """Each group's common noise, of unit variance."""
        self.factor = 1.0
        """What adapting has made of the planned sigma."""
        self.earliness = 1.0
        """From 1 at the start of a run towards 0."""
        self.is_unrewarded = 1
        """1 until some reward is above zero."""

    @property
    def searching(self) -> float:
        """How much to search blindly. Where rewards show the way, a novel state is often just a robot on its back."""
        return self.earliness * self.is_unrewarded

    def _group_noise(self, rng: np.random.Generator) -> Array:
        offsets = rng.integers(NOISE_OFFSETS, size=self._settings.groups)
        return noise_rows(self._table, offsets, self._size)

    def sigma(self, progress: float) -> float:
        settings = self._settings
        planned = (1 - settings.sigma_decay * progress) * (1 + settings.early_noise * self.searching)
        return settings.sigma * planned * self.factor

    def adapt(self, changes: Array, credit: Array) -> None:
        """Shrink the noise while it does more harm than `noise_cost`, and else let it grow."""
        surplus = min(max(self._settings.noise_cost - float(harm_of_noise(changes, credit)), -0.4), 0.4)
        pace = min(len(credit) / _ADAPTING_STEPS, 0.3) * (1 - self.earliness)
        factor = self.factor * math.exp(pace * surplus / (_GROWTH_SLOWDOWN if self.factor > 1 else 1))
        self.factor = min(max(factor, _LEAST_FACTOR), 1 + self._settings.late_noise)

    def note_rewards(self, rewards: Array) -> None:
        if self.is_unrewarded and (rewards > 0).any():
            self.is_unrewarded = 0

    def move_on(self, steps: int, rounds: int, rng: np.random.Generator) -> None:
        """Let the groups' noise drift, after a generation of so many steps and rounds."""
        settings = self._settings
        self.earliness *= math.exp(-steps / _EARLY_STEPS)
        kept = math.exp(-rounds * settings.group_size * settings.turn_length / settings.drift_steps)
        self.drifts = kept * self.drifts + math.sqrt(1 - kept**2) * self._group_noise(rng)
