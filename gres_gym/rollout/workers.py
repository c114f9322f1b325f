"""Worker pools: this process alone, or processes that each hold some of the envs."""

import gc
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

import cloudpickle
import psutil
from threadpoolctl import threadpool_limits

from gres_gym.errors import EnvError, GresError
from gres_gym.policy.architecture import Architecture
from gres_gym.rollout.gymnasium_lanes import WorkerEnvs

_HEARTBEAT_SECONDS = 0.2
_START_SECONDS = 120
_GIVING_WAY = 7  # Niceness. Much more would starve the workers on a busy machine.


class Call(NamedTuple):
    """A method to call on a worker's envs for one role: "training", "validation" or "test"."""

    role: str
    method: str
    arguments: tuple[Any, ...]


class Setup(NamedTuple):
    makers: Mapping[str, Callable[[int], Any]]
    architecture: Architecture
    device: str | None


def _make(make: Callable[[int], Any], role: int, lane: int) -> Any:
    return make(role * 2**24 + lane)


class Worker:
    """Holds envs for each role, and answers calls."""

    def __init__(self, setup: Setup) -> None:
        self.roles = {
            role: WorkerEnvs(partial(_make, make, number), setup.architecture, setup.device)
            for number, (role, make) in enumerate(setup.makers.items())
        }

    def handle(self, call: Call) -> Any:
        return getattr(self.roles[call.role], call.method)(*call.arguments)

    def report_progress(self, send: Callable[[], None]) -> None:
        """Call `send` a few times a second for as long as the envs keep stepping."""
        due = 0.0

        def heartbeat() -> None:
            nonlocal due
            if time.monotonic() > due:
                if due:
                    send()
                due = time.monotonic() + _HEARTBEAT_SECONDS

        for envs in self.roles.values():
            envs.heartbeat = heartbeat

    def close(self) -> None:
        for envs in self.roles.values():
            envs.close()


class WorkerPool(Protocol):
    size: int
    device: str | None
    queue: Any
    """Numbers put here go to whichever worker asks first. None for a pool that has no such queue."""

    def run(self, calls: dict[int, Call], catch_up: Callable[[int], Call]) -> list[Any]:
        """Make each worker's call. A pool that replaces a lost worker first makes its `catch_up` call."""

    def give_way(self) -> None:
        """From now on, let this process go first where it shares cores with the workers."""

    def close(self) -> None: ...


class OneProcess:
    size, queue = 1, None

    def __init__(self, setup: Setup) -> None:
        self._worker, self.device = Worker(setup), setup.device

    def run(self, calls: dict[int, Call], catch_up: Callable[[int], Call]) -> list[Any]:
        return [self._worker.handle(call) for call in calls.values()]

    def give_way(self) -> None:
        """There are no workers."""

    def close(self) -> None:
        self._worker.close()


def follow_parent(parent: int) -> None:
    """Make this process a worker: deaf to Ctrl-C, on one thread, and gone soon after its parent."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["OMP_NUM_THREADS"] = "1"
    threadpool_limits(1)

    def watch() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.3)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _serve(connection: Any, setup: bytes, parent: int, queue: Any) -> None:
    follow_parent(parent)
    # Otherwise the first worker to wake takes the parent's core, before the parent has called the others.
    with suppress(AttributeError, OSError):  # Only Linux has this policy.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        worker = Worker(cloudpickle.loads(setup))
        gc.freeze()  # The parent waits for a worker to exit, and collecting all that is imported would slow that.
        for envs in worker.roles.values():
            envs.next_in_queue = queue.get
        worker.report_progress(lambda: connection.send(None))
        while (call := connection.recv()) is not None:
            connection.send([worker.handle(call)])
        worker.close()
    except Exception as error:
        with suppress(OSError):  # If it is the parent that has gone, there is no one to tell.
            connection.send(error if isinstance(error, GresError) else worker_failure())


def worker_failure() -> EnvError:
    return EnvError(f"the env raised in a worker process:\n{traceback.format_exc().rstrip()}")


class Processes:
    """loky starts them without running the user's script again, so no `__main__` guard is needed."""

    def __init__(self, setup: Setup, size: int, stall_seconds: float) -> None:
        from loky.backend import get_context

        context, packed = get_context("loky"), cloudpickle.dumps(setup)
        self.size, self.device, self._stall_seconds = size, setup.device, stall_seconds
        self._workers: list[tuple[Any, Any]] = []
        self._heard_from: set[int] = set()
        self._busy, self.queue = False, context.SimpleQueue()
        for _ in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, packed, os.getpid(), self.queue))
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def run(self, calls: dict[int, Call], catch_up: Callable[[int], Call]) -> list[Any]:
        self._busy = True
        for number, call in calls.items():
            try:
                self._workers[number][1].send(call)
            except OSError:
                self._receive(number)  # Raises whatever ended the worker.
        results = [self._receive(number) for number in calls]
        self._busy = False
        return results

    def _receive(self, number: int) -> Any:
        process, connection = self._workers[number]
        patience = self._stall_seconds + (0 if number in self._heard_from else _START_SECONDS)
        while True:
            try:  # On Windows it is already `poll` that fails on a dead worker's pipe.
                if not connection.poll(patience):
                    break
                reply = connection.recv()
            except (EOFError, OSError):
                process.join(5)
                code = process.exitcode
                names = {-known.value: f"signal {known.name}" for known in signal.Signals}
                cause = names.get(code, f"exit code {code}")
                raise EnvError(f"worker {number} died with {cause}; the env crashed, or memory ran out") from None
            if isinstance(reply, GresError):
                raise reply
            if reply is not None:
                self._heard_from.add(number)
                return reply[0]
        raise EnvError(
            f"worker {number} hangs: it took no step in {patience:g} s; if the env is that slow, raise stall_seconds"
        )

    def give_way(self) -> None:
        with suppress(AttributeError, OSError):  # Windows has no such priorities, and a worker may have died.
            for process, _ in self._workers:
                os.setpriority(os.PRIO_PROCESS, process.pid, os.getpriority(os.PRIO_PROCESS, 0) + _GIVING_WAY)

    def close(self) -> None:
        for process, connection in self._workers:
            if not self._busy and process.is_alive():
                with suppress(OSError):  # It may die first.
                    connection.send(None)
        for process, connection in self._workers:
            process.join(0 if self._busy else 5)
            if process.is_alive():
                kill_tree(process.pid)
                process.join()
            connection.close()


def kill_tree(pid: int) -> None:
    try:
        root = psutil.Process(pid)
        for process in (*root.children(recursive=True), root):
            process.kill()
    except psutil.NoSuchProcess:
        pass
