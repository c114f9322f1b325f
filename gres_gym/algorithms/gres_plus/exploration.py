"""The noise of gres-plus: how large it is, and the part that a whole group shares."""

import math
from typing import ClassVar

import numpy as np

from gres_gym.algorithms.settings import EvolutionSettings, NonNegative, Positive, Share
from gres_gym.arrays import Array
from gres_gym.population.population import NOISE_OFFSETS, noise_rows, normal_table
from gres_gym.state import Stateful

_SIGMA_DECAY = 0.5
"""The share of sigma that is gone after decay_steps."""
_EARLY_STEPS, _EARLY_NOISE = 10_000, 2.0
"""How long the blind search lasts, and the share by which it raises sigma for each unit of curiosity."""
_DRIFT_STEPS = 200
_NOISE_COST = 0.12
"""Sigma shrinks while large noise costs more credit than this, and else grows."""
_ADAPTING_STEPS, _LEAST_FACTOR, _MOST_FACTOR = 3000, 0.1, 1.5
_GROWTH_SLOWDOWN = 20
"""Beyond its planned size, noise adapts this many times more slowly: a task that is quickly learnt needs no more."""


class ExplorationSettings(EvolutionSettings):
    sigma: Positive = 1.0
    """The size of the noise, in unit-scale weights. In the last layer it is divided by √(numbers in an action)."""
    curiosity: NonNegative = 0.5
    """At first, raises the noise and credits new observations. It fades over 10,000 steps or at a positive reward."""
    drift: Share = 0.4
    """The share of the noise's variance that a whole group has in common, and that lasts about 200 steps."""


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
        planned = (1 - _SIGMA_DECAY * progress) * (1 + _EARLY_NOISE * settings.curiosity * self.searching)
        return settings.sigma * planned * self.factor

    def adapt(self, changes: Array, credit: Array) -> None:
        """Shrink the noise while it does more harm than _NOISE_COST, and else let it grow."""
        surplus = min(max(_NOISE_COST - float(harm_of_noise(changes, credit)), -0.4), 0.4)
        pace = min(len(credit) / _ADAPTING_STEPS, 0.3) * (1 - self.earliness)
        factor = self.factor * math.exp(pace * surplus / (_GROWTH_SLOWDOWN if self.factor > 1 else 1))
        self.factor = min(max(factor, _LEAST_FACTOR), _MOST_FACTOR)

    def note_rewards(self, rewards: Array) -> None:
        if self.is_unrewarded and (rewards > 0).any():
            self.is_unrewarded = 0

    def move_on(self, steps: int, rounds: int, rng: np.random.Generator) -> None:
        """Let the groups' noise drift, after a generation of so many steps and rounds."""
        settings = self._settings
        self.earliness *= math.exp(-steps / _EARLY_STEPS)
        kept = math.exp(-rounds * settings.group_size * settings.turn_length / _DRIFT_STEPS)
        self.drifts = kept * self.drifts + math.sqrt(1 - kept**2) * self._group_noise(rng)
