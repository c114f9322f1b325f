"""Remembered rows as the action critic sees them."""

from typing import NamedTuple

from gres_gym.algorithms.gres_plus.experience import Rows
from gres_gym.arrays import Array, namespace

_USUAL_WEIGHT, _DEPARTURE_WEIGHT = 2.0, 5.0
"""They bring both to about the size of a standardised feature."""
_MOST_FEATURES_TO_SPLIT = 128
"""With more, the critic has no need of the action to tell states apart, and it learns sooner from the action whole."""


class Batch(NamedTuple):
    """Rows with standardised observations, and the numbers that the mean policy would play on them.

    The critic gets an action as those numbers and the departure from them. Given the action whole, it would use it to
    tell states apart, and its slope would no longer say what the action brings about.
    """

    rows: Rows
    usual: Array
    """None where the critic gets the action whole."""
    usual_at_end: Array
    """With any noise that smooths the target."""

    def inputs(self, numbers: Array) -> Array:
        return _critic_inputs(self.rows.starts, self.usual, numbers)

    def inputs_at_end(self) -> Array:
        return _critic_inputs(self.rows.ends, self.usual_at_end, self.usual_at_end)


def is_split(features: int) -> bool:
    return features <= _MOST_FEATURES_TO_SPLIT


def input_count(features: int, numbers: int) -> int:
    return features + (2 if is_split(features) else 1) * numbers + 1


def _critic_inputs(observations: Array, usual: Array, numbers: Array) -> Array:
    """The inputs that `numbers` move come last, before a 1."""
    xp, action = namespace(observations), [_USUAL_WEIGHT * numbers]
    if is_split(observations.shape[1]):
        action = [_USUAL_WEIGHT * usual, _DEPARTURE_WEIGHT * (numbers - usual)]
    return xp.concat([observations, *action, xp.ones_like(observations[:, :1])], axis=1)
