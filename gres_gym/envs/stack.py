"""An env's stack of wrappers, relinked for training: normalisers out, and checks of the contract in.

Gymnasium's normalisers keep statistics in each instance, so lanes would disagree with each other, scores would not be
in the env's reward, and no saved policy would work. The run's own normaliser, which is saved, does their job.
"""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from gres_gym import internals
from gres_gym.envs.contract import Contract, MaskInInfo
from gres_gym.envs.resets import FreshWorld, with_better_reset
from gres_gym.envs.sb3_vec_env import VecEnvAdapter, is_sb3
from gres_gym.errors import UsageError

_OBSERVATION_NORMALISERS = (wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation)
_REWARD_NORMALISERS = (wrappers.NormalizeReward, wrappers.vector.NormalizeReward)
_REWARD_TRANSFORMS = (wrappers.TransformReward, wrappers.vector.TransformReward, wrappers.vector.ClipReward)
_OBSERVATION_TRANSFORMS = (wrappers.TransformObservation, wrappers.vector.TransformObservation)


def layers(env: Any) -> Iterator[Any]:
    """The wrappers from the outside in, then the env itself."""
    while isinstance(env, gym.Wrapper | VectorWrapper):
        yield env
        env = env.env
    yield env


def is_trusted(layer: Any) -> bool:
    """Whether it is known to keep the contract and to repeat from its seed."""
    return type(layer).__module__.startswith(("gymnasium.", "ale_py.", "gres_gym.")) and not hasattr(layer, "simulator")


def lanes_in_sight(env: Any) -> list[gym.Env]:
    """A vector env's own envs, where they are in this process."""
    holder = env.base if isinstance(env, VecEnvAdapter) else env
    return holder.envs if isinstance(holder, SyncVectorEnv) or is_sb3(holder, "DummyVecEnv") else []


def is_wholly_trusted(env: Any) -> bool:
    base = env.unwrapped
    lanes, is_visible = lanes_in_sight(base), not isinstance(base, AsyncVectorEnv | VecEnvAdapter)
    return is_visible and all(map(is_trusted, layers(env))) and all(map(is_wholly_trusted, lanes))


def depends_on_seed_alone(env: Any) -> bool:
    """Whether it is known that any instance, whatever it has played before, gives the same episode for a seed."""
    *outer, base = layers(env)
    is_fresh = type(base).__name__ == "LunarLander" or any(isinstance(layer, FreshWorld) for layer in outer)
    return is_wholly_trusted(env) and (is_fresh or ".box2d." not in type(base).__module__)


def time_limit(env: Any) -> int | None:
    limits = [internals.step_limit(layer) for layer in layers(env) if isinstance(layer, wrappers.TimeLimit)]
    if not isinstance(env, VectorEnv):
        return min(limits, default=None)
    base: Any = env.unwrapped
    if isinstance(base, SyncVectorEnv):
        own = [time_limit(lane) for lane in base.envs]
    elif isinstance(base, AsyncVectorEnv):
        own = [spec and spec.max_episode_steps for spec in base.get_attr("spec")]
    else:  # `make_vec` leaves the registered limit in the spec, and puts the one in force among its kwargs.
        spec = getattr(base, "spec", None)
        registered = getattr(getattr(spec, "config", spec), "max_episode_steps", None)  # EnvPool's is in its config.
        own = [getattr(base, "max_episode_steps", getattr(spec, "kwargs", {}).get("max_episode_steps", registered))]
    return max(map(int, filter(None, own))) if all(0 < (limit or 0) < 2**31 - 1 for limit in own) else None


def _only_clips(layer: Any) -> bool:
    """Whether it leaves standardised values alone, as the usual clip to ±10 does."""
    with suppress(Exception):
        values = np.random.default_rng(0).uniform(-1, 1, layer.env.observation_space.shape).astype(np.float32)
        return type(layer) in _OBSERVATION_TRANSFORMS and np.array_equal(layer.func(values), values)
    return False


