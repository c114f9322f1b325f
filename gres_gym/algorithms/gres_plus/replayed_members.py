"""The parent and its members on remembered states. A layer is a matrix whose last row is its bias.

The rows of inputs are a multiple of 16.
"""

from typing import NamedTuple

import numpy as np

from gres_gym.kernels.replay import activate, credit_changes
from gres_gym.policy.network import weighted_sums


class Pass(NamedTuple):
    values: list[np.ndarray]
    """What enters each layer, then the outputs."""
    sums: list[np.ndarray]
    """Each hidden layer's units before their bias and activation."""

    @property
    def outputs(self) -> np.ndarray:
        return self.values[-1]


def _activated(sums: np.ndarray, layer: np.ndarray, relu: bool) -> np.ndarray:
    """`sums` is overwritten."""
    activate(sums.reshape(-1, sums.shape[-1]), layer[-1], relu)
    return sums


def outputs(layers: list[np.ndarray], inputs: np.ndarray, relu: bool) -> np.ndarray:
    for layer in layers[:-1]:
        inputs = _activated(inputs @ layer[:-1], layer, relu)
    return weighted_sums(layers[-1], inputs)


def forward(layers: list[np.ndarray], inputs: np.ndarray, relu: bool) -> Pass:
    seen = Pass([inputs], [])
    for layer in layers[:-1]:
        seen.sums.append(seen.values[-1] @ layer[:-1])
        seen.values.append(_activated(seen.sums[-1].copy(), layer, relu))
    seen.values.append(weighted_sums(layers[-1], seen.values[-1]))
    return seen


def member_slopes(
    layers: list[np.ndarray], parent: Pass, slopes: np.ndarray, noise: list[np.ndarray], relu: bool
) -> list[np.ndarray]:
    """Which way each hidden unit should move on each row, from forward passes alone.

    A member is the parent with noise on one hidden layer's units, shape (members, rows, units). Its credit is the
    change in its outputs times their `slopes`.
    """
    estimates = [np.zeros_like(sums) for sums in parent.sums]
    for index, nudges in enumerate(noise):
        units = _activated(parent.sums[index] + nudges, layers[index], relu)
        credit = np.vecdot(outputs(layers[index + 1 :], units, relu) - parent.outputs, slopes)
        credit_changes(np.ascontiguousarray(credit), units, parent.values[index + 1], estimates[index])
    return estimates
