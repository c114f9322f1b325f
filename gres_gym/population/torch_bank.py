"""The policy bank in torch: MLPs on CUDA, and convolutional networks and users' modules anywhere."""

import logging
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from itertools import count
from typing import Any

import numpy as np
import torch

from gres_gym.arrays import Array, like
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.network import MLP, Network
from gres_gym.policy.normaliser import Scaling
from gres_gym.population.perturbation import Dense, LaneWeights
from gres_gym.population.population import Population

_FUSED = count()


def can_compile(device: str) -> bool:
    """On CUDA, torch.compile needs Triton, which Windows builds lack, and a card from Volta on."""
    is_cuda = torch.device(device).type == "cuda"
    return is_cuda and find_spec("triton") is not None and torch.cuda.get_device_capability(device) >= (7, 0)


def warn_of_slower_steps(attempt: str, error: Exception) -> None:
    cause = str(error).strip().partition("\n")[0]
    logging.getLogger("gres_gym").warning("%s failed (%s), so the GPU's steps are slower", attempt, cause)


def fuse(function: Callable[..., Any], device: str) -> Callable[..., Any]:
    """On CUDA a step is dozens of tiny kernels, whose launches cost more than their work."""
    if not can_compile(device):
        return function

    def entry(*arguments: Any) -> Any:
        return function(*arguments)

    # Dynamo allows a code object 8 variants, and recalls by its name which sizes have varied. Each use gets its own.
    entry.__code__ = entry.__code__.replace(co_name=f"fused_{next(_FUSED)}")
    chosen: Callable[..., Any] | None = None

    def run(*arguments: Any) -> Any:
        nonlocal chosen
        if chosen:
            return chosen(*arguments)
        try:
            chosen = torch.compile(entry)
            return chosen(*arguments)
        except Exception as error:  # Triton also needs a C compiler and Python's headers.
            chosen, result = function, function(*arguments)
            warn_of_slower_steps("torch.compile", error)
            return result

    return run


def is_plain_mlp(network: Network) -> bool:
    return isinstance(network, MLP) and not network.toeplitz


class TorchBank:
    def __init__(self, architecture: Architecture, device: str) -> None:
        self._architecture, self._device = architecture, device
        self._slots = torch.as_tensor(architecture.actions.slots, device=device)
        network = architecture.network
        self._decide = fuse(self.forward, device) if isinstance(network, MLP) else self.forward
        self._can_read_table = is_plain_mlp(network) and can_compile(device)

    def load(self, population: Population, scaling: Scaling) -> None:
        population = population.to(self._device)
        self._parent, self._perturbation = population.parent, population.perturbation
        self.scaling = Scaling(like(self._parent, scaling.mean), like(self._parent, scaling.scale), scaling.limit)
        self._acting = np.zeros(0, np.int64)
        noise, parent, sigma = self._perturbation, self._parent, population.sigma
        if self._can_read_table and isinstance(noise, Dense) and population.centres is None:
            self._in_lanes_of = partial(noise.in_table, parent, sigma, self._architecture.network.bounds)
        else:
            self.weights = noise.build(parent, population.centre, sigma)
            self._in_lanes_of = partial(noise.in_lanes, parent, self.weights)

    def weights_of(self, acting: np.ndarray) -> LaneWeights:
        if not np.array_equal(acting, self._acting):  # A turn has passed.
            self._acting, self._in_lanes = acting.copy(), self._in_lanes_of(np.maximum(acting, 0))
        return self._in_lanes

    def forward(
        self, weights: LaneWeights, scaling: Scaling, observations: Array, recurrent: Array, bias: Array | None
    ) -> Any:
        """The actions, the next recurrent state, and every layer's values."""
        inputs = scaling.apply(observations).nan_to_num(-scaling.limit)
        layers, recurrent = self._architecture.network.forward(weights.parameters, inputs, recurrent, weights.apply)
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
        inputs = (None if x is None else like(self._parent, x) for x in (observations, recurrent, bias))
        actions, following, layers = self._decide(self.weights_of(acting), self.scaling, *inputs)
        if recurrent.shape[1]:
            recurrent[...] = like(recurrent, following)
        if activations is not None:
            activations[...] = like(activations, torch.cat(layers, dim=1))
        return like(observations, actions)
