"""Any env that evolution takes, as a VecEnv with flat observations and Discrete, MultiDiscrete or Box actions."""

from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from gres_gym.algorithms.interface import Job
from gres_gym.arrays import on_device, to_numpy
from gres_gym.baselines.actor import ActionMap
from gres_gym.baselines.lanes import Lane, Ledger
from gres_gym.errors import UsageError
from gres_gym.rollout.vector_env import VectorEnvSimulator

_LATE_MASK = "the env gave its first action mask in mid-run; give one from reset too, and use ppo or evolution"


def _flat_space(job: Job) -> gym.spaces.Box:
    """Bytes stay bytes where they can, which makes a buffer of images a quarter of the size."""
    codec = job.architecture.observations
    if codec.space.dtype == np.uint8 and not job.settings.normalise:
        return gym.spaces.Box(0, 255, (codec.size,), np.uint8)
    return gym.spaces.Box(-np.inf, np.inf, (codec.size,))


class _SingleEnv(gym.Wrapper):
    def __init__(self, job: Job, actions: ActionMap, ledger: Ledger, number: int) -> None:
        super().__init__(job.task.make_training(number))
        self.observation_space, self.action_space = _flat_space(job), actions.space
        self._actions, self._lane, self._flat = actions, Lane(ledger), job.architecture.observations.encode_one
        self._gives_masks = job.task.traits.gives_masks
        self._allowed: np.ndarray | None = None

    def action_masks(self) -> np.ndarray | None:
        return self._allowed

    def _note_mask(self, info: dict[str, Any]) -> None:
        if self._gives_masks:
            self._allowed = self._actions.codec.allowed(info.get("action_mask"))
        elif "action_mask" in info:
            raise UsageError(_LATE_MASK)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        self._note_mask(info)
        return self._lane.begin(self._flat(observation)), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if not self._actions.is_identity:  # The usual case must not be slowed by a translation.
            action = self._actions.codec.each(self._actions.slot_values(np.reshape(action, (1, -1)), self._allowed))[0]
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._note_mask(info)
        return *self._lane.step(self._flat(observation), float(reward), terminated, truncated, info), {}


class _VectorEnv(VecEnv):
    """Over a vector env that resets within the step that ends an episode, or on request."""

    def __init__(self, job: Job, actions: ActionMap, ledger: Ledger) -> None:
        task = job.task
        self._simulator = VectorEnvSimulator(task.training_vector, task.vector_device, job.architecture, task.traits)
        self._actions, self._lanes = actions, [Lane(ledger) for _ in range(job.settings.n_envs)]
        self._gives_masks, self._seed = task.traits.gives_masks, 0
        super().__init__(len(self._lanes), _flat_space(job), actions.space)

    def seed(self, seed: int | None = None) -> list[int | None]:
        self._seed = seed or 0
        return [*range(self._seed, self._seed + self.num_envs)]

    def reset(self) -> np.ndarray:
        self._simulator.begin(self._seed + np.arange(self.num_envs), np.ones(self.num_envs, bool), 0)
        firsts = zip(self._lanes, to_numpy(self._simulator.observations), strict=True)
        return np.array([lane.begin(flat) for lane, flat in firsts], self.observation_space.dtype)

    def _allowed(self) -> np.ndarray | None:
        if (bias := self._simulator.mask_bias) is not None and not self._gives_masks:
            raise UsageError(_LATE_MASK)
        return None if bias is None else to_numpy(bias) == 0

    def step_async(self, actions: np.ndarray) -> None:
        self._values = self._actions.slot_values(actions.reshape(self.num_envs, -1), self._allowed())

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        simulator = self._simulator
        outcome = simulator.step(on_device(self._values, simulator.device))
        reached, rewards, terminated, truncated = (to_numpy(x) for x in outcome[:4])
        numbers = {key: to_numpy(values) for key, values in simulator.final_info.items()}
        firsts, steps, infos = to_numpy(simulator.observations), [], list[dict[str, Any]]()
        for n, lane in enumerate(self._lanes):
            info = {key: values[n] for key, values in numbers.items()}
            flat, reward, ends, is_cut = lane.step(reached[n], float(rewards[n]), terminated[n], truncated[n], info)
            infos.append({"terminal_observation": flat, "TimeLimit.truncated": not ends} if ends or is_cut else {})
            steps.append((lane.begin(firsts[n]) if terminated[n] or truncated[n] else flat, reward, ends or is_cut))
        flats, rewards, dones = zip(*steps, strict=True)
        return np.array(flats, self.observation_space.dtype), np.array(rewards, np.float32), np.array(dones), infos

    def env_method(self, method_name: str, *arguments: Any, indices: Any = None, **named: Any) -> list[Any]:
        """sb3-contrib asks for `action_masks`, and nothing else is ever called."""
        allowed = self._allowed()
        return list(np.ones((self.num_envs, self._actions.codec.outputs), bool) if allowed is None else allowed)

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [None] * self.num_envs

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        raise NotImplementedError

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs

    def close(self) -> None:
        """The env is its task's to close."""


def training_envs(job: Job, actions: ActionMap, ledger: Ledger) -> VecEnv:
    if job.task.vector:
        return _VectorEnv(job, actions, ledger)
    return DummyVecEnv([partial(_SingleEnv, job, actions, ledger, number) for number in range(job.settings.n_envs)])
