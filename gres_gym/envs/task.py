"""A task: the env as the user asked for it, what a probe of it shows, and the means to build more of it."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, SupportsFloat

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from gres_gym.envs.global_generators import OwnGlobalStates, seeded_globals
from gres_gym.envs.identity import identity_of, in_common
from gres_gym.envs.naming import EnvSource, WrapperSource, find_env, find_wrapper
from gres_gym.envs.probe import Probe
from gres_gym.envs.stack import Relinking, depends_on_seed_alone, is_wholly_trusted, time_limit
from gres_gym.envs.vector import as_vector_env, is_batched, is_independent_copy, probed, rebuilder, simulator_of
from gres_gym.errors import UsageError
from gres_gym.imports import import_extra, missing_extra, name_of

# Gymnasium gives Pendulum no threshold; −200 means that it swings up and stays up.
_THRESHOLDS = {"Pendulum-v1": -200.0}
_MUJOCO = "gymnasium.envs.mujoco"
_EXTRAS = {"gymnasium.envs.box2d": "box2d", _MUJOCO: "mujoco"}


def _route_mujoco_warnings() -> None:
    """Left alone, MuJoCo repeats a warning for every lane and writes a log into the working folder."""
    mujoco = import_extra("mujoco", "mujoco", "a MuJoCo env")
    if mujoco.get_mju_user_warning() is None:
        mujoco.set_mju_user_warning(logging.getLogger("gres_gym.mujoco").info)


class LiveEnv(gym.Wrapper):
    """The one instance that training and evaluation share. Its task closes it, or leaves that to the user."""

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
    global_generators: Collection[str] = ()
    train_wrappers: Sequence[Callable[[Any], Any]] = ()

    def __call__(self, key: int = 0) -> Any:
        """`key` seeds whatever the env's constructor draws from the global generators."""
        with seeded_globals(key):
            env = self.source if isinstance(self.source, LiveEnv) else self.finished(Relinking().apply(self.built()))
            return self.for_training(env, Relinking())

    def built(self) -> Any:
        if isinstance(self.source, EnvSpec) and str(self.source.entry_point).startswith(_MUJOCO):
            _route_mujoco_warnings()
        env = self.source
        if not _is_built(env):
            env = (partial(gym.make, env) if isinstance(env, EnvSpec) else env)(**self.kwargs)
        if not _is_built(env):
            raise UsageError(f"{name_of(self.source)} gave {env!r}; it must return a Gymnasium env")
        return _wrapped(as_vector_env(env), self.wrappers)

    def finished(self, env: Any) -> Any:
        env = OwnGlobalStates(env, self.global_generators) if self.global_generators else env
        return env if self.episode_cap is None else gym.wrappers.TimeLimit(env, self.episode_cap)

    def for_training(self, env: Any, relinking: Relinking) -> Any:
        if not self.train_wrappers:
            return env
        shaped = relinking.apply(_wrapped(env, self.train_wrappers), base=env)
        for name in ("observation_space", "action_space"):
            if getattr(shaped, name) != getattr(env, name):
                raise UsageError(
                    f"a train wrapper changes the {name.replace('_', ' ')} to {getattr(shaped, name)}, so the policy "
                    "could not be scored without it; give it as an ordinary wrapper"
                )
        return shaped


def _is_built(env: Any) -> bool:
    return not isinstance(env, type) and (isinstance(env, gym.Env) or is_batched(env))


def _wrapped(env: Any, wrappers: Sequence[Callable[[Any], Any]]) -> Any:
    for wrapper in wrappers:
        env = wrapper(env)
    return env


