"""Gymnasium's contract: harmless departures from it are put right, and the others are named."""

import inspect
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from gres_gym.arrays import to_numpy
from gres_gym.errors import UsageError
from gres_gym.spaces.structure import leaves, nest, pick

_RESET = "reset must return (observation, info)"
_STEP = "step must return (observation, reward, terminated, truncated, info)"


def returned(values: Any, count: int) -> Any:
    """What `reset` (2 values) or `step` (5) returned, if it has that form."""
    if not (isinstance(values, tuple | list) and len(values) == count and isinstance(values[-1], dict | None)):
        got = f"{len(values)} values" if isinstance(values, tuple) else f"a {type(values).__name__}"
        got = f"a {type(values[-1]).__name__} as its info" if got == f"{count} values" else got
        raise UsageError(
            f"the env's {_RESET if count == 2 else _STEP}, but it returned {got}; "
            "if it was written for the old Gym, update it or wrap it with shimmy's GymV21CompatibilityV0"
        )
    return values


def conformed(observation: Any, space: gym.Space, batch: tuple[int, ...] = ()) -> tuple[Any, bool]:
    """The observation as arrays of its space's shapes, and whether it was that already."""
    parts, is_regular = [], True
    for path, leaf in leaves(space, role="observation"):
        name = "the env's observation" + "".join(f"[{key!r}]" for key in path)
        try:
            given = pick(observation, path)
            value = to_numpy(given)
        except (KeyError, IndexError, TypeError, ValueError):
            raise UsageError(f"{name} is missing or ragged; return every part of {space}") from None
        shape = (*batch, *leaf.shape)
        if value.dtype.kind not in "biuf":
            raise UsageError(f"{name} is {given!r}, but its space is {leaf}; return numbers")
        if [n for n in value.shape if n != 1] != [n for n in shape if n != 1]:
            raise UsageError(f"{name} has shape {value.shape}, but its space says {shape}; change one of them")
        is_regular &= value.shape == shape and not isinstance(given, list | tuple)
        if leaf.dtype.kind != "f" and not np.can_cast(value.dtype, leaf.dtype):
            with np.errstate(invalid="ignore"):
                value, exact, is_regular = value.astype(leaf.dtype), value, False
            if (value != exact).any():
                raise UsageError(
                    f"{name} holds {exact[value != exact].flat[0]}, which its space's dtype {leaf.dtype} cannot; "
                    "give the space a float dtype, or return whole numbers within its range"
                )
        if isinstance(leaf, spaces.Discrete) and not ((value >= leaf.start) & (value < leaf.start + leaf.n)).all():
            raise UsageError(f"{name} is {given!r}, which is not in {leaf}; change the space's n or start")
        parts.append(value.reshape(shape)[()])
    return nest(space, iter(parts)), is_regular


def numbers_in(info: dict[str, Any]) -> dict[str, float]:
    """The entries of one env's info that are single numbers."""
    scalars = {key: x for key, x in info.items() if np.isscalar(x) or getattr(x, "shape", None) == ()}
    return {key: float(x) for key, x in scalars.items() if to_numpy(x).dtype.kind in "biuf"}


def _number(reward: Any) -> float:
    try:
        return float(reward if isinstance(reward, int | np.generic) else to_numpy(reward).item())
    except (TypeError, ValueError):
        raise UsageError(f"the env's step gave the reward {reward!r}; return one number") from None


class Contract(gym.Wrapper):
    """Checks the first reset and the first step. After those it only converts what they showed to need it."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        parameters = inspect.signature(env.reset).parameters
        takes_any = any(x.kind is x.VAR_KEYWORD for x in parameters.values())
        self._takes = {name for name in ("seed", "options") if takes_any or name in parameters}
        self._checks_resets = self._checks_steps = self._seeds_by_hand = True

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if seed is not None and self._seeds_by_hand:  # Many envs never pass the seed on to `super().reset`.
            self.unwrapped.np_random = np.random.default_rng(seed)
        given = {name: x for name, x in (("seed", seed), ("options", options)) if name in self._takes}
        observation, info = returned(self.env.reset(**given), 2)  # type: ignore[arg-type]
        if seed is not None and self._seeds_by_hand:
            self._seeds_by_hand = self.unwrapped.np_random_seed != seed
        if self._checks_resets:
            observation, is_regular = conformed(observation, self.observation_space)
            self._checks_resets = not is_regular
        return observation, info or {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        if self._checks_steps:
            observation, reward, terminated, truncated, info = returned(self.env.step(action), 5)
            observation, is_regular = conformed(observation, self.observation_space)
            self._checks_steps = not is_regular
        else:
            observation, reward, terminated, truncated, info = self.env.step(action)
        reward = reward if isinstance(reward, float) else _number(reward)
        return observation, reward, bool(terminated), bool(truncated), info or {}


class MaskInInfo(gym.Wrapper):
    """Puts what an `action_masks()` method returns, as sb3-contrib has it, into `info["action_mask"]`."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self._masks = env.get_wrapper_attr("action_masks")

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        return observation, {"action_mask": self._masks(), **info}

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not (terminated or truncated):
            info = {"action_mask": self._masks(), **info}
        return observation, reward, terminated, truncated, info
