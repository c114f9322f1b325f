"""Refusing a run that would not fit in memory, before it starts."""

from typing import Any

import psutil

from gres_gym.errors import UsageError
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.population import NOISE_OFFSETS
from gres_gym.training.placement import Placement

_WORKER_BYTES = 250e6


def check_memory(needs: dict[str, float]) -> None:
    needed, free = sum(needs.values()), psutil.virtual_memory().available
    if needed > free:
        raise UsageError(
            f"these settings need about {needed / 2**30:,.1f} GiB of memory, mostly for "
            f"{max(needs, key=lambda name: needs[name])}, and {free / 2**30:.1f} GiB are free; make that smaller"
        )


def memory_needs(
    method: Any, settings: Any, architecture: Architecture, placement: Placement, horizon: int
) -> dict[str, float]:
    """Bytes by cause, roughly."""
    size = architecture.size
    features = architecture.observations.size
    groups = settings.population // settings.group_size
    in_play = min(groups, 32 * placement.workers) if placement.backend != "compiled" or not placement.device else groups
    layers = len(architecture.network.bounds) - 1 if getattr(settings, "layering", False) else 1
    episodes, steps = groups * getattr(settings, "episodes", 1), settings.group_size * settings.turn_length
    played = groups * steps if settings.streams else episodes * horizon * (placement.backend in ("compiled", "vector"))
    needs = {
        "the members' weights (hidden, group_size)": 4 * size * (in_play * settings.group_size / layers + 8),
        "the method's own state (hidden, population)": method.memory_needed(settings, size),
        "a generation's results (population, episodes)": episodes * (64 * settings.group_size + 48 * features),
        "the noise": 4 * (NOISE_OFFSETS + size) * placement.workers,
        "action noise (population)": 40 * played * architecture.actions.outputs * bool(settings.action_noise),
    }
    if settings.streams:
        needs["a generation's steps (population, turn_length)"] = played * (32 * features + 64)
    elif settings.group_size > 1:
        needs["the turn order (population, turn_length)"] = 32 * played / settings.turn_length
    if placement.backend == "gymnasium" and placement.workers > 1:
        needs["the worker processes (workers)"] = _WORKER_BYTES * placement.workers
    if placement.device and placement.device.startswith("cuda"):
        import torch

        weights, free = (3 * needs.pop("the members' weights (hidden, group_size)"), torch.cuda.mem_get_info()[0])
        if weights > free:
            raise UsageError(
                f"the members' weights need about {weights / 2**30:,.1f} GiB on the GPU, which has "
                f"{free / 2**30:.1f} GiB free; make population or hidden smaller"
            )
    return needs
