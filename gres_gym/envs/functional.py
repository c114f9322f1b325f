"""An env written as functions of its state, in the shape of Gymnasium's `FuncEnv`."""

import copy
import inspect
from functools import cache
from typing import Any, ClassVar, Literal

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from gres_gym.errors import UsageError, unknown
from gres_gym.spaces.structure import leaves, nest, pick

_REQUIRED = ("initial", "transition", "reward")


class FunctionalEnv(gym.Env):
    """A Gymnasium env that can also be compiled. Subclass it, and register the subclass as any other env.

    Write the spaces, `initial`, `transition` and `reward`, and if need be `observation` and `terminal`. Whatever
    changes belongs in the state, and whatever is random comes from `rng`. Kwargs replace the class's attributes.
    """

    precision: ClassVar[Literal["float64", "float32"]] = "float64"
    """Of the compiled env's arithmetic. In float32, whole numbers are exact only up to 2**24."""
    state: Any = None

    def __init__(self, **kwargs: Any) -> None:
        own = {*dir(type(self))} - {*dir(FunctionalEnv)} | {"render_mode"}
        names = [name for name in sorted(own) if not name.startswith("_")]
        for name, value in kwargs.items():
            if name not in names:
                raise unknown(f"kwarg of {type(self).__name__}", name, names)
            setattr(self, name, value)

    def initial(self, rng: Any) -> Any:
        """The first state: numbers, alone or in tuples, lists, dicts, dataclasses and arrays."""
        raise NotImplementedError

    def transition(self, state: Any, action: Any, rng: Any) -> Any:
        """The next state. `state` is a copy, so it may be changed and returned."""
        raise NotImplementedError

    def reward(self, state: Any, action: Any, next_state: Any, rng: Any) -> Any:
        raise NotImplementedError

    def observation(self, state: Any, rng: Any) -> Any:
        return state

    def terminal(self, state: Any, rng: Any) -> Any:
        return False

    def state_info(self, state: Any) -> dict[str, Any]:
        """The `info` of a reset or step. It is never compiled."""
        return {}

    def get_default_params(self) -> Any:
        """What a function gets that takes `params`, as those of `FuncEnv` do."""
        return None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        for name in _REQUIRED:
            if getattr(type(self), name) is getattr(FunctionalEnv, name):
                raise UsageError(f"{type(self).__name__} has no {name}; write each of {', '.join(_REQUIRED)}")
        self.state = call(self, "initial", self.np_random)
        return observe(self, self.state, self.np_random), call(self, "state_info", self.state)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        rng = self.np_random
        self.state, reward, terminated = advance(self, self.state, widened(action, self.action_space), rng)
        return observe(self, self.state, rng), reward, bool(terminated), False, call(self, "state_info", self.state)


@cache
def takes_params(kind: Any, name: str) -> bool:
    return "params" in inspect.signature(getattr(kind, name)).parameters


def call(env: FunctionalEnv, name: str, *arguments: Any) -> Any:
    kind: Any = type(env)
    if takes_params(kind, name):
        return getattr(env, name)(*arguments, params=env.get_default_params())
    return getattr(env, name)(*arguments)


def advance(env: FunctionalEnv, state: Any, action: Any, rng: Any) -> tuple[Any, Any, Any]:
    """The next state, the reward and "terminated". The compiled step is a trace of this very function."""
    reached = call(env, "transition", copied(state), action, rng)
    return reached, call(env, "reward", state, action, reached, rng), call(env, "terminal", reached, rng)


def copied(state: Any) -> Any:
    """`copy.deepcopy`, which would take longer than most steps."""
    kind = type(state)
    if kind is float or kind is int or isinstance(state, np.generic):
        return state
    if kind is tuple or kind is list:
        return kind([part if type(part) is float else copied(part) for part in state])
    return state.copy() if kind is np.ndarray else copy.deepcopy(state)


def widened(action: Any, space: gym.Space) -> Any:
    """In 64 bits. NumPy would otherwise let a float32 action narrow all the arithmetic that it meets."""
    if isinstance(space, spaces.Discrete):
        return int(action)
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return nest(space, (widened(pick(action, path), leaf) for path, leaf in leaves(space)))
    return np.array(action, np.float64 if np.dtype(space.dtype).kind == "f" else np.int64)


def observe(env: FunctionalEnv, state: Any, rng: Any) -> Any:
    return _in_space(call(env, "observation", state, rng), env.observation_space)


def _in_space(value: Any, space: gym.Space) -> Any:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return nest(space, (_in_space(pick(value, path), leaf) for path, leaf in leaves(space, role="observation")))
    try:
        array = np.array(value, space.dtype if np.dtype(space.dtype).kind == "f" else None)
        if array.dtype != space.dtype and (array == array.astype(space.dtype)).all():
            array = array.astype(space.dtype)
    except (TypeError, ValueError):
        raise UsageError(f"the observation {value!r} does not fit {space}; write observation() to return one") from None
    return array.reshape(space.shape or ())[()] if array.size == 1 == np.prod(space.shape or ()) else array
