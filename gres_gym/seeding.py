"""Random numbers that are a pure function of a seed and an index, for many seeds at once."""

import numpy as np
from numpy.typing import ArrayLike

# Reset seeds stay below 2**31, which every env accepts. Each use has its own range, so no
# episode that scores a policy was ever trained on or used to choose it.
SEED_RANGE = 2**28
TRAINING, VALIDATION, CONFIRMATION, SCORING = (first * SEED_RANGE for first in (0, 2, 4, 6))

# Streams drawn from one reset seed.
STREAMS = 4
TURN_ORDER, START_STATE, ACTION_NOISE, ENV_STEP = range(STREAMS)

# SplitMix64's constants. Compiled envs compute `uniform` with them too.
SEED_STEP, INDEX_STEP = 0x9E3779B97F4A7C15, 0xD1342543DE82EF95
MIXING = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def uniform(seeds: np.ndarray, stream: int, index: ArrayLike) -> np.ndarray:
    """Numbers in (0, 1) of shape `seeds.shape + index.shape`, by SplitMix64 (Steele et al., 2014)."""
    salt = (np.asarray(index, dtype=np.uint64) * STREAMS + (stream + 1)) * INDEX_STEP
    bits = np.add.outer(seeds.astype(np.uint64) * SEED_STEP, salt)
    for shift, factor in MIXING:
        bits = (bits ^ (bits >> shift)) * factor
    return ((bits >> 12).view(np.int64) + 0.5) * 2.0**-52


def episode_seeds(use: int, key: tuple[int, ...], count: int) -> np.ndarray:
    """Consecutive reset seeds in the range of one use."""
    return use + np.random.default_rng([use, *key]).integers(SEED_RANGE) + np.arange(count)
