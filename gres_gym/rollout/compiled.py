"""The collector for functional envs on the CPU: the rollout loop of play.py as one kernel."""

import math
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

import numpy as np

from gres_gym.envs.tracing.dynamics import Dynamics
from gres_gym.errors import UsageError
from gres_gym.kernels import fused
from gres_gym.kernels.lanes import LaneEnv
from gres_gym.kernels.packing import Packing, aligned_zeros, scaling_table
from gres_gym.kernels.simd import WIDTH
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.normaliser import Scaling
from gres_gym.population.bank import kernel_members
from gres_gym.rollout.trajectory import Plan, Trajectory, Transitions
from gres_gym.state import State

_WORK_FOR_A_THREAD = 8_000_000  # Multiplications that repay waking one.
_WORK_BETWEEN_CLOCKS = 2_000_000_000  # About a tenth of a second.


def fitted(state: State, size: int) -> State:
    """Saved open episodes, for an env whose state has `size` numbers."""
    if state and "seeds" not in state:  # Release 0.1.0 had only classic control, with states padded to four numbers.
        return state | {"seeds": np.arange(len(state["ages"])), "states": state["states"][:, :size]}
    if state and state["states"].shape[1] != size:
        raise UsageError(
            f"the env's state now has {size} numbers where the run had {state['states'].shape[1]}; "
            "to train on the changed env, start another run with --init"
        )
    return state


class CompiledCollector:
    def __init__(self, dynamics: Dynamics, horizon: int, architecture: Architecture, threads: int) -> None:
        self._horizon, self._architecture, self._state_size = horizon, architecture, dynamics.size
        self._packing, self._env = Packing(architecture.network), LaneEnv(dynamics, architecture)
        self._threads, self._pool = threads, ThreadPoolExecutor(max(threads - 1, 1))
        self._workspaces: dict[tuple[int, int, bool], tuple[np.ndarray, ...]] = {}
        self._open: State = {}
        self._last_steps = 0
        self._no_bias, self._no_record = np.zeros((0, 0, 0), np.float32), Transitions.blank(architecture, 0, 0)

    def _workspace(self, thread: int, group_size: int, records: bool) -> tuple[np.ndarray, ...]:
        if (thread, group_size, records) not in self._workspaces:
            packing, architecture, count = self._packing, self._architecture, self._env.count
            self._workspaces[thread, group_size, records] = (
                aligned_zeros((count * group_size + 1) * packing.member_size),
                packing.scratch(),
                np.zeros((count * group_size, len(packing.layout)), np.int64),
                np.zeros(count, np.int64),
                aligned_zeros(count, packing.width),
                np.zeros((count, architecture.network.state_size), np.float32),
                np.zeros((count, architecture.actions.outputs), np.float32),
                np.zeros((count * records, sum(architecture.network.widths)), np.float32),
                np.zeros((fused.INTEGER_ROWS, count), np.int64),
                *self._env.memory(),
            )
        return self._workspaces[thread, group_size, records]

    def collect(self, plan: Plan, scaling: Scaling, limit: int, seconds: float = math.inf) -> Trajectory:
        deadline, architecture, seeds = perf_counter() + seconds, self._architecture, plan.seeds.ravel()
        jobs, trajectory = len(seeds), Trajectory.blank(architecture, plan)
        self._env.scaling[:] = scaling_table(scaling)
        carried = {
            "states": np.zeros((jobs, self._state_size)),
            "seeds": seeds.astype(np.int64),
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
            (self._env.reset.address, self._env.step.address),
            (self._packing.layout, architecture.actions.slots),
            kernel_members(plan.population),
            (np.ascontiguousarray(order.reshape(jobs, -1)), turn_length, limit, self._horizon, bias, seeds),
            tuple(carried.values()),
            (*totals, trajectory.terminated.ravel(), trajectory.truncated.ravel()),
            (
                record.observations, record.recurrent, record.activations, record.actions,
                record.next_observations, record.rewards, ends,
            ),
        )  # fmt: skip
        step_work = self._packing.member_size + self._env.work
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
        self._open = fitted(state, self._state_size)
        return 0

    def close(self) -> None:
        self._pool.shutdown()
