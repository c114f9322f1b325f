"""The policy bank beside one torch model at a time: speed, and the memory of layered members."""

import time
import tracemalloc
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from gres_gym.algorithms.base import Problem
from gres_gym.algorithms.gres import Gres
from gres_gym.algorithms.settings import validate
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.normaliser import Scaling
from gres_gym.population.bank import make_bank
from gres_gym.population.population import Population


def population_of(architecture: Architecture, **settings: Any) -> Population:
    parent = architecture.network.initial(np.random.default_rng(0))
    return Gres(parent, validate(Gres.Settings, settings), 0, Problem(architecture, 1)).ask()


def _model(inputs: int, outputs: int) -> torch.nn.Module:
    layers = [torch.nn.Linear(inputs, 32), torch.nn.Tanh(), torch.nn.Linear(32, 32), torch.nn.Tanh()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(32, outputs))


def _seconds(work: Callable[[], Any], repeats: int) -> float:
    work()
    began = time.perf_counter()
    for _ in range(repeats):
        work()
    return (time.perf_counter() - began) / repeats


@torch.inference_mode()
def forward_seconds(population: int = 256) -> tuple[float, float]:
    """For one action from each of the 32×32 members: the bank, and a loop over torch models."""
    torch.set_num_threads(1)
    architecture = Architecture(spaces.Box(-1, 1, (8,)), spaces.Box(-1, 1, (2,)))
    bank, observations = make_bank(architecture), np.random.default_rng(0).standard_normal((population, 8), np.float32)
    bank.load(population_of(architecture, population=population, group_size=1), Scaling.identity(8))
    acting, recurrent = np.arange(population), np.zeros((population, 0), np.float32)
    models = list(zip([_model(8, 2) for _ in acting], torch.from_numpy(observations), strict=True))
    return _seconds(lambda: bank.act(observations, acting, recurrent), 2000), _seconds(
        lambda: [f(x) for f, x in models], 50
    )


@torch.inference_mode()
def one_model_at_a_time(env_id: str, members: int = 64) -> float:
    """Steps/s of plain ES rollouts: one torch model, loaded with each member's weights in turn."""
    torch.set_num_threads(1)
    env = gym.make(env_id)
    discrete = isinstance(env.action_space, spaces.Discrete)
    model = _model(env.observation_space.shape[0], env.action_space.n if discrete else env.action_space.shape[0])
    parent = torch.nn.utils.parameters_to_vector(model.parameters())
    steps, began = 0, time.perf_counter()
    for member in range(members):
        torch.nn.utils.vector_to_parameters(parent + 0.09 * torch.randn_like(parent), model.parameters())
        observation, done = env.reset(seed=member)[0], False
        while not done:
            outputs = model(torch.from_numpy(observation)).numpy()
            observation, _, terminated, truncated, _ = env.step(
                int(outputs.argmax()) if discrete else outputs.clip(-1, 1)
            )
            steps, done = steps + 1, terminated or truncated
    return steps / (time.perf_counter() - began)


def peak_bytes(layering: bool, population: int = 256) -> int:
    """Of drawing, building and recombining a population with 8 layers of 256."""
    wide = spaces.Box(-1, 1, (256,))
    architecture = Architecture(wide, wide, "mlp", (256,) * 7)
    make_bank(architecture).load(population_of(architecture, population=8), Scaling.identity(256))  # Compiles.
    tracemalloc.start()
    members, bank = (
        population_of(architecture, population=population, group_size=8, layering=layering),
        make_bank(architecture),
    )
    bank.load(members, Scaling.identity(256))
    members.combine(np.ones(population))
    peak = tracemalloc.get_traced_memory()[1] + members.perturbation.table_values(members.parent).nbytes
    tracemalloc.stop()
    return peak
