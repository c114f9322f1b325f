"""Batched simulators as they come, made to look like a Gymnasium vector env of NumPy arrays or torch tensors."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from gres_gym.envs.contract import conformed, returned
from gres_gym.envs.probe import Probe, Traits
from gres_gym.envs.sb3_vec_env import VecEnvAdapter, is_sb3
from gres_gym.envs.stack import is_trusted, is_wholly_trusted, lanes_in_sight, layers
from gres_gym.errors import UsageError
from gres_gym.spaces.structure import leaves, nest, pick

_EVALUATION_LANES = 32


def is_batched(env: Any) -> bool:
    """Isaac Lab's and mjlab's envs have a vector env's attributes without being one."""
    return (
        isinstance(env, VectorEnv)
        or is_sb3(env)
        or all(hasattr(env, name) for name in ("num_envs", "single_observation_space", "single_action_space", "step"))
    )


class _Adopted(VectorEnv):
    """Such simulators reset within the step, unless they say otherwise."""

    def __init__(self, simulator: Any) -> None:
        self.simulator, self.num_envs = simulator, simulator.num_envs
        self.single_observation_space = simulator.single_observation_space
        self.single_action_space = simulator.single_action_space
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, self.num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, self.num_envs)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, **getattr(simulator, "metadata", {})}
        self.max_episode_steps = getattr(simulator, "max_episode_length", None)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return self.simulator.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        return self.simulator.step(actions)

    def close_extras(self, **options: Any) -> None:
        self.simulator.close()

    def __del__(self) -> None:
        """The simulator may be the user's to close."""


def as_vector_env(env: Any) -> Any:
    if is_sb3(env):
        return VecEnvAdapter(env)
    return _Adopted(env) if is_batched(env) and not isinstance(env, VectorEnv) else env


def simulator_of(env: VectorEnv) -> Any:
    """The user's own object, inside all wrappers and adapters."""
    base = env.unwrapped
    return base.base if isinstance(base, VecEnvAdapter) else base.simulator if isinstance(base, _Adopted) else base


class _Unseeded(VectorWrapper):
    """For EnvPool, which is seeded when it is made, and warns at every seeded reset."""

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(options=options)


def probed(env: VectorEnv, probes_lanes: bool = True) -> tuple[VectorEnv, str | None, Traits]:
    """The env as collectors use it, the torch device of its arrays (None for NumPy), and what one reset shows."""
    traits = _traits_of_lanes(env.unwrapped) if probes_lanes else Traits()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        observations, info = returned(env.reset(seed=0), 2)
    ignores_seeds = any("ignored" in str(warning.message) and "seed" in str(warning.message) for warning in caught)
    space, gives_masks = env.single_observation_space, "action_mask" in info or hasattr(env, "action_masks")
    parts = leaves(space, role="observation")
    checked, first = conformed(observations, space, (env.num_envs,))[0], pick(observations, parts[0][0])
    samples = [nest(space, (pick(checked, path)[n].copy() for path, _ in parts)) for n in range(min(env.num_envs, 2))]
    env, device = _Unseeded(env) if ignores_seeds else env, None
    if type(first).__module__.startswith("jax"):  # These wrappers convert through DLPack, without a copy.
        device = None if first.device.platform == "cpu" else f"cuda:{first.device.id}"
        env = gym.wrappers.vector.JaxToTorch(env, device) if device else gym.wrappers.vector.JaxToNumpy(env)
    elif not isinstance(first, np.ndarray):
        device = str(first.device)
    repeats = traits.repeats_from_seed and not ignores_seeds
    return env, device, replace(traits, first_observations=samples, gives_masks=gives_masks, repeats_from_seed=repeats)


def _traits_of_lanes(env: Any) -> Traits:
    """Where its envs are in sight, two of them are probed as any other env is."""
    if len(lanes := lanes_in_sight(env)) < 2 or is_wholly_trusted(env):
        return Traits()
    probe = Probe(lanes[0])
    probe.play_once()
    if probe.compare_with(lanes[1]).shares_simulator:
        raise UsageError(
            "the vector env's lanes disturb each other; pass one instance of the env, or use AsyncVectorEnv"
        )
    return probe.traits


def rebuilder(env: VectorEnv) -> Callable[[], VectorEnv] | None:
    """What builds a second vector env like the user's, if it says how it was made."""
    spec = getattr(env, "spec", None)
    if isinstance(env, VectorWrapper | gym.vector.AsyncVectorEnv):  # What was done to those is out of sight.
        return None
    if isinstance(env, SyncVectorEnv) and not isinstance(spec, EnvSpec):
        return partial(SyncVectorEnv, env.env_fns, autoreset_mode=env.metadata["autoreset_mode"])
    if not (isinstance(spec, EnvSpec) and is_trusted(env)):
        return None
    changes: dict[str, Any] = {"num_envs": min(env.num_envs, _EVALUATION_LANES)}
    if type(env).__module__.startswith("ale_py."):  # These aids to training would not give the game's own score.
        changes |= {"reward_clipping": False, "episodic_life": False}
    return partial(gym.make_vec, replace(spec, kwargs=spec.kwargs | changes))


def is_independent_copy(copy: VectorEnv, env: VectorEnv) -> bool:
    """False if the two share an env, or if a number that both hold was changed in the user's after it was built."""
    pairs: list[tuple[Any, Any]] = [(copy, env)]
    if isinstance(copy, SyncVectorEnv) and isinstance(env, SyncVectorEnv):
        pairs = [([*layers(a)][-1], [*layers(b)][-1]) for a, b in zip(copy.envs, env.envs, strict=False)]
    for ours, theirs in pairs:
        numbers = {name: x for name, x in vars(ours).items() if isinstance(x, int | float | str) and name[0] != "_"}
        changed = {name for name, x in numbers.items() if repr(x) != repr(vars(theirs).get(name))}
        if ours is theirs or changed - {"num_envs", "batch_size"}:
            return False
    return True
