"""The actor inside a Stable-Baselines3 policy, and how its outputs and actions relate to ours."""

from typing import Any

import numpy as np
from gymnasium import spaces
from torch import nn

from gres_gym.spaces.actions import CENTRE, LOW, OPTIONS, REACH, ActionCodec, mask_bias

_WIDE = 1e6  # Stable-Baselines3 needs finite action bounds.
_NEARLY_ONE = 1 - 1e-12


def actor_modules(policy: Any) -> nn.ModuleList:
    """From observations to the deterministic outputs, in order. The features extractor comes first."""
    if hasattr(policy, "q_net"):
        return nn.ModuleList([policy.q_net.features_extractor, policy.q_net.q_net])
    if hasattr(policy, "actor"):
        actor = policy.actor
        return nn.ModuleList([actor.features_extractor, getattr(actor, "latent_pi", nn.Sequential()), actor.mu])
    return nn.ModuleList([policy.pi_features_extractor, policy.mlp_extractor.policy_net, policy.action_net])


def action_noise(policy: Any, actions: "ActionMap") -> np.ndarray:
    """For a saved policy, which has no counterpart of noise that depends on the state, nor of ε-greedy."""
    if not hasattr(policy, "action_net") or getattr(policy, "use_sde", False):
        return np.zeros(len(actions.reach), np.float32)
    deviation = policy.log_std.detach().exp().cpu().numpy() if hasattr(policy, "log_std") else 1.0
    return (deviation / actions.reach).astype(np.float32)


class ActionMap:
    """The baseline's actor gives `centre + reach · y` where ours gives y, and may then squash that."""

    def __init__(self, codec: ActionCodec, rescale: bool, squashes: bool = False) -> None:
        self.codec, self._squashes, slots = codec, squashes, codec.slots
        self.centre, self.reach = np.zeros(codec.outputs), np.ones(codec.outputs)
        if not rescale:
            boxes = slots[slots[:, OPTIONS] == 0]
            self.centre[~codec.is_choice] = boxes[:, CENTRE]
            self.reach[~codec.is_choice] = np.maximum(boxes[:, REACH], 1e-12)
        self.chooses = bool(codec.is_choice.all())
        self.space: spaces.Space
        if self.chooses:
            counts = slots[:, OPTIONS].astype(np.int64)
            self.space = spaces.Discrete(counts[0]) if len(counts) == 1 else spaces.MultiDiscrete(counts)
        elif squashes:
            self.space = spaces.Box(-1, 1, (codec.outputs,))
        else:
            bounds = self.centre + self.reach * codec.output_limits().clip(-_WIDE, _WIDE)
            self.space = spaces.Box(*bounds.astype(np.float32))
        self.is_identity = codec.space == self.space and (self.chooses or codec.squash == squashes)

    def slot_values(self, actions: np.ndarray, allowed: np.ndarray | None) -> np.ndarray:
        """For a batch of the baseline's actions. A Box that stands in for choices has to be masked here."""
        if self.chooses:
            return actions + self.codec.slots[:, LOW]
        if self._squashes:  # Undone, so that a policy that clips its outputs can be fine-tuned too.
            actions = np.arctanh(actions.astype(float).clip(-_NEARLY_ONE, _NEARLY_ONE))
        outputs = (actions - self.centre) / self.reach
        return self.codec.decide(outputs if allowed is None else outputs + mask_bias(allowed), self.codec.slots)
