"""Low-rank noise, after EGGROLL (arXiv 2511.16652): members share the parent's weights, and own only factors."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from gres_gym.arrays import Array, like, namespace
from gres_gym.errors import UsageError
from gres_gym.kernels.simd import WIDTH
from gres_gym.policy.network import MLP, affine
from gres_gym.population.perturbation import LaneWeights, Perturbation, noise_rows, normal_table

MEMBERS_AT_ONCE = 256
"""In a sum on the CPU: enough for a matrix product at full speed, and few enough to take little memory."""


class Factors(NamedTuple):
    """One layer's noise for some members. Each one's is `inward.T @ outward / √rank`, with `bias` as its last row."""

    inward: Array
    """Shape (members, rank, fan_in)."""
    outward: Array
    """Shape (members, rank, fan_out)."""
    bias: Array
    """Shape (members, fan_out)."""


def factor_starts(shapes: list[tuple[int, int]], rank: int) -> list[int]:
    """Where each layer's factors start among a member's numbers, and where the last one's end."""
    return list(accumulate((rank * (rows + columns) + columns for rows, columns in shapes), initial=0))


def pays(network: MLP, groups: int) -> bool:
    """Whether rank 1 should be faster than dense noise, and learn as well. docs/low-rank.md has the figures."""
    size, factors = network.bounds[-1], factor_starts(network.shapes, 1)[-1]
    return size >= max(50_000, 16 * factors) and groups * size >= 8_000_000


@dataclass(frozen=True)
class FactoredLaneWeights(LaneWeights):
    factors: list[Factors]
    """For each layer, each lane's, with sigma, the sign and 1 / √rank multiplied in."""

    def apply(self, layer: int, matrix: Array, inputs: Array) -> Array:
        # Written as products and sums, which a compiler fuses into their neighbours. It would not fuse a `bmm`.
        inward, outward, bias = self.factors[layer]
        along = (inputs[:, None] * inward).sum(-1)
        total = affine(layer, matrix, inputs)
        total += bias + (along[..., None] * outward).sum(1)
        return total


@dataclass(frozen=True)
class LowRank(Perturbation):
    """The noise on an MLP's weight matrix is a sum of `rank` outer products of normal vectors, over √rank.

    Each weight's noise then has variance 1, as dense noise has. Biases keep dense noise. The table must be a
    seed, and sigma the same throughout a layer.
    """

    shapes: list[tuple[int, int]]
    """Each layer's fan-in and fan-out."""
    rank: int

    def table_values(self, parent: Array) -> Array:
        assert not isinstance(self.table, np.ndarray)
        # A kernel's last vector load may run past a member's numbers.
        return normal_table(self.table, parent, factor_starts(self.shapes, self.rank)[-1] + WIDTH)

    def _factors(self, parent: Array, offsets: np.ndarray) -> Iterator[Factors]:
        table, rank, count = self.table_values(parent), self.rank, len(offsets)
        for (rows, columns), start in zip(self.shapes, factor_starts(self.shapes, rank), strict=False):
            yield Factors(
                noise_rows(table, offsets + start, rank * rows).reshape(count, rank, rows),
                noise_rows(table, offsets + (start + rank * rows), rank * columns).reshape(count, rank, columns),
                noise_rows(table, offsets + (start + rank * (rows + columns)), columns),
            )

    def noise(self, parent: Array) -> Array:
        parts = []
        for inward, outward, bias in self._factors(parent, self.offsets.ravel()):
            parts += [(inward.mT @ outward).reshape(len(bias), -1) * self.rank**-0.5, bias]
        return namespace(parent).concat(parts, axis=1) * like(parent, self.signs.reshape(-1, 1))

    def weighted_sum(self, parent: Array, weights: Array, groups: slice) -> Array:
        xp, offsets = namespace(parent), self.offsets[groups].ravel()
        block, total = MEMBERS_AT_ONCE if xp is np else len(offsets), xp.zeros_like(parent)
        for first in range(0, len(offsets), block):
            own, start = weights[first : first + block], 0
            for inward, outward, bias in self._factors(parent, offsets[first : first + block]):
                inward *= own[:, None, None] * self.rank**-0.5
                matrix = inward.reshape(-1, inward.shape[-1]).T @ outward.reshape(-1, outward.shape[-1])
                for part in (matrix.reshape(-1), own @ bias):
                    total[start : start + len(part)] += part
                    start += len(part)
        return total

    def build(self, parent: Array, centre: Array, sigma: Array) -> list[Array]:
        """Only each layer's sigma: factors are read from the table as their members come to act."""
        if centre is not parent:
            raise UsageError(
                f"noise_rank={self.rank}, but this method's groups differ in their parent; drop noise_rank"
            )
        if not np.ndim(sigma):
            return [sigma] * len(self.shapes)
        bounds = accumulate(((rows + 1) * columns for rows, columns in self.shapes), initial=0)
        layers = [sigma[start:stop] for start, stop in pairwise(bounds)]
        # To look at a tensor would mean waiting for its device.
        if isinstance(sigma, np.ndarray) and any(np.ptp(layer) for layer in layers):
            raise UsageError(f"noise_rank={self.rank}, but this method's sigma varies within a layer; drop noise_rank")
        return [layer[0] for layer in layers]

    def in_lanes(self, parent: Array, built: list[Array], acting: np.ndarray) -> LaneWeights:
        signs, layers = like(parent, self.signs.ravel()[acting, None]), []
        for sigma, factors in zip(built, self._factors(parent, self.offsets.ravel()[acting]), strict=True):
            factors.inward[...] *= (sigma * self.rank**-0.5 * signs)[..., None]
            factors.bias[...] *= sigma * signs
            layers.append(factors)
        return FactoredLaneWeights(parent, layers)
