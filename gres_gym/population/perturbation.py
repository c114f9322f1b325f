"""How members differ from their parent. Only a perturbation turns noise into weights, or applies it to a layer."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Self

import numpy as np

from gres_gym.arrays import Array, like, namespace, on_device
from gres_gym.kernels.mlp import EVERY_LAYER
from gres_gym.policy.network import affine

NOISE_OFFSETS = 2**20
_CACHED_NUMBERS = 2**17


@lru_cache(maxsize=2)
def _normal_table(seed: int, width: int, device: str | None) -> Array:
    rng = np.random.default_rng([seed, NOISE_OFFSETS, 0])
    return on_device(rng.standard_normal(NOISE_OFFSETS + width, dtype=np.float32), device)


def normal_table(seed: int, parent: Array, width: int | None = None) -> Array:
    """The standard normal numbers that a seed stands for, where `parent` lives.

    After every offset come `width` more, by default one a parameter.
    """
    return _normal_table(seed, width or len(parent), None if isinstance(parent, np.ndarray) else str(parent.device))


def noise_rows(table: Array, offsets: np.ndarray, width: int) -> Array:
    """A copy of the `width` numbers that start at each offset."""
    if isinstance(table, np.ndarray):
        shape, step = (len(table) - width + 1, width), table.itemsize
        return np.ndarray(shape, table.dtype, table, strides=(step, step))[offsets]
    return table.unfold(0, width, 1)[like(table, offsets)]


@dataclass(frozen=True)
class LaneWeights:
    """The members that act in a batch's lanes."""

    parameters: Array
    """One vector for all lanes, or one a lane."""

    def apply(self, layer: int, matrix: Array, inputs: Array) -> Array:
        """One layer's sums, each lane's by its own member. `matrix` is that layer of `parameters`."""
        return affine(layer, matrix, inputs)


@dataclass(frozen=True)
class TableLaneWeights(LaneWeights):
    """Compiled, it reads each lane's noise from the table, which fits a GPU's cache as built weights do not."""

    sigma: Array
    """One number, or one a parameter."""
    table: Array
    offsets: Array
    signs: Array
    bounds: tuple[int, ...]

    def apply(self, layer: int, matrix: Array, inputs: Array) -> Array:
        start, stop = self.bounds[layer : layer + 2]
        noise = noise_rows(self.table[start:], self.offsets, stop - start).reshape(-1, *matrix.shape)
        noise = noise * (self.sigma[start:stop].reshape(matrix.shape) if self.sigma.ndim else self.sigma)
        own = (inputs[..., None] * noise[:, :-1]).sum(1) + noise[:, -1]
        return affine(layer, matrix, inputs) + self.signs[:, None] * own


@dataclass(frozen=True)
class Perturbation(ABC):
    """Member m of group k gets its noise from the numbers in a table that start at `offsets[k, m]`.

    As in Salimans et al. (2017), every process rebuilds the table from a seed, so that only offsets travel.
    A method that draws its own directions passes them, flattened, as the table.

    Wherever a `centre` is asked for, it is the parent, or has shape (groups, size): a parent for each group.
    """

    table: int | np.ndarray
    offsets: np.ndarray
    signs: np.ndarray

    def subset(self, groups: np.ndarray) -> Self:
        return replace(self, offsets=self.offsets[groups], signs=self.signs[groups])

    def table_values(self, parent: Array) -> Array:
        return like(parent, self.table) if isinstance(self.table, np.ndarray) else normal_table(self.table, parent)

    def perturbed_layers(self) -> np.ndarray:
        """The one layer that each member perturbs, or EVERY_LAYER."""
        return np.full(self.offsets.shape, EVERY_LAYER)

    def vectors(self, parent: Array, centre: Array, sigma: Array) -> Array:
        """Every member's parameters, shape (members, size)."""
        steps = (sigma * self.noise(parent)).reshape(*self.offsets.shape, -1)
        return (centre[..., None, :] + steps).reshape(self.offsets.size, -1)

    @abstractmethod
    def noise(self, parent: Array) -> Array:
        """Every member's signed noise, shape (members, size)."""

    @abstractmethod
    def weighted_sum(self, parent: Array, weights: Array, groups: slice) -> Array:
        """Σ weight · unsigned noise over the members of these groups, without ever holding all their noise."""

    @abstractmethod
    def build(self, parent: Array, centre: Array, sigma: Array) -> list[Array]:
        """What a bank has to hold to run these members."""

    @abstractmethod
    def in_lanes(self, parent: Array, built: list[Array], acting: np.ndarray) -> LaneWeights:
        """From what `build` gave, the weights of member `acting[lane]` for each lane."""


