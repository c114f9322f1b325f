"""Many whole runs at once, each on cores of its own."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import cloudpickle
import gymnasium as gym

from gres_gym.envs.naming import find_env
from gres_gym.errors import EnvError, GresError
from gres_gym.rollout.placement import available_cores
from gres_gym.rollout.workers import follow_parent, worker_failure
from gres_gym.runs.folder import RunFolder, claim
from gres_gym.runs.storage import write_atomically
from gres_gym.training import registry
from gres_gym.training.experiment import Experiment, on_one_node, reopen
from gres_gym.training.request import RunConfig
from gres_gym.training.start import carry_on


class Work(NamedTuple):
    config: RunConfig
    folder: Path


Runner: TypeAlias = Callable[[Sequence[Work]], Iterator[Work]]
"""Finishes the runs, and yields each when it is done."""


def _finish(work: Work) -> Work:
    began, folder = perf_counter(), RunFolder(work.folder)
    with claim(work.folder, must_be_empty=False), reopen(work.config, folder) as experiment:
        carry_on(experiment, folder, began)
    return work


def _packed(work: Work) -> bytes:
    """With the env and method that the user's script may have registered, as a worker does not run it."""
    config = work.config
    spec = find_env(config.env) if isinstance(config.env, str) and ":" not in config.env else None
    return cloudpickle.dumps((work, spec, registry.find_class(config.algo)))


def _finish_in_worker(packed: bytes, folder: Path | None = None) -> GresError | None:
    try:
        work, spec, method = cloudpickle.loads(packed)
        if spec:
            gym.registry[spec.id] = spec
        if isinstance(work.config.algo, str) and work.config.algo not in registry.BUILT_IN:
            registry.register(work.config.algo)(method)
        _finish(work._replace(folder=folder or work.folder))
    except GresError as error:
        return error
    except Exception:
        return worker_failure()
    return None


def _finish_remotely(packed: bytes) -> dict[str, bytes] | GresError:
    """A cluster's nodes share no disk, so the run's files travel back."""
    with tempfile.TemporaryDirectory() as folder:
        failure = _finish_in_worker(packed, Path(folder))
        return failure or {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*") if path.is_file()}


def _on_ray(ray: Any, works: Sequence[Work]) -> Iterator[Work]:
    remote = ray.remote(_finish_remotely)
    # A run takes a whole GPU, so that Ray starts one at a time on each.
    needs = [{"num_cpus": work.config.workers or 1, "num_gpus": int(work.config.device == "cuda")} for work in works]
    pending = {
        remote.options(**need).remote(_packed(Work(on_one_node(work.config), work.folder))): work
        for work, need in zip(works, needs, strict=True)
    }
    while pending:
        ready = ray.wait(list(pending))[0][0]
        work, files = pending.pop(ready), ray.get(ready)
        if isinstance(files, GresError):
            raise files
        work.folder.mkdir(parents=True, exist_ok=True)
        for name in sorted(files, key=lambda name: name == "summary.json"):  # The summary marks a run as finished.
            write_atomically(work.folder / name, files[name])
        yield work


def pinned(experiment: Experiment, backend: str) -> RunConfig:
    """Its configuration with the device that it would get here, so that GPU runs can be told from the others."""
    device = "cuda" if (experiment.job.placement.device or "").startswith("cuda") else "cpu"
    return replace(experiment.config, device=device, backend=backend)


def runs_at_once(configs: Sequence[RunConfig], cores: int | None) -> int:
    """Two runs on one physical core would slow each other, as would two on one GPU or one live env."""
    if any(r.device == "cuda" or not (isinstance(r.env, str) or callable(r.env)) for r in configs):
        return 1
    try:
        cloudpickle.dumps(list(configs))
    except Exception:
        return 1
    return max(1, (cores or available_cores(physical=True)) // max(r.workers or 1 for r in configs))


@contextmanager
def runner(at_once: int, backend: str, address: str | None) -> Iterator[Runner]:
    if backend == "ray":
        from gres_gym.rollout.ray_pool import connected

        with connected(address) as ray:
            yield lambda works: _on_ray(ray, works)
        return
    if at_once == 1:
        yield lambda works: map(_finish, works)
        return
    from loky import BrokenProcessPool, ProcessPoolExecutor

    pool = ProcessPoolExecutor(at_once, initializer=follow_parent, initargs=(os.getpid(),))

    def finish_all(works: Sequence[Work]) -> Iterator[Work]:
        if any(work.config.device == "cuda" for work in works):  # A trial's settings may call for the GPU.
            yield from map(_finish, works)
            return
        futures = {pool.submit(_finish_in_worker, _packed(work)): work for work in works}
        try:
            for future in as_completed(futures):
                if failure := future.result():
                    raise failure
                yield futures[future]
        except BrokenProcessPool as error:
            raise EnvError(
                "a run's process died: its env crashed, or memory ran out; finished runs are kept"
            ) from error

    try:
        yield finish_all
    finally:
        pool.shutdown(kill_workers=True)
