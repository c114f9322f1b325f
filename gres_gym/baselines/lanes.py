"""What a baseline sees of each env's steps: no NaN and no infinity. The true returns are counted on the way."""

import math
from collections import defaultdict
from typing import Any, ClassVar

import numpy as np

from gres_gym.algorithms.interface import Job
from gres_gym.envs.contract import numbers_in
from gres_gym.rollout.episodes import Episodes
from gres_gym.state import Stateful

_HUGE_REWARD = 1e30
# A feature that stays in this range would drown in VecNormalize's epsilon. Anything less is rounding.
_TINY_FEATURE = 1e-14, 1e-5


class Ledger(Stateful):
    """What the lanes of one learner share."""

    checkpoint_keys: ClassVar = {"largest_reward": "largest_reward", "units": "units"}

    def __init__(self, job: Job) -> None:
        settings, codec, task = job.settings, job.architecture.observations, job.task
        self.shift, self.largest_reward = settings.reward_shift, 0.0
        self._horizon = min(task.horizon, 1 / (1 - settings.gamma + 1e-12))
        self.units = np.ones(codec.size, np.float32)
        """What each feature is multiplied by on its way to VecNormalize."""
        if settings.normalise and not task.is_trusted and task.traits.first_observations:
            sizes = np.abs([codec.flatten(x) for x in task.traits.first_observations]).max(axis=0)
            is_tiny = (sizes > _TINY_FEATURE[0]) & (sizes < _TINY_FEATURE[1])
            self.units[is_tiny] = 2 ** -np.round(np.log2(sizes[is_tiny]))
        self._clear()

    def _clear(self) -> None:
        self.failed, self._returns, self._lengths = 0, list[float](), list[int]()
        self._infos: defaultdict[str, list[float]] = defaultdict(list)

    def training_reward(self, reward: float) -> float:
        """An infinite reward becomes one that outweighs any discounted sum of the others."""
        if abs(reward) < _HUGE_REWARD:
            self.largest_reward = max(self.largest_reward, abs(reward + self.shift))
            return reward + self.shift
        return math.copysign(2 * self._horizon * (self.largest_reward or 1.0), reward)

    def add_episode(self, total: float, length: int, info: dict[str, Any]) -> None:
        self._returns.append(-math.inf if math.isnan(total) else total)  # Both infinities.
        self._lengths.append(length)
        for key, value in numbers_in(info).items():
            if not math.isnan(value):
                self._infos[key].append(value)

    def episodes(self, steps: int, lanes: int) -> Episodes:
        """Those since the last call."""
        infos = {key: sum(values) / len(values) for key, values in self._infos.items()}
        episodes = Episodes(steps, np.array(self._returns), np.array(self._lengths), self.failed, lanes, infos)
        self._clear()
        return episodes


def _is_finite(values: np.ndarray) -> bool:
    return bool(np.isfinite(values).all())


class Lane:
    """One env's open episode."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger

    def begin(self, flat: np.ndarray) -> np.ndarray:
        self._is_sound, self._is_counted = _is_finite(flat), False
        self._last = flat * self._ledger.units if self._is_sound else np.zeros_like(flat)
        self._return, self._length = 0.0, 0
        return self._last

    def step(
        self, flat: np.ndarray, reward: float, terminated: bool, truncated: bool, info: dict[str, Any]
    ) -> tuple[np.ndarray, float, bool, bool]:
        """From a NaN until the next `begin`, each step looks like a truncation at the last sound observation."""
        self._is_sound = self._is_sound and not math.isnan(reward) and _is_finite(flat)
        if not self._is_sound:
            self._ledger.failed += not self._is_counted
            self._is_counted = True
            return self._last, 0.0, False, True
        self._last, self._return, self._length = flat * self._ledger.units, self._return + reward, self._length + 1
        if terminated or truncated:
            self._ledger.add_episode(self._return, self._length, info)
        return self._last, self._ledger.training_reward(reward), terminated, truncated