class Task:
    def __init__(
        self,
        source: EnvSource,
        kwargs: Mapping[str, Any],
        wrappers: Sequence[WrapperSource],
        episode_cap: int,
        train_wrappers: Sequence[WrapperSource] = (),
    ) -> None:
        self._is_instance = _is_built(source)
        if self._is_instance and kwargs:
            raise UsageError(f"env kwargs {dict(kwargs)} cannot reach an env that is already built; pass a factory")
        if not (self._is_instance or isinstance(source, str) or callable(source)):
            raise UsageError(f"env={source!r}; give an id such as 'CartPole-v1', a factory or a Gymnasium env")
        found = find_env(source) if isinstance(source, str) else source
        self.spec = found if isinstance(found, EnvSpec) else None
        self.make = EnvMaker(found, dict(kwargs), [find_wrapper(wrapper) for wrapper in wrappers])
        self.identity: dict[str, str] = {}
        self.vector: VectorEnv | None = None
        self.vector_device: str | None = None
        """The torch device that a vector env's observations are on, or None for NumPy."""
        self.evaluation_vector: VectorEnv | None = None
        """A second vector env, on which evaluation leaves the training lanes alone."""
        self.live: LiveEnv | None = None
        self._relinking, self._open = Relinking(), ExitStack()
        with ExitStack() as on_failure, seeded_globals(0):
            on_failure.callback(self.close)
            env = self._build(self._open)
            self.first_env = env
            self._describe(env, source, episode_cap)
            if isinstance(env, VectorEnv):
                self.evaluation_vector = self._second_vector() if self._is_instance else None
                self.vector, self.vector_device, self.traits = probed(env)
                self.identity = in_common(self.identity, self._identity(env))
                env = self.vector
            else:
                self._probe(env, episode_cap)
            self.make_training = replace(self.make, train_wrappers=[find_wrapper(x) for x in train_wrappers])
            # For a single env this only checks the train wrappers.
            self.training_vector = self.make_training.for_training(self.live or env, self._relinking)
            on_failure.pop_all()
        self.lanes: int | None = env.num_envs if self.vector else 1 if self.live else None
        """How many copies of the env there are, where we cannot make more."""

    @property
    def removed_normalisers(self) -> set[str]:
        return self._relinking.removed

    def _build(self, closer: ExitStack, key: int = 0) -> Any:
        try:
            with seeded_globals(key):
                env = self.make.built()
        except (gym.error.DependencyNotInstalled, ImportError) as error:
            for prefix, extra in _EXTRAS.items():
                if self.spec and str(self.spec.entry_point).startswith(prefix):
                    raise missing_extra(extra, self.spec.id) from error
            raise
        except TypeError as error:
            if " argument" not in str(error):
                raise
            raise UsageError(f"cannot build the env: {error}; check its kwargs and wrappers") from error
        if not self._is_instance:
            closer.enter_context(closing(env))
        return self._relinking.apply(env)

    def _describe(self, env: Any, source: EnvSource, episode_cap: int) -> None:
        single = "single_" if isinstance(env, VectorEnv) else ""
        for name in ("observation_space", "action_space"):
            if not isinstance(getattr(env, single + name, None), gym.Space):
                raise UsageError(f"the env has no {single}{name}; set it in __init__ to a space of gymnasium.spaces")
        self.observation_space: gym.Space = getattr(env, f"{single}observation_space")
        self.action_space: gym.Space = getattr(env, f"{single}action_space")
        spec = getattr(env.unwrapped, "spec", None)
        self.id: str | None = getattr(spec, "id", None)
        self.threshold: float | None = _THRESHOLDS.get(str(self.id), getattr(spec, "reward_threshold", None))
        self.time_limit = time_limit(env)
        self.horizon = self.time_limit or episode_cap
        self.render_modes = env.metadata.get("render_modes", ())
        self.is_trusted = is_wholly_trusted(env)
        self.depends_on_seed_alone = depends_on_seed_alone(env)
        self.identity = self._identity(env)
        self.name = source if isinstance(source, str) else self.id or self.identity["class"].rpartition("<locals>.")[2]

    def _identity(self, env: Any) -> dict[str, str]:
        is_described = self.spec or isinstance(self.make.source, type)
        attributes = (
            "none" if is_described else "arguments" if self._is_instance or isinstance(env, VectorEnv) else "all"
        )
        return identity_of(env, self.make.kwargs, attributes) | {"time limit": str(self.time_limit)}

    def _probe(self, env: gym.Env, episode_cap: int) -> None:
        probe = Probe(env)
        self.traits = probe.reset_once() if self._is_instance else probe.play_once()
        if self._is_instance:
            self.identity = in_common(self.identity, self._identity(env))
        elif not self.is_trusted:
            with ExitStack() as closer:
                other = self._build(closer, key=1)
                if other.unwrapped is env.unwrapped:
                    raise UsageError(
                        "the env factory returned the same env twice; build a new one, or pass the env itself"
                    )
                self.identity = in_common(self.identity, self._identity(other))
                probe.compare_with(other)
        if self.traits.shares_simulator:  # Closing the second instance may have shut it down.
            self._open.close()
            env = self._build(self._open)
        cap = None if self.time_limit else episode_cap
        self.make = replace(self.make, episode_cap=cap, global_generators=self.traits.global_generators)
        if self._is_instance or self.traits.shares_simulator:
            self.live = LiveEnv(self.make.finished(env))
            self.make = EnvMaker(self.live, {}, [])

    def _second_vector(self) -> VectorEnv | None:
        """Where the user's instance says how it was made, and has not been changed since."""
        source = self.make.source
        if not (rebuild := rebuilder(source) if isinstance(source, VectorEnv) else None):
            return None
        with ExitStack() as closer, seeded_globals(1):
            second = rebuild()
            if not is_independent_copy(second, source):
                return None  # Closing it would close any env that it shares with the user's.
            closer.enter_context(closing(second))
            second = probed(self._relinking.apply(_wrapped(second, self.make.wrappers)), probes_lanes=False)[0]
            self._open.push(closer.pop_all())
        return second

    def build_evaluation_vector(self) -> None:
        """Call a vector env's factory again. That waits until it is needed, as some simulators allow one a process."""
        if self.vector and not self._is_instance and not self.evaluation_vector:
            with seeded_globals(1):
                second = self._build(self._open, key=1)
                self.evaluation_vector = (
                    None if simulator_of(second) is simulator_of(self.vector) else probed(second, probes_lanes=False)[0]
                )

    def lanes_stepped(self, groups: int) -> int:
        """How many lanes step when `groups` play: a vector env cannot rest its spare ones."""
        return -(-groups // self.lanes) * self.lanes if self.lanes else groups

    def close(self) -> None:
        with self._open:
            self._relinking.close()
