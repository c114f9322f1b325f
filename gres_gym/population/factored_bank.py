"""Members with low-rank noise on the CPU. They share one copy of the weights."""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np

from gres_gym.kernels import low_rank, mlp
from gres_gym.kernels.packing import Packing, aligned_zeros
from gres_gym.kernels.simd import WIDTH
from gres_gym.population.low_rank import LowRank, factor_starts
from gres_gym.population.population import Population

_WORK_FOR_A_THREAD = 8_000_000  # Multiplications that repay waking one.


class FactoredMembers:
    def __init__(self, packing: Packing, slots: np.ndarray, threads: int) -> None:
        self._packing, self._slots, self._helpers = packing, slots, ThreadPoolExecutor(max(threads - 1, 1))
        self.pool, self._outputs = aligned_zeros(packing.member_size), packing.workspace(0)[1]
        self._units = np.zeros(len(packing.layout), np.float32)
        # A vector load may pass a row's end. Rows a power of two apart would evict each other from the cache.
        width = (max(packing.width, mlp.padded(packing.outputs)) + WIDTH) | WIDTH
        self._workspaces = [
            (aligned_zeros(2, low_rank.CHUNK, width), np.zeros((2, low_rank.CHUNK), np.int64)) for _ in range(threads)
        ]

    def load(self, population: Population) -> None:
        packing, parent, noise = self._packing, population.parent, population.perturbation
        assert isinstance(noise, LowRank)
        mlp.pack_parent(packing.layout, np.ascontiguousarray(parent, np.float32), packing.scratch(), self.pool)
        low_rank.to_fixed_point(packing.layout, self.pool, self._units)
        sigmas = np.array(noise.build(parent, population.centre, population.sigma), np.float32)
        starts = np.array(factor_starts(noise.shapes, noise.rank), np.int64)
        self._noise = noise.table_values(parent), noise.offsets.ravel(), noise.signs.ravel(), starts, sigmas, noise.rank

    def act(self, scaling: np.ndarray, *by_lane: np.ndarray) -> None:
        """`by_lane` is the observations, acting members, recurrent state, bias, activations and actions."""
        packing, acting = self._packing, by_lane[1]
        if len(self._outputs) != len(acting):
            self._outputs = np.zeros((len(acting), packing.outputs), np.float32)
        shared = packing.layout, self.pool, self._units, self._noise, self._slots, scaling
        by_lane, threads = (*by_lane[:-1], self._outputs, by_lane[-1]), len(self._workspaces)
        if threads > 1:
            threads = min(threads, int((acting >= 0).sum()) * packing.member_size // _WORK_FOR_A_THREAD)
        if threads < 2:
            low_rank.act(*shared, *by_lane, *self._workspaces[0])
            return
        edges = [len(acting) * thread // threads for thread in range(threads + 1)]
        shares = [
            (*shared, *(x[start:stop] for x in by_lane), *workspace)
            for (start, stop), workspace in zip(pairwise(edges), self._workspaces, strict=False)
        ]
        others = [self._helpers.submit(low_rank.act, *share) for share in shares[1:]]
        low_rank.act(*shares[0])
        for other in others:
            other.result()
