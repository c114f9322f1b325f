"""`from_sb3`: a Stable-Baselines3 model that the user has loaded, as one of our policies."""

import copy
import math
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.preprocessing import is_image_space
from stable_baselines3.common.torch_layers import CombinedExtractor, FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize, VecTransposeImage, is_vecenv_wrapped
from torch import nn

from gres_gym.arrays import to_numpy
from gres_gym.baselines.actor import ActionMap, action_noise, actor_modules
from gres_gym.errors import UsageError
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.normaliser import Scaling
from gres_gym.policy.policy import Policy
from gres_gym.spaces.structure import leaves, nest, pick

_ACTIVATIONS: dict[type, Literal["tanh", "relu"]] = {nn.Tanh: "tanh", nn.ReLU: "relu"}
_CHECKED_OBSERVATIONS = 200


def from_sb3(model: Any, vec_normalize: Any = None) -> Policy:
    """The policy of a PPO, MaskablePPO, A2C, SAC, TD3 or DQN model with an MLP. It takes raw observations.

    Its actions are those of `model.predict(..., deterministic=True)`, and are checked against them.

    Args:
        model: The model itself. Its file holds pickles, so load that yourself.
        vec_normalize: The VecNormalize that it was trained with. The default is that of the model's env, if any.
    """
    for name, given, kind in (("model", model, BaseAlgorithm), ("vec_normalize", vec_normalize, VecNormalize | None)):
        if isinstance(given, str | PurePath):
            loading = f"PPO.load({str(given)!r})" if name == "model" else f"VecNormalize.load({str(given)!r}, env)"
            raise UsageError(f"{given} holds pickles, which gres-gym never opens; if you trust it, pass {loading}")
        if not isinstance(given, kind):
            wanted = "a Stable-Baselines3 model such as PPO.load(...) gives" if name == "model" else "a VecNormalize"
            raise UsageError(f"{name} is a {type(given).__name__}; give {wanted}")
    normaliser = vec_normalize or model.get_vec_normalize_env()
    normaliser = normaliser if normaliser and normaliser.norm_obs else None
    matrices, activation, squash = _layers(model)
    space, order = _observation_layout(model)
    hidden = tuple(matrix.shape[1] for matrix in matrices[:-1])
    architecture = Architecture(space, model.action_space, "mlp" if hidden else "linear", hidden, activation, 0, squash)
    scaling, gains = _scaling(model, normaliser)
    actions = ActionMap(architecture.actions, rescale=bool(squash))

    matrices[0][:-1] = (matrices[0][:-1] * gains[:, None])[order]
    if isinstance(model.action_space, spaces.MultiBinary):  # One logit a flag there, and one an option here.
        matrices[-1] = np.stack([0 * matrices[-1], matrices[-1]], axis=-1).reshape(len(matrices[-1]), -1)
    if matrices[-1].shape[1] != architecture.actions.outputs:
        raise _refusal(model, "does not have one output for each action")
    matrices[-1][-1] -= actions.centre
    matrices[-1] /= actions.reach
    parameters = np.concatenate([matrix.ravel() for matrix in matrices]) / architecture.network.units()
    scaling = scaling._replace(mean=scaling.mean[order], scale=scaling.scale[order])
    masked = any(kind.__name__ == "MaskablePPO" for kind in type(model).__mro__)
    policy = Policy(architecture, parameters.astype(np.float32), scaling, action_noise(model.policy, actions), masked)
    _check(policy, model, normaliser)
    return policy


def _refusal(model: Any, fault: str) -> UsageError:
    return UsageError(
        f"this {type(model).__name__} model {fault}; from_sb3 takes the MlpPolicy or MultiInputPolicy of PPO, "
        "MaskablePPO, A2C, SAC, TD3 or DQN, with Tanh or ReLU"
    )


