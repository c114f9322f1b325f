"""From a trajectory to the episodes that ended in it, and to what an algorithm may learn from."""

from dataclasses import replace
from typing import ClassVar, NamedTuple

import numpy as np

from gres_gym.arrays import Array, like, namespace, on_host
from gres_gym.rollout.trajectory import Collector, Trajectory, Transitions
from gres_gym.state import Stateful


class Episodes(NamedTuple):
    """What some training amounted to."""

    steps: int
    """That the env really took."""
    returns: np.ndarray = np.zeros(0)
    """Of the sound episodes that ended."""
    lengths: np.ndarray = np.zeros(0)
    failed: int = 0
    """Episodes that met a NaN."""
    still_open: int = 0
    infos: dict[str, float] | None = None
    """The mean of each number in the ended episodes' last `info`."""
    compile_seconds: float = 0.0
    """Of the time that it took, what does not count as training."""


def _moments(observations: Array) -> Array:
    """The sum and the sum of squares over all groups and steps, in the shape of a trajectory's."""
    xp = namespace(observations)
    rows = xp.astype(observations.reshape(-1, observations.shape[-1]), xp.float64)
    ones = xp.ones_like(rows[:, 0])
    return xp.stack([ones @ rows, ones @ (rows * rows)])[None, None]


class EpisodeTracker(Stateful):
    checkpoint_keys: ClassVar = {"totals": "_totals", "spoiled": "_spoiled", "longest": "_longest"}

    def __init__(self, collector: Collector, groups: int) -> None:
        self._collector = collector
        self._totals = np.zeros((2, groups))  # The return and length so far of each group's open episode.
        self._spoiled = np.zeros(groups, bool)  # Lanes that have to play a failed episode to its end.
        self._longest = 0  # Of the episodes that have ended in a segment.

    def restart(self) -> None:
        self._collector.abandon(np.arange(len(self._spoiled)))
        self._totals, self._spoiled = np.zeros_like(self._totals), self._spoiled & False

    def stagger(self, segment_steps: int) -> None:
        """After a segment of so many steps, restart a lane that is in step with the first, if its moment has come.

        Within one episode of the first lane, the others' starts come to be spread evenly over it.
        """
        ages = self._totals[1]
        gap = self._longest / len(ages)
        lane = int(ages[0] // gap) if gap >= segment_steps else 0
        is_due = 0 < lane < len(ages) and ages[lane] == ages[0]
        if is_due and self._collector.abandon(np.array([lane])):
            self._totals[:, lane] = 0

    def add(self, trajectory: Trajectory) -> tuple[Trajectory, Episodes]:
        """The trajectory with its failures dealt with, and its episodes."""
        record = trajectory.transitions
        trajectory, episodes = self._segment(trajectory, record) if record else self._whole(trajectory)
        if trajectory.infos:
            known = {key: values[~np.isnan(values)] for key, values in trajectory.infos.items()}
            episodes = episodes._replace(infos={key: float(x.mean()) for key, x in known.items() if len(x)})
        return trajectory, episodes

    def _whole(self, trajectory: Trajectory) -> tuple[Trajectory, Episodes]:
        """A failed episode counts as the worst sound one, so that failing is never a way to score."""
        xp, failed = namespace(trajectory.scores), trajectory.failed()
        totals = trajectory.scores.sum(-1), trajectory.steps.sum(-1), failed, trajectory.idle_steps
        returns, lengths, is_failed, idle = (column.ravel() for column in on_host(totals))
        steps, sound = int(lengths.sum() + idle[0]), is_failed == 0
        counted = steps - int(idle[0])
        if not sound.all():
            worst = returns[sound].min() / trajectory.scores.shape[-1] if sound.any() else np.nan
            trajectory = replace(
                trajectory,
                scores=xp.where(failed[..., None], float(worst), trajectory.scores),
                moments=xp.where(failed[..., None, None], 0.0, trajectory.moments),
            )
            returns, lengths = returns[sound], lengths[sound]
            counted = int(lengths.sum())
        trajectory.counted_steps = counted
        return trajectory, Episodes(steps, returns, lengths, len(sound) - len(returns))

    def _segment(self, trajectory: Trajectory, record: Transitions) -> tuple[Trajectory, Episodes]:
        """A NaN costs the rest of its own episode. Earlier steps, later episodes and other lanes are kept."""
        xp = namespace(record.rewards)
        is_finite = xp.isfinite(record.observations) & xp.isfinite(record.next_observations)
        # Reducing over the features is slow, and NumPy can see for free that there is no need.
        is_faulty = xp.isnan(record.rewards) | (False if xp is np and is_finite.all() else ~is_finite.all(-1))
        columns = (record.rewards, record.valid, record.terminated | record.truncated, is_faulty)
        rewards, valid, ended, faults = on_host(columns)
        steps, failed, ended, faults = int(valid.sum()), 0, ended & valid, faults & valid
        is_cut = np.zeros_like(ended)
        if self._spoiled.any() or faults.any():
            spoiled, failed = self._spoiled_steps(faults, ended)
            self._totals[:, spoiled[:, 0]] = 0
            # The step before a failure is its episode's last, and what would have followed is unknown.
            is_cut = np.append(spoiled[:, 1:], spoiled[:, :1] & False, axis=1) & ~spoiled & ~ended
            record = replace(record, truncated=record.truncated | like(record.valid, is_cut))
            valid, ended = valid & ~spoiled, ended | is_cut
        if not valid.all():
            record = record.keep(like(record.valid, valid))
        trajectory = replace(trajectory, transitions=record, moments=_moments(record.observations))
        returns, lengths = self._close(np.where(valid, rewards, 0), valid, ended & valid)
        is_whole, self._longest = ~is_cut[ended & valid], int(lengths.max(initial=self._longest))
        trajectory.counted_steps, trajectory.returns = int(valid.sum()), tuple(returns[is_whole].tolist())
        return trajectory, Episodes(steps, returns[is_whole], lengths[is_whole], failed, len(valid))

    def _spoiled_steps(self, faults: np.ndarray, ended: np.ndarray) -> tuple[np.ndarray, int]:
        spoiled, failed, now = np.zeros_like(faults), 0, self._spoiled
        for step in range(faults.shape[1]):
            failed += int((faults[:, step] & ~now).sum())
            spoiled[:, step] = now | faults[:, step]
            now = spoiled[:, step] & ~ended[:, step]
        self._spoiled = now & (not now.any() or not self._collector.abandon(np.flatnonzero(now)))
        return spoiled, failed

    def _close(self, rewards: np.ndarray, valid: np.ndarray, ended: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The returns and lengths of the episodes that ended, lane by lane."""
        # Number the episodes. Each lane starts a new one, and has one more than it has ends.
        numbers = (np.cumsum(ended) - ended.ravel()).reshape(ended.shape) + np.arange(len(ended))[:, None]
        count, last = int(ended.sum()) + len(ended), numbers[:, -1] + ended[:, -1]
        totals = np.array([np.bincount(numbers.ravel(), x.ravel(), count) for x in (rewards, valid)], float)
        with np.errstate(invalid="ignore"):
            totals[:, numbers[:, 0]] += self._totals
        self._totals = totals[:, last]
        returns, lengths = totals[:, numbers[ended]]
        return returns, lengths
