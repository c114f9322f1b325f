"""Statistics over few runs, after Agarwal et al. (2021).

A sample is a list with one array of scores for each task, one score a seed. Higher is better.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from scipy import stats

Sample: TypeAlias = Sequence[np.ndarray]
Interval: TypeAlias = tuple[float, float]
RESAMPLES = 10_000
SIGNIFICANCE = 0.05
_BLOCK_NUMBERS = 2**19


def interquartile_mean(sample: Sample) -> np.ndarray:
    """The mean of the middle half of all runs. Leading axes of the arrays are kept."""
    return stats.trim_mean(np.concatenate(sample, axis=-1), 0.25, axis=-1)


def probability_of_improvement(ours: Sample, theirs: Sample) -> np.ndarray:
    """The chance that a run of ours beats one of theirs, ties counting half, averaged over tasks."""
    return np.mean([_share_won(a, b) for a, b in zip(ours, theirs, strict=True)], axis=0)


def _share_won(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """Mann-Whitney's U from ranks. Comparing every pair would need memory for the square of the seeds."""
    count = ours.shape[-1]
    ranks = stats.rankdata(np.concatenate([ours, theirs], axis=-1), axis=-1)[..., :count]
    return (ranks.sum(axis=-1) - count * (count + 1) / 2) / (count * theirs.shape[-1])


def _blocks(*samples: Sample) -> list[int]:
    """The resamples, in blocks that keep memory from growing with the number of seeds."""
    size = max(1, _BLOCK_NUMBERS // sum(len(scores) for sample in samples for scores in sample))
    return [min(size, RESAMPLES - first) for first in range(0, RESAMPLES, size)]


def interval(statistic: Callable[..., np.ndarray], *samples: Sample) -> Interval | None:
    """A 95% percentile bootstrap that resamples seeds within each task. One seed gives none."""
    if min(len(scores) for sample in samples for scores in sample) < 2:
        return None
    rng = np.random.default_rng(0)
    values = [
        statistic(*([rng.choice(scores, (size, len(scores))) for scores in sample] for sample in samples))
        for size in _blocks(*samples)
    ]
    low, high = np.percentile(np.concatenate(values), [2.5, 97.5], method="nearest")  # −inf cannot be interpolated.
    return float(low), float(high)


def clearly_better(ours: Sample, theirs: Sample) -> bool:
    """A two-sided permutation test of the probability of improvement; on one task, Mann-Whitney's.

    Bootstrap intervals are too narrow at a few seeds to name a winner by. This needs four.
    """
    rng, by_chance = np.random.default_rng(0), np.zeros(0)
    for size in _blocks(ours, theirs):
        shuffled = []
        for a, b in zip(ours, theirs, strict=True):
            pooled = rng.permuted(np.tile(np.concatenate([a, b]), (size, 1)), axis=1)
            shuffled.append((pooled[:, : len(a)], pooled[:, len(a) :]))
        by_chance = np.append(by_chance, probability_of_improvement(*zip(*shuffled, strict=True)))
    return bool(2 * np.mean(by_chance >= probability_of_improvement(ours, theirs) - 1e-12) < SIGNIFICANCE)
