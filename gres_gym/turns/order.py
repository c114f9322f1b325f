"""Who plays when."""

import numpy as np

from gres_gym.seeding import TURN_ORDER, uniform


def turn_table(seeds: np.ndarray, group_size: int, rounds: int, first_round: int = 0) -> np.ndarray:
    """The member of each turn, shape `seeds.shape + (rounds * group_size,)`.

    Each round is a random permutation, fixed by the episode's reset seed and the round's number.
    """
    if group_size == 1:
        return np.zeros((*seeds.shape, rounds), dtype=np.int64)
    turns = np.arange(first_round * group_size, (first_round + rounds) * group_size)
    draws = uniform(seeds, TURN_ORDER, turns.reshape(rounds, group_size))
    return draws.argsort(axis=-1).reshape(*seeds.shape, -1)
