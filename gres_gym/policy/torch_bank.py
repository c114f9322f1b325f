"""The policy bank in torch: MLPs on CUDA, and convolutional networks and users' modules anywhere."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from gres_gym.arrays import Array, like
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.network import MLP
from gres_gym.policy.observations import Scaling
from gres_gym.policy.population import Population


def fuse(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    """On CUDA a step is dozens of tiny kernels, whose launches cost more than their work."""
    return torch.compile(function) if torch.device(device).type == "cuda" else function


class TorchBank:
    def __init__(self, architecture: Architecture, device: str) -> None:
        self._architecture, self._device = architecture, device
        self._slots = torch.as_tensor(architecture.actions.slots, device=device)
        network = architecture.network
        self._decide = fuse(self._forward, device) if isinstance(network, MLP) else self._forward

    def load(self, population: Population, scaling: Scaling) -> None:
        population = population.to(self._device)
        self._parent, self._layers = population.parent, population.layers
        self._scaling = Scaling(like(self._parent, scaling.mean), like(self._parent, scaling.scale), scaling.limit)
        self._seats = np.zeros(0, np.int64)
        if population.layers is None:
            self.weights = [population.vectors()]
            return
        # One block a layer, with a row for each member that perturbs it.
        self.weights, self._bounds = [], population.bounds
        sigma = torch.as_tensor(population.sigma, device=self._device).expand(len(self._parent))
        for layer, (start, stop) in enumerate(pairwise(population.bounds)):
            own = population.layers == layer
            noise = population.slices(population.offsets[own], start, stop)
            signs = like(noise, population.signs[own])[:, None]
            self.weights.append(self._parent[start:stop] + sigma[start:stop] * signs * noise)

    def _seat(self, seats: np.ndarray) -> torch.Tensor:
        """The parameters that act in each lane. Gathered only when a turn passes."""
        if self._layers is None:
            in_order = np.array_equal(seats, np.arange(len(self.weights[0])))
            return self.weights[0] if in_order else self.weights[0][self._upload(seats)]
        if not self.weights:
            return self._parent
        seated, layers = self._parent.repeat(len(seats), 1), self._layers.ravel()
        for layer, (start, stop) in enumerate(pairwise(self._bounds)):
            lanes = np.flatnonzero(layers[seats] == layer)
            rows = np.cumsum(layers == layer)[seats[lanes]] - 1
            seated[self._upload(lanes), start:stop] = self.weights[layer][self._upload(rows)]
        return seated

    def _upload(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self._device, non_blocking=True)

    def _forward(self, parameters: Array, observations: Array, memory: Array, bias: Array | None) -> Any:
        inputs = self._scaling.apply(observations).nan_to_num(-self._scaling.limit)
        outputs, memory = self._architecture.network.forward(parameters, inputs, memory)
        outputs = outputs.nan_to_num(0.0) if bias is None else outputs.nan_to_num(0.0) + bias
        return self._architecture.actions.decide(outputs, self._slots), memory

    @torch.no_grad()
    def act(self, observations: Array, seats: np.ndarray, memory: Array, bias: Array | None = None) -> Array:
        if not np.array_equal(seats, self._seats):
            self._seats, self._seated = seats.copy(), self._seat(np.maximum(seats, 0))
        inputs = (None if x is None else like(self._parent, x) for x in (observations, memory, bias))
        actions, remembered = self._decide(self._seated, *inputs)
        memory[...] = like(memory, remembered)
        return like(observations, actions)
