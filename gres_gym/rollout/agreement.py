"""Whether a task can be compiled, and the check that holds the compiled env to the plain one."""

from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers

from gres_gym.envs.classic_control import BY_ENTRY_POINT
from gres_gym.envs.contract import Contract
from gres_gym.envs.functional import FunctionalEnv, advance, call, observe, widened
from gres_gym.envs.stack import layers
from gres_gym.envs.task import Task
from gres_gym.envs.tracing.draws import Draws
from gres_gym.envs.tracing.dynamics import DRAWS_A_STEP, OBSERVING, STARTING, STEPPING, Dynamics
from gres_gym.errors import UsageError
from gres_gym.kernels.lanes import LaneEnv
from gres_gym.policy.architecture import Architecture
from gres_gym.seeding import uniform

_INERT = (wrappers.TimeLimit, wrappers.OrderEnforcing, wrappers.PassiveEnvChecker, Contract)
_STEPS, _HELD_STEPS = 256, 8
_TOLERANCE = 1e-4  # The plain env may keep float32 arrays.
_FLOAT32_MISSES = 0.02  # The share of steps in which rounding may tip a comparison.


def compilable_env(task: Task) -> FunctionalEnv | None:
    """The task as a functional env, if that is the very env that was asked for."""
    spec, make = task.spec, task.make_training
    if task.lanes or task.traits.gives_masks or make.wrappers or make.train_wrappers:
        return None
    if spec and isinstance(spec.entry_point, str) and (kind := BY_ENTRY_POINT.get(spec.entry_point)):
        kwargs = {name: x for name, x in {**spec.kwargs, **make.kwargs}.items() if name != "max_episode_steps"}
        is_known = all(hasattr(kind, name) for name in kwargs) and kwargs.get("render_mode") != "human"
        return kind(**kwargs) if is_known and not spec.additional_wrappers else None
    *outer, env = layers(task.first_env)
    is_plain = all(getattr(type(env), name, None) is getattr(FunctionalEnv, name) for name in ("reset", "step"))
    return env if is_plain and all(type(layer) in _INERT for layer in outer) else None


def checked_dynamics(env: FunctionalEnv, task: Task, architecture: Architecture, device: str | None) -> Dynamics:
    dynamics = Dynamics(env, architecture.observations.origin)
    if type(env) not in BY_ENTRY_POINT.values():  # The tests hold those to Gymnasium's.
        # Another instance, since training would miss whatever the constructor leaves to chance.
        with closing(task.make(key=1)) as other:
            task.traits.steps += check(dynamics, other.unwrapped, task.horizon, architecture, device)
    return dynamics


def _draws(seed: int, age: int, key: tuple[int, int]) -> Draws:
    stream, first = key[0], age * DRAWS_A_STEP + key[1]
    return Draws(lambda count: uniform(np.array([seed]), stream, [first + count]).item(), is_plain=True)


def _plain_steps(dynamics: Dynamics, env: Any, horizon: int, architecture: Architecture) -> list[np.ndarray]:
    """The arguments of `try_steps` for some random play, and what it should return."""
    codec, rng, rows, seed, age = architecture.actions, np.random.default_rng(0), [], 0, 0

    def described(state: Any, age: int) -> list[Any]:
        seen = dynamics.codec.encode_one(observe(env, state, _draws(seed, age, OBSERVING)))
        return [*dynamics.flat(state, "transition"), *seen]

    for step in range(_STEPS):
        if not age:
            state = call(env, "initial", _draws(seed, 0, STARTING))
        if step % _HELD_STEPS == 0 or step > _STEPS // 2:  # Held actions reach walls and limits, as noise does not.
            slots = codec.decide(rng.uniform(-1.2, 1.2, (1, codec.outputs)), codec.slots)
        before, action = described(state, age), widened(codec.each(slots)[0], env.action_space)
        state, reward, terminated = advance(env, state, action, _draws(seed, age, STEPPING))
        expected = [*before, *described(state, age + 1), np.asarray(reward).item(), bool(terminated)]
        rows.append((np.multiply(before[: dynamics.size], age > 0), seed, age, slots[0], np.array(expected, float)))
        seed, age = (seed + 1, 0) if terminated or age + 1 >= horizon else (seed, age + 1)
    return [np.array(column) for column in zip(*rows, strict=True)]


def check(dynamics: Dynamics, env: gym.Env, horizon: int, architecture: Architecture, device: str | None) -> int:
    """Take the same steps in both, with the same draws. Returns how many the plain env took."""
    *arguments, expected = _plain_steps(dynamics, env, horizon, architecture)
    if device:
        from gres_gym.rollout.tensor_env import TensorSimulator

        got = TensorSimulator(dynamics, horizon, device).try_steps(*arguments)
    else:
        got = LaneEnv(dynamics, architecture).try_steps(*arguments)
    sizes = np.median(np.abs(np.nan_to_num(expected, posinf=0, neginf=0)), axis=0)
    differs = ~np.isclose(got, expected, _TOLERANCE, _TOLERANCE * sizes + 1e-9, equal_nan=True)
    if differs.any(axis=1).mean() <= (_FLOAT32_MISSES if dynamics.precision == "float32" else 0):
        return len(expected)
    row, column = np.argwhere(differs)[0]
    names = [
        f"{name} gives %s as number {n} of the {part}"
        for function in ("initial", "transition")
        for name, part, size in (
            (function, "state", dynamics.size),
            ("observation", "observation", dynamics.codec.size),
        )
        for n in range(size)
    ]
    what = [*names, "reward gives %s", "terminal gives %s"][column] % f"{expected[row, column]:.7g}"
    raise UsageError(
        f"in step {arguments[2][row] + 1} of an episode, {type(env).__name__}.{what}, but compiled it gives "
        f"{got[row, column]:.7g}. Make it depend on nothing but its arguments and the env's kwargs"
        f"{', and use precision float64' * (dynamics.precision == 'float32')}; or train with backend=gymnasium"
    )
