"""The networks that a flat parameter vector can stand for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Literal, Protocol

import numpy as np

from gres_gym.arrays import Array, like, namespace
from gres_gym.state import State

Apply = Callable[[int, Array, Array], Array]
"""From a layer's number, its matrix and its inputs to its sums, before they are scaled."""


def weighted_sums(matrix: Array, inputs: Array) -> Array:
    """The matrix's last row is the bias."""
    total = inputs @ matrix[..., :-1, :]
    total += matrix[..., -1:, :]
    return total


def affine(layer: int, matrix: Array, inputs: Array) -> Array:
    """The `Apply` without noise."""
    return weighted_sums(matrix, inputs)


class Network(Protocol):
    """Parameters have unit scale in every network, so one `sigma` suits all of them."""

    @property
    def bounds(self) -> tuple[int, ...]:
        """Where each layer starts in the parameter vector, and where the last one ends."""

    @property
    def state_size(self) -> int:
        """The size of the recurrent state."""

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the layers whose values `forward` gives."""

    def initial(self, rng: np.random.Generator) -> np.ndarray: ...

    def units(self) -> np.ndarray:
        """What each parameter is multiplied by to give an ordinary weight."""

    def constants(self) -> State:
        """Tensors that evolution leaves alone. They are stored with the policy."""

    def restore_constants(self, constants: State) -> None: ...

    def forward(
        self, parameters: Array, inputs: Array, recurrent: Array, apply: Apply = affine
    ) -> tuple[list[Array], Array]:
        """Each layer's values, the outputs last, and the next recurrent state.

        There is one parameter vector for all rows of the batch, or one a row. A perturbation that is not
        in the parameters comes in through `apply`, which only an MLP calls.
        """


@dataclass(frozen=True)
class MLP:
    """Dense layers. Each is a (fan_in + 1, fan_out) matrix, bias last, divided by √(fan_in + 1).

    A recurrent MLP also feeds its first hidden layer's last output back into that layer.
    A Toeplitz layer stores one weight a diagonal, then its biases.
    """

    inputs: int
    hidden: tuple[int, ...]
    outputs: int
    activation: Literal["tanh", "relu"] = "tanh"
    recurrent: bool = False
    toeplitz: bool = False

    @cached_property
    def state_size(self) -> int:
        return self.hidden[0] if self.recurrent else 0

    @cached_property
    def widths(self) -> tuple[int, ...]:
        return *self.hidden, self.outputs

    @cached_property
    def shapes(self) -> list[tuple[int, int]]:
        """Each layer's fan-in and fan-out."""
        return list(pairwise((self.inputs + self.state_size, *self.hidden, self.outputs)))

    @cached_property
    def bounds(self) -> tuple[int, ...]:
        weights = (rows + columns - 1 if self.toeplitz else rows * columns for rows, columns in self.shapes)
        sizes = (count + columns for count, (_, columns) in zip(weights, self.shapes, strict=True))
        return tuple(accumulate(sizes, initial=0))

    @cached_property
    def row_starts(self) -> list[np.ndarray]:
        """For each layer, where each row of its matrix starts in the parameter vector."""
        starts = []
        for (rows, columns), (start, stop) in zip(self.shapes, pairwise(self.bounds), strict=True):
            weights = np.arange(rows)[::-1] if self.toeplitz else np.arange(rows) * columns
            starts.append(np.append(start + weights, stop - columns))
        return starts

    def initial(self, rng: np.random.Generator) -> np.ndarray:
        """Standard normal weights; zero biases and a zero last layer."""
        parameters = rng.standard_normal(self.bounds[-1], dtype=np.float32)
        for (_, columns), stop in zip(self.shapes, self.bounds[1:], strict=True):
            parameters[stop - columns : stop] = 0
        parameters[self.bounds[-2] :] = 0
        return parameters

    def units(self) -> np.ndarray:
        scales = [(rows + 1) ** -0.5 for rows, _ in self.shapes]
        return np.repeat(scales, np.diff(self.bounds)).astype(np.float32)

    def constants(self) -> State:
        return {}

    def restore_constants(self, constants: State) -> None:
        """An MLP has none."""

    def matrices(self, parameters: Array) -> list[Array]:
        """Each layer as (..., fan_in + 1, fan_out), for parameters of shape (..., size)."""
        if self.toeplitz:
            return [
                parameters[..., like(parameters, starts[:, None] + np.arange(columns))]
                for starts, (_, columns) in zip(self.row_starts, self.shapes, strict=True)
            ]
        return [
            parameters[..., start:stop].reshape(*parameters.shape[:-1], rows + 1, columns)
            for (rows, columns), (start, stop) in zip(self.shapes, pairwise(self.bounds), strict=True)
        ]

    def activations(self, parameters: Array, inputs: Array, recurrent: Array, apply: Apply = affine) -> list[Array]:
        """What enters each layer, then the outputs.

        `inputs` is (..., rows, features) and `parameters` (..., size): each vector serves its own rows.
        """
        xp = namespace(inputs)
        values = [xp.concat([inputs, recurrent], axis=-1) if self.recurrent else inputs]
        for layer, matrix in enumerate(self.matrices(parameters)):
            total = apply(layer, matrix, values[-1])
            total *= matrix.shape[-2] ** -0.5
            if layer < len(self.hidden):
                total = xp.tanh(total) if self.activation == "tanh" else total.clip(0, None)
            values.append(total)
        return values

    def forward(
        self, parameters: Array, inputs: Array, recurrent: Array, apply: Apply = affine
    ) -> tuple[list[Array], Array]:
        values: list[Any]
        if parameters.ndim == 1:
            values = self.activations(parameters, inputs, recurrent, apply)
        else:
            values = [x[:, 0] for x in self.activations(parameters, inputs[:, None], recurrent[:, None], apply)]
        return values[1:], values[1] if self.recurrent else recurrent
