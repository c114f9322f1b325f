"""Where evolution's rollouts happen: the back end, device and workers, and the collector that goes with them."""

import math
from typing import Any, NamedTuple

import cloudpickle

from gres_gym.envs.task import Task
from gres_gym.envs.tracing.dynamics import Dynamics
from gres_gym.errors import UsageError
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.network import MLP
from gres_gym.rollout.agreement import checked_dynamics, compilable_env
from gres_gym.rollout.batched_lanes import BatchedCollector
from gres_gym.rollout.compiled import CompiledCollector
from gres_gym.rollout.host_env import HostCollector
from gres_gym.rollout.pooled import TORCH_BATCH, TRAINING_LANES, PooledCollector
from gres_gym.rollout.trajectory import Collector
from gres_gym.rollout.vector_env import VectorEnvSimulator
from gres_gym.rollout.workers import OneProcess, Processes, Setup, WorkerPool

# Weights read in one step of all lanes, above which a GPU should repay its launch costs. Not measured.
_WEIGHTS_FOR_A_GPU = 10_000_000
_WORKER_START_SECONDS = 1.0
_LEAST_SHARE_SECONDS = 0.001  # A worker's share of a generation must outweigh its two messages.
_CONFIRMING_EPISODES = 100


class Resources(NamedTuple):
    """What the user allows a run, as far as it bears on where to run it."""

    backend: str = "auto"
    device: str = "auto"
    workers: int | None = None
    steps: int | None = None
    seconds: float | None = None
    has_target: bool = False


class Placement(NamedTuple):
    backend: str
    """gymnasium, compiled, vector or ray."""
    device: str | None = None
    """A torch device, or None for NumPy and Numba."""
    workers: int = 1
    trains_in_pool: bool = False
    """If not, the worker pool serves only evaluation, in this process and on the CPU."""
    dynamics: Dynamics | None = None
    """The traced env, for the compiled back end."""
    shares_weights: bool = False
    """Whether members have low-rank noise, and so must step together to share the parent's weights."""


def available_cores(physical: bool = False) -> int:
    """The cores that affinity masks and container limits leave us."""
    from loky import cpu_count

    return cpu_count(only_physical_cores=physical)


def choose_device(asked: str, worthwhile: bool) -> str | None:
    if asked == "cpu" or (asked == "auto" and not worthwhile):
        return None
    import torch

    if asked == "cuda" and not torch.cuda.is_available():
        raise UsageError("device=cuda, but torch sees no CUDA GPU; use device=cpu or auto")
    return "cuda" if torch.cuda.is_available() else None


def place(resources: Resources, task: Task, architecture: Architecture, settings: Any) -> Placement:
    backend, groups = resources.backend, settings.groups
    if task.lanes and (backend in ("compiled", "ray") or (resources.workers or 1) > 1):
        kind = "a vector env" if task.vector else "an env that exists as one instance only"
        raise UsageError(f"{kind} stays in this process; leave backend and workers unset")
    if backend == "compiled" and architecture.observations.blocks:
        raise UsageError("a compiled env cannot pool its pictures; use policy=mlp, or backend=auto")
    may_compile = backend in ("auto", "compiled") and not architecture.observations.blocks
    functional = compilable_env(task) if may_compile else None
    if backend == "compiled" and not functional:
        raise UsageError(
            f"{task.name} as given has no compiled version: that takes a FunctionalEnv or a classic control id, "
            "without wrappers, action masks or a step or reset of its own; use backend=auto"
        )
    is_mlp = isinstance(architecture.network, MLP)
    compiled = backend == "compiled" or (backend == "auto" and functional is not None and is_mlp)
    lanes = task.lanes or (groups if compiled else min(groups, TRAINING_LANES))
    convolves = architecture.kind == "cnn" and architecture.observations.size > 10_000
    device = choose_device(resources.device, lanes * architecture.size > _WEIGHTS_FOR_A_GPU or convolves)
    if device is None and (settings.bank == "torch" or (compiled and not is_mlp)):
        device = "cpu"
    if task.vector:
        return Placement("vector", task.vector_device or device)
    if compiled and functional:
        threads = 1 if device else resources.workers or available_cores()
        dynamics = checked_dynamics(functional, task, architecture, device)
        return Placement("compiled", device, threads, dynamics=dynamics, shares_weights=bool(settings.noise_rank))
    workers = _pool_size(resources, task, architecture, settings, device)
    return Placement("ray" if backend == "ray" else "gymnasium", device, workers, trains_in_pool=True)


def _pool_size(resources: Resources, task: Task, architecture: Architecture, settings: Any, device: str | None) -> int:
    if task.live or resources.workers == 1:
        return 1
    try:
        cloudpickle.dumps((task.make_training, architecture))
    except Exception as error:
        if resources.workers or resources.backend == "ray":
            raise UsageError(f"the env or policy cannot be sent to workers ({error}); use workers=1") from error
        return 1
    most = min(settings.groups, TRAINING_LANES)
    most = most if architecture.runs_on_numba(device) or device == "cuda" else -(-most // TORCH_BATCH)
    if resources.workers or resources.backend == "ray":
        return min(resources.workers or most, most)
    if device == "cuda":
        return 1
    step_seconds = task.traits.step_seconds
    # Episodes are often short at first, so count on no more than 50 steps each.
    generation_seconds = step_seconds * settings.groups * settings.lane_steps(min(task.horizon, 50))
    workers = max(1, min(most, available_cores(), int(generation_seconds / _LEAST_SHARE_SECONDS)))
    run_seconds = min(resources.seconds or math.inf, step_seconds * (resources.steps or math.inf))
    if resources.has_target:  # It may be met early. Then confirming it is much of the work.
        run_seconds = min(run_seconds, run_seconds / 4 + step_seconds * _CONFIRMING_EPISODES * task.horizon)
    return workers if run_seconds * (1 - 1 / workers) > 1.5 * _WORKER_START_SECONDS else 1


def open_pool(setup: Setup, placement: Placement, address: str | None, stall_seconds: float) -> WorkerPool:
    if not placement.trains_in_pool:
        return OneProcess(setup)
    setup = setup._replace(device=placement.device)
    if placement.backend == "ray":
        from gres_gym.rollout.ray_pool import RayPool

        return RayPool(setup, placement.workers, address, stall_seconds)
    return Processes(setup, placement.workers, stall_seconds) if placement.workers > 1 else OneProcess(setup)


def training_collector(task: Task, architecture: Architecture, placement: Placement, pool: WorkerPool) -> Collector:
    if task.vector:
        simulator = VectorEnvSimulator(task.training_vector, task.vector_device, architecture, task.traits)
        return BatchedCollector(simulator, architecture, placement.device)
    if dynamics := placement.dynamics:
        if not placement.device:
            on_cpu = HostCollector if placement.shares_weights else CompiledCollector
            return on_cpu(dynamics, task.horizon, architecture, placement.workers)
        from gres_gym.rollout.captured import tensor_collector

        return tensor_collector(dynamics, task.horizon, architecture, placement.device)
    return PooledCollector(pool, "training", task.lanes or TRAINING_LANES, architecture, task)
