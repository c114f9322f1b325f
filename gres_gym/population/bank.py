"""The policy bank: a whole population in one batched forward pass (multi-model parallelism)."""

from typing import Any, Protocol

import numpy as np

from gres_gym.arrays import Array
from gres_gym.kernels import low_rank, mlp
from gres_gym.kernels.packing import NOTHING, Packing, aligned_zeros, scaling_table
from gres_gym.kernels.simd import WIDTH
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.normaliser import Scaling
from gres_gym.population.low_rank import LowRank, factor_starts
from gres_gym.population.population import Population


class Bank(Protocol):
    def load(self, population: Population, scaling: Scaling) -> None:
        """Get ready to run any member of `population`."""

    def act(
        self,
        observations: Array,
        acting: np.ndarray,
        recurrent: Array,
        bias: Array | None = None,
        activations: Array | None = None,
    ) -> Array:
        """The action, as slot values, of member `acting[lane]` for each lane's raw, flat observation.

        Members are numbered `group · group_size + member`. A lane with −1 is idle, and its action
        meaningless. `recurrent` is updated in place, `bias` is added to the outputs, and `activations`
        is filled with every layer's values. The actions are the kind of array that the observations are.
        """


def make_bank(architecture: Architecture, device: str | None = None) -> Bank:
    """A bank on a torch device; for None, the fastest on the CPU."""
    if architecture.runs_on_numba(device):
        return NumbaBank(architecture)
    from gres_gym.population.torch_bank import TorchBank

    return TorchBank(architecture, device or "cpu")


def kernel_members(population: Population) -> tuple[np.ndarray, ...]:
    """A population as the plain arrays that the kernels take."""
    population = population.to(None)
    perturbation, centres = population.perturbation, np.ascontiguousarray(np.atleast_2d(population.centre), np.float32)
    sigma = np.empty(centres.shape[1], np.float32)
    sigma[:] = population.sigma
    table = perturbation.table_values(population.parent)
    return centres, sigma, table, perturbation.offsets, perturbation.signs, perturbation.perturbed_layers()


class _BuiltMembers:
    """Members with dense noise, each with its own copy of the layers that it perturbs."""

    def __init__(self, packing: Packing, slots: np.ndarray) -> None:
        self._packing, self._slots, self._scratch = packing, slots, packing.scratch()
        self.pool, self._workspace = aligned_zeros(0), packing.workspace(0)

    def load(self, population: Population) -> None:
        packing, members = self._packing, kernel_members(population)
        if len(self.pool) < (room := packing.member_size + packing.room_for(members[-1])):
            self.pool = aligned_zeros(room)
        self._places = np.empty((len(population), len(packing.layout)), np.int64)
        mlp.pack_all(packing.layout, members, self._scratch, self.pool, self._places)

    def act(self, scaling: np.ndarray, *by_lane: np.ndarray) -> None:
        if len(self._workspace[1]) != len(by_lane[0]):
            self._workspace = self._packing.workspace(len(by_lane[0]))
        mlp.act(self._packing.layout, self.pool, self._places, self._slots, scaling, *self._workspace, *by_lane)


class _FactoredMembers:
    """Members with low-rank noise, who share one copy of the weights."""

    def __init__(self, packing: Packing, slots: np.ndarray) -> None:
        self._packing, self._slots, self._outputs = packing, slots, packing.workspace(0)[1]
        self.pool, self._units = aligned_zeros(packing.member_size), np.zeros(len(packing.layout), np.float32)
        # A vector load may pass a row's end. Rows a power of two apart would evict each other from the cache.
        width = (max(packing.width, mlp.padded(packing.outputs)) + WIDTH) | WIDTH
        self._workspace = aligned_zeros(2, low_rank.CHUNK, width), np.zeros((2, low_rank.CHUNK), np.int64)

    def load(self, population: Population) -> None:
        packing, parent, noise = self._packing, population.parent, population.perturbation
        assert isinstance(noise, LowRank)
        mlp.pack_parent(packing.layout, np.ascontiguousarray(parent, np.float32), packing.scratch(), self.pool)
        low_rank.to_fixed_point(packing.layout, self.pool, self._units)
        sigmas = np.array(noise.build(parent, population.centre, population.sigma), np.float32)
        starts = np.array(factor_starts(noise.shapes, noise.rank), np.int64)
        self._noise = noise.table_values(parent), noise.offsets.ravel(), noise.signs.ravel(), starts, sigmas, noise.rank

    def act(self, scaling: np.ndarray, *by_lane: np.ndarray) -> None:
        if len(self._outputs) != len(by_lane[0]):
            self._outputs = np.zeros((len(by_lane[0]), self._packing.outputs), np.float32)
        policy = self._packing.layout, self.pool, self._units, self._noise, self._slots, scaling
        low_rank.act(*policy, *self._workspace, self._outputs, *by_lane)


class NumbaBank:
    """MLPs on the CPU."""

    def __init__(self, architecture: Architecture) -> None:
        self._packing, self._slots = Packing(architecture.network), architecture.actions.slots
        self.members: Any = None

    def load(self, population: Population, scaling: Scaling) -> None:
        kind = _FactoredMembers if isinstance(population.perturbation, LowRank) else _BuiltMembers
        if not isinstance(self.members, kind):
            self.members = kind(self._packing, self._slots)
        self.members.load(population.to(None))
        self._scaling, self._act = scaling_table(scaling), self.members.act

    def act(
        self,
        observations: Array,
        acting: np.ndarray,
        recurrent: Array,
        bias: Array | None = None,
        activations: Array | None = None,
    ) -> Array:
        actions = np.empty((len(acting), len(self._slots)))
        bias, activations = NOTHING if bias is None else bias, NOTHING if activations is None else activations
        self._act(self._scaling, observations, acting, recurrent, bias, activations, actions)
        return actions
