"""Compiled classic control as a simulator on a torch device."""

from typing import Any

import numpy as np

from gres_gym.arrays import Array, like, namespace, on_device, to_numpy
from gres_gym.envs.classic_control import Dynamics
from gres_gym.population.torch_bank import fuse
from gres_gym.rollout.batched_lanes import Outcome
from gres_gym.state import State


class TensorSimulator:
    lanes: int | None = None
    mask_bias: Array | None = None

    def __init__(self, dynamics: Dynamics, horizon: int, device: str) -> None:
        self._dynamics, self._horizon = dynamics, horizon
        self.device: str | None = device
        self.final_info: dict[str, Array] = {}
        self._advance = fuse(self._equations, device)
        self._states: Array = None
        self._ages: Array = None

    def begin(self, seeds: np.ndarray, fresh: np.ndarray, segment_steps: int) -> None:
        starts = self._dynamics.starts(seeds + np.arange(segment_steps + 1)[:, None])
        self._starts, self._clock = on_device(starts, self.device), 0
        states, ages = self._starts[0], on_device(np.zeros(len(seeds), np.int64), self.device)
        if not fresh.all():
            is_open = like(states, ~fresh)
            states, ages = self._states.where(is_open[:, None], states), self._ages * is_open
        self._states, self._ages, self.observations = states, ages, self._observe(states)

    def _observe(self, states: Array) -> Array:
        return namespace(states).stack(self._dynamics.observe(states.unbind(1)), axis=1)

    def _equations(self, states: Array, ages: Array, actions: Array, restarts: Array) -> tuple[Any, ...]:
        parts, rewards, terminated = self._dynamics.step(states.unbind(1), actions[:, 0].float())
        reached, ages = namespace(states).stack(parts, axis=1), ages + 1
        done = terminated | (ages >= self._horizon)
        states = restarts.where(done[:, None], reached)
        outcome = self._observe(reached), rewards.double(), terminated, done & ~terminated, ages > 0
        return states, ages * ~done, self._observe(states), outcome

    def step(self, actions: Array) -> Outcome:
        self._clock = min(self._clock + 1, len(self._starts) - 1)
        stepped = self._advance(self._states, self._ages, actions, self._starts[self._clock])
        self._states, self._ages, self.observations, outcome = stepped
        return Outcome(*outcome)

    def state(self) -> State:
        return {"states": to_numpy(self._states), "ages": to_numpy(self._ages)}

    def restore(self, state: State) -> tuple[bool, int]:
        self._states, self._ages = (on_device(state[key], self.device) for key in ("states", "ages"))
        return True, 0
