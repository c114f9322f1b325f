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


def interquartile_mean(sample: Sample) -> np.ndarray:
    """The mean of the middle half of all runs. Leading axes of the arrays are kept."""
    return stats.trim_mean(np.concatenate(sample, axis=-1), 0.25, axis=-1)


def probability_of_improvement(ours: Sample, theirs: Sample) -> np.ndarray:
    """The chance that a run of ours beats one of theirs, ties counting half, averaged over tasks."""
    pairs = [(a[..., :, None], b[..., None, :]) for a, b in zip(ours, theirs, strict=True)]
    return np.mean([((a > b) + 0.5 * (a == b)).mean(axis=(-2, -1)) for a, b in pairs], axis=0)


def interval(statistic: Callable[..., np.ndarray], *samples: Sample) -> Interval | None:
    """A 95% percentile bootstrap that resamples seeds within each task. One seed gives none."""
    if min(len(scores) for sample in samples for scores in sample) < 2:
        return None
    rng = np.random.default_rng(0)
    resampled = [[rng.choice(scores, (RESAMPLES, len(scores))) for scores in sample] for sample in samples]
    low, high = np.percentile(statistic(*resampled), [2.5, 97.5])
    return float(low), float(high)


def clearly_better(ours: Sample, theirs: Sample) -> bool:
    """A two-sided permutation test of the probability of improvement; on one task, Mann-Whitney's.

    Bootstrap intervals are too narrow at a few seeds to name a winner by. This needs four.
    """
    rng, shuffled = np.random.default_rng(0), []
    for a, b in zip(ours, theirs, strict=True):
        pooled = rng.permuted(np.tile(np.concatenate([a, b]), (RESAMPLES, 1)), axis=1)
        shuffled.append((pooled[:, : len(a)], pooled[:, len(a) :]))
    by_chance = probability_of_improvement(*zip(*shuffled, strict=True))
    return bool(2 * np.mean(by_chance >= probability_of_improvement(ours, theirs) - 1e-12) < SIGNIFICANCE)
