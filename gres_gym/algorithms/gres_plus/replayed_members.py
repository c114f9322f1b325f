"""The parent and its members on remembered states. A layer is a matrix whose last row is its bias."""

from typing import NamedTuple

import numpy as np

from gres_gym.arrays import Array, namespace
from gres_gym.kernels.activation import activate
from gres_gym.kernels.simd import WIDTH
from gres_gym.policy.network import weighted_sums


class Pass(NamedTuple):
    values: list[Array]
    """What enters each layer, then the outputs."""
    sums: list[Array]
    """Each hidden layer's units before their activation."""

    @property
    def outputs(self) -> Array:
        return self.values[-1]


def _activated(sums: Array, relu: bool) -> Array:
    """`sums` may be overwritten."""
    if isinstance(sums, np.ndarray) and sums.dtype == np.float32 and not sums.size % WIDTH:
        activate(flat := sums.reshape(-1), relu)
        return flat.reshape(sums.shape)
    return sums.clip(0, 1e30) if relu else namespace(sums).tanh(sums)


def compile_activation() -> None:
    """Before the clock starts."""
    _activated(np.zeros(WIDTH, np.float32), relu=False)


def outputs(layers: list[Array], inputs: Array, relu: bool) -> Array:
    for layer in layers[:-1]:
        inputs = _activated(weighted_sums(layer, inputs), relu)
    return weighted_sums(layers[-1], inputs)


def forward(layers: list[Array], inputs: Array, relu: bool) -> Pass:
    seen = Pass([inputs], [])
    for layer in layers[:-1]:
        seen.sums.append(weighted_sums(layer, seen.values[-1]))
        seen.values.append(_activated(seen.sums[-1] + 0, relu))
    seen.values.append(weighted_sums(layers[-1], seen.values[-1]))
    return seen


def member_slopes(layers: list[Array], parent: Pass, slopes: Array, noise: list[Array], relu: bool) -> list[Array]:
    """Which way each hidden unit should move on each row, from forward passes alone.

    A member is the parent with noise on one hidden layer's units, shape (members, rows, units). Its credit is the
    change in its outputs times their `slopes`.
    """
    xp, estimates = namespace(slopes), []
    for index, nudges in enumerate(noise):
        units = _activated(parent.sums[index] + nudges, relu)
        credit = xp.vecdot(outputs(layers[index + 1 :], units, relu) - parent.outputs, slopes)
        units -= parent.values[index + 1]
        estimates.append((credit.mT[:, None] @ xp.permute_dims(units, (1, 0, 2)))[:, 0])
    return estimates
