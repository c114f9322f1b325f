"""Where a run happens: back end, device and workers."""

from typing import Any, NamedTuple

import cloudpickle

from gres_gym.arenas.batches import device_of
from gres_gym.arenas.dynamics import BY_ENTRY_POINT, Dynamics
from gres_gym.arenas.gymnasium import TORCH_WAVE, TRAINING_LANES
from gres_gym.arenas.task import Task
from gres_gym.errors import UsageError
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.network import MLP
from gres_gym.training.request import CONFIRMING_EPISODES, Request

# Weights read in one step of all lanes, above which a GPU should repay its launch costs. Not measured.
_WEIGHTS_FOR_A_GPU = 10_000_000
_WORKER_START_SECONDS = 1.0
_LEAST_SHARE_SECONDS = 0.001  # A worker's share of a generation must outweigh its two messages.


class Placement(NamedTuple):
    backend: str
    """gymnasium, compiled, vector or ray."""
    device: str | None = None
    """A torch device, or None for NumPy and Numba."""
    workers: int = 1
    probe_steps: int = 0
    """Env steps spent on choosing the number of workers."""


def available_cores(physical: bool = False) -> int:
    """The cores that affinity masks and container limits leave us."""
    from loky import cpu_count

    return cpu_count(only_physical_cores=physical)


def compiled_dynamics(task: Task) -> Dynamics | None:
    """The compiled twin of the task, if it is the very env that was asked for."""
    spec = task.spec
    if spec is None or not isinstance(spec.entry_point, str):
        return None
    changed = (
        spec.kwargs or spec.additional_wrappers or task.make.wrappers or task.make.kwargs.keys() - {"max_episode_steps"}
    )
    return None if changed else BY_ENTRY_POINT.get(spec.entry_point)


def choose_device(asked: str, worthwhile: bool) -> str | None:
    if asked == "cpu" or (asked == "auto" and not worthwhile):
        return None
    import torch

    if asked == "cuda" and not torch.cuda.is_available():
        raise UsageError("device=cuda, but torch sees no CUDA GPU; use device=cpu or auto")
    return "cuda" if torch.cuda.is_available() else None


def place(request: Request, task: Task, architecture: Architecture, settings: Any) -> Placement:
    if task.lanes and (request.backend in ("compiled", "ray") or (request.workers or 1) > 1):
        raise UsageError("a live instance or a vector env stays in this process; leave backend and workers unset")
    if request.address and request.backend != "ray":
        raise UsageError(f"address={request.address!r} is for a Ray cluster; add backend=ray")
    dynamics, groups = compiled_dynamics(task), settings.population // settings.group_size
    if request.backend == "compiled" and not dynamics:
        raise UsageError(
            f"{task.name} as given has no compiled twin: there are five, the classic control ids with no "
            "wrappers and no kwargs but max_episode_steps; use backend=auto"
        )
    is_mlp = isinstance(architecture.network, MLP)
    compiled = request.backend == "compiled" or (request.backend == "auto" and dynamics is not None and is_mlp)
    lanes = task.lanes or (groups if compiled else min(groups, TORCH_WAVE))
    convolves = architecture.kind == "cnn" and architecture.observations.size > 10_000
    device = choose_device(request.device, lanes * architecture.size > _WEIGHTS_FOR_A_GPU or convolves)
    if device is None and (settings.bank == "torch" or (compiled and not is_mlp)):
        device = "cpu"
    if task.vector:
        return Placement("vector", device_of(task.vector) or device)
    if compiled:
        return Placement("compiled", device, 1 if device else request.workers or available_cores())
    most = groups if settings.streams else min(groups, TRAINING_LANES)
    most = most if architecture.runs_on_numba(device) else -(-most // TORCH_WAVE)
    if task.live or request.workers == 1:
        return Placement("ray" if request.backend == "ray" else "gymnasium", device)
    try:
        cloudpickle.dumps((task.make, architecture))
    except Exception as error:
        if request.workers or request.backend == "ray":
            raise UsageError(f"the env or policy cannot be sent to workers ({error}); use workers=1") from error
        return Placement("gymnasium", device)
    if request.backend == "ray":
        return Placement("ray", device, min(request.workers or most, most))
    if request.workers:
        return Placement("gymnasium", device, min(request.workers, most))
    return _place_by_cost(request, task, settings, min(most, available_cores()), device)


def _place_by_cost(request: Request, task: Task, settings: Any, most: int, device: str | None) -> Placement:
    if most == 1 or device == "cuda":
        return Placement("gymnasium", device)
    step_seconds, probe_steps = task.time_a_step()
    # Episodes are often short at first, so count on no more than 50 steps each.
    steps = settings.turn_length if settings.streams else min(task.horizon, 50) / settings.group_size
    workers = max(1, min(most, int(step_seconds * steps * settings.population / _LEAST_SHARE_SECONDS)))
    run_seconds = min(request.seconds or float("inf"), step_seconds * (request.steps or float("inf")))
    if request.target is not None:  # It may be met early. Then confirming it is much of the work.
        run_seconds = min(run_seconds, run_seconds / 4 + step_seconds * CONFIRMING_EPISODES * task.horizon)
    repays = run_seconds * (1 - 1 / workers) > 1.5 * _WORKER_START_SECONDS
    return Placement("gymnasium", device, workers if repays else 1, probe_steps)
