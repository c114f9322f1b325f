"""What each baseline can do, and what it gets by default. Stable-Baselines3 takes seconds to import, so that waits."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode

from gres_gym.algorithms.interface import Job
from gres_gym.algorithms.settings import validate
from gres_gym.baselines.settings import A2CSettings, DQNSettings, PPOSettings, SACSettings, TD3Settings
from gres_gym.envs.task import Task
from gres_gym.errors import UsageError
from gres_gym.memory import check_memory
from gres_gym.policy.architecture import Architecture, cnn_or_mlp
from gres_gym.rollout.placement import Placement, Resources, choose_device
from gres_gym.rollout.workers import WorkerPool

if TYPE_CHECKING:
    from gres_gym.baselines.learner import BaselineLearner

_SDE_MEAN_LIMIT = 2.0  # With state-dependent noise, SAC clips its mean to this before the tanh.
_DEFAULT_REPLAY_BYTES = 2e9
_LEAST_ENV_BYTES = 10_000


def _usual_architecture(task: Task) -> Architecture:
    return Architecture(task.observation_space, task.action_space, cnn_or_mlp(task.observation_space), hidden=())


def _step_bytes(architecture: Architecture, normalise: bool) -> int:
    """Roughly what a buffer takes for one step."""
    as_bytes = architecture.observations.space.dtype == np.uint8 and not normalise
    return (2 if as_bytes else 8) * architecture.observations.size + 8 * architecture.actions.outputs + 32


class Baseline:
    Settings: Any
    default_steps = 1_000_000
    backends: tuple[str, ...] = ("gymnasium",)
    networks = 2
    """How many of the actor's size it keeps, with critics and targets."""

    def __init__(self) -> None:
        self.summary = self.__doc__ or ""

    def squash(self, values: Mapping[str, Any]) -> float:
        return 0.0

    def usual_policy(self, task: Task) -> str:
        return cnn_or_mlp(task.observation_space)

    def defaults_for(self, task: Task, given: Mapping[str, Any]) -> dict[str, Any]:
        """Evolution standardises observations, so a baseline without that would be no fair match."""
        usual = _usual_architecture(task)
        has_numbers = any(isinstance(leaf, spaces.Box) for _, leaf in usual.observations.leaves)
        return {"normalise": has_numbers and usual.kind != "cnn"}

    def least_default_steps(self, task: Task, settings: Any) -> int:
        return 0

    def obstacles(self, task: Task, architecture: Architecture) -> dict[str, bool]:
        """What this one alone cannot use, each with its remedy, and whether it applies."""
        return {"action masks; use ppo or an evolution method": task.traits.gives_masks}

    def buffer_memory(self, architecture: Architecture, settings: Any) -> dict[str, float]:
        steps = settings.n_steps * settings.n_envs
        return {"a rollout (n_steps, n_envs)": steps * _step_bytes(architecture, settings.normalise)}

    def batch_size(self, settings: Any) -> int:
        return settings.batch_size

    def place(self, resources: Resources, task: Task, architecture: Architecture, settings: Any) -> Placement:
        """Refuse what Stable-Baselines3 cannot do."""
        mode = task.vector and AutoresetMode(task.vector.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        backend, kind, chooses = resources.backend, architecture.kind, architecture.actions.is_choice.all()
        obstacles = {
            f"the {backend} back end; leave backend unset": backend not in ("auto", *self.backends),
            "a vector env that resets on the next step; build it with autoreset_mode='SameStep', or give a single "
            "env and n_envs": mode == AutoresetMode.NEXT_STEP,
            f"policy={kind}; use mlp, linear or cnn, or an evolution method": kind not in ("mlp", "linear", "cnn"),
            "use_sde with discrete actions; drop that setting": getattr(settings, "use_sde", False) and chooses,
        }
        for obstacle, applies in (self.obstacles(task, architecture) | obstacles).items():
            if applies:
                raise UsageError(f"{type(self).__name__.lower()} is Stable-Baselines3's, which cannot use {obstacle}")
        # Small MLPs train fastest on one CPU thread.
        device = choose_device(resources.device, kind == "cnn")
        self._check_memory(architecture, settings, device)
        return Placement("vector" if task.vector else "gymnasium", device, resources.workers or 1)

    def _check_memory(self, architecture: Architecture, settings: Any, device: str | None) -> None:
        values = architecture.observations.size + sum(architecture.hidden) + architecture.actions.outputs
        batch_setting = "batch_size" if hasattr(settings, "batch_size") else "n_steps, n_envs"
        on_device = {
            # Weights, gradients, two moments, and a copy for the checkpoint.
            "the networks (hidden)": 20 * self.networks * architecture.size,
            f"a minibatch ({batch_setting}, hidden)": 12 * self.networks * values * self.batch_size(settings),
        }
        on_host = self.buffer_memory(architecture, settings) | {"the envs (n_envs)": _LEAST_ENV_BYTES * settings.n_envs}
        if device:
            check_memory(on_device, device)
        check_memory(on_host if device else {**on_device, **on_host})

    def learner(self, job: Job, pool: WorkerPool) -> "BaselineLearner":
        from gres_gym.baselines.learner import BaselineLearner

        return BaselineLearner(type(self).__name__, job)


class _OnPolicy(Baseline):
    def defaults_for(self, task: Task, given: Mapping[str, Any]) -> dict[str, Any]:
        """The actor and the critic share one clipped gradient, so rewards are scaled whatever the observations."""
        defaults = super().defaults_for(task, given)
        return defaults if defaults["normalise"] else {"normalise_reward": True}

    def batch_size(self, settings: Any) -> int:
        rollout = settings.n_steps * settings.n_envs
        return min(getattr(settings, "batch_size", rollout), rollout)


class PPO(_OnPolicy):
    """Stable-Baselines3's Proximal Policy Optimization; with action masks, sb3-contrib's."""

    Settings = PPOSettings

    def obstacles(self, task: Task, architecture: Architecture) -> dict[str, bool]:
        return {}


class A2C(_OnPolicy):
    """Stable-Baselines3's Advantage Actor-Critic."""

    Settings = A2CSettings


class _OffPolicy(Baseline):
    default_steps = 100_000  # A step costs about twenty of PPO's.

    def defaults_for(self, task: Task, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults = super().defaults_for(task, given)
        fitting = _DEFAULT_REPLAY_BYTES / _step_bytes(_usual_architecture(task), defaults["normalise"])
        return defaults | {"buffer_size": min(max(int(float(f"{fitting:.1g}")), 1000), 1_000_000)}

    def buffer_memory(self, architecture: Architecture, settings: Any) -> dict[str, float]:
        return {"the replay buffer (buffer_size)": settings.buffer_size * _step_bytes(architecture, settings.normalise)}


class _Squashing(_OffPolicy):
    networks = 6

    def squash(self, values: Mapping[str, Any]) -> float:
        return 1.0

    def obstacles(self, task: Task, architecture: Architecture) -> dict[str, bool]:
        actions = architecture.actions
        boxes = [leaf for _, leaf in actions.leaves if isinstance(leaf, spaces.Box)]
        is_unbounded = any(np.abs(np.array([box.low, box.high], float)).max(initial=0) >= 1e30 for box in boxes)
        return {
            f"the discrete actions {actions.space}; use dqn or ppo": not boxes,
            f"the unbounded actions {actions.space}; give the space bounds, or use ppo": is_unbounded,
        } | super().obstacles(task, architecture)


class SAC(_Squashing):
    """Stable-Baselines3's Soft Actor-Critic."""

    Settings = SACSettings

    def squash(self, values: Mapping[str, Any]) -> float:
        uses_sde = validate(SACSettings, {"use_sde": values.get("use_sde", False)}).use_sde
        return math.tanh(_SDE_MEAN_LIMIT) if uses_sde else 1.0


class TD3(_Squashing):
    """Stable-Baselines3's Twin Delayed DDPG."""

    Settings = TD3Settings

    def defaults_for(self, task: Task, given: Mapping[str, Any]) -> dict[str, Any]:
        """Stable-Baselines3's TD3 does not explore unless it is given noise. This is the RL Zoo's default."""
        return super().defaults_for(task, given) | {"noise_std": 0.1}


class DQN(_OffPolicy):
    """Stable-Baselines3's Deep Q-Network."""

    Settings = DQNSettings

    def defaults_for(self, task: Task, given: Mapping[str, Any]) -> dict[str, Any]:
        """Stable-Baselines3's are for millions of Atari frames. These are the Zoo's for Atari or LunarLander."""
        defaults = super().defaults_for(task, given)
        if _usual_architecture(task).kind == "cnn":
            return defaults | {"target_update_interval": 1000, "exploration_final_eps": 0.01}
        return defaults | {
            "hidden": (256, 256),
            "learning_rate": 6.3e-4,
            "buffer_size": min(defaults["buffer_size"], 50_000),
            "batch_size": 128,
            "gradient_steps": -1,
            "target_update_interval": 250,
            "exploration_fraction": 0.12,
            "exploration_final_eps": 0.1,
        }

    def obstacles(self, task: Task, architecture: Architecture) -> dict[str, bool]:
        actions = architecture.actions
        is_one_choice = len(actions.slots) == 1 and actions.is_choice.all()
        remedy = "ppo" if actions.is_choice.all() else "sac or ppo"
        return {f"the actions {actions.space}; use {remedy}": not is_one_choice} | super().obstacles(task, architecture)
