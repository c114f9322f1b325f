"""Remembered rows as the action critic sees them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gres_gym.algorithms.gres_plus.action_layout import ActionLayout
from gres_gym.algorithms.gres_plus.experience import Experience
from gres_gym.kernels.packing import scaling_table
from gres_gym.kernels.replay import gather_standardised
from gres_gym.policy.normaliser import Scaling

_USUAL_WEIGHT, _DEPARTURE_WEIGHT = 2.0, 5.0
"""They bring both to about the size of a standardised feature."""
_MOST_FEATURES_TO_SPLIT = 128
"""With more, the critic has no need of the action to tell states apart, and it learns sooner from the action whole."""


class Batch(NamedTuple):
    """The critic's inputs are a standardised observation, an action's numbers and a 1.

    It gets the numbers as those that the mean policy would play, and the departure from them. Given the action whole,
    it would use it to tell states apart, and its slope would no longer say what the action brings about.
    """

    inputs: np.ndarray
    inputs_at_end: np.ndarray
    """With the mean policy's numbers, and any noise that smooths the target."""
    starts: np.ndarray
    ends: np.ndarray
    """The observations alone."""
    readout: np.ndarray
    numbers: np.ndarray
    taken: np.ndarray
    forbidden: np.ndarray
    forbidden_at_end: np.ndarray
    returns: np.ndarray
    discounts: np.ndarray

    @property
    def number_columns(self) -> slice:
        """The inputs that another action's numbers would move."""
        return slice(-1 - self.numbers.shape[-1], -1)

    def inputs_with(self, numbers: np.ndarray) -> np.ndarray:
        inputs, weight = self.inputs.copy(), _DEPARTURE_WEIGHT if _is_split(self.starts.shape[-1]) else _USUAL_WEIGHT
        inputs[:, self.number_columns] += weight * (numbers - self.numbers)
        return inputs


def _is_split(features: int) -> bool:
    return features <= _MOST_FEATURES_TO_SPLIT


def input_count(features: int, numbers: int) -> int:
    return features + (2 if _is_split(features) else 1) * numbers + 1


class Batches(NamedTuple):
    experience: Experience
    layout: ActionLayout
    scaling: Scaling
    usual: Callable[[np.ndarray], np.ndarray]
    """From standardised observations to the mean policy's numbers."""

    def at(self, places: np.ndarray, target_noise: np.ndarray | float) -> list[Batch]:
        """A batch for each row of `places`. Making several at once shares the cost of NumPy's calls."""
        starts, ends, *rest = self.experience.columns
        # On short rows, `take` is several times as fast as indexing.
        numbers, taken, *rest = (column.take(places, axis=0) for column in rest)
        features, count, scaling = starts.shape[1], numbers.shape[-1], scaling_table(self.scaling)
        both = np.empty((2, *places.shape, input_count(features, count)), np.float32)
        for column, inputs in zip((starts, ends), both, strict=True):
            gather_standardised(scaling, column, places.ravel(), inputs.reshape(places.size, -1))
        seen, actions = both[..., :features], both[..., features:-1]
        both[..., -1] = 1
        if count:
            usual = self.usual(seen[0]) if _is_split(features) else numbers
            actions[0, ..., :count] = _USUAL_WEIGHT * usual
            actions[1, ..., :count] = _USUAL_WEIGHT * self.layout.clipped(self.usual(seen[1]) + target_noise)
            if _is_split(features):
                actions[0, ..., count:], actions[1, ..., count:] = _DEPARTURE_WEIGHT * (numbers - usual), 0
        return [*map(Batch, *both, *seen, self.layout.readout(taken), numbers, taken, *rest)]
