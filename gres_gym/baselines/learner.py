"""A Stable-Baselines3 model as a learner. Its actor is saved as one of our policies, so nothing is pickled."""

import copy
import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from time import perf_counter
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecNormalize

from gres_gym import internals
from gres_gym.algorithms.interface import Job
from gres_gym.arrays import to_numpy
from gres_gym.baselines.actor import ActionMap, action_noise, actor_modules
from gres_gym.baselines.env import training_envs
from gres_gym.baselines.lanes import Ledger
from gres_gym.baselines.models import build_model, input_scale
from gres_gym.baselines.settings import normalises_rewards
from gres_gym.errors import GresError, UsageError
from gres_gym.policy.normaliser import Scaling
from gres_gym.policy.policy import Policy
from gres_gym.rollout.episodes import Episodes
from gres_gym.seeding import SEED_RANGE
from gres_gym.spaces.actions import ActionCodec
from gres_gym.state import State, prefixed, section

_OFF_POLICY_STEPS = 50  # In one `advance`: enough to outweigh a call of `learn`, and under a second for SAC.
_INHERITED_OBSERVATIONS = 1e5
_DIAGNOSTICS = (
    *("train/approx_kl", "train/clip_fraction", "train/explained_variance", "train/value_loss"),
    *("train/actor_loss", "train/critic_loss", "train/ent_coef", "rollout/exploration_rate"),
)


class _OutOfTime(Exception):
    pass


class _Watch(BaseCallback):
    """Ends `learn` at a deadline, after an env step or before an update."""

    deadline = math.inf
    noise: Any = None

    def check_time(self, *unused: Any) -> None:
        if perf_counter() >= self.deadline:
            raise _OutOfTime

    def _on_training_start(self) -> None:
        self.model.action_noise = self.noise  # Each `learn` resets it, which would cut correlated noise short.

    def _on_step(self) -> bool:
        self.check_time()
        return True


def _action_map(name: str, job: Job) -> ActionMap:
    codec, settings = job.architecture.actions, job.settings
    if name == "SAC" and settings.use_sde and codec.squash:  # Only its mean stops short of the bounds.
        codec = ActionCodec(codec.space, squash=True)
    return ActionMap(codec, getattr(settings, "rescale_actions", True), squashes=name in ("SAC", "TD3"))


