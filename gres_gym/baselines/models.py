"""From our settings to a Stable-Baselines3 model."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import stable_baselines3
import torch
from stable_baselines3.common import noise
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv
from torch import nn

from gres_gym.algorithms.interface import Job
from gres_gym.algorithms.settings import Settings
from gres_gym.baselines.replay import ChunkedReplayBuffer
from gres_gym.baselines.settings import OffPolicySettings
from gres_gym.policy.modules import ImageFeatures
from gres_gym.seeding import SEED_RANGE

_NOT_THE_MODELS = {*Settings.model_fields, "n_envs", "decay", "normalise_reward", "rescale_actions"}
_THE_POLICYS = ("log_std_init", "ortho_init", "use_expln")


class _Features(BaseFeaturesExtractor):
    def __init__(self, observation_space: Any, scale: np.ndarray, picture: tuple[int, ...] | None) -> None:
        features = ImageFeatures(picture) if picture else nn.Identity()
        super().__init__(observation_space, getattr(features, "features_dim", len(scale)))
        self.features = features
        self.register_buffer("scale", torch.tensor(scale), persistent=False)

    def forward(self, observations: torch.Tensor) -> torch.Tensor:
        return self.features(observations * self.get_buffer("scale"))


def input_scale(job: Job) -> np.ndarray:
    """What the networks multiply their inputs by. Our convolutions expect unit scale, as VecNormalize gives it."""
    codec = job.architecture.observations
    if job.init and not job.settings.normalise:
        return job.init.scaling.scale
    is_raw_image = job.architecture.kind == "cnn" and codec.space.dtype == np.uint8 and not job.settings.normalise
    return np.full(codec.size, 1 / 255 if is_raw_image else 1, np.float32)


def _network(job: Job) -> dict[str, Any]:
    architecture, scale = job.architecture, input_scale(job)
    network: dict[str, Any] = {
        "net_arch": list(architecture.hidden),
        "activation_fn": nn.Tanh if architecture.activation == "tanh" else nn.ReLU,
    }
    if architecture.kind == "cnn" or (scale != 1).any():
        picture = architecture.observations.space.shape if architecture.kind == "cnn" else None
        network["features_extractor_class"] = _Features
        network["features_extractor_kwargs"] = {"scale": scale, "picture": picture}
    return network


def _exploration_noise(kind: str, deviation: float, env: VecEnv) -> noise.ActionNoise | None:
    if not deviation:
        return None
    ones = np.ones(env.action_space.shape or ())
    one = (noise.NormalActionNoise if kind == "normal" else noise.OrnsteinUhlenbeckActionNoise)(
        0 * ones, deviation * ones
    )
    return noise.VectorizedActionNoise(one, env.num_envs) if env.num_envs > 1 else one


def build_model(name: str, job: Job, env: VecEnv) -> Any:
    """`learn` is called many times, so schedules go by the model's own step count and not by its share of a call."""
    settings, actions, model = job.settings, job.architecture.actions, None

    def schedule(first: float, last: float, share: float = 1.0) -> Callable[[float], float]:
        span = share * settings.decay_steps
        return lambda _: first + (last - first) * min(model.num_timesteps / span, 1.0) if model else first

    arguments = settings.model_dump(exclude=_NOT_THE_MODELS, exclude_none=True)
    network = _network(job) | {key: arguments.pop(key) for key in _THE_POLICYS if key in arguments}
    arguments["learning_rate"] = schedule(settings.learning_rate, settings.learning_rate * (1 - settings.decay))
    kind = getattr(stable_baselines3, name)
    if isinstance(settings, OffPolicySettings):
        arguments["replay_buffer_class"] = ChunkedReplayBuffer
    if name in ("SAC", "TD3") and not job.architecture.hidden:  # A linear Q could only push actions to their bounds.
        network["net_arch"] = {"pi": [], "qf": list(type(settings).model_fields["hidden"].default)}
    if name == "SAC":
        network["clip_mean"] = math.atanh(actions.squash) if 0 < actions.squash < 1 else 0.0
    if name == "TD3":
        arguments["action_noise"] = _exploration_noise(arguments.pop("noise_type"), arguments.pop("noise_std"), env)
    if name == "PPO":
        arguments["clip_range"] = schedule(settings.clip_range, settings.clip_range * (1 - arguments.pop("clip_decay")))
        if job.task.traits.gives_masks and actions.is_choice.all():
            from sb3_contrib import MaskablePPO

            kind = MaskablePPO
            network.pop("log_std_init", None)
            del arguments["use_sde"], arguments["sde_sample_freq"]
    device = job.placement.device or "cpu"
    model = kind("MlpPolicy", env, policy_kwargs=network, seed=job.seed % SEED_RANGE, device=device, **arguments)
    model.set_logger(Logger(None, []))
    if name == "DQN":
        ends = settings.exploration_initial_eps, settings.exploration_final_eps
        model.exploration_schedule = schedule(*ends, settings.exploration_fraction)
    return model
