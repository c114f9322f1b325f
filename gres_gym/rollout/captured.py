"""Whole episodes of a functional env on a GPU. The bank's, the env's and the books' step are one CUDA graph."""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import is_dataclass
from functools import partial
from typing import Any

import torch

from gres_gym.arrays import Array
from gres_gym.envs.tracing.dynamics import Dynamics
from gres_gym.policy.architecture import Architecture
from gres_gym.population.bank import Bank
from gres_gym.population.torch_bank import TorchBank, fuse, is_plain_mlp, warn_of_slower_steps
from gres_gym.rollout.batched_lanes import BatchedCollector, BatchedLanes, Outcome, booked
from gres_gym.rollout.tensor_env import TensorSimulator
from gres_gym.rollout.trajectory import Plan


def _tensors(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    parts = value if isinstance(value, tuple | list) else vars(value).values() if is_dataclass(value) else ()
    return [tensor for part in parts for tensor in _tensors(part)]


def _overwrite(old: Any, new: Any) -> None:
    for target, source in zip(_tensors(old), _tensors(new), strict=True):
        target.copy_(source)


def _form(value: Any) -> Any:
    """All that a graph takes as fixed: everything but the numbers in the tensors."""
    if isinstance(value, torch.Tensor):
        return value.shape, value.dtype
    parts = value if isinstance(value, tuple | list) else vars(value).values() if is_dataclass(value) else None
    return value if parts is None else (type(value), *map(_form, parts))


def _captured(work: Callable[[], None]) -> Callable[[], None]:
    work()  # Compiling and tuning cannot happen within a capture.
    graph = torch.cuda.CUDAGraph()
    try:
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            work()
    except RuntimeError as error:
        warn_of_slower_steps("capturing a CUDA graph", error)
        return torch.no_grad()(work)
    return graph.replay


class Graph:
    """`carried = step(carried, *fixed)` in tensors that stay in place, so that one launch replays all its kernels."""

    def __init__(self, step: Callable[..., Any], device: str) -> None:
        self._in_place = fuse(lambda carried, *fixed: _overwrite(carried, step(carried, *fixed)), device)
        self._form: Any = None

    @torch.no_grad()
    def load(self, carried: Any, *fixed: Any) -> Any:
        """Returns the tensors in which `replay` keeps what is carried."""
        if (form := _form((carried, fixed))) != self._form:
            self._form, self._arguments = form, (_own_copy(carried), *deepcopy(fixed))
            self.replay = _captured(partial(self._in_place, *self._arguments))
        if carried is not self._arguments[0]:
            _overwrite(self._arguments[0], carried)
        _overwrite(self._arguments[1:], fixed)
        return self._arguments[0]


def _own_copy(carried: Any) -> Any:
    """Unlike a deep copy, it parts tensors that share their storage."""
    if isinstance(carried, torch.Tensor):
        return carried.clone(memory_format=torch.contiguous_format)
    return getattr(carried, "_make", tuple)(map(_own_copy, carried))


class CapturedLanes(BatchedLanes):
    def __init__(self, simulator: TensorSimulator, architecture: Architecture, bank: TorchBank) -> None:
        super().__init__(simulator, architecture)
        self._bank, self._graph = bank, Graph(self._whole_step, str(simulator.device))

    def _whole_step(self, carried: Any, weights: Any, scaling: Any, at_turn: Array) -> Any:
        totals, recurrent, observations, episodes = carried
        actions, recurrent, _ = self._bank.forward(weights, scaling, observations, recurrent, None)
        episodes, _, following, outcome = self.simulator.advanced(*episodes, actions, episodes[1])
        return booked(totals, observations, at_turn, Outcome(*outcome), True), recurrent, following, episodes

    def step(self, actions: Array, step: int) -> bool:
        if actions is not None:
            return super().step(actions, step)
        if not step:
            self._carried = self._totals, self.recurrent, self.observations, self.simulator.episodes
        if step % self._turn_length == 0:
            weights = self._bank.weights_of(self.acting)
            self._carried = self._graph.load(self._carried, weights, self._bank.scaling, self._at_turn)
            self._totals, self.recurrent, *_ = self._carried
        self._graph.replay()
        self._next_turn(step + 1)
        return self._is_any_playing(step)


class CapturedCollector(BatchedCollector):
    def __init__(self, simulator: TensorSimulator, architecture: Architecture, device: str) -> None:
        super().__init__(simulator, architecture, device)
        assert isinstance(self._bank, TorchBank)
        self._lanes = CapturedLanes(simulator, architecture, self._bank)

    def _bank_for(self, plan: Plan) -> Bank | None:
        """Records and action noise need the host at every step."""
        return self._bank if plan.rounds or plan.action_noise else None


def tensor_collector(dynamics: Dynamics, horizon: int, architecture: Architecture, device: str) -> BatchedCollector:
    # A user's module may do anything, and a Toeplitz layer takes its indices from the host.
    can_capture = device != "cpu" and is_plain_mlp(architecture.network)
    collector = CapturedCollector if can_capture else BatchedCollector
    return collector(TensorSimulator(dynamics, horizon, device), architecture, device)
