"""The policy bank: a whole population in one batched forward pass (multi-model parallelism)."""

from typing import Protocol

import numpy as np

from gres_gym.arrays import Array
from gres_gym.kernels import mlp
from gres_gym.kernels.packing import NOTHING, Packing, aligned_zeros, scaling_table
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.normaliser import Scaling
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


class NumbaBank:
    """MLPs on the CPU."""

    def __init__(self, architecture: Architecture) -> None:
        self._actions = architecture.actions
        self._packing = Packing(architecture.network)
        self._scratch = self._packing.scratch()
        self._workspace = self._packing.workspace(0)
        self.pool = aligned_zeros(0)

    def load(self, population: Population, scaling: Scaling) -> None:
        packing, members = self._packing, kernel_members(population)
        own = packing.room_for(members[-1])
        if len(self.pool) < packing.member_size + own:
            self.pool = aligned_zeros(packing.member_size + own)
        self._places = np.empty((len(population), len(packing.layout)), np.int64)
        self._scaling = scaling_table(scaling)
        mlp.pack_all(packing.layout, members, self._scratch, self.pool, self._places)

    def act(
        self,
        observations: Array,
        acting: np.ndarray,
        recurrent: Array,
        bias: Array | None = None,
        activations: Array | None = None,
    ) -> Array:
        lanes, slots = len(acting), self._actions.slots
        if len(self._workspace[1]) != lanes:
            self._workspace = self._packing.workspace(lanes)
        actions = np.empty((lanes, len(slots)))
        mlp.act(
            self._packing.layout, self.pool, self._places, slots, self._scaling, *self._workspace,
            observations, acting, recurrent, NOTHING if bias is None else bias,
            NOTHING if activations is None else activations, actions,
        )  # fmt: skip
        return actions
