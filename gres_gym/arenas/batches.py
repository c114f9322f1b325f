"""Envs that step all their lanes in one call: a user's VectorEnv, or compiled equations on tensors."""

from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from gres_gym.arenas.dynamics import Dynamics
from gres_gym.arrays import Array, like, namespace, on_device, to_numpy
from gres_gym.policy.actions import mask_bias
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.spaces import leaves, pick
from gres_gym.state import State


class Transition(NamedTuple):
    next_observations: Array
    rewards: Array
    terminated: Array
    truncated: Array
    acted: Array
    """False for a lane that spent this step on its reset."""


class Batch(Protocol):
    lanes: int | None
    """None if it can have any number."""
    observations: Array
    """Flat; for a lane whose episode has ended, the first of the next."""
    bias: Array | None

    def begin(self, seeds: np.ndarray, fresh: np.ndarray, streamed_steps: int) -> None:
        """Reset at least the `fresh` lanes."""

    def step(self, values: Array) -> Transition: ...

    def state(self) -> State | None: ...

    def restore(self, state: State) -> None: ...


def device_of(env: VectorEnv) -> str | None:
    """The torch device that a vector env's observations are on, or None for NumPy."""
    first = pick(env.reset(seed=0)[0], leaves(env.single_observation_space)[0][0])
    return None if isinstance(first, np.ndarray) else str(first.device)


class UserBatch:
    """A Gymnasium VectorEnv in any autoreset mode, speaking NumPy arrays or torch tensors."""

    def __init__(self, env: VectorEnv, architecture: Architecture) -> None:
        self._env, self._observations, self._actions = env, architecture.observations, architecture.actions
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._seeds_each_lane = isinstance(env.unwrapped, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)
        self.lanes: int | None = env.num_envs

    def _see(self, observations: Any, info: dict[str, Any]) -> None:
        self.observations, self.bias = self._observations.encode(observations), None
        if "action_mask" in info:
            allowed = like(self.observations, self._actions.allowed_batch(info["action_mask"], self._env.num_envs))
            self.bias = mask_bias(allowed)

    def begin(self, seeds: np.ndarray, fresh: np.ndarray, streamed_steps: int) -> None:
        if fresh.any():
            seed: Any = seeds.tolist() if self._seeds_each_lane else int(seeds[0])
            self._see(*self._env.reset(seed=seed))
            self._acting = like(self.observations, np.ones(len(seeds), bool))

    def step(self, values: Array) -> Transition:
        xp = namespace(values)
        observations, *outcome, info = self._env.step(self._actions.batch(values))
        self._see(observations, info)
        rewards, terminated, truncated = (like(values, x) for x in outcome)
        terminated, truncated = xp.astype(terminated, xp.bool), xp.astype(truncated, xp.bool)
        reached, done, acted = self.observations, terminated | truncated, self._acting
        if self._mode == AutoresetMode.NEXT_STEP:
            self._acting = ~done
        elif self._mode == AutoresetMode.SAME_STEP and "final_obs" in info:
            reached = xp.where(done[:, None], self._final(info["final_obs"], done), reached)
        elif self._mode == AutoresetMode.DISABLED and xp.any(done):
            bias = self.bias
            self._see(*self._env.reset(options={"reset_mask": done}))
            if bias is not None and self.bias is not None:
                self.bias = xp.where(done[:, None], self.bias, bias)
        return Transition(reached, xp.astype(rewards, xp.float64), terminated, truncated, acted)

    def _final(self, final: Any, done: Array) -> Array:
        if not (isinstance(final, np.ndarray) and final.dtype == object):
            return self._observations.encode(final)
        flat = np.zeros(self.observations.shape, np.float32)
        for lane in np.flatnonzero(to_numpy(done)):
            flat[lane] = gym.spaces.flatten(self._observations.space, final[lane])
        return like(done, flat)

    def state(self) -> None:
        """A vector env resets from its own random stream, so its open episodes cannot be replayed."""

    def restore(self, state: State) -> None:
        """There is never anything to restore."""


class TensorBatch:
    """Compiled classic control on a torch device."""

    lanes: int | None = None
    bias: Array | None = None

    def __init__(self, dynamics: Dynamics, horizon: int, device: str) -> None:
        from gres_gym.policy.torch_bank import fuse

        self._dynamics, self._horizon, self._device = dynamics, horizon, device
        self._advance = fuse(self._equations, device)
        self._states: Array = None
        self._ages: Array = None

    def begin(self, seeds: np.ndarray, fresh: np.ndarray, streamed_steps: int) -> None:
        starts = self._dynamics.starts(seeds + np.arange(streamed_steps + 1)[:, None])
        self._starts, self._clock = on_device(starts, self._device), 0
        states, ages = self._starts[0], on_device(np.zeros(len(seeds), np.int64), self._device)
        if not fresh.all():
            running = like(states, ~fresh)
            states, ages = self._states.where(running[:, None], states), self._ages * running
        self._states, self._ages, self.observations = states, ages, self._observe(states)

    def _observe(self, states: Array) -> Array:
        return namespace(states).stack(self._dynamics.observe(states.unbind(1)), axis=1)

    def _equations(self, states: Array, ages: Array, values: Array, restarts: Array) -> tuple[Any, ...]:
        parts, rewards, terminated = self._dynamics.step(states.unbind(1), values[:, 0].float())
        reached, ages = namespace(states).stack(parts, axis=1), ages + 1
        done = terminated | (ages >= self._horizon)
        states = restarts.where(done[:, None], reached)
        outcome = self._observe(reached), rewards.double(), terminated, done & ~terminated, ages > 0
        return states, ages * ~done, self._observe(states), outcome

    def step(self, values: Array) -> Transition:
        self._clock = min(self._clock + 1, len(self._starts) - 1)
        stepped = self._advance(self._states, self._ages, values, self._starts[self._clock])
        self._states, self._ages, self.observations, outcome = stepped
        return Transition(*outcome)

    def state(self) -> State:
        return {"states": to_numpy(self._states), "ages": to_numpy(self._ages)}

    def restore(self, state: State) -> None:
        self._states, self._ages = (on_device(state[name], self._device) for name in ("states", "ages"))
