"""When replayed turns take over from real ones, and whether they may stay."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from gres_gym.rollout.trajectory import Transitions
from gres_gym.state import Stateful

WAITING, WARMING, ON_TRIAL, KEPT, DROPPED = range(5)
_WAITING = 0.3, 150_000
"""Real turns have at most this share of the budget to themselves, and so many steps: their cheap gains are in."""
SMALL_TASK, _LEAST_WAITING = 32, 5000
"""Real turns gain ever more slowly with more features × outputs than this, so their steps fall in proportion."""
_RECENT_STEPS, _DEARER_END = 10_000, 2.0
"""Real turns get their whole share if so many recent steps cost, and an end over so many times as much."""
_WARMING = 0.05, 16_000
"""Then the critic learns, while the policy rests and is scored under replay's noise."""
_TRIAL = 0.2, 100_000
"""Then replay has to prove itself. The trial also gets the steps by which a large task cut the real turns short."""
_FIRST_EPISODES, _LEAST_EPISODES, _EQUAL_EPISODES = 16, 4, 8
_CLEAR = 3.0
"""Standard errors."""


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
    checkpoint_keys: ClassVar = {"start": "start", "stage": "stage", "tallies": "_tallies", "pay": "_pay"}

    def __init__(self, start: int | None, budget: int, size: int) -> None:
        """`size` is the policy's features times its outputs."""
        waiting, self._warming, trial = (min(share * budget, most) for share, most in (_WAITING, _WARMING, _TRIAL))
        # A small budget says that steps are dear, and leaves replay no time to undo a poor gait.
        share = waiting / _WAITING[1] * min(SMALL_TASK / size, 1)
        usual = min(waiting, max(share * waiting, _LEAST_WAITING))
        self._trial = trial + waiting - usual
        self.start, self._budget, self.stage = round(usual) if start is None else start, budget, WAITING
        # The returns of the run's first episodes, of those while the critic warms up, and of the trial's last quarter.
        self._tallies = np.zeros((3, 3))
        self._latest = round(_WAITING[0] * budget) if start is None else start
        # The count and the sum of the rewards: of all steps that terminated, and of the recent others.
        self._pay = np.zeros((2, 2))

    @property
    def is_replaying(self) -> bool:
        return self.stage in (WARMING, ON_TRIAL, KEPT)

    def progress(self, steps: int) -> float:
        """From 0 at the start of replay to 1 at the end of the budget."""
        return min(max(steps - self.start, 0) / max(self._budget - self.start, 1), 1.0)

    def note_rewards(self, record: Transitions) -> None:
        if self.stage == WAITING and self.start < self._latest:
            rewards, valid, ends = record.rewards, record.valid, record.terminated
            self._pay[1] *= math.exp(-valid.sum() / _RECENT_STEPS)
            self._pay += [(len(x), x.sum(dtype=float)) for x in (rewards[valid & ends], rewards[valid & ~ends])]

    def note(self, steps: int, returns: Sequence[float]) -> None:
        """Move on to this step count, given the returns of the training episodes that just ended."""
        past = steps - self.start
        if self.stage == WAITING:
            if self._tallies[0, 0] < _FIRST_EPISODES:
                self._tally(0, returns)
            if past >= 0 and steps < self._latest and self._is_dodging():
                self.start = self._latest
            elif past >= 0:
                self.start, self.stage = steps, WARMING
        elif self.stage == WARMING:
            self._tally(1, returns)
            self.stage = DROPPED if self._is_solved() else ON_TRIAL if past >= self._warming else WARMING
        elif self.stage == ON_TRIAL:
            if past >= self._warming + 0.75 * self._trial:
                self._tally(2, returns)
            if past >= self._warming + self._trial:
                self.stage = DROPPED if self._has_failed() else KEPT

    def _tally(self, row: int, returns: Sequence[float]) -> None:
        finite = np.array([value for value in returns if math.isfinite(value)])
        self._tallies[row] += len(finite), finite.sum(), finite @ finite

    def _is_dodging(self) -> bool:
        """Whether steps cost and an end costs more. Replay's gentle noise would then only perfect standing still."""
        counts, sums = self._pay.T
        at_ends, otherwise = sums / np.maximum(counts, 1)
        return at_ends < _DEARER_END * otherwise < 0

    def _is_solved(self) -> bool:
        """Whether real turns have raised every episode to one and the same return, which is then a ceiling."""
        count, total, squares = self._tallies[1]
        are_equal = count >= _EQUAL_EPISODES and math.isclose(count * squares, total**2, rel_tol=1e-12)
        return are_equal and self._had_learnt()

    def _had_learnt(self) -> bool:
        gain, error = _lead(self._tallies[1], self._tallies[0])
        return gain > _CLEAR * error

    def _has_failed(self) -> bool:
        """Replay has to beat real turns that were learning. Others it need only not fall clearly behind."""
        lead, error = _lead(self._tallies[2], self._tallies[1])
        return lead <= 0 if self._had_learnt() else lead < -_CLEAR * error
