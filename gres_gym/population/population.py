"""A generation's members, held as a parent and a perturbation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gres_gym.arrays import Array, like, namespace, on_device, to_numpy
from gres_gym.kernels.mlp import NO_LAYER
from gres_gym.population.perturbation import NOISE_OFFSETS as NOISE_OFFSETS
from gres_gym.population.perturbation import OneLayer, Perturbation
from gres_gym.population.perturbation import noise_rows as noise_rows
from gres_gym.population.perturbation import normal_table as normal_table


@dataclass(frozen=True)
class Population:
    """Each member has the parameters `parent + sigma · noise`, with its noise from the perturbation."""

    parent: Array
    sigma: Array
    """One number, or one a parameter."""
    perturbation: Perturbation
    mirrored: bool = False
    """Groups 2k and 2k + 1 then have opposite noise."""
    centres: Array | None = None
    """Shape (groups, size): a parent for each group, in place of the common one."""

    @classmethod
    def copies(cls, parent: Array, count: int) -> "Population":
        """`count` groups of one unperturbed member, who all share the parent's storage."""
        zeros = np.zeros((count, 1), np.int64)
        table = np.zeros(len(parent), np.float32)
        return cls(parent, 0.0, OneLayer(table, zeros, zeros.astype(np.float32), zeros + NO_LAYER, ()))

    @property
    def offsets(self) -> np.ndarray:
        return self.perturbation.offsets

    @property
    def centre(self) -> Array:
        """What the noise is added to: the parent, or each group's own."""
        return self.parent if self.centres is None else self.centres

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
        centres = None if self.centres is None else self.centres[like(self.centres, groups)]
        return replace(self, perturbation=self.perturbation.subset(groups), mirrored=False, centres=centres)

    def to(self, device: str | None) -> "Population":
        """The same members with their arrays on a torch device, or in NumPy for None."""
        if device is None and isinstance(self.parent, np.ndarray):
            return self
        arrays = {name: getattr(self, name) for name in ("parent", "sigma", "centres")}
        return replace(self, **{name: on_device(x, device) for name, x in arrays.items() if hasattr(x, "dtype")})

    def noise(self) -> Array:
        """Every member's signed noise, shape (members, size)."""
        return self.perturbation.noise(self.parent)

    def pair_noise(self) -> Array:
        """The noise of each mirrored pair's positive member."""
        return self.perturbation.subset(np.arange(0, self.groups, 2)).noise(self.parent)

    def vectors(self) -> Array:
        """Every member's parameters, shape (members, size)."""
        return self.perturbation.vectors(self.parent, self.centre, self.sigma)

    def pairs(self, values: Array) -> tuple[Array, Array]:
        """One value a member, split into those of the positive members and those of their mirrors."""
        values = values.reshape(-1, 2, self.group_size)
        return values[:, 0].reshape(-1), values[:, 1].reshape(-1)

    def combine(self, weights: Array) -> Array:
        """Σ weight · signed noise over all members, without ever holding all their noise."""
        if self.mirrored:
            positive, negative = self.pairs(weights)
            return self.combine_pairs(positive - negative)
        return self._combine(weights * like(weights, self.perturbation.signs.ravel()), slice(None))

    def combine_pairs(self, weights: Array) -> Array:
        """Σ weight · noise over the mirrored pairs."""
        return self._combine(weights, slice(None, None, 2))

    def _combine(self, weights: Array, groups: slice) -> Array:
        xp = namespace(self.parent)
        return self.perturbation.weighted_sum(self.parent, xp.astype(weights, xp.float32), groups)
