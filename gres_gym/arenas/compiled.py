"""The arena for compiled classic control on the CPU."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from gres_gym.arenas import fused
from gres_gym.arenas.dynamics import Dynamics
from gres_gym.arenas.plan import Plan, Steps, Trace
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.bank import Packing, aligned_zeros, kernel_members, kernel_scaling
from gres_gym.policy.observations import Scaling
from gres_gym.policy.simd import WIDTH
from gres_gym.state import State

_CACHE_BYTES = 36_000  # The weights in play should fit the first-level cache.
_WORK_FOR_A_THREAD = 8_000_000  # Multiplications that repay waking one.


class CompiledArena:
    masked = False

    def __init__(self, dynamics: Dynamics, horizon: int, architecture: Architecture, threads: int) -> None:
        self._dynamics, self._horizon, self._architecture = dynamics, horizon, architecture
        self._packing = Packing(architecture.network)
        self._threads, self._pool = threads, ThreadPoolExecutor(max(threads - 1, 1))
        self._workspaces: dict[tuple[int, int], tuple[np.ndarray, ...]] = {}
        self._open: State = {}
        self._last_steps = 0
        self._nothing = np.zeros((0, 0, 0), np.float32)

    def _workspace(self, thread: int, group_size: int) -> tuple[np.ndarray, ...]:
        if (thread, group_size) not in self._workspaces:
            packing, architecture = self._packing, self._architecture
            count = min(max(round(_CACHE_BYTES / (4 * packing.member_size)), 1), WIDTH)
            lanes = aligned_zeros(fused.FLOAT_ROWS, WIDTH)
            self._workspaces[thread, group_size] = (
                aligned_zeros((count * group_size + 1) * packing.member_size),
                packing.scratch(),
                np.zeros((count * group_size, len(packing.layout)), np.int64),
                np.zeros(count, np.int64),
                *aligned_zeros(2, count, packing.width),
                np.zeros((count, architecture.network.memory), np.float32),
                np.zeros((count, architecture.actions.outputs), np.float32),
                lanes[fused.ACTION].reshape(WIDTH, 1),
                lanes,
                np.zeros((fused.INTEGER_ROWS, count), np.int64),
                np.zeros(count),
            )
        return self._workspaces[thread, group_size]

    def play(self, plan: Plan, scaling: Scaling, limit: int) -> Trace:
        architecture, seeds, size = self._architecture, plan.seeds.ravel(), plan.population.group_size
        jobs, features, memory = len(seeds), architecture.observations.size, architecture.network.memory
        starts = self._dynamics.starts(seeds[:, None] + np.arange(1 if plan.schedule is None else limit + 1))
        carried = {
            "states": starts[:, 0].copy(),
            "ages": np.zeros(jobs, np.int64),
            "memories": np.zeros((jobs, memory), np.float32),
        }
        bias = self._nothing
        record: tuple[np.ndarray, ...] = (self._nothing,) * 4
        if plan.schedule is not None:
            if self._open:
                running = self._open["running"]
                for name, values in carried.items():
                    values[running] = self._open[name][running]
            shapes = [(jobs, limit, width) for width in (features, features, memory)] + [(3, jobs, limit)]
            record = tuple(np.zeros(shape, np.float32) for shape in shapes)
        if plan.action_noise:
            bias = np.float32(plan.action_noise) * architecture.actions.noise(seeds, np.arange(limit))
        order, turn_length = plan.turns(limit)
        trace = Trace.blank(plan, features)
        arguments = (
            self._dynamics.number,
            (self._packing.layout, architecture.actions.slots, kernel_scaling(scaling)),
            kernel_members(plan.population),
            (np.ascontiguousarray(order.reshape(jobs, -1)), turn_length, limit, self._horizon, bias, starts),
            tuple(carried.values()),
            (*(x.reshape(jobs, -1) for x in (trace.scores, trace.steps, trace.sums)), trace.finished.ravel()),
            record,
        )
        self._run(arguments, jobs, size)
        self._last_steps = int(trace.steps.sum())
        if plan.schedule is not None and limit:
            self._open = carried | {"running": np.ones(jobs, bool)}
            rewards, terminated, truncated = record[3]
            trace.record = Steps(
                record[0], record[1], record[2], rewards, terminated > 0, truncated > 0, np.ones(rewards.shape, bool)
            )
        return trace

    def _run(self, arguments: tuple[Any, ...], jobs: int, group_size: int) -> None:
        work = self._last_steps * (self._packing.member_size + 500)
        threads = max(1, min(self._threads, work // _WORK_FOR_A_THREAD))
        edges = [jobs * thread // threads for thread in range(threads + 1)]
        shares = [(self._workspace(n, group_size), edges[n], edges[n + 1]) for n in range(threads)]
        others = [self._pool.submit(fused.play, *arguments, *share) for share in shares[1:]]
        fused.play(*arguments, *shares[0])
        for other in others:
            other.result()

    def abandon(self, groups: np.ndarray) -> None:
        if self._open:
            self._open["running"][groups] = False

    def state(self) -> State:
        return self._open

    def restore(self, state: State) -> int:
        self._open = state
        return 0

    def close(self) -> None:
        self._pool.shutdown()
