"""Random numbers that are a pure function of a seed and an index, for many seeds at once."""

import numpy as np
from numpy.typing import ArrayLike

# Reset seeds stay below 2**31, which every env accepts. Each use has its own range, so no
# episode that scores a policy was ever trained on or used to choose it.
SEED_RANGE = 2**28
TRAINING, VALIDATION, CONFIRMATION, SCORING = (first * SEED_RANGE for first in (0, 2, 4, 6))

# Streams drawn from one reset seed.
TURN_ORDER, START_STATE, ACTION_NOISE = range(3)


def uniform(seeds: np.ndarray, stream: int, index: ArrayLike) -> np.ndarray:
    """Numbers in (0, 1) of shape `seeds.shape + index.shape`, by SplitMix64 (Steele et al., 2014)."""
    salt = (np.asarray(index, dtype=np.uint64) * 4 + (stream + 1)) * 0xD1342543DE82EF95
    bits = np.add.outer(seeds.astype(np.uint64) * 0x9E3779B97F4A7C15, salt)
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB
    return ((bits >> 12).view(np.int64) + 0.5) * 2.0**-52


def episode_seeds(use: int, key: tuple[int, ...], count: int) -> np.ndarray:
    """Consecutive reset seeds in the range of one use."""
    return use + np.random.default_rng([use, *key]).integers(SEED_RANGE) + np.arange(count)