@dataclass(frozen=True)
class Dense(Perturbation):
    """Every parameter has a number of its own."""

    def noise(self, parent: Array) -> Array:
        return _signed_rows(self.table_values(parent), self.offsets, self.signs, len(parent))

    def weighted_sum(self, parent: Array, weights: Array, groups: slice) -> Array:
        return _summed_rows(self.table_values(parent), self.offsets[groups].ravel(), weights, len(parent))

    def build(self, parent: Array, centre: Array, sigma: Array) -> list[Array]:
        return [self.vectors(parent, centre, sigma)]

    def in_lanes(self, parent: Array, built: list[Array], acting: np.ndarray) -> LaneWeights:
        in_order = np.array_equal(acting, np.arange(self.offsets.size))
        return LaneWeights(built[0] if in_order else built[0][like(parent, acting)])

    def in_table(self, parent: Array, sigma: Array, bounds: tuple[int, ...], acting: np.ndarray) -> LaneWeights:
        """As `in_lanes`, with nothing built. For an MLP whose layers start and end at `bounds`."""
        sigma = like(parent, sigma if np.ndim(sigma) else np.float32(sigma))
        offsets, signs = (like(parent, x.ravel()[acting]) for x in (self.offsets, self.signs))
        return TableLaneWeights(parent, sigma, self.table_values(parent), offsets, signs, bounds)


@dataclass(frozen=True)
class OneLayer(Perturbation):
    """Each member has dense noise in one layer, and shares the parent's other layers."""

    layers: np.ndarray
    """Each member's layer, or NO_LAYER."""
    bounds: tuple[int, ...]
    """Where the layers start and end."""

    def subset(self, groups: np.ndarray) -> Self:
        return replace(super().subset(groups), layers=self.layers[groups])

    def perturbed_layers(self) -> np.ndarray:
        return self.layers

    def noise(self, parent: Array) -> Array:
        noise = _signed_rows(self.table_values(parent), self.offsets, self.signs, len(parent))
        layer_of = np.searchsorted(self.bounds, np.arange(len(parent)), side="right") - 1
        return noise * like(noise, self.layers.reshape(-1, 1) == layer_of)

    def weighted_sum(self, parent: Array, weights: Array, groups: slice) -> Array:
        table, offsets, parts = self.table_values(parent), self.offsets[groups].ravel(), []
        for layer, (start, stop) in enumerate(pairwise(self.bounds)):
            own = np.flatnonzero(self.layers[groups] == layer)
            parts.append(_summed_rows(table, offsets[own] + start, weights[like(weights, own)], stop - start))
        return namespace(parent).concat(parts)

    def build(self, parent: Array, centre: Array, sigma: Array) -> list[Array]:
        """One block a layer, with a row for each member that perturbs it."""
        blocks = []
        for layer, (start, stop) in enumerate(pairwise(self.bounds)):
            own = self.layers == layer
            noise = _signed_rows(self.table_values(parent), self.offsets[own] + start, self.signs[own], stop - start)
            blocks.append(parent[start:stop] + (sigma[start:stop] if np.ndim(sigma) else sigma) * noise)
        return blocks

    def in_lanes(self, parent: Array, built: list[Array], acting: np.ndarray) -> LaneWeights:
        if not built:
            return LaneWeights(parent)
        weights, layers = namespace(parent).tile(parent, (len(acting), 1)), self.layers.ravel()
        for layer, (start, stop) in enumerate(pairwise(self.bounds)):
            lanes = np.flatnonzero(layers[acting] == layer)
            rows = np.cumsum(layers == layer)[acting[lanes]] - 1
            weights[like(parent, lanes), start:stop] = built[layer][like(parent, rows)]
        return LaneWeights(weights)


def _signed_rows(table: Array, offsets: np.ndarray, signs: np.ndarray, width: int) -> Array:
    rows = noise_rows(table, offsets.ravel(), width)
    rows *= like(table, signs.reshape(-1, 1))
    return rows


def _summed_rows(table: Array, offsets: np.ndarray, weights: Array, width: int) -> Array:
    # On the CPU, a block at a time stays in the cache.
    block = max(1, _CACHED_NUMBERS // width) if isinstance(weights, np.ndarray) else 2**31
    total = weights[:block] @ noise_rows(table, offsets[:block], width)
    for first in range(block, len(offsets), block):
        total += weights[first : first + block] @ noise_rows(table, offsets[first : first + block], width)
    return total
