"""When replayed turns take over from real ones, and whether they may stay."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from gres_gym.state import Stateful

WAITING, WARMING, ON_TRIAL, KEPT, DROPPED = range(5)
_WARMING = 0.05
"""The share of the budget in which the critic learns, while the policy rests and is scored under replay's noise."""
_TRIAL, _SCORED = 0.2, 0.05
"""The share that replay then gets to prove itself, and the last part of that, in which it is scored."""
_FIRST_EPISODES, _LEAST_EPISODES = 16, 4
_CLEAR = 3.0
"""Standard errors."""
_MARGIN = 0.2
"""Real turns that were learning would have gained about this share again during the trial."""


def _lead(ours: np.ndarray, theirs: np.ndarray) -> tuple[float, float]:
    """The difference of two mean returns, and its standard error, from each side's count, sum and sum of squares.

    With too few episodes both are infinite, so that the lead is neither a clear one nor a loss.
    """
    counts, sums, squares = np.stack([ours, theirs], axis=1)
    if counts.min() < _LEAST_EPISODES:
        return math.inf, math.inf
    means = sums / counts
    return means[0] - means[1], math.sqrt(((squares / counts - means**2).clip(0) / (counts - 1)).sum())


class Handover(Stateful):
    checkpoint_keys: ClassVar = {"start": "start", "stage": "stage", "tallies": "_tallies"}

    def __init__(self, start: int, budget: int) -> None:
        self.start, self._budget, self.stage = start, budget, WAITING
        # The returns of the run's first episodes, of those while the critic warms up, and of the trial's last.
        self._tallies = np.zeros((3, 3))

    @property
    def is_replaying(self) -> bool:
        return self.stage in (WARMING, ON_TRIAL, KEPT)

    def progress(self, steps: int) -> float:
        """From 0 at the start of replay to 1 at the end of the budget."""
        return min(max(steps - self.start, 0) / max(self._budget - self.start, 1), 1.0)

    def note(self, steps: int, returns: Sequence[float]) -> None:
        """Move on to this step count, given the returns of the training episodes that just ended."""
        past = (steps - self.start) / self._budget
        if self.stage == WAITING:
            if self._tallies[0, 0] < _FIRST_EPISODES:
                self._tally(0, returns)
            if past >= 0:
                self.start, self.stage = steps, WARMING
        elif self.stage == WARMING:
            self._tally(1, returns)
            self.stage = ON_TRIAL if past >= _WARMING else WARMING
        elif self.stage == ON_TRIAL:
            if past >= _WARMING + _TRIAL - _SCORED:
                self._tally(2, returns)
            if past >= _WARMING + _TRIAL:
                self.stage = DROPPED if self._has_failed() else KEPT

    def _tally(self, row: int, returns: Sequence[float]) -> None:
        finite = np.array([value for value in returns if math.isfinite(value)])
        self._tallies[row] += len(finite), finite.sum(), finite @ finite

    def _has_failed(self) -> bool:
        """Replay has to beat real turns that were learning. Others it need only not fall clearly behind."""
        first, real, replayed = self._tallies
        (gain, gain_error), (lead, lead_error) = _lead(real, first), _lead(replayed, real)
        return lead <= _MARGIN * gain if gain > _CLEAR * gain_error else lead < -_CLEAR * lead_error
