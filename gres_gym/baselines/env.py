"""Any env that evolution takes, in the spaces that Stable-Baselines3 takes."""

import math
from dataclasses import dataclass, field
from typing import Any

import gymnasium as gym
import numpy as np

from gres_gym.errors import UsageError
from gres_gym.policy.architecture import Architecture
from gres_gym.spaces.actions import CENTRE, LOW, OPTIONS, REACH, ActionCodec

_WIDE = 1e6  # Stable-Baselines3 needs finite action bounds.


@dataclass
class Tally:
    """What the envs of one learner have done since it was last cleared."""

    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    dropped: int = 0


def action_units(actions: ActionCodec, rescale: bool) -> tuple[np.ndarray, np.ndarray]:
    """The baseline's action for an output y of ours is `centre + reach · y`."""
    centre, reach = np.zeros(actions.outputs), np.ones(actions.outputs)
    if not rescale:
        boxes = actions.slots[actions.slots[:, OPTIONS] == 0]
        centre[~actions.is_choice], reach[~actions.is_choice] = (boxes[:, CENTRE], np.maximum(boxes[:, REACH], 1e-12))
    return centre, reach


class BaselineEnv(gym.Wrapper):
    """Flat observations; Discrete, MultiDiscrete or Box actions; and no NaN."""

    def __init__(self, env: gym.Env, architecture: Architecture, settings: Any, tally: Tally) -> None:
        super().__init__(env)
        self._actions, self._tally, self._shift = architecture.actions, tally, settings.reward_shift
        self._centre, self._reach = action_units(self._actions, settings.rescale_actions)
        self._observations, slots = architecture.observations, self._actions.slots
        # Our convolutional features expect unit scale, which VecNormalize gives if it is on.
        self._pixel_scale = np.float32(pixel_scale(architecture, settings))
        self.observation_space = gym.spaces.Box(-np.inf, np.inf, (architecture.observations.size,))
        self._chooses = bool(self._actions.is_choice.all())
        if self._chooses:
            counts = slots[:, OPTIONS].astype(np.int64)
            self.action_space = gym.spaces.Discrete(counts[0]) if len(counts) == 1 else gym.spaces.MultiDiscrete(counts)
        else:
            bounds = self._centre + self._reach * self._actions.output_limits().clip(-_WIDE, _WIDE)
            self.action_space = gym.spaces.Box(*bounds.astype(np.float32))
        # The usual case needs no translation, and must not be slowed by one.
        self._passes = self.env.action_space == self.action_space
        self._return, self._length = 0.0, 0

    def _flat(self, observation: Any) -> np.ndarray:
        return self._observations.encode_one(observation) * self._pixel_scale

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        flat = self._flat(self.env.reset(seed=seed, options=options)[0])
        self._spoiled = not np.isfinite(flat).all()
        self._last, self._return, self._length = np.zeros_like(flat) if self._spoiled else flat, 0.0, 0
        return self._last, {}

    def _translated(self, action: Any) -> Any:
        codec, row = self._actions, np.reshape(action, (1, -1))
        if self._chooses:
            return codec.each(row + codec.slots[:, LOW])[0]
        return codec.each(codec.decide((row - self._centre) / self._reach, codec.slots))[0]

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        action = action if self._passes else self._translated(action)
        observation, raw_reward, terminated, truncated, info = self.env.step(action)
        if "action_mask" in info:
            raise UsageError("the env gave an action mask, which Stable-Baselines3 cannot obey; use evolution")
        flat, reward = self._flat(observation), float(raw_reward)
        if self._spoiled or not math.isfinite(reward + float(flat @ flat)):
            self._tally.dropped += 1
            return self._last, 0.0, False, True, {}
        self._last, self._return, self._length = flat, self._return + reward, self._length + 1
        if terminated or truncated:
            self._tally.returns.append(self._return)
            self._tally.lengths.append(self._length)
        return flat, reward + self._shift, terminated, truncated, {}


def pixel_scale(architecture: Architecture, settings: Any) -> float:
    is_bytes = architecture.observations.space.dtype == np.uint8
    return 1 / 255 if architecture.kind == "cnn" and is_bytes and not settings.normalise else 1.0