def _layers(model: Any) -> tuple[list[np.ndarray], Literal["tanh", "relu"], float]:
    """Each layer as (fan_in + 1, fan_out) with its bias last, the activation, and the squashing."""
    try:
        extractor, *rest = actor_modules(model.policy)
    except AttributeError:
        raise _refusal(model, f"has a {type(model.policy).__name__}") from None
    if type(extractor) not in (FlattenExtractor, CombinedExtractor) or list(extractor.parameters()):
        raise _refusal(model, f"has a features extractor that does more than flatten, {type(extractor).__name__}")
    if hasattr(model.policy, "lstm_actor"):
        raise _refusal(model, "is recurrent")
    parts = [part for module in rest for part in module.modules() if not isinstance(part, nn.Sequential)]
    squash = float(model.policy.squash_output)
    if squash and isinstance(parts[-1], nn.Tanh | nn.Hardtanh):  # TD3's squashing, or the limit on SAC's mean.
        squash = math.tanh(getattr(parts.pop(), "max_val", math.inf))
    between = {type(part) for part in parts[1::2]}
    if len(between) > 1 or between - _ACTIVATIONS.keys() or {type(part) for part in parts[::2]} != {nn.Linear}:
        raise _refusal(model, f"has the layers {', '.join(dict.fromkeys(type(part).__name__ for part in parts))}")
    matrices = [np.vstack([to_numpy(x.weight).T, to_numpy(x.bias)], dtype=float) for x in parts[::2]]
    return matrices, _ACTIVATIONS[between.pop()] if between else "tanh", squash


def _observation_layout(model: Any) -> tuple[spaces.Space, np.ndarray]:
    """The env's observation space, and where each of its features is among the model's.

    Stable-Baselines3 moves an image's channels to the front, and a loaded model does not record whether it had to.
    """
    space, env = model.observation_space, model.get_env()
    order = np.arange(spaces.flatdim(space))
    if not is_image_space(space) or (env is not None and not is_vecenv_wrapped(env, VecTransposeImage)):
        return space, order
    order = order.reshape(space.shape).transpose(1, 2, 0)
    return spaces.Box(0, 255, order.shape, np.uint8), order.ravel()


def _scaling(model: Any, normaliser: Any) -> tuple[Scaling, np.ndarray]:
    """Ours clips all features or none. Those that VecNormalize skips shrink to fit, and gains on weights undo that."""
    limit, columns = normaliser.clip_obs if normaliser else Scaling.identity(0).limit, []
    for path, leaf in leaves(model.observation_space, role="observation"):
        seen, ones = normaliser and normaliser.obs_rms, np.ones(spaces.flatdim(leaf))
        seen = seen.get(path[0]) if isinstance(seen, dict) and path else seen
        if seen and (isinstance(seen, dict) or seen.mean.size != ones.size):
            raise UsageError(f"vec_normalize is not for the model's {model.observation_space}; give the model's own")
        if seen:
            columns.append([seen.mean.ravel(), (seen.var.ravel() + normaliser.epsilon) ** -0.5, ones])
        elif is_image_space(leaf) and model.policy.normalize_images:
            columns.append([0 * ones, ones / 255, ones])
        else:
            largest = np.abs(np.array([leaf.low, leaf.high], float)).max(0).ravel() if hasattr(leaf, "low") else ones
            gains = np.maximum(largest.clip(max=1e9) / limit, 1)
            columns.append([0 * ones, 1 / gains, gains])
    mean, scale, gains = np.concatenate(columns, axis=1)
    return Scaling(mean.astype(np.float32), scale.astype(np.float32), float(limit)), gains


def _check(policy: Policy, model: Any, normaliser: Any) -> None:
    """A subclass may compute anything with the layers that it has."""
    space, count, rng = policy.architecture.observations.space, _CHECKED_OBSERVATIONS, np.random.default_rng(0)
    batch, parts, first = batch_space(copy.deepcopy(space), count), [], 0
    batch.seed(0)
    sample = batch.sample()
    for path, leaf in leaves(space, role="observation"):
        own, first, part = slice(first, first + spaces.flatdim(leaf)), first + spaces.flatdim(leaf), pick(sample, path)
        if part.dtype.kind == "f":  # Near the mean, so that clipping does not decide the check.
            spread = 1 / policy.scaling.scale[own] if policy.scaling.mean[own].any() else 1
            part = rng.normal(policy.scaling.mean[own], spread, (count, own.stop - own.start)).reshape(part.shape)
            part = part.clip(leaf.low, leaf.high).astype(leaf.dtype)
        parts.append(part)
    observations, outputs = nest(space, iter(parts)), policy.architecture.actions.outputs
    ours = policy.predict(observations, action_mask=np.ones((count, outputs), bool))[0]
    theirs = model.predict(normaliser.normalize_obs(observations) if normaliser else observations, deterministic=True)[
        0
    ]
    tolerance = 1e-3 * max(1.0, float(np.abs(theirs).max())) if ours.dtype.kind == "f" else 0.5
    # Rounding may tip a near tie between two options, so a rare difference is no fault.
    if np.mean(np.abs(ours.astype(float) - theirs.reshape(ours.shape)) > tolerance) > 0.02:
        raise _refusal(model, "gives other actions than its layers alone do")
