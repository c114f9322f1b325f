"""The policy's side of replay: from the critic's verdict on a batch to a whitened step of each layer."""

from typing import NamedTuple

import numpy as np

from gres_gym.algorithms.gres_plus.action_critic import value_slopes
from gres_gym.algorithms.gres_plus.action_layout import ActionLayout
from gres_gym.algorithms.gres_plus.batch import Batch
from gres_gym.algorithms.gres_plus.preconditioner import Preconditioner
from gres_gym.algorithms.gres_plus.projection import with_ones
from gres_gym.algorithms.gres_plus.replayed_members import forward, member_slopes, outputs
from gres_gym.policy.network import MLP

_PULL, _CENTRING = 0.25, 0.1
"""How strongly a number is drawn to the one that was played, and to the middle of its range."""


class Verdict(NamedTuple):
    """All that a step takes from the critic, which may meanwhile move on."""

    weights: list[np.ndarray]
    """Of the network that judges the numbers."""
    regrets: np.ndarray
    """Of the options."""
    doubt: float
    """From 0 to 1: how little to trust it far from the actions that were played."""


class ReplayedPolicy:
    """Its methods take the policy as `layers`: matrices that act on unscaled inputs."""

    def __init__(self, network: MLP, layout: ActionLayout, parent: np.ndarray, distance: float) -> None:
        """At a pace of 1, a step moves a layer's outputs by `distance`."""
        self._layout, self._relu, self._distance = layout, network.activation == "relu", distance
        self.preconditioners = [Preconditioner(layer) for layer in network.matrices(parent)]
        self.feature_size = np.ones(1, np.float32)
        """The root mean square of the last layer's inputs."""

    def numbers(self, layers: list[np.ndarray], observations: np.ndarray) -> np.ndarray:
        return self._layout.clipped(outputs(layers, observations, self._relu)[..., self._layout.numbers])

    def observe(self, layers: list[np.ndarray], observations: np.ndarray, is_first: bool) -> None:
        """Bring the layers' input covariances up to date."""
        inputs = [with_ones(values) for values in forward(layers, observations, self._relu).values[:-1]]
        for preconditioner, values in zip(self.preconditioners, inputs, strict=True):
            preconditioner.observe(values, is_first)
        self.feature_size = (inputs[-1] * inputs[-1]).mean().reshape(1) ** 0.5

    def ascend(
        self, layers: list[np.ndarray], batch: Batch, verdict: Verdict, noise: list[np.ndarray], pace: float
    ) -> None:
        """Move `layers` in place. `noise` makes the members, as in `member_slopes`."""
        layout = self._layout
        parent = forward(layers, batch.starts, self._relu)
        numbers, options = parent.outputs[:, layout.numbers], parent.outputs[:, layout.options]
        if len(layout.numbers):
            numbers = self._number_slopes(numbers, batch, verdict, pace)
        if len(layout.options):  # The best option's output is drawn to 1, and the other allowed ones to 0.
            options = (np.astype(verdict.regrets <= 0, np.float32) - options) * ~batch.forbidden
        slopes, distance = layout.joined(numbers, options), self._distance * pace
        for index, estimate in enumerate([*member_slopes(layers, parent, slopes, noise, self._relu), slopes]):
            self.preconditioners[index].move(layers[index], with_ones(parent.values[index]), estimate, distance)

    def _number_slopes(self, unclipped: np.ndarray, batch: Batch, verdict: Verdict, pace: float) -> np.ndarray:
        numbers = self._layout.clipped(unclipped)
        slopes = value_slopes(verdict.weights, batch.inputs_with(numbers), batch.readout, batch.number_columns)
        slopes /= np.max(abs(slopes)) + 1e-30
        # Rows count nearly alike, so that a few states where much is at stake do not drown the rest.
        squares = np.mean(slopes * slopes, axis=1, keepdims=True)
        slopes *= 1.3 / (squares**0.5 + 0.3 * np.mean(squares) ** 0.5 + 1e-30)
        excess = unclipped - numbers  # An output beyond its limit goes no further, and is drawn back.
        slopes = slopes * (excess * slopes <= 0) - 0.3 * excess
        # The critic knows only the actions near those that were played, the less so the more numbers they have.
        # And noise explores little at a limit.
        pull = _PULL * min(numbers.shape[1], 8) ** 0.5 * verdict.doubt
        return slopes + pull * (batch.numbers - numbers) - _CENTRING * pace * numbers
