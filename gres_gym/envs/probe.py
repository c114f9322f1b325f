"""A few steps of an env before training, to learn how it behaves."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from gres_gym.envs.global_generators import OwnGlobalStates, noting_draws
from gres_gym.spaces.actions import ActionCodec, mask_bias
from gres_gym.spaces.observations import ObservationCodec

_STEPS, _SLOW_STEPS, _SLOW_STEP_SECONDS = 12, 3, 0.05


@dataclass
class Traits:
    steps: int = 0
    """The env steps that it took to find these out."""
    step_seconds: float = 0.0
    first_observations: list[Any] = field(default_factory=list)
    gives_masks: bool = False
    global_generators: set[str] = field(default_factory=set)
    """Those that it draws on."""
    repeats_from_seed: bool = True
    """False if an episode also depends on those before it, as where the env walks through a list of scenarios."""
    shares_simulator: bool = False
    """Whether stepping one instance disturbs another."""


class Probe:
    def __init__(self, env: gym.Env) -> None:
        self.traits, self._env, self._length = Traits(), env, _STEPS
        self._actions, self._observations = ActionCodec(env.action_space), ObservationCodec(env.observation_space)

    def reset_once(self) -> Traits:
        """For the user's one instance, which may be a real machine."""
        with noting_draws(self.traits.global_generators):
            observation, info = self._env.reset(seed=0)
        self.traits.first_observations, self.traits.gives_masks = [copy.deepcopy(observation)], "action_mask" in info
        return self.traits

    def play_once(self) -> Traits:
        with noting_draws(self.traits.global_generators):
            self._play(self._env)
        return self.traits

    def compare_with(self, other: gym.Env) -> Traits:
        """After `play_once`: play one seed alone, in turns with another instance, and alone again."""
        env, other = (OwnGlobalStates(x, self.traits.global_generators) for x in (self._env, other))
        other_info, other_is_over = {}, True

        def step_other() -> None:
            nonlocal other_info, other_is_over
            if other_is_over:
                other_info = other.reset(seed=1)[1]
            *_, terminated, truncated, other_info = other.step(self._action(other_info, self.traits.steps))
            self.traits.steps, other_is_over = self.traits.steps + 1, terminated or truncated

        alone, in_turns, again = self._play(env), self._play(env, step_other), self._play(env)
        self.traits.repeats_from_seed = _same(alone, again)
        self.traits.shares_simulator = _same(alone, again) and not _same(alone, in_turns)
        return self.traits

    def _action(self, info: dict[str, Any], key: int) -> Any:
        codec = self._actions
        outputs = np.random.default_rng(key).uniform(-0.5, 0.5, (1, codec.outputs))
        return codec.each(codec.decide(outputs + mask_bias(codec.allowed(info.get("action_mask"))), codec.slots))[0]

    def _play(self, env: gym.Env, before_step: Callable[[], None] = lambda: None) -> list[np.ndarray]:
        traits, times, done = self.traits, list[float](), False
        observation, info = env.reset(seed=0)
        seen, history = [copy.deepcopy(observation)], [self._observations.flatten(observation)]
        while len(times) < self._length and not done:
            traits.gives_masks |= "action_mask" in info
            action = self._action(info, len(times))
            before_step()
            began = time.perf_counter()
            observation, reward, terminated, truncated, info = env.step(action)
            times.append(time.perf_counter() - began)
            history.append(np.append(self._observations.flatten(observation), [reward, terminated, truncated]))
            seen.append(copy.deepcopy(observation))
            done = terminated or truncated
            if not traits.steps and len(times) == _SLOW_STEPS and min(times) > _SLOW_STEP_SECONDS:
                self._length = _SLOW_STEPS
        if not traits.steps:
            traits.step_seconds, traits.first_observations = float(np.median(times)), seen
        traits.steps += len(times)
        return history


def _same(ours: list[np.ndarray], theirs: list[np.ndarray]) -> bool:
    pairs = zip(ours, theirs, strict=False)
    return len(ours) == len(theirs) and all(np.array_equal(a, b, equal_nan=True) for a, b in pairs)
