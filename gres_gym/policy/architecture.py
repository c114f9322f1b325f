"""Everything about a policy except its numbers."""

from functools import partial
from typing import Any, Literal

import numpy as np
from gymnasium import Space, spaces

from gres_gym.errors import UsageError
from gres_gym.imports import name_of
from gres_gym.policy.network import MLP, Network
from gres_gym.spaces.actions import ActionCodec
from gres_gym.spaces.observations import ObservationCodec
from gres_gym.spaces.structure import alike

KINDS = ("auto", "mlp", "linear", "recurrent", "toeplitz", "pooled", "cnn")


def _can_be_convolved(space: Space) -> bool:
    return isinstance(space, spaces.Box) and len(space.shape) in (2, 3)


def cnn_or_mlp(space: Space) -> str:
    return "cnn" if _can_be_convolved(space) and space.dtype == np.uint8 and spaces.flatdim(space) >= 256 else "mlp"


class Architecture:
    def __init__(
        self,
        observation_space: Space,
        action_space: Space,
        policy: Any = "mlp",
        hidden: tuple[int, ...] = (32, 32),
        activation: Literal["tanh", "relu"] = "tanh",
        seed: int = 0,
        squash: float = 0.0,
        origin: np.ndarray | None = None,
    ) -> None:
        """`policy` is one of KINDS but auto, a torch module, or a function (observation space, outputs) → module."""
        self.observations = ObservationCodec(observation_space, origin, pools=policy == "pooled")
        self.actions = ActionCodec(action_space, squash)
        if policy == "pooled" and not self.observations.blocks:
            raise UsageError(
                "policy=pooled needs a uint8 picture of 16x16 or more, or floats from 0 to 1 of 48x48 or more, "
                f"not {observation_space}; use mlp"
            )
        if policy == "cnn" and not _can_be_convolved(observation_space):
            raise UsageError(f"policy=cnn needs a Box of 2 or 3 dimensions, not {observation_space}; use policy=mlp")
        if policy == "recurrent" and not hidden:
            raise UsageError("policy=recurrent needs a hidden layer; give one, such as hidden=32")
        self.kind: str = policy if isinstance(policy, str) else name_of(policy)
        self.hidden, self.activation = () if policy == "linear" else tuple(hidden), activation
        inputs, outputs = self.observations.size, self.actions.outputs
        self.network: Network
        if policy in KINDS and policy != "cnn":
            self.network = MLP(inputs, self.hidden, outputs, activation, policy == "recurrent", policy == "toeplitz")
        else:
            from gres_gym.policy.modules import ModuleNetwork, convolutional

            build = partial(convolutional, hidden=self.hidden, activation=activation) if policy == "cnn" else policy
            self.network = ModuleNetwork(build, observation_space, outputs, seed)
        self.size = self.network.bounds[-1]

    def runs_on_numba(self, device: str | None) -> bool:
        return device is None and isinstance(self.network, MLP)

    def check_spaces(self, observation_space: Space, action_space: Space, owner: str) -> None:
        for kind, own, other in (
            ("observation", self.observations.space, observation_space),
            ("action", self.actions.space, action_space),
        ):
            # Observation bounds play no part in a policy, and may vary with an env's kwargs.
            if own != other and not (kind == "observation" and alike(own, other)):
                raise UsageError(
                    f"the policy has the {kind} space {own}, but {owner} has {other}; "
                    "use the same env, kwargs and wrappers for both"
                )

    def __repr__(self) -> str:
        return f"{self.kind} {self.hidden} from {self.observations.space} to {self.actions.space}"
