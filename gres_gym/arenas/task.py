"""From what the user named to environments."""

import ast
import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, SupportsFloat, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, load_env_creator, parse_env_id
from gymnasium.vector import VectorEnv

from gres_gym.errors import UsageError, unknown
from gres_gym.imports import import_extra, import_named, import_user_module, missing_extra, name_of
from gres_gym.policy.actions import ActionCodec, mask_bias

EnvSource: TypeAlias = str | Callable[..., gym.Env | VectorEnv] | gym.Env | VectorEnv
WrapperSource: TypeAlias = str | Callable[[Any], Any]

# Gymnasium gives Pendulum no threshold; −200 means that it swings up and stays up.
_THRESHOLDS = {"Pendulum-v1": -200.0}
_MUJOCO = "gymnasium.envs.mujoco"
_EXTRAS = {"gymnasium.envs.box2d": "box2d", _MUJOCO: "mujoco"}


def find_spec(env_id: str) -> EnvSpec:
    module, _, name = env_id.rpartition(":")
    if module:
        import_user_module(module)
    elif name.startswith("ALE/") or "NoFrameskip" in name:
        import_extra("ale_py", "atari", name)
    try:
        namespace, bare, version = parse_env_id(name)
        version = find_highest_version(namespace, bare) if version is None else version
        spec = gym.registry[get_env_id(namespace, bare, version)]
    except (KeyError, gym.error.Error):
        raise unknown("env", name, gym.registry) from None
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(spec.entry_point)  # Workers have another __main__.
        spec = replace(spec, entry_point=creator)
    # These wrappers cost time on every step. The arenas always reset first, and Gymnasium's envs need no checking.
    is_checked = not (spec.disable_env_checker or str(spec.entry_point).startswith("gymnasium.envs."))
    return replace(spec, order_enforce=False, disable_env_checker=not is_checked)


def find_wrapper(source: WrapperSource) -> Callable[[Any], Any]:
    """`Name` from `gymnasium.wrappers` or `module:Name`, with literal arguments in brackets if any."""
    if not isinstance(source, str):
        return source
    name, bracket, rest = source.strip().partition("(")
    wrapper = import_named(name if ":" in name else f"gymnasium.wrappers:{name}")
    try:
        call: Any = ast.parse(f"f({rest if bracket else ')'}", mode="eval").body
        values = [ast.literal_eval(value) for value in call.args]
        named = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, AttributeError) as error:
        raise UsageError(f"cannot read the wrapper {source!r}; write it as Name or Name(key=value, ...)") from error
    return lambda env: wrapper(env, *values, **named)


def _route_mujoco_warnings() -> None:
    """Left alone, MuJoCo repeats a warning for every lane and writes a log into the working folder."""
    mujoco = import_extra("mujoco", "mujoco", "a MuJoCo env")
    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(logging.getLogger("gres_gym.mujoco").info)


def _time_limits(env: Any) -> Iterator[int]:
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.TimeLimit):
            yield env._max_episode_steps
        env = env.env


