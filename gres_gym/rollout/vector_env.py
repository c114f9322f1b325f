"""A Gymnasium VectorEnv as a simulator: in any autoreset mode, speaking NumPy arrays or torch tensors."""

import math
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from gres_gym.arrays import Array, like, namespace, on_device, to_numpy
from gres_gym.envs.contract import returned
from gres_gym.envs.probe import Traits
from gres_gym.policy.architecture import Architecture
from gres_gym.rollout.batched_lanes import Outcome
from gres_gym.spaces.actions import mask_bias
from gres_gym.state import State

MOST_REPLAYED_STEPS = 500_000
"""A checkpoint holds the actions since the last full reset, so that a resume can replay them, up to this many."""


class VectorEnvSimulator:
    def __init__(self, env: VectorEnv, device: str | None, architecture: Architecture, traits: Traits) -> None:
        self._can_replay, self.gives_masks = traits.repeats_from_seed, traits.gives_masks
        self._env, self._observations, self._actions = env, architecture.observations, architecture.actions
        self._mode = AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._seeds_each_lane = isinstance(env.unwrapped, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)
        self._mask_method = getattr(env, "action_masks", getattr(env.unwrapped, "action_masks", None))
        self.device = device
        self.lanes: int | None = env.num_envs
        self.final_info: dict[str, Array] = {}
        self._history: list[Array] | None = None

    def _see(self, observations: Any, info: dict[str, Any]) -> None:
        self.observations, self.mask_bias = self._observations.encode(observations), None
        masks = info.get("action_mask", self._mask_method and self._mask_method())
        if masks is not None:
            allowed = like(self.observations, self._actions.allowed_batch(masks, self._env.num_envs))
            if "_action_mask" in info:  # Lanes that gave no mask are filled with zeros.
                allowed = allowed | ~like(allowed, info["_action_mask"])[:, None]
            self.mask_bias = mask_bias(allowed)

    def begin(self, seeds: np.ndarray, fresh: np.ndarray, segment_steps: int) -> None:
        if fresh.any():
            seed: Any = seeds.tolist() if self._seeds_each_lane else int(seeds[0])
            self._see(*self._env.reset(seed=seed))
            self._acting = like(self.observations, np.ones(len(seeds), bool))
            self._seeds, self._history = seeds, [] if segment_steps and self._can_replay else None

    def step(self, actions: Array) -> Outcome:
        xp = namespace(actions)
        if self._history is not None:
            self._history.append(actions)
            self._history = self._history if len(self._history) * len(actions) <= MOST_REPLAYED_STEPS else None
        before = self.observations
        observations, *outcome, info = returned(self._env.step(self._actions.batch(actions)), 5)
        self._see(observations, info)
        rewards, terminated, truncated = (like(actions, x).reshape(-1) for x in outcome)
        terminated, truncated = xp.astype(terminated, xp.bool), xp.astype(truncated, xp.bool)
        reached, done, acted = self.observations, terminated | truncated, self._acting
        self.final_info = self._numbers(info, done) if info and (self.device or done.any()) else {}
        final = info.get("final_obs", info.get("final_observation"))  # The second is ManiSkill's name.
        if final is not None:  # Whatever the metadata says, the env has reset within this step.
            self._mode = AutoresetMode.SAME_STEP
        if self._mode == AutoresetMode.NEXT_STEP:
            self._acting = ~done
        elif self._mode == AutoresetMode.SAME_STEP:
            # Where the last observation is not given, the one before it is a nearer guess than the next episode's.
            reached = xp.where(done[:, None], before if final is None else self._final(final, done), reached)
        elif self._mode == AutoresetMode.DISABLED and xp.any(done):
            bias = self.mask_bias
            self._see(*self._env.reset(options={"reset_mask": done}))
            if bias is not None:
                self.mask_bias = xp.where(done[:, None], 0.0 if self.mask_bias is None else self.mask_bias, bias)
        return Outcome(reached, xp.astype(rewards, xp.float64), terminated, truncated, acted)

    def _numbers(self, info: dict[str, Any], done: Array) -> dict[str, Array]:
        xp, numbers = namespace(done), {}
        info = info["final_info"] if isinstance(info.get("final_info"), dict) else info
        for key, values in info.items():
            if getattr(values, "dtype", None) == np.dtype(object) and any(isinstance(x, np.bool_) for x in values):
                values = values.astype(float)  # Gymnasium does not take NumPy's bools for numbers.
            is_number = getattr(values, "shape", None) == done.shape and getattr(values.dtype, "kind", "f") in "biuf"
            if is_number and not str(key).startswith("_"):
                numbers[key] = xp.astype(like(done, values), xp.float64)
                if f"_{key}" in info:
                    numbers[key] = xp.where(like(done, info[f"_{key}"]), numbers[key], math.nan)
        return numbers

    def _final(self, final: Any, done: Array) -> Array:
        if not (isinstance(final, np.ndarray) and final.dtype == object):
            if len(flat := self._observations.encode(final)) == len(done):
                return flat
            rows = (done * 1).cumsum(0) - 1
            return flat[rows.clip(0, None)]  # Only the ended lanes were given.
        flat = np.zeros(self.observations.shape, np.float32)
        for lane in np.flatnonzero(to_numpy(done)):
            flat[lane] = self._observations.encode_one(final[lane])
        return like(done, flat)

    def state(self) -> State:
        if not self._history:
            return {}
        return {"seeds": self._seeds, "actions": to_numpy(namespace(self._history[0]).stack(self._history))}

    def restore(self, state: State) -> tuple[bool, int]:
        self.begin(state["seeds"], np.ones(1, bool), len(state["actions"]))
        steps = 0
        for actions in state["actions"]:
            if self.mask_bias is not None:
                lanes = zip(actions, to_numpy(self.mask_bias == 0), to_numpy(self._acting), strict=True)
                if not all(self._actions.permits(action, mask) for action, mask, acts in lanes if acts):
                    return False, steps  # The env does not repeat from its seed.
            steps += int(self.step(on_device(actions, self.device)).acted.sum())
        return True, steps
