"""Two functional envs for benchmarks/functional.py. peers/functional_peer.py has the same two in JAX."""

import math
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from gres_gym import FunctionalEnv

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import compiled_env  # noqa: F401  It registers Inventory-v0.

ROOMS, WINGS = 24, 4
_HOURS = np.arange(24 * 372)
WEATHER = 10 - 8 * np.cos(2 * np.pi * _HOURS / (24 * 365)) - 4 * np.cos(2 * np.pi * _HOURS / 24)


class Building(FunctionalEnv):
    """Heat a ring of 24 rooms for a week of hours, with one heater for each wing. The state has 26 numbers."""

    observation_space = spaces.Box(-np.inf, np.inf, (ROOMS + 3,))
    action_space = spaces.Box(0, 1, (WINGS,))

    def initial(self, rng):
        return rng.uniform(16, 22, ROOMS), 24 * rng.integers(364), 0.0

    def transition(self, state, action, rng):
        rooms, hour, front = state
        exchange = np.roll(rooms, 1) + np.roll(rooms, -1) - 2 * rooms
        loss = rooms - (WEATHER[hour] + front)
        rooms = rooms + 0.1 * exchange - 0.05 * loss + 1.5 * np.repeat(action, ROOMS // WINGS)
        rooms[rng.integers(ROOMS)] -= 1  # Someone opens a window.
        return rooms, hour + 1, 0.9 * front + rng.normal()

    def observation(self, state, rng):
        rooms, hour, front = state
        angle = 2 * math.pi * (hour % 24) / 24
        return np.append(rooms, [WEATHER[hour] + front, math.sin(angle), math.cos(angle)])

    def reward(self, state, action, next_state, rng):
        rooms, hour, _ = next_state
        if 7 <= hour % 24 < 22:
            return -np.mean((rooms - 21) ** 2) - 0.3 * action.sum()
        return -0.1 * action.sum()


gym.register("Building-v0", Building, max_episode_steps=168)
