"""Learning that needs no new steps, spread over the cores that play leaves free. The result is the same on any."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from time import perf_counter
from typing import Any, NamedTuple, TypeVar

from numba.core.event import install_timer
from threadpoolctl import threadpool_limits

from gres_gym.rollout.workers import WorkerPool

_T = TypeVar("_T")
_LAG_TO_GET_HELP, _LAG_TO_KEEP_HELP = 1.4, 0.8
"""Learning's time over play's. Two threads lose time to the GIL and take it from play, so help does not always pay."""


def _keep_to(share: slice) -> None:
    """Hold this thread to a share of the process's cores."""
    with suppress(AttributeError, OSError):  # Only Linux can, and a share of one core may be empty.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(os.getpid()))[share])


class Assistant(NamedTuple):
    """Does jobs in the order given: on its one thread, or at once if it has none."""

    thread: Executor | None = None

    def start(self, job: Callable[..., _T], *arguments: Any) -> Callable[[], _T]:
        """Returns what to call for the job's result."""
        if self.thread:
            return self.thread.submit(job, *arguments).result
        result = job(*arguments)
        return lambda: result

    def map(self, job: Callable[..., _T], calls: Iterable[tuple[Any, ...]]) -> Iterator[_T]:
        """The job's result for each tuple of arguments. A thread works on the next while the caller uses one."""
        started: deque[Callable[[], _T]] = deque()
        for arguments in calls:
            started.append(self.start(job, *arguments))
            if len(started) > bool(self.thread):
                yield started.popleft()()
        yield from (result() for result in started)


class SideWork:
    def __init__(self, pool: WorkerPool | None) -> None:
        """`pool` has the workers that play. Envs in this process would only fight a thread for the GIL."""
        # Threads start with their first job. OpenMP's limit is per thread.
        self._learner, self._helper = (ThreadPoolExecutor(1, "", threadpool_limits, (1,)) for _ in range(2))
        self._pool, self._has_help = pool if pool and pool.size > 1 else None, False
        self.compile_seconds = 0.0
        """Of the last work. Many runs never have any, so its kernels are not compiled in advance."""

    @contextmanager
    def alongside(self, work: Callable[[Assistant], None] | None) -> Iterator[None]:
        """Have the work done by the end of this block, in which the members play."""
        self.compile_seconds = 0.0
        if work and self._pool:
            self._pool.give_way()
            # Two threads that wake each other would often be put on one core.
            self._learner.submit(_keep_to, slice(0, None, 2 if self._has_help else 1))
            if self._has_help:
                self._helper.submit(_keep_to, slice(1, None, 2))
            began = perf_counter()
            pending = self._learner.submit(self._timed, work, Assistant(self._helper if self._has_help else None))
            yield
            played = perf_counter() - began
            self._has_help = pending.result() > played * (_LAG_TO_KEEP_HELP if self._has_help else _LAG_TO_GET_HELP)
        else:
            yield
            if work:
                self._timed(work, Assistant())

    def _timed(self, work: Callable[[Assistant], None], assistant: Assistant) -> float:
        began, compiling = perf_counter(), [0.0]
        with install_timer("numba:compiler_lock", compiling.append):
            work(assistant)
        self.compile_seconds = compiling[-1]
        return perf_counter() - began - self.compile_seconds

    def close(self) -> None:
        self._learner.shutdown()
        self._helper.shutdown()
