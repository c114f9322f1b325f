"""The policy bank: a whole population in one batched forward pass (multi-model parallelism)."""

from typing import Any, Protocol

import numpy as np

from gres_gym.arrays import Array
from gres_gym.policy import kernels
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.kernels import padded
from gres_gym.policy.observations import Scaling
from gres_gym.policy.population import EVERY_LAYER, Population
from gres_gym.policy.simd import WIDTH


class Bank(Protocol):
    def load(self, population: Population, scaling: Scaling) -> None:
        """Build the weights of all members of `population`."""

    def act(self, observations: Array, seats: np.ndarray, memory: Array, bias: Array | None = None) -> Array:
        """The action, as slot values, of member `seats[lane]` for each lane's raw, flat observation.

        Members are numbered `group · group_size + member`. A lane with a negative seat is idle and
        its action meaningless. `memory` is updated in place, and `bias` is added to the outputs.
        """


def make_bank(architecture: Architecture, device: str | None = None) -> Bank:
    """A bank on a torch device; for None, the fastest on the CPU."""
    if architecture.runs_on_numba(device):
        return NumbaBank(architecture)
    from gres_gym.policy.torch_bank import TorchBank

    return TorchBank(architecture, device or "cpu")


def aligned_zeros(*shape: int) -> np.ndarray:
    """float32 zeros that start on a cache line, so that no vector load straddles two."""
    count = int(np.prod(shape))
    spare = np.zeros(count + WIDTH, np.float32)
    first = -spare.ctypes.data // spare.itemsize % WIDTH
    return spare[first : first + count].reshape(shape)


class Packing:
    """How the kernels lay out one MLP."""

    def __init__(self, network: Any) -> None:
        table = []
        for layer, ((rows, columns), starts) in enumerate(zip(network.shapes, network.row_starts, strict=True)):
            is_hidden = layer < len(network.hidden)
            size = (rows + 1) * padded(columns) if is_hidden else columns * padded(rows) + padded(columns)
            span, relu = network.bounds[layer : layer + 2], network.activation == "relu"
            table.append((rows, columns, *span, starts[0], starts[1] - starts[0], size, relu))
        self.layout = np.array(table, dtype=np.int64)
        self.layer_sizes = self.layout[:, kernels.PACKED_SIZE]
        self.member_size = int(self.layer_sizes.sum())
        self.width = padded(max(rows for rows, _ in network.shapes))
        self._parameters = network.bounds[-1]

    def scratch(self) -> np.ndarray:
        """Room for one member's parameters, and for a vector load that starts at the last of them."""
        return np.zeros(self._parameters + WIDTH, np.float32)


def kernel_members(population: Population) -> tuple[np.ndarray, ...]:
    """A population as the plain arrays that the kernels take."""
    population = population.to(None)
    centres = population.parent[None] if population.centres is None else population.centres
    sigma = np.empty(centres.shape[1], np.float32)
    sigma[:] = population.sigma
    layers = np.full(population.offsets.shape, EVERY_LAYER) if population.layers is None else population.layers
    centres = np.ascontiguousarray(centres, np.float32)
    return centres, sigma, population.table_values(), population.offsets, population.signs, layers


def kernel_scaling(scaling: Scaling) -> np.ndarray:
    table = np.empty((3, len(scaling.mean)), np.float32)
    table[0], table[1], table[2] = scaling
    return table


class NumbaBank:
    """MLPs on the CPU."""

    def __init__(self, architecture: Architecture) -> None:
        self._actions = architecture.actions
        self._packing = Packing(architecture.network)
        self._scratch = self._packing.scratch()
        self._no_bias = np.zeros((0, 0), np.float32)
        self._work = aligned_zeros(2, 0, self._packing.width)
        self._outputs = np.zeros((0, self._actions.outputs), np.float32)
        self.pool = aligned_zeros(0)

    def load(self, population: Population, scaling: Scaling) -> None:
        packing, layers = self._packing, population.layers
        own = (
            len(population) * packing.member_size if layers is None else packing.layer_sizes[layers[layers >= 0]].sum()
        )
        if len(self.pool) < packing.member_size + own:
            self.pool = aligned_zeros(packing.member_size + own)
        self._places = np.empty((len(population), len(packing.layout)), np.int64)
        self._scaling = kernel_scaling(scaling)
        kernels.pack_all(packing.layout, kernel_members(population), self._scratch, self.pool, self._places)

    def act(self, observations: Array, seats: np.ndarray, memory: Array, bias: Array | None = None) -> Array:
        lanes, slots = len(seats), self._actions.slots
        if len(self._outputs) != lanes:
            self._work = aligned_zeros(2, lanes, self._packing.width)
            self._outputs = np.zeros((lanes, self._actions.outputs), np.float32)
        actions = np.empty((lanes, len(slots)))
        kernels.act(
            self._packing.layout, self.pool, self._places, slots, self._scaling, self._work, self._outputs,
            observations, seats, memory, self._no_bias if bias is None else bias, actions,
        )  # fmt: skip
        return actions