class LiveEnv(gym.Wrapper):
    """The user's one instance, which training and evaluation share. It stays theirs to close."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.open: tuple[Any, dict[str, Any]] | None = None
        """The last observation and info, while an episode is under way."""

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self.open = self.env.reset(seed=seed, options=options)
        return self.open

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.open = None if terminated or truncated else (observation, info)
        return observation, reward, terminated, truncated, info

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class EnvMaker:
    """Builds the env as often as needed, in any process."""

    source: Any
    kwargs: Mapping[str, Any]
    wrappers: Sequence[Callable[[Any], Any]]
    episode_cap: int | None = None

    def __call__(self) -> Any:
        if isinstance(self.source, EnvSpec) and str(self.source.entry_point).startswith(_MUJOCO):
            _route_mujoco_warnings()
        if isinstance(self.source, gym.Env | VectorEnv):
            env: Any = self.source
        else:
            env = (partial(gym.make, self.source) if isinstance(self.source, EnvSpec) else self.source)(**self.kwargs)
        for wrapper in self.wrappers:
            env = wrapper(env)
        return env if self.episode_cap is None else gym.wrappers.TimeLimit(env, self.episode_cap)


class Task:
    """An env as the user asked for it, and what one look at it shows."""

    def __init__(
        self, source: EnvSource, kwargs: Mapping[str, Any], wrappers: Sequence[WrapperSource], episode_cap: int
    ) -> None:
        is_instance = isinstance(source, gym.Env | VectorEnv)
        if is_instance and kwargs:
            raise UsageError(f"env kwargs {dict(kwargs)} cannot reach an env that is already built; pass a factory")
        if not (is_instance or isinstance(source, str) or callable(source)):
            raise UsageError(f"env={source!r}; give an id such as 'CartPole-v1', a factory or a Gymnasium env")
        self.spec = find_spec(source) if isinstance(source, str) else None
        self.make = EnvMaker(self.spec or source, dict(kwargs), [find_wrapper(w) for w in wrappers])
        env = self._first = self._build_first()
        self.vector: VectorEnv | None = env if isinstance(env, VectorEnv) else None
        self.observation_space = env.single_observation_space if self.vector else env.observation_space
        self.action_space = env.single_action_space if self.vector else env.action_space
        spec = getattr(env.unwrapped, "spec", None)
        self.id: str | None = spec.id if spec else None
        self.name = source if isinstance(source, str) else self.id or type(env.unwrapped).__name__
        self.threshold: float | None = _THRESHOLDS.get(spec.id, spec.reward_threshold) if spec else None
        limits = [spec.max_episode_steps] if self.vector and spec and spec.max_episode_steps else _time_limits(env)
        self.time_limit: int | None = min(limits, default=None)
        self.horizon = self.time_limit or episode_cap
        self.render_modes = env.metadata.get("render_modes", ())
        self._is_ours = not is_instance
        if self.time_limit is None and not self.vector:
            self.make, env = (replace(self.make, episode_cap=episode_cap), gym.wrappers.TimeLimit(env, episode_cap))
        self.live = LiveEnv(env) if is_instance and not self.vector else None
        if self.live:
            self.make = EnvMaker(self.live, {}, [])
        self.lanes: int | None = env.num_envs if self.vector else 1 if self.live else None
        """How many copies of the env there are, where we cannot make more."""

    def _build_first(self) -> Any:
        try:
            env = self.make()
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            package = str(self.spec and self.spec.entry_point)
            for prefix, extra in _EXTRAS.items():
                if package.startswith(prefix) and self.spec:
                    raise missing_extra(extra, self.spec.id) from error
            raise
        except TypeError as error:
            if " argument" not in str(error):
                raise
            raise UsageError(f"cannot build the env: {error}; check its kwargs and wrappers") from error
        if not isinstance(env, gym.Env | VectorEnv):
            raise UsageError(f"{name_of(self.make.source)} gave {env!r}; it must return a Gymnasium env")
        return env

    def lanes_stepped(self, groups: int) -> int:
        """How many lanes step when `groups` play: a vector env cannot rest its spare ones."""
        return -(-groups // self.lanes) * self.lanes if self.lanes else groups

    def gives_masks(self) -> bool:
        return "action_mask" in self._first.reset(seed=0)[1]

    def time_a_step(self) -> tuple[float, int]:
        """The seconds that a step takes, and how many steps it took to find out."""
        actions, times = ActionCodec(self.action_space), list[float]()
        info, done = self._first.reset(seed=0)[1], False
        while len(times) < 16 and sum(times) < 0.05 and not done:
            outputs = mask_bias(actions.allowed(info.get("action_mask"))[None])
            action, began = actions.each(actions.decide(outputs, actions.slots))[0], time.perf_counter()
            _, _, terminated, truncated, info = self._first.step(action)
            times.append(time.perf_counter() - began)
            done = terminated or truncated
        return float(np.median(times)), len(times)

    def close(self) -> None:
        if self._is_ours:
            self._first.close()
