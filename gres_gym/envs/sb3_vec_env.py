"""A Stable-Baselines3 VecEnv as a Gymnasium vector env. Nothing here imports Stable-Baselines3."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from gres_gym import internals
from gres_gym.envs.contract import numbers_in


def is_sb3(env: Any, kind: str = "VecEnv") -> bool:
    """Whoever has one of its objects has imported the library."""
    return isinstance(env, getattr(sys.modules.get("stable_baselines3.common.vec_env"), kind, ()))


class VecEnvAdapter(VectorEnv):
    def __init__(self, env: Any) -> None:
        self.venv, self.num_envs = env, env.num_envs
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        *_, self.base = self.vec_layers()
        self.take_spaces()
        self._has_mask_method = self.lanes_have("action_masks")
        self.max_episode_steps: int | None = None
        # A spec may hold functions, which would kill the process that was asked to send it. A description cannot.
        with suppress(AttributeError, NotImplementedError, TypeError, IndexError):
            if self.lanes_have(internals.STEP_LIMIT):
                self.max_episode_steps = max(self.base.get_attr(internals.STEP_LIMIT))
            self.spec = gym.registry.get(re.findall(r"<([^<>]+)>", self.base.env_method("__str__", indices=0)[0])[0])

    def vec_layers(self) -> Iterator[Any]:
        """Its VecEnvWrappers from the outside in, then the VecEnv itself."""
        layer = self.venv
        while is_sb3(layer, "VecEnvWrapper"):
            yield layer
            layer = layer.venv
        yield layer

    def take_spaces(self) -> None:
        self.single_observation_space, self.single_action_space = self.venv.observation_space, self.venv.action_space
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def lanes_have(self, name: str) -> bool:
        with suppress(AttributeError, NotImplementedError, TypeError):  # A batched simulator has no envs to ask.
            if is_sb3(self.base, "DummyVecEnv") or is_sb3(self.base, "SubprocVecEnv"):
                return all(self.base.env_method("has_wrapper_attr", name))
            return name == "action_masks" and self.base.env_method(name) is not None
        return False

    def _masks(self, infos: list[dict[str, Any]]) -> dict[str, Any]:
        if self._has_mask_method:
            return {"action_mask": self.venv.env_method("action_masks")}
        masks = [info.get("action_mask") for info in infos]
        return {"action_mask": masks} if any(mask is not None for mask in masks) else {}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None:
            self.venv.seed(seed)
        return self.venv.reset(), self._masks(self.base.reset_infos)

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        each = actions if isinstance(actions, np.ndarray) else list(iterate(self.action_space, actions))
        observations, rewards, dones, infos = self.venv.step(each)
        dones, truncated, infos = np.array(dones, bool), np.zeros(self.num_envs, bool), list(infos)
        last_observations, numbers = np.full(self.num_envs, None), dict[str, np.ndarray]()
        for lane in np.flatnonzero(dones):
            last, infos[lane] = dict(infos[lane]), self.base.reset_infos[lane]
            truncated[lane] = last.pop("TimeLimit.truncated", False)
            last_observations[lane] = last.pop("terminal_observation", None)
            for key, value in numbers_in(last).items():
                numbers.setdefault(key, np.full(self.num_envs, np.nan))[lane] = value
        info = self._masks(infos) | ({"final_info": numbers} if numbers else {})
        if dones.any() and all(last is not None for last in last_observations[dones]):
            info["final_obs"] = last_observations
        return observations, rewards, dones & ~truncated, truncated, info

    def close_extras(self, **options: Any) -> None:
        self.venv.close()
