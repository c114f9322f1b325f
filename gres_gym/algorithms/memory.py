"""Roughly how much memory an evolution run needs, by cause, and on which device."""

from typing import Any

from gres_gym.algorithms.base import Method, Problem
from gres_gym.envs.task import Task
from gres_gym.memory import check_memory
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.network import MLP
from gres_gym.population.low_rank import MEMBERS_AT_ONCE, factor_starts
from gres_gym.population.perturbation import NOISE_OFFSETS
from gres_gym.rollout.placement import Placement
from gres_gym.rollout.pooled import NUMBA_BATCH

_WORKER_BYTES = 250e6


def _low_rank_bytes(settings: Any, architecture: Architecture, lanes: int, placement: Placement) -> dict[str, float]:
    network, copies = architecture.network, placement.workers
    assert isinstance(network, MLP)
    factors = factor_starts(network.shapes, settings.noise_rank)[-1]
    needs: dict[str, float] = {"the shared weights (hidden)": 16 * architecture.size * copies}
    needs["the noise (hidden, noise_rank)"] = 4 * (NOISE_OFFSETS + factors) * copies
    # torch holds each lane's factors and values. The CPU's kernel reads the table, so only the update copies any.
    held = max(lanes, settings.population // 2) if placement.device else min(settings.population, MEMBERS_AT_ONCE)
    each = 8 * factors + 12 * sum(network.widths)
    return needs | {f"the factors of {held:,} members (hidden, noise_rank, population)": held * each}


def check_evolution_memory(
    method: type[Method], settings: Any, task: Task, architecture: Architecture, placement: Placement
) -> None:
    size, features, device = architecture.size, architecture.observations.size, placement.device
    is_compiled = placement.backend == "compiled"
    is_batched = task.vector or (is_compiled and (device or settings.noise_rank))
    lanes = task.lanes or (settings.groups if is_batched else min(settings.groups, NUMBA_BATCH * placement.workers))
    layers = len(architecture.network.bounds) - 1 if getattr(settings, "layering", False) else 1
    episodes = task.lanes_stepped(settings.groups) * getattr(settings, "episodes", 1)
    tabled = lanes if placement.trains_in_pool else task.lanes_stepped(settings.groups)
    steps = tabled * settings.lane_steps(task.horizon)

    if settings.noise_rank:
        on_bank = _low_rank_bytes(settings, architecture, lanes, placement)
    else:
        members = 4 * size * (lanes * settings.group_size / layers + 8) * (3 if device else 1)
        on_bank = {f"the members' weights in {lanes:,} lanes (hidden, group_size, population, noise_rank)": members}
        on_bank["the noise"] = 4 * (NOISE_OFFSETS + size) * placement.workers
    on_learner = {
        "the method's own state (hidden, population)": method.memory_needed(settings, size),
        "a generation's results (population, episodes)": episodes * (64 * settings.group_size + 48 * features),
        **method.step_memory_needed(settings, Problem(architecture, task.horizon)),
    }
    if placement.dynamics:  # On torch, a step also holds what it has computed so far.
        copies = 8 if device else 2
        on_learner["the env's states (population, episodes)"] = 8 * copies * episodes * placement.dynamics.size
    on_host: dict[str, float] = {}
    if is_compiled and not is_batched and settings.action_noise:
        on_host["action noise (population, episodes)"] = 40 * steps * architecture.actions.outputs
    if settings.group_size > 1 and not placement.trains_in_pool:
        on_host["the turn order (population, turn_length, episode_cap)"] = 32 * steps / settings.turn_length
    if placement.backend == "gymnasium" and placement.workers > 1:
        on_host["the worker processes (workers)"] = _WORKER_BYTES * placement.workers

    if not (device and device.startswith("cuda")):
        check_memory(on_bank | on_learner | on_host)
    elif method.runs_on_tensors and (is_compiled or task.vector_device):
        check_memory(on_bank | on_learner, device)
        check_memory(on_host)
    else:
        check_memory(on_bank, device)
        check_memory(on_learner | on_host)
