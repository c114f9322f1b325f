"""How an MLP's weights, and the space to run it in, are laid out for the kernels."""

from typing import Any

import numpy as np

from gres_gym.arrays import to_numpy
from gres_gym.kernels import mlp
from gres_gym.kernels.mlp import padded
from gres_gym.kernels.simd import WIDTH

NOTHING = np.zeros((0, 0), np.float32)
"""Stands for an optional table: no bias to add, or no activations to record."""


def aligned_zeros(*shape: int) -> np.ndarray:
    """float32 zeros that start on a cache line, so that no vector load straddles two."""
    count = int(np.prod(shape))
    spare = np.zeros(count + WIDTH, np.float32)
    first = -spare.ctypes.data // spare.itemsize % WIDTH
    return spare[first : first + count].reshape(shape)


def scaling_table(scaling: Any) -> np.ndarray:
    table = np.empty((3, len(scaling.mean)), np.float32)
    table[0], table[1], table[2] = to_numpy(scaling.mean), to_numpy(scaling.scale), scaling.limit
    return table


class Packing:
    def __init__(self, network: Any) -> None:
        table = []
        for layer, ((rows, columns), starts) in enumerate(zip(network.shapes, network.row_starts, strict=True)):
            is_hidden = layer < len(network.hidden)
            size = (rows + 1) * padded(columns) if is_hidden else columns * padded(rows) + padded(columns)
            span, relu = network.bounds[layer : layer + 2], network.activation == "relu"
            table.append((rows, columns, *span, starts[0], starts[1] - starts[0], size, relu))
        self.layout = np.array(table, dtype=np.int64)
        self.layer_sizes = self.layout[:, mlp.PACKED_SIZE]
        self.member_size = int(self.layer_sizes.sum())
        self._room = np.append(self.layer_sizes, [0, 0])  # NO_LAYER and EVERY_LAYER index from the end.
        self._room[mlp.EVERY_LAYER] = self.member_size
        self.width = padded(max(rows for rows, _ in network.shapes))
        self._parameters, self.outputs = network.bounds[-1], network.outputs

    def room_for(self, layers: np.ndarray) -> int:
        """The numbers that members store, given the layer that each perturbs."""
        return int(self._room[layers].sum())

    def scratch(self) -> np.ndarray:
        """Room for one member's parameters, and for a vector load that starts at the last of them."""
        return np.zeros(self._parameters + WIDTH, np.float32)

    def workspace(self, lanes: int) -> tuple[np.ndarray, np.ndarray]:
        """Room for two layers' values and for the outputs. One thread may use it at a time."""
        return aligned_zeros(2, lanes, self.width), np.zeros((lanes, self.outputs), np.float32)

    def packed(self, parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The pool and the places for one member, who has these parameters."""
        pool = aligned_zeros(self.member_size)
        mlp.pack_parent(self.layout, np.ascontiguousarray(parameters, np.float32), self.scratch(), pool)
        return pool, (np.cumsum(self.layer_sizes) - self.layer_sizes)[None]
