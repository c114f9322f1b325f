"""A generation's members, held as a parent and references to noise."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from gres_gym.arrays import Array, like, namespace, on_device, to_numpy
from gres_gym.kernels.mlp import NO_LAYER

NOISE_OFFSETS = 2**20
_CACHED_NUMBERS = 2**17


@lru_cache(maxsize=2)
def _normal_table(seed: int, size: int, device: str | None) -> Array:
    rng = np.random.default_rng([seed, NOISE_OFFSETS, 0])
    return on_device(rng.standard_normal(NOISE_OFFSETS + size, dtype=np.float32), device)


def normal_table(seed: int, parent: Array) -> Array:
    """The standard normal numbers that a seed stands for, where `parent` lives."""
    return _normal_table(seed, len(parent), None if isinstance(parent, np.ndarray) else str(parent.device))


def noise_rows(table: Array, offsets: np.ndarray, width: int) -> Array:
    """A copy of the `width` numbers that start at each offset."""
    if isinstance(table, np.ndarray):
        shape, step = (len(table) - width + 1, width), table.itemsize
        return np.ndarray(shape, table.dtype, table, strides=(step, step))[offsets]
    return table.unfold(0, width, 1)[like(table, offsets)]


@dataclass(frozen=True)
class Population:
    """Member m of group k has the parameters `parent + sigma · signs[k, m] · noise`.

    Its noise is the slice of a table that starts at `offsets[k, m]`. As in Salimans et al. (2017),
    every process rebuilds the table from a seed, so that only offsets travel. A method that draws
    its own directions passes them, flattened, as the table.
    """

    parent: Array
    sigma: Array
    """One number, or one a parameter."""
    table: int | np.ndarray
    offsets: np.ndarray
    signs: np.ndarray
    mirrored: bool = False
    """Groups 2k and 2k + 1 then have opposite noise."""
    layers: np.ndarray | None = None
    """The one layer that each member perturbs. None: all members perturb all."""
    bounds: tuple[int, ...] = ()
    """Where the layers start and end, if `layers` is given."""
    centres: Array | None = None
    """Shape (groups, size): a parent for each group, in place of the common one."""

    @classmethod
    def copies(cls, parent: Array, count: int) -> "Population":
        """`count` groups of one unperturbed member, who all share the parent's storage."""
        zeros = np.zeros((count, 1), np.int64)
        table = np.zeros(len(parent), np.float32)
        return cls(parent, 0.0, table, zeros, zeros.astype(np.float32), layers=zeros + NO_LAYER)

    @property
    def groups(self) -> int:
        return self.offsets.shape[0]

    @property
    def group_size(self) -> int:
        return self.offsets.shape[1]

    def __len__(self) -> int:
        return self.offsets.size

    def __iter__(self) -> Iterator[Array]:
        return iter(self.vectors())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(to_numpy(self.vectors()), dtype=dtype)

    def subset(self, groups: np.ndarray) -> "Population":
        return replace(
            self,
            offsets=self.offsets[groups],
            signs=self.signs[groups],
            mirrored=False,
            layers=None if self.layers is None else self.layers[groups],
            centres=None if self.centres is None else self.centres[like(self.centres, groups)],
        )

    def to(self, device: str | None) -> "Population":
        """The same members with their arrays on a torch device, or in NumPy for None."""
        if device is None and isinstance(self.parent, np.ndarray):
            return self
        arrays = {name: getattr(self, name) for name in ("parent", "sigma", "centres")}
        return replace(self, **{name: on_device(x, device) for name, x in arrays.items() if hasattr(x, "dtype")})

    def table_values(self) -> Array:
        if isinstance(self.table, np.ndarray):
            return like(self.parent, self.table)
        return normal_table(self.table, self.parent)

    def slices(self, offsets: np.ndarray, start: int, stop: int) -> Array:
        """Parameters `start` to `stop` of the unsigned noise at each offset."""
        return noise_rows(self.table_values(), offsets + start, stop - start)

    def noise(self) -> Array:
        """Every member's signed noise, shape (members, size)."""
        size = len(self.parent)
        noise = self.slices(self.offsets.ravel(), 0, size)
        noise *= like(self.parent, self.signs.reshape(-1, 1))
        if self.layers is None:
            return noise
        layer_of = np.searchsorted(self.bounds, np.arange(size), side="right") - 1
        return noise * like(noise, self.layers.reshape(-1, 1) == layer_of)

    def vectors(self) -> Array:
        """Every member's parameters, shape (members, size)."""
        centres = self.parent if self.centres is None else self.centres[:, None]
        steps = (self.sigma * self.noise()).reshape(self.groups, self.group_size, -1)
        return (centres + steps).reshape(len(self), -1)

    def pairs(self, values: Array) -> tuple[Array, Array]:
        """One value a member, split into those of the positive members and those of their mirrors."""
        values = values.reshape(-1, 2, self.group_size)
        return values[:, 0].reshape(-1), values[:, 1].reshape(-1)

    def combine(self, weights: Array) -> Array:
        """Σ weight · signed noise over all members, without ever holding all their noise."""
        if self.mirrored:
            positive, negative = self.pairs(weights)
            return self.combine_pairs(positive - negative)
        return self._combine(weights * like(weights, self.signs.ravel()), slice(None))

    def combine_pairs(self, weights: Array) -> Array:
        """Σ weight · noise over the mirrored pairs."""
        return self._combine(weights, slice(None, None, 2))

    def _combine(self, weights: Array, groups: slice) -> Array:
        xp = namespace(self.parent)
        weights, offsets = xp.astype(weights, xp.float32), self.offsets[groups].ravel()
        if self.layers is None:
            return self._weighted_sum(weights, offsets, 0, len(self.parent))
        parts = []
        for layer, (start, stop) in enumerate(zip(self.bounds, self.bounds[1:], strict=False)):
            own = np.flatnonzero(self.layers[groups] == layer)
            parts.append(self._weighted_sum(weights[like(weights, own)], offsets[own], start, stop))
        return xp.concat(parts)

    def _weighted_sum(self, weights: Array, offsets: np.ndarray, start: int, stop: int) -> Array:
        # On the CPU, a block at a time stays in the cache.
        block = max(1, _CACHED_NUMBERS // (stop - start)) if isinstance(weights, np.ndarray) else 2**31
        total = weights[:block] @ self.slices(offsets[:block], start, stop)
        for first in range(block, len(offsets), block):
            total += weights[first : first + block] @ self.slices(offsets[first : first + block], start, stop)
        return total
