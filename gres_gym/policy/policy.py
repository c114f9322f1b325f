"""A trained policy, with its normaliser and action mapping."""

import threading
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gres_gym.errors import UsageError
from gres_gym.kernels import mlp
from gres_gym.kernels.packing import NOTHING, Packing, scaling_table
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.normaliser import Scaling
from gres_gym.spaces.actions import mask_bias

_MODULE_LOCK = threading.Lock()  # torch runs a module with other weights by swapping them into it.


@dataclass(eq=False)
class Policy:
    architecture: Architecture
    parameters: np.ndarray = field(repr=False)
    scaling: Scaling = field(repr=False)
    action_noise: np.ndarray = field(repr=False)
    """For each output, the size of the noise that `deterministic=False` adds."""
    masked: bool = False
    """Whether its env gives action masks."""
    rng: np.random.Generator = field(default_factory=np.random.default_rng, repr=False)

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = True,
        action_mask: Any = None,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]:
        """The action for one raw observation or a batch, as Stable-Baselines3's `predict` gives it. Thread-safe.

        For a recurrent policy, pass each call the `state` that the last returned, and mark with
        `episode_start` where an episode begins. A policy trained with masks needs `action_mask`.
        """
        actions = self.architecture.actions
        if self.masked and action_mask is None:
            raise UsageError(
                "this policy was trained with action masks, and may choose a forbidden action without one; "
                "pass action_mask=info['action_mask'], or action_mask=env.action_masks()"
            )
        flat, is_single = self.architecture.observations.checked(observation)
        count, state_size = len(flat), self.architecture.network.state_size
        recurrent = np.zeros((count, state_size), np.float32)
        if state is not None and state_size:
            recurrent[:] = state[0]
            if episode_start is not None:
                recurrent[np.asarray(episode_start, bool).reshape(count)] = 0
            if np.isnan(recurrent).any():
                raise UsageError("the state holds NaN; pass the one that the last call returned, or None")
        bias = np.zeros((count, actions.outputs), np.float32)
        if not deterministic:
            bias += self.action_noise * actions.noise(self.rng.integers(2**62, size=count), np.arange(1))[:, 0]
        if action_mask is not None:
            bias += mask_bias(actions.allowed(action_mask) if is_single else actions.allowed_batch(action_mask, count))
        act = self._act_in_numba if self.architecture.runs_on_numba(None) else self._act_in_torch
        values = act(np.ascontiguousarray(flat), recurrent, bias)
        action = actions.each(values)[0] if is_single else actions.batch(values)
        if isinstance(action, int):
            action = np.dtype(actions.space.dtype).type(action)
        return action, (recurrent,) if state_size else None

    def acts_like(self, other: "Policy") -> bool:
        return all(map(np.array_equal, [self.parameters, *self.scaling], [other.parameters, *other.scaling]))

    @cached_property
    def _packed(self) -> tuple[Packing, tuple[np.ndarray, ...]]:
        packing, slots = Packing(self.architecture.network), self.architecture.actions.slots
        return packing, (packing.layout, *packing.packed(self.parameters), slots, scaling_table(self.scaling))

    def _act_in_numba(self, flat: np.ndarray, recurrent: np.ndarray, bias: np.ndarray) -> np.ndarray:
        (packing, tables), count = self._packed, len(flat)
        values = np.empty((count, len(self.architecture.actions.slots)))
        mlp.act(*tables, *packing.workspace(count), flat, np.zeros(count, np.int64), recurrent, bias, NOTHING, values)
        return values

    def _act_in_torch(self, flat: np.ndarray, recurrent: np.ndarray, bias: np.ndarray) -> np.ndarray:
        import torch

        architecture = self.architecture
        with _MODULE_LOCK, torch.no_grad():
            parameters, inputs, state = map(torch.tensor, (self.parameters, self.scaling.apply(flat), recurrent))
            outputs = architecture.network.forward(parameters, inputs, state)[0][-1].nan_to_num(0.0).numpy()
        return architecture.actions.decide(outputs + bias, architecture.actions.slots)
