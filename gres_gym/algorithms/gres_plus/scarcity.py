"""How rare reward is, which tells replay how boldly to explore."""

from typing import ClassVar

from gres_gym.rollout.trajectory import Transitions
from gres_gym.state import Stateful

_RECENT_STEPS = 5000
_PLENTY = 0.2
"""The share of steps that must pay for reward not to be scarce at all."""


class Scarcity(Stateful):
    """A step pays if its reward is above the lowest so far, or above 0 if none was lower."""

    checkpoint_keys: ClassVar = {
        "lowest": "_lowest",
        "steps": "_steps",
        "paying": "_paying",
        "has_paid": "_has_paid",
        "has_paid_midway": "_has_paid_midway",
    }

    def __init__(self) -> None:
        self._lowest, self._steps, self._paying = 0.0, 0, 0.0
        self._has_paid, self._has_paid_midway = False, False

    def note(self, record: Transitions) -> None:
        """The record has at least one valid step."""
        rewards = record.rewards[record.valid]
        self._lowest = min(self._lowest, float(rewards.min()))
        pays = rewards > self._lowest
        self._steps = max(min(self._steps + len(pays), _RECENT_STEPS), len(pays))
        self._paying += len(pays) / self._steps * (float(pays.mean()) - self._paying)
        self._has_paid |= bool(pays.any())
        self._has_paid_midway |= bool(pays[~record.truncated[record.valid]].any())

    @property
    def level(self) -> float:
        """From 1, where no recent step paid, to 0. Reward that comes only at the time limit is late, not scarce."""
        is_late = self._has_paid and not self._has_paid_midway
        return 0.0 if is_late else max(1 - self._paying / _PLENTY, 0.0)
