"""A trained policy, with its normaliser and action mapping."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from gres_gym.errors import UsageError
from gres_gym.policy.actions import mask_bias
from gres_gym.policy.architecture import KINDS, Architecture
from gres_gym.policy.bank import Bank, make_bank
from gres_gym.policy.observations import Scaling
from gres_gym.policy.population import Population
from gres_gym.policy.spaces import nest, pick, rebuild
from gres_gym.state import prefixed, section
from gres_gym.storage import read_tensors, write_tensors


@dataclass(eq=False)
class Policy:
    architecture: Architecture
    parameters: np.ndarray
    scaling: Scaling
    action_noise: np.ndarray
    """For each output, the size of the noise that `deterministic=False` adds."""
    masked: bool = False
    """Whether its env gives action masks."""
    rng: np.random.Generator = field(default_factory=np.random.default_rng, repr=False)

    @cached_property
    def _bank(self) -> Bank:
        bank = make_bank(self.architecture)
        bank.load(Population.copies(self.parameters, 1), self.scaling)
        return bank

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = True,
        action_mask: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """The action for one raw observation or a batch, as Stable-Baselines3's `predict` gives it.

        For a recurrent policy, pass each call the `state` that the last returned, and mark with
        `episode_start` where an episode begins. Pass the env's `info["action_mask"]` if it has one.
        """
        actions = self.architecture.actions
        batch, is_single = self._as_batch(observation)
        flat = self.architecture.observations.encode(batch)
        count, remembered = len(flat), self.architecture.network.memory
        memory = np.zeros((count, remembered), np.float32)
        if state is not None and remembered:
            memory[:] = state[0]
            if episode_start is not None:
                memory[np.asarray(episode_start, bool).reshape(count)] = 0
        bias = np.zeros((count, actions.outputs), np.float32)
        if not deterministic:
            bias += self.action_noise * actions.noise(self.rng.integers(2**62, size=count), np.arange(1))[:, 0]
        if action_mask is not None:
            bias += mask_bias(actions.allowed(action_mask) if is_single else actions.allowed_batch(action_mask, count))
        values = self._bank.act(np.ascontiguousarray(flat), np.zeros(count, np.int64), memory, bias)
        action = actions.each(values)[0] if is_single else actions.batch(values)
        return np.int64(action) if isinstance(action, int) else action, (memory,) if remembered else None

    def _as_batch(self, observation: Any) -> tuple[Any, bool]:
        codec = self.architecture.observations
        try:
            parts = [np.asarray(pick(observation, path)) for path, _ in codec.leaves]
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise UsageError(
                f"the observation does not have the parts of {codec.space}; pass it as the env gave it"
            ) from error
        is_single = parts[0].shape == codec.leaves[0][1].shape
        for part, (_, leaf) in zip(parts, codec.leaves, strict=True):
            if part.shape != (() if is_single else parts[0].shape[:1]) + leaf.shape:
                raise UsageError(f"an observation has shape {part.shape}; pass {leaf.shape}, or a batch of those")
        return nest(codec.space, iter(parts)), is_single

    def save(self, path: Path) -> None:
        data = {**self.architecture.describe(), "observation_limit": self.scaling.limit, "masked": self.masked}
        tensors = {
            "parameters": self.parameters,
            "observation_mean": self.scaling.mean,
            "observation_scale": self.scaling.scale,
            "action_noise": self.action_noise,
        }
        write_tensors(path, data, tensors | prefixed("constants", self.architecture.network.constants()))

    @classmethod
    def read(cls, path: Path, module: Any = None) -> "Policy":
        data, tensors = read_tensors(path)
        kind, parameters = data["policy"], tensors["parameters"]
        if kind not in KINDS and module is None:
            raise UsageError(
                f"this policy is your own module, and nothing named in a run folder is imported; "
                f"name it again with --set policy={kind}, or policy=... in Python"
            )
        spaces = rebuild(data["observation_space"]), rebuild(data["action_space"])
        architecture = Architecture(
            *spaces, kind if kind in KINDS else module, tuple(data["hidden"]), data["activation"]
        )
        constants = section("constants", tensors)
        if architecture.size != len(parameters) or constants.keys() != architecture.network.constants().keys():
            raise UsageError(
                f"{architecture.kind} ({architecture.size} parameters) does not fit the saved policy "
                f"({len(parameters)}); give the module that was trained, {kind}"
            )
        architecture.network.restore_constants(constants)
        scaling = Scaling(tensors["observation_mean"], tensors["observation_scale"], data["observation_limit"])
        return cls(architecture, parameters, scaling, tensors["action_noise"], data["masked"])
