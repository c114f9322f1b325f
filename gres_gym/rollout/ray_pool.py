"""A worker pool of Ray actors, for many machines."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import cloudpickle
from threadpoolctl import threadpool_limits

from gres_gym.errors import EnvError, GresError, UsageError
from gres_gym.imports import import_extra
from gres_gym.internals import ray_on_loopback
from gres_gym.rollout.workers import Call, Setup, Worker, worker_failure

_LOSSES_IN_A_ROW = 3
_START_SECONDS = 120


@contextmanager
def connected(address: str | None) -> Iterator[Any]:
    """Ray: as the program already has it, or joined at `address`, or started here."""
    ray = import_extra("ray", "ray", "the ray back end")
    if ray.is_initialized():
        yield ray
        return
    address = address or os.environ.get("RAY_ADDRESS")
    try:
        if address:
            ray.init(address, logging_level=logging.ERROR)
        else:
            with ray_on_loopback():
                ray.init("local", include_dashboard=False, logging_level=logging.ERROR)
    except (ConnectionError, ValueError) as error:
        raise UsageError(f"cannot join Ray at {address!r} ({error}); give the head node's HOST:PORT") from error
    try:
        yield ray
    finally:
        ray.shutdown()


class _Actor:
    def __init__(self, setup: bytes) -> None:
        threadpool_limits(1)
        self._setup, self._last_step = setup, time.monotonic()
        self._worker: Worker | None = None

    def _note_step(self) -> None:
        self._last_step = time.monotonic()

    def idle_seconds(self) -> float:
        return time.monotonic() - self._last_step

    def handle(self, call: Call) -> Any:
        self._note_step()
        try:
            if self._worker is None:
                self._worker = Worker(cloudpickle.loads(self._setup))
                self._worker.report_progress(self._note_step)
            return self._worker.handle(call)
        except GresError as error:
            return error
        except Exception:
            return worker_failure()


class RayPool:
    """A lost worker is replaced, replays its open episodes and plays its share again, so the result is the same."""

    queue = None

    def __init__(self, setup: Setup, most: int, address: str | None, stall_seconds: float) -> None:
        self._stack = ExitStack()
        self._ray = self._stack.enter_context(connected(address))
        self._setup, self._stall_seconds, self.device = cloudpickle.dumps(setup), stall_seconds, setup.device
        self.size = max(1, min(most, int(self._ray.cluster_resources().get("CPU", 1))))
        # The envs live in the actor's one default thread; the other thread only answers `idle_seconds`.
        options = {"num_cpus": 1, "num_gpus": 0.1 * (setup.device == "cuda"), "scheduling_strategy": "SPREAD"}
        self._actor_class = self._ray.remote(**options, concurrency_groups={"watch": 1})(_Actor)
        self.actors = [self._actor_class.remote(self._setup) for _ in range(self.size)]
        self._heard_from: set[int] = set()

    def run(self, calls: dict[int, Call], catch_up: Callable[[int], Call]) -> list[Any]:
        pending = {number: self.actors[number].handle.remote(call) for number, call in calls.items()}
        return [self._result(number, reply, calls[number], catch_up) for number, reply in pending.items()]

    def _result(self, number: int, reply: Any, call: Call, catch_up: Callable[[int], Call]) -> Any:
        for _ in range(_LOSSES_IN_A_ROW):
            try:
                return self._wait(number, reply)
            except self._ray.exceptions.RayActorError:
                self._ray.kill(self.actors[number])
                self._heard_from.discard(number)
                actor = self.actors[number] = self._actor_class.remote(self._setup)
                actor.handle.remote(catch_up(number))
                reply = actor.handle.remote(call)
        raise EnvError(
            f"Ray worker {number} died {_LOSSES_IN_A_ROW} times in a row; the env crashed, or memory ran out"
        )

    def _wait(self, number: int, reply: Any) -> Any:
        ray, patience = self._ray, self._stall_seconds + (0 if number in self._heard_from else _START_SECONDS)
        while not ray.wait([reply], timeout=patience)[0]:
            idle = self.actors[number].idle_seconds.options(concurrency_group="watch").remote()
            if not ray.wait([idle], timeout=5)[0] or ray.get(idle) > patience:
                raise EnvError(
                    f"Ray worker {number} took no step in {patience:g} s: its env hangs, or no CPU is free for it; "
                    "if the env is that slow, raise stall_seconds"
                )
        result = ray.get(reply)
        if isinstance(result, GresError):
            raise result
        self._heard_from.add(number)
        return result

    def give_way(self) -> None:
        """Ray already starts its workers at a low priority."""

    def close(self) -> None:
        with self._stack:
            for actor in self.actors:
                self._ray.kill(actor)
