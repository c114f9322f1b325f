"""Who does the playing: this process, or workers that each hold some lanes."""

import gc
import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import cloudpickle
import psutil
from threadpoolctl import threadpool_limits

from gres_gym.arenas.lanes import Lanes
from gres_gym.errors import EnvError, GresError
from gres_gym.policy.architecture import Architecture

_PULSE_SECONDS = 0.2
_START_SECONDS = 120


class Call(NamedTuple):
    """A method to call on the lanes of one role, "training" or "evaluation"."""

    role: str
    method: str
    arguments: tuple[Any, ...]


class Setup(NamedTuple):
    makers: Mapping[str, Callable[[], Any]]
    architecture: Architecture
    device: str | None


class Host:
    """One worker's lanes."""

    def __init__(self, setup: Setup) -> None:
        self.roles = {role: Lanes(make, setup.architecture, setup.device) for role, make in setup.makers.items()}

    def handle(self, call: Call) -> Any:
        return getattr(self.roles[call.role], call.method)(*call.arguments)

    def report_progress(self, send: Callable[[], None]) -> None:
        """Call `send` a few times a second for as long as the envs keep stepping."""
        due = 0.0

        def pulse() -> None:
            nonlocal due
            if time.monotonic() > due:
                if due:
                    send()
                due = time.monotonic() + _PULSE_SECONDS

        for lanes in self.roles.values():
            lanes.pulse = pulse

    def close(self) -> None:
        for lanes in self.roles.values():
            lanes.close()


class Crew(Protocol):
    size: int
    device: str | None

    def run(self, calls: dict[int, Call], catch_up: Callable[[int], Call]) -> list[Any]:
        """Make each worker's call. A crew that replaces a lost worker first makes its `catch_up` call."""

    def close(self) -> None: ...


class OneProcess:
    size = 1

    def __init__(self, setup: Setup) -> None:
        self._host, self.device = Host(setup), setup.device

    def run(self, calls: dict[int, Call], catch_up: Callable[[int], Call]) -> list[Any]:
        return [self._host.handle(call) for call in calls.values()]

    def close(self) -> None:
        self._host.close()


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


def _serve(connection: Any, setup: bytes, parent: int) -> None:
    follow_parent(parent)
    # Otherwise the first worker to wake takes the parent's core, before the parent has called the others.
    with suppress(AttributeError, OSError):  # Only Linux has this policy.
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        host = Host(cloudpickle.loads(setup))
        gc.freeze()  # The parent waits for a worker to exit, and collecting all that is imported would slow that.
        host.report_progress(lambda: connection.send(None))
        while (call := connection.recv()) is not None:
            connection.send([host.handle(call)])
        host.close()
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
        self._busy = False
        for _ in range(size):
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, packed, os.getpid()))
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
        while connection.poll(patience):
            try:
                reply = connection.recv()
            except (EOFError, OSError):
                process.join(5)
                code = process.exitcode
                cause = f"signal {signal.Signals(-code).name}" if code and code < 0 else f"exit code {code}"
                raise EnvError(f"worker {number} died with {cause}; the env crashed, or memory ran out") from None
            if isinstance(reply, GresError):
                raise reply
            if reply is not None:
                self._heard_from.add(number)
                return reply[0]
        raise EnvError(
            f"worker {number} hangs: it took no step in {patience:g} s; if the env is that slow, raise stall_seconds"
        )

    def close(self) -> None:
        for process, connection in self._workers:
            if not self._busy and process.is_alive():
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
