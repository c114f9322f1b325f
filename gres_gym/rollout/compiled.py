"""The collector for compiled classic control on the CPU: the rollout loop of play.py as one kernel."""

import math
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

import numpy as np

from gres_gym.envs.classic_control import Dynamics
from gres_gym.kernels import fused
from gres_gym.kernels.packing import Packing, aligned_zeros, scaling_table
from gres_gym.kernels.simd import WIDTH
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.normaliser import Scaling
from gres_gym.population.bank import kernel_members
from gres_gym.rollout.trajectory import Plan, Trajectory, Transitions
from gres_gym.state import State

_CACHE_BYTES = 36_000  # The weights in play should fit the first-level cache.
_WORK_FOR_A_THREAD = 8_000_000  # Multiplications that repay waking one.
_WORK_BETWEEN_CLOCKS = 2_000_000_000  # About a tenth of a second.


class CompiledCollector:
    def __init__(self, dynamics: Dynamics, horizon: int, architecture: Architecture, threads: int) -> None:
        self._dynamics, self._horizon, self._architecture = dynamics, horizon, architecture
        self._packing = Packing(architecture.network)
        self._threads, self._pool = threads, ThreadPoolExecutor(max(threads - 1, 1))
        self._workspaces: dict[tuple[int, int, bool], tuple[np.ndarray, ...]] = {}
        self._open: State = {}
        self._last_steps = 0
        self._no_bias, self._no_record = np.zeros((0, 0, 0), np.float32), Transitions.blank(architecture, 0, 0)

    def _workspace(self, thread: int, group_size: int, records: bool) -> tuple[np.ndarray, ...]:
        if (thread, group_size, records) not in self._workspaces:
            packing, architecture = self._packing, self._architecture
            count = min(max(round(_CACHE_BYTES / (4 * packing.member_size)), 1), WIDTH)
            lanes = aligned_zeros(fused.FLOAT_ROWS, WIDTH)
            self._workspaces[thread, group_size, records] = (
                aligned_zeros((count * group_size + 1) * packing.member_size),
                packing.scratch(),
                np.zeros((count * group_size, len(packing.layout)), np.int64),
                np.zeros(count, np.int64),
                *aligned_zeros(2, count, packing.width),
                np.zeros((count, architecture.network.state_size), np.float32),
                np.zeros((count, architecture.actions.outputs), np.float32),
                np.zeros((count * records, sum(architecture.network.widths)), np.float32),
                lanes[fused.ACTION].reshape(WIDTH, 1),
                lanes,
                np.zeros((fused.INTEGER_ROWS, count), np.int64),
                np.zeros(count),
            )
        return self._workspaces[thread, group_size, records]

    def collect(self, plan: Plan, scaling: Scaling, limit: int, seconds: float = math.inf) -> Trajectory:
        deadline, architecture, seeds = perf_counter() + seconds, self._architecture, plan.seeds.ravel()
        jobs, trajectory = len(seeds), Trajectory.blank(architecture, plan)
        starts = self._dynamics.starts(seeds[:, None] + np.arange(limit + 1 if plan.rounds else 1))
        carried = {
            "states": starts[:, 0].copy(),
            "ages": np.zeros(jobs, np.int64),
            "recurrent": trajectory.recurrent.reshape(jobs, architecture.network.state_size),
        }
        record, bias = self._no_record, self._no_bias
        if plan.rounds and limit:
            for key, values in carried.items() if self._open else ():
                values[self._open["is_open"]] = self._open[key][self._open["is_open"]]
            record = trajectory.transitions = Transitions.blank(architecture, jobs, limit)
            self._open = carried | {"is_open": np.ones(jobs, bool)}
        record.terminated, record.truncated = ends = np.zeros((2, *record.rewards.shape), bool)
        if plan.action_noise:
            bias = np.float32(plan.action_noise) * architecture.actions.noise(seeds, np.arange(limit))
        order, turn_length = plan.turns(limit)
        totals = (x.reshape(jobs, -1) for x in (trajectory.scores, trajectory.steps, trajectory.moments))
        arguments = (
            self._dynamics.number,
            (self._packing.layout, architecture.actions.slots, scaling_table(scaling)),
            kernel_members(plan.population),
            (np.ascontiguousarray(order.reshape(jobs, -1)), turn_length, limit, self._horizon, bias, starts),
            tuple(carried.values()),
            (*totals, trajectory.terminated.ravel(), trajectory.truncated.ravel()),
            (
                record.observations, record.recurrent, record.activations, record.actions,
                record.next_observations, record.rewards, ends,
            ),
        )  # fmt: skip
        step_work = self._packing.member_size + 500
        threads = max(1, min(self._threads, self._last_steps * step_work // _WORK_FOR_A_THREAD))
        workspaces = [self._workspace(n, plan.population.group_size, bool(plan.rounds)) for n in range(threads)]
        stride = jobs if seconds == math.inf else threads * max(WIDTH, _WORK_BETWEEN_CLOCKS // (limit * step_work + 1))
        for first in range(0, jobs, stride):
            trajectory.timed_out = first > 0 and perf_counter() > deadline
            if not trajectory.timed_out:
                self._run(arguments, workspaces, first, min(stride, jobs - first))
        self._last_steps = int(trajectory.steps.sum())
        return trajectory

    def _run(self, arguments: tuple[Any, ...], workspaces: list[Any], first: int, jobs: int) -> None:
        edges = [first + jobs * thread // len(workspaces) for thread in range(len(workspaces) + 1)]
        shares = list(zip(workspaces, edges, edges[1:], strict=False))
        others = [self._pool.submit(fused.play, *arguments, *share) for share in shares[1:]]
        fused.play(*arguments, *shares[0])
        for other in others:
            other.result()

    def abandon(self, groups: np.ndarray) -> bool:
        if self._open:
            self._open["is_open"][groups] = False
        return True

    def state(self) -> State:
        return {key: values.copy() for key, values in self._open.items()}

    def restore(self, state: State) -> int:
        self._open = state
        return 0

    def close(self) -> None:
        self._pool.shutdown()
