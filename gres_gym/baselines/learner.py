"""A Stable-Baselines3 model as a learner. Its actor is saved as one of our policies, so nothing is pickled."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torch import nn

from gres_gym import internals
from gres_gym.algorithms.interface import Job
from gres_gym.algorithms.settings import Settings
from gres_gym.arrays import to_numpy
from gres_gym.baselines.env import BaselineEnv, Tally, action_units, pixel_scale
from gres_gym.errors import UsageError
from gres_gym.policy.modules import ImageFeatures
from gres_gym.policy.normaliser import Scaling
from gres_gym.policy.policy import Policy
from gres_gym.rollout.episodes import Episodes
from gres_gym.seeding import SEED_RANGE
from gres_gym.state import State, prefixed, section

_NOT_THE_MODELS = {
    *Settings.model_fields,
    "n_envs",
    "decay",
    "clip_decay",
    "log_std_init",
    "ortho_init",
    "rescale_actions",
}


class _ImageExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space: Any, shape: tuple[int, ...]) -> None:
        features = ImageFeatures(shape)
        super().__init__(observation_space, features.features_dim)
        self.features = features

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.features(observations)


class BaselineLearner:
    def __init__(self, name: str, job: Job) -> None:
        self._job, self._settings, self._tally = job, job.settings, Tally()
        settings, architecture, count = job.settings, job.architecture, job.task.lanes or job.settings.n_envs
        self._threads = torch.get_num_threads()
        torch.set_num_threads(job.placement.workers)

        def make(lane: int) -> BaselineEnv:
            return BaselineEnv(job.task.make_training(lane), architecture, settings, self._tally)

        self._env: Any = DummyVecEnv([partial(make, lane) for lane in range(count)])
        if settings.normalise:
            self._env = VecNormalize(self._env, gamma=settings.gamma)
        network = {
            "net_arch": list(architecture.hidden),
            "activation_fn": nn.Tanh if settings.activation == "tanh" else nn.ReLU,
            "log_std_init": settings.log_std_init,
            "ortho_init": settings.ortho_init,
        }
        if architecture.kind == "cnn":
            shape = architecture.observations.space.shape
            network |= {"features_extractor_class": _ImageExtractor, "features_extractor_kwargs": {"shape": shape}}
        self._steps, self._rollout = 0, count * settings.n_steps
        arguments = settings.model_dump(exclude=_NOT_THE_MODELS)
        arguments["learning_rate"] = self._schedule(settings.learning_rate, settings.decay)
        if "clip_range" in arguments:
            arguments["clip_range"] = self._schedule(settings.clip_range, settings.clip_decay)
        self._model = getattr(stable_baselines3, name)(
            "MlpPolicy", self._env, policy_kwargs=network, seed=job.seed % SEED_RANGE,
            device=job.placement.device or "cpu", **arguments,
        )  # fmt: skip
        self._model.set_logger(Logger(None, []))
        self._centre, self._reach = action_units(architecture.actions, settings.rescale_actions)
        if job.init:
            self._start_from(job.init)

    def _schedule(self, first: float, decay: float) -> Callable[[float], float]:
        return lambda _: (
            first * (1 - decay * min(self._model.num_timesteps / self._settings.decay_steps, 1.0))
            if self._steps
            else first
        )

    def advance(self, steps_left: int, seconds_left: float, before_cut: Callable[[], None]) -> Episodes | None:
        """One rollout. The first is taken even if it is longer than the budget."""
        if self._steps and steps_left < self._rollout:
            return None
        self._steps += self._rollout
        self._model.learn(self._rollout, log_interval=None, reset_num_timesteps=False)
        tally = self._tally
        episodes = Episodes(self._rollout, np.array(tally.returns), np.array(tally.lengths), tally.dropped)
        vars(self._tally).update(vars(Tally()))
        return episodes

    def _actor(self) -> list[torch.Tensor]:
        """Views of the actor's weights and biases, in the order and orientation of our parameter vector."""
        policy = self._model.policy
        modules = nn.ModuleList([policy.features_extractor, policy.mlp_extractor.policy_net, policy.action_net])
        return [p.data if self._job.architecture.kind == "cnn" else p.data.t() for p in modules.parameters()]

    def policy(self) -> Policy:
        architecture, policy = self._job.architecture, self._model.policy
        *inner, weights, biases = (to_numpy(tensor) for tensor in self._actor())
        reach = self._reach[:, None] if architecture.kind == "cnn" else self._reach
        parts = [*inner, weights / reach, (biases - self._centre) / self._reach]
        parameters = np.concatenate([part.ravel() for part in parts]) / architecture.network.units()
        if architecture.actions.is_choice.all():
            noise = np.ones(architecture.actions.outputs)
        else:  # State-dependent noise has no counterpart in a saved policy.
            noise = 0 * self._reach if self._settings.use_sde else np.exp(to_numpy(policy.log_std)) / self._reach
        return Policy(architecture, parameters.astype(np.float32), self._scaling(), noise.astype(np.float32))

    def _scaling(self) -> Scaling:
        if not self._settings.normalise:
            identity = Scaling.identity(self._job.architecture.observations.size)
            return identity._replace(scale=identity.scale * pixel_scale(self._job.architecture, self._settings))
        seen = self._env.obs_rms
        return Scaling(
            seen.mean.astype(np.float32),
            ((seen.var + self._env.epsilon) ** -0.5).astype(np.float32),
            self._env.clip_obs,
        )

    def _start_from(self, policy: Policy) -> None:
        if self._settings.normalise:
            seen = self._env.obs_rms
            seen.mean = policy.scaling.mean.astype(float)
            seen.var = policy.scaling.scale.astype(float) ** -2
            seen.count = 1e5
        elif policy.scaling.mean.any():
            raise UsageError("the policy to start from normalises its observations; add --set normalise=true")
        tensors = self._actor()
        values = torch.from_numpy(policy.parameters * self._job.architecture.network.units())
        for tensor, part in zip(tensors, values.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(part.reshape(tensor.shape))
        last = self._model.policy.action_net
        reach, centre = (torch.as_tensor(x).to(last.bias.data) for x in (self._reach, self._centre))
        last.weight.data.mul_(reach[:, None])
        last.bias.data.mul_(reach).add_(centre)

    def diagnostics(self) -> dict[str, float]:
        logged = self._model.logger.name_to_value
        names = ("approx_kl", "clip_fraction", "explained_variance", "value_loss")
        return {name: float(logged[f"train/{name}"]) for name in names if f"train/{name}" in logged}

    def restart_episodes(self) -> None:
        self._env.seed((self._job.seed + self._steps) % SEED_RANGE)
        internals.reset_envs_on_next_learn(self._model)

    def _statistics(self) -> dict[str, Any]:
        return {"observations": self._env.obs_rms, "returns": self._env.ret_rms} if self._settings.normalise else {}

    def state(self) -> State:
        policy = self._model.policy
        tensors = prefixed("policy", policy.state_dict()) | {"steps": self._steps}
        for index, moments in policy.optimizer.state_dict()["state"].items():
            tensors |= prefixed(f"optimiser.{index}", moments)
        for name, statistics in self._statistics().items():
            tensors |= prefixed(name, vars(statistics))
        return {name: to_numpy(tensor) for name, tensor in tensors.items()}

    def restore(self, state: State) -> int:
        def tensors(prefix: str) -> dict[str, torch.Tensor]:
            return {name: torch.from_numpy(value) for name, value in section(prefix, state).items()}

        policy = self._model.policy
        policy.load_state_dict(tensors("policy"))
        optimiser = policy.optimizer.state_dict()
        moments = {index: tensors(f"optimiser.{index}") for index in optimiser["param_groups"][0]["params"]}
        policy.optimizer.load_state_dict(optimiser | {"state": {index: x for index, x in moments.items() if x}})
        for name, statistics in self._statistics().items():
            vars(statistics).update({key: value[()] for key, value in section(name, state).items()})
        self._steps = self._model.num_timesteps = int(state["steps"])
        self.restart_episodes()
        return 0

    def close(self) -> None:
        self._env.close()
        torch.set_num_threads(self._threads)