class Relinking:
    """Changes stacks in place, so that the user's wrappers keep their own state. `close` undoes that."""

    def __init__(self) -> None:
        self.removed: set[str] = set()
        """The names of the normalisers that were taken out."""
        self._undo = ExitStack()

    def apply(self, env: Any, base: Any = None) -> Any:
        """`env` as training uses it. Layers from `base` inward are left alone."""
        stack = [*layers(env)][::-1]
        if base is not None:
            stack = stack[next((n for n, layer in enumerate(stack) if layer is base), 0) :]
        is_single = not isinstance(env, VectorEnv)
        top = stack[0] if is_single or stack[0] is base else self._lanes(stack[0])
        kept = self._kept(stack[1:])
        if is_single and base is None and all(map(is_trusted, kept[:1])):
            top = with_better_reset(top)
        for layer in kept:
            # The user's wrappers may reach into `self.env`, so nothing goes between two of the user's layers.
            if is_single and is_trusted(layer) and not is_trusted(top):
                top = Contract(top)
            if layer.env is not top:
                self._undo.callback(setattr, layer, "env", layer.env)
                layer.env = top
            top = layer
        if not is_single:
            return top
        top = top if is_trusted(top) else Contract(top)
        has_method = top.has_wrapper_attr("action_masks") and callable(top.get_wrapper_attr("action_masks"))
        return MaskInInfo(top) if has_method and base is None else top

    def _kept(self, stack: list[Any]) -> list[Any]:
        """Without the normalisers, and without what only makes sense for their output."""
        kept, removed = [], set()
        for layer in stack:
            if isinstance(layer, _OBSERVATION_NORMALISERS + _REWARD_NORMALISERS):
                removed.add("NormalizeReward" if isinstance(layer, _REWARD_NORMALISERS) else "NormalizeObservation")
            elif not (
                isinstance(layer, wrappers.PassiveEnvChecker)  # It raises on habits that `Contract` puts right.
                or ("NormalizeReward" in removed and isinstance(layer, _REWARD_TRANSFORMS))
                or ("NormalizeObservation" in removed and _only_clips(layer))
            ):
                kept.append(layer)
        self.removed |= removed
        return kept

    def _lanes(self, env: Any) -> Any:
        """A vector env whose own envs are relinked too."""
        if isinstance(env, VecEnvAdapter):
            self._vec_env(env)
        elif lanes_in_sight(env):
            self._undo.callback(setattr, env, "envs", env.envs)
            env.envs = [self.apply(lane) for lane in env.envs]
        elif isinstance(env, AsyncVectorEnv):
            signs = {"obs_rms": "NormalizeObservation", "return_rms": "NormalizeReward", "action_masks": None}
            if found := [name for sign, name in signs.items() if any(env.call("has_wrapper_attr", sign))]:
                self.removed |= set(filter(None, found))  # Its envs are in other processes, so it is built again.
                mode = env.metadata["autoreset_mode"]
                env = AsyncVectorEnv([partial(_relinked, make) for make in env.env_fns], autoreset_mode=mode)
                self._undo.callback(env.close)
        return env

    def _vec_env(self, env: VecEnvAdapter) -> None:
        outer = env
        for layer in [*env.vec_layers()]:
            if is_sb3(layer, "VecNormalize"):
                self.removed.add("VecNormalize")
                self._undo.callback(setattr, outer, "venv", layer)
                outer.venv = layer.venv
            else:
                outer = layer
        env.take_spaces()
        self._lanes(env.base)
        if env.lanes_have("obs_rms") or env.lanes_have("return_rms"):
            raise UsageError(
                "the processes of this VecEnv hold Gymnasium's normalisers, which cannot be left out there; "
                "drop them, or use VecNormalize"
            )

    def close(self) -> None:
        self._undo.close()


def _relinked(make: Any) -> gym.Env:
    return Relinking().apply(make())