class BaselineLearner:
    def __init__(self, name: str, job: Job) -> None:
        self._job, self._settings, self._ledger, self._watch = job, job.settings, Ledger(job), _Watch()
        self._actions, settings = _action_map(name, job), job.settings
        with ExitStack() as stack:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(job.placement.workers)
            self._env: Any = stack.enter_context(closing(training_envs(job, self._actions, self._ledger)))
            if settings.normalise or normalises_rewards(settings):
                self._env = VecNormalize(
                    self._env,
                    norm_obs=settings.normalise,
                    norm_reward=normalises_rewards(settings),
                    gamma=settings.gamma,
                )
            self._model = build_model(name, job, self._env)
            self._replay = getattr(self._model, "replay_buffer", None)
            for optimiser in self._optimisers().values():
                optimiser.register_step_pre_hook(self._watch.check_time)
            if job.init:
                self._start_from(job.init)
            self._stack = stack.pop_all()

    def advance(self, steps_left: int, seconds_left: float, before_cut: Callable[[], None]) -> Episodes | None:
        """One rollout, or a few with a replay buffer. The first is taken even if it is longer than the budget."""
        model, settings, before = self._model, self._settings, self._model.num_timesteps
        rollout = settings.n_envs * (settings.train_freq if self._replay else settings.n_steps)
        if before and steps_left < rollout:
            return None
        steps = max(min(steps_left, _OFF_POLICY_STEPS) // rollout, 1) * rollout if self._replay else rollout
        self._watch.deadline, self._watch.noise = perf_counter() + seconds_left, copy.deepcopy(model.action_noise)
        try:
            model.learn(steps, self._watch, log_interval=None, reset_num_timesteps=False)
        except _OutOfTime:
            self.restart_episodes()
        except ValueError:
            self.policy()  # If torch's distributions refused a NaN, this says why.
            raise
        return self._ledger.episodes(model.num_timesteps - before, settings.n_envs)

    def _actor(self) -> list[torch.Tensor]:
        """Views of the actor's weights and biases, in the order and orientation of our parameter vector."""
        parameters = actor_modules(self._model.policy).parameters()
        return [p.data if self._job.architecture.kind == "cnn" else p.data.t() for p in parameters]

    def policy(self) -> Policy:
        architecture, actions = self._job.architecture, self._actions
        *inner, weights, biases = (to_numpy(tensor) for tensor in self._actor())
        reach = actions.reach[:, None] if architecture.kind == "cnn" else actions.reach
        parts = [*inner, weights / reach, (biases - actions.centre) / actions.reach]
        parameters = np.concatenate([part.ravel() for part in parts]) / architecture.network.units()
        if not np.isfinite(parameters).all():
            raise GresError("the networks have diverged, so they are not kept; lower learning_rate, or set normalise")
        noise, masked = action_noise(self._model.policy, actions), self._job.task.traits.gives_masks
        return Policy(architecture, parameters.astype(np.float32), self._scaling(), noise, masked)

    def _scaling(self) -> Scaling:
        if not self._settings.normalise:
            return Scaling.identity(self._job.architecture.observations.size)._replace(scale=input_scale(self._job))
        seen, units = self._env.obs_rms, self._ledger.units
        scale = units * (seen.var + self._env.epsilon) ** -0.5
        return Scaling((seen.mean / units).astype(np.float32), scale.astype(np.float32), self._env.clip_obs)

    def _start_from(self, policy: Policy) -> None:
        """Only the actor carries over, with its noise. Critics start anew."""
        scaling, actions, networks = policy.scaling, self._actions, self._model.policy
        if self._settings.normalise:
            seen, units = self._env.obs_rms, self._ledger.units.astype(float)
            seen.mean, seen.count = units * scaling.mean, _INHERITED_OBSERVATIONS
            seen.var = ((units / scaling.scale) ** 2 - self._env.epsilon).clip(0)
            self._env.clip_obs = min(scaling.limit, 1e9)
        elif scaling.is_standardising:
            raise UsageError("the policy to start from normalises its observations; add --set normalise=true")
        *_, weights, biases = tensors = self._actor()
        values = torch.from_numpy(policy.parameters * self._job.architecture.network.units())
        for tensor, part in zip(tensors, values.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.reshape(tensor.shape))
        reach, centre = (torch.as_tensor(x).to(biases) for x in (actions.reach, actions.centre))
        weights.mul_(reach[:, None] if self._job.architecture.kind == "cnn" else reach)
        biases.mul_(reach).add_(centre)
        for name in ("actor", "q_net"):
            if target := getattr(networks, f"{name}_target", None):
                target.load_state_dict(getattr(networks, name).state_dict())
        is_open = hasattr(networks, "log_std") and self._settings.log_std_init is None and not self._settings.use_sde
        if is_open and policy.action_noise.all():
            networks.log_std.data.copy_(torch.from_numpy(np.log(policy.action_noise * actions.reach)))

    def diagnostics(self) -> dict[str, float]:
        logged = self._model.logger.name_to_value
        names = (*_DIAGNOSTICS, "train/loss") if self._replay else _DIAGNOSTICS
        return {name.partition("/")[2]: float(logged[name]) for name in names if name in logged}

    def restart_episodes(self) -> None:
        self._env.seed((self._job.seed + self._model.num_timesteps) % SEED_RANGE)
        internals.reset_envs_on_next_learn(self._model)

    def _optimisers(self) -> dict[str, torch.optim.Optimizer]:
        model = self._model
        if not hasattr(model, "critic"):
            return {"optimiser": model.policy.optimizer}
        entropy = getattr(model, "ent_coef_optimizer", None)
        pair = {"actor_optimiser": model.actor.optimizer, "critic_optimiser": model.critic.optimizer}
        return pair | ({"entropy_optimiser": entropy} if entropy else {})

    def _statistics(self) -> dict[str, Any]:
        statistics = {"returns": self._env.ret_rms} if isinstance(self._env, VecNormalize) else {}
        return statistics | ({"observations": self._env.obs_rms} if self._settings.normalise else {})

    def state(self) -> State:
        tensors = prefixed("policy", self._model.policy.state_dict()) | {"steps": self._model.num_timesteps}
        for name, optimiser in self._optimisers().items():
            for index, moments in optimiser.state_dict()["state"].items():
                tensors |= prefixed(f"{name}.{index}", moments)
        if "entropy_optimiser" in self._optimisers():
            tensors["log_ent_coef"] = self._model.log_ent_coef.data
        for name, statistics in self._statistics().items():
            tensors |= prefixed(name, vars(statistics))
        state = {name: to_numpy(tensor) for name, tensor in tensors.items()} | prefixed("ledger", self._ledger.state())
        return state | (self._replay.state() if self._replay else {})

    def restore(self, state: State) -> int:
        def tensors(prefix: str) -> dict[str, torch.Tensor]:
            return {name: torch.from_numpy(value) for name, value in section(prefix, state).items()}

        model = self._model
        model.policy.load_state_dict(tensors("policy"))
        for name, optimiser in self._optimisers().items():
            fresh = optimiser.state_dict()
            moments = {index: tensors(f"{name}.{index}") for index in fresh["param_groups"][0]["params"]}
            optimiser.load_state_dict(fresh | {"state": {index: x for index, x in moments.items() if x}})
        if "log_ent_coef" in state:
            model.log_ent_coef.data.copy_(torch.from_numpy(state["log_ent_coef"]))
        for name, statistics in self._statistics().items():
            vars(statistics).update({key: value[()] for key, value in section(name, state).items()})
        unscaled: State = {"largest_reward": np.zeros(()), "units": np.ones_like(self._ledger.units)}
        self._ledger.restore(section("ledger", state) or unscaled)
        if self._replay:
            self._replay.restore(state)
        model.num_timesteps = int(state["steps"])
        if hasattr(model, "exploration_schedule"):
            model.exploration_rate = model.exploration_schedule(0)
            internals.restore_target_clock(model)
        model.set_random_seed((self._job.seed + model.num_timesteps) % SEED_RANGE)
        self.restart_episodes()
        return 0

    def close(self) -> None:
        self._stack.close()
