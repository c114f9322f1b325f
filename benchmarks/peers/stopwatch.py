"""When a learner first reaches a return. Ours and the peer's are scored by this one text, off the clock."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

EPISODES, _GROWTH, _FIRST_SEED = 20, 1.1, 70_000


class Stopwatch:
    def __init__(self, env: gym.Env, threshold: float) -> None:
        self._env, self._threshold, self.next_steps = env, threshold, 1000

    def is_reached(self, steps: int, act: Callable[[Any], Any]) -> bool:
        """Whether the mean return meets the threshold. Scoring ends early once that is out of reach."""
        self.next_steps, returns = round(steps * _GROWTH), []
        for episode in range(EPISODES):
            returns.append(self._play(act, _FIRST_SEED + episode))
            if len(returns) >= 3 and np.mean(returns) + 2 * np.std(returns) / len(returns) ** 0.5 < self._threshold:
                return False
        return bool(np.mean(returns) >= self._threshold)

    def _play(self, act: Callable[[Any], Any], seed: int) -> float:
        observation, total, is_over = self._env.reset(seed=seed)[0], 0.0, False
        while not is_over:
            observation, reward, terminated, truncated, _ = self._env.step(act(observation))
            total, is_over = total + float(reward), terminated or truncated
        return total
