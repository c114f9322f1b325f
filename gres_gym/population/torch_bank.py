"""The policy bank in torch: MLPs on CUDA, and convolutional networks and users' modules anywhere."""

from collections.abc import Callable
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from gres_gym.arrays import Array, like
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.network import MLP
from gres_gym.policy.normaliser import Scaling
from gres_gym.population.population import Population


def can_compile(device: str) -> bool:
    """On CUDA, torch.compile needs Triton, which Windows builds lack, and a card from Volta on."""
    is_cuda = torch.device(device).type == "cuda"
    return is_cuda and find_spec("triton") is not None and torch.cuda.get_device_capability(device) >= (7, 0)


def fuse(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    """On CUDA a step is dozens of tiny kernels, whose launches cost more than their work."""
    return torch.compile(function) if can_compile(device) else function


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
        self._acting = np.zeros(0, np.int64)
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

    def _gather(self, acting: np.ndarray) -> torch.Tensor:
        """The parameters that act in each lane. Gathered only when a turn passes."""
        if self._layers is None:
            in_order = np.array_equal(acting, np.arange(len(self.weights[0])))
            return self.weights[0] if in_order else self.weights[0][self._upload(acting)]
        if not self.weights:
            return self._parent
        weights, layers = self._parent.repeat(len(acting), 1), self._layers.ravel()
        for layer, (start, stop) in enumerate(pairwise(self._bounds)):
            lanes = np.flatnonzero(layers[acting] == layer)
            rows = np.cumsum(layers == layer)[acting[lanes]] - 1
            weights[self._upload(lanes), start:stop] = self.weights[layer][self._upload(rows)]
        return weights

    def _upload(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(values).to(self._device, non_blocking=True)

    def _forward(self, parameters: Array, observations: Array, recurrent: Array, bias: Array | None) -> Any:
        inputs = self._scaling.apply(observations).nan_to_num(-self._scaling.limit)
        layers, recurrent = self._architecture.network.forward(parameters, inputs, recurrent)
        outputs = layers[-1].nan_to_num(0.0) if bias is None else layers[-1].nan_to_num(0.0) + bias
        return self._architecture.actions.decide(outputs, self._slots), recurrent, layers

    @torch.no_grad()
    def act(
        self,
        observations: Array,
        acting: np.ndarray,
        recurrent: Array,
        bias: Array | None = None,
        activations: Array | None = None,
    ) -> Array:
        if not np.array_equal(acting, self._acting):
            self._acting, self._weights_at = acting.copy(), self._gather(np.maximum(acting, 0))
        inputs = (None if x is None else like(self._parent, x) for x in (observations, recurrent, bias))
        actions, following, layers = self._decide(self._weights_at, *inputs)
        if recurrent.shape[1]:
            recurrent[...] = like(recurrent, following)
        if activations is not None:
            activations[...] = like(activations, torch.cat(layers, dim=1))
        return like(observations, actions)
