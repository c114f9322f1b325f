"""torch modules as networks: the built-in convolutional policy, and the user's own."""

import copy
import math
from collections.abc import Callable
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from gymnasium import Space, spaces
from torch import nn

from gres_gym.arrays import Array, to_numpy
from gres_gym.errors import UsageError
from gres_gym.policy.network import Apply, affine
from gres_gym.state import State


def input_shape(space: Space) -> tuple[int, ...]:
    """A module sees a Box in its own shape, and any other space flattened."""
    return space.shape if isinstance(space, spaces.Box) and space.shape else (spaces.flatdim(space),)


class ImageFeatures(nn.Module):
    """Strided convolutions, repeated until the picture is a few cells across."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape = shape if len(shape) == 3 else (1, *shape)
        self.channels_last = self.shape[2] < self.shape[0] or (self.shape[2] <= 4 < self.shape[0])
        channels, *sides = np.roll(self.shape, 1).tolist() if self.channels_last else self.shape
        layers: list[nn.Module] = []
        while not layers or max(sides) > 6:
            stride, width = 4 if min(sides) >= 64 else 2, min(8 * 2 ** (len(layers) // 2), 32)
            layers += [nn.Conv2d(channels, width, stride + 1, stride, padding=stride // 2), nn.Tanh()]
            channels, sides = width, [math.ceil(side / stride) for side in sides]
        self.layers = nn.Sequential(*layers, nn.Flatten())
        self.features_dim = channels * math.prod(sides)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        images = images.reshape(-1, *self.shape)
        return self.layers(images.permute(0, 3, 1, 2) if self.channels_last else images)


def convolutional(space: Space, outputs: int, hidden: tuple[int, ...], activation: str) -> nn.Module:
    """Initialised as an MLP is: unit-scale normal weights, and a zero last layer."""
    features = ImageFeatures(input_shape(space))
    layers: list[nn.Module] = [features]
    for fan_in, fan_out in zip((features.features_dim, *hidden), (*hidden, outputs), strict=True):
        layers += [nn.Linear(fan_in, fan_out), nn.Tanh() if activation == "tanh" else nn.ReLU()]
    module = nn.Sequential(*layers[:-1])
    for parameter in module.parameters():
        is_weight = parameter.ndim > 1 and parameter is not layers[-2].weight
        nn.init.normal_(parameter, std=(parameter[0].numel() + 1) ** -0.5 if is_weight else 0.0)
    return module


class ModuleNetwork:
    """Runs one module with many parameter vectors. Frozen parameters and buffers stay as they are."""

    state_size = 0

    def __init__(self, build: nn.Module | Callable[..., nn.Module], space: Space, outputs: int, seed: int) -> None:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            module = copy.deepcopy(build) if isinstance(build, nn.Module) else build(space, outputs)
        self._module = module.cpu().float().eval()
        self._input_shape = input_shape(space)
        self.widths: tuple[int, ...] = (outputs,)
        self._evolved = {name: p.shape for name, p in module.named_parameters() if p.requires_grad}
        self._check(outputs)
        layers = [list(names) for _, names in groupby(self._evolved, key=lambda name: name.rpartition(".")[0])]
        sizes = [sum(self._evolved[name].numel() for name in names) for names in layers]
        self.bounds = tuple(accumulate(sizes, initial=0))
        fan_ins = [max(self._evolved[name][1:].numel() for name in names) for names in layers]
        # Layers without a matrix, such as LayerNorm, have no fan-in to go by.
        scales = [(fan_in + 1) ** -0.5 if fan_in > 1 else 0.2 for fan_in in fan_ins]
        self._units = torch.from_numpy(np.repeat(scales, sizes).astype(np.float32))

    def _check(self, outputs: int) -> None:
        name = type(self._module).__name__
        if not self._evolved:
            raise UsageError(f"the policy module {name} has no trainable parameters")
        remedy = f"it must map a batch of shape (n, {str(self._input_shape)[1:-1].rstrip(',')}) to (n, {outputs})"
        try:
            shape = tuple(self._module(torch.zeros(2, *self._input_shape)).shape)
        except (RuntimeError, AttributeError) as error:
            raise UsageError(f"the policy module {name} failed ({error}); {remedy}") from error
        if shape != (2, outputs):
            raise UsageError(f"the policy module {name} gave shape {shape} for 2 observations; {remedy}")

    def initial(self, rng: np.random.Generator) -> np.ndarray:
        weights = torch.cat([self._module.get_parameter(name).reshape(-1) for name in self._evolved])
        return to_numpy(weights) / self.units()

    def units(self) -> np.ndarray:
        return to_numpy(self._units)

    def constants(self) -> State:
        tensors = {**dict(self._module.named_parameters()), **dict(self._module.named_buffers())}
        return {name: to_numpy(tensor) for name, tensor in tensors.items() if name not in self._evolved}

    def restore_constants(self, constants: State) -> None:
        for name, tensor in (*self._module.named_parameters(), *self._module.named_buffers()):
            if name not in self._evolved:
                tensor.data.copy_(torch.from_numpy(constants[name]))

    def _call(self, parameters: torch.Tensor, inputs: torch.Tensor) -> Any:
        pieces = (parameters * self._units).split([shape.numel() for shape in self._evolved.values()])
        named = {name: x.reshape(shape) for (name, shape), x in zip(self._evolved.items(), pieces, strict=True)}
        return torch.func.functional_call(self._module, named, (inputs.reshape(-1, *self._input_shape),))

    def forward(
        self, parameters: Array, inputs: Array, recurrent: Array, apply: Apply = affine
    ) -> tuple[list[Array], Array]:
        if self._units.device != inputs.device:
            self._module, self._units = self._module.to(inputs.device), self._units.to(inputs.device)
        if parameters.ndim == 1:
            return [self._call(parameters, inputs)], recurrent
        return [torch.vmap(self._call)(parameters, inputs)[:, 0]], recurrent
