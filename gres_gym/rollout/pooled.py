"""The collector for any Gymnasium env: it deals groups out to lanes, and lanes out to a pool's workers."""

import math
from functools import cache
from typing import Any

import numpy as np

from gres_gym.envs.task import Task
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.normaliser import Scaling
from gres_gym.rollout.gymnasium_lanes import Batch, OpenEpisode
from gres_gym.rollout.trajectory import Plan, Trajectory, Transitions, joined
from gres_gym.rollout.workers import Call, WorkerPool
from gres_gym.state import State

TRAINING_LANES, EVALUATION_LANES = 64, 16
TORCH_BATCH, NUMBA_BATCH = 8, 32
_MOST_BALANCED = 2048  # Among more groups, the lengths even out by themselves.
_LEAST_STEP_TO_BALANCE = 70e-6  # Balancing takes narrow batches, whose fixed costs would outweigh a cheaper step.
_BATCH_STEP_SECONDS = 0.1  # The clock is read between a batch's steps, so a slow env gets narrow batches.


class PooledCollector:
    """A group's lane, and so the history of its env instance, does not depend on the pool's size.

    Where an episode depends on its seed alone, that does not matter, and episodes go to whichever worker is free.
    """

    def __init__(self, pool: WorkerPool, role: str, lanes: int, architecture: Architecture, task: Task) -> None:
        self._pool, self._role, self._lanes = pool, role, lanes
        on_numba, step_seconds = architecture.runs_on_numba(pool.device), task.traits.step_seconds + 1e-9
        if on_numba:
            self._block, self._width = 1, max(1, min(NUMBA_BATCH, int(_BATCH_STEP_SECONDS / step_seconds)))
        elif pool.device == "cuda":
            self._block, self._width = 1, 2**31
        else:  # torch's rounding varies with the batch, so the batches must not depend on the pool either.
            self._block = self._width = TORCH_BATCH
        can_balance = on_numba and pool.queue is not None and task.depends_on_seed_alone
        self._balances = can_balance and step_seconds > _LEAST_STEP_TO_BALANCE
        self._lengths_vary = False
        self._open: dict[int, tuple[int, list[np.ndarray], np.ndarray]] = {}
        self._abandoned: set[int] = set()
        self._shares = cache(self._deal)

    def _owner(self, lane: Any) -> Any:
        return lane // self._block % self._pool.size

    def _deal(self, groups: int, lane_count: int) -> dict[int, list[tuple[np.ndarray, list[int]]]]:
        """Each worker's batches: their groups, and the lane of each."""
        lanes = np.arange(groups) % lane_count
        owners, shares = self._owner(lanes), {}
        for worker in np.unique(owners).tolist():
            own = np.flatnonzero(owners == worker)
            width = min(self._width, len(np.unique(lanes[own])))
            shares[worker] = [(x, lanes[x].tolist()) for x in np.split(own, range(width, len(own), width))]
        return shares

    def collect(self, plan: Plan, scaling: Scaling, limit: int, seconds: float = math.inf) -> Trajectory:
        is_balanced = self._lengths_vary and limit and not plan.rounds and plan.population.groups <= _MOST_BALANCED
        trajectory = (self._balanced if is_balanced else self._dealt)(plan, scaling, limit, seconds)
        self._lengths_vary = self._balances and bool(np.ptp(trajectory.steps.sum(axis=(1, 2))))
        return trajectory

    def _balanced(self, plan: Plan, scaling: Scaling, limit: int, seconds: float) -> Trajectory:
        """Batches shrink as the groups run out, so that the workers end together."""
        workers, left, parts = range(self._pool.size), np.arange(plan.population.groups), list[np.ndarray]()
        while len(left):
            width = min(max(len(left) // (3 * len(workers)), 1), self._width)
            parts, left = [*parts, left[:width]], left[width:]
        for number in (*range(len(parts)), *(None for _ in workers)):
            self._pool.queue.put(number)
        call = Call(self._role, "collect_while_any", (plan, parts, scaling, limit, seconds))
        played = dict(pair for reply in self._pool.run(dict.fromkeys(workers, call), self.catch_up) for pair in reply)
        return joined([played[number] for number in range(len(parts))], parts)

    def _dealt(self, plan: Plan, scaling: Scaling, limit: int, seconds: float) -> Trajectory:
        groups, calls, dealt = plan.population.groups, {}, []
        for worker, share in self._shares(groups, groups if plan.rounds else self._lanes).items():
            batches = [Batch(plan.subset(own), lanes) for own, lanes in share]
            abandoned = [lane for lane in self._abandoned if self._owner(lane) == worker]
            calls[worker] = Call(self._role, "collect", (batches, scaling, limit, seconds, abandoned))
            dealt += [own for own, _ in share]
        trajectory = joined([part for reply in self._pool.run(calls, self.catch_up) for part in reply], dealt)
        self._abandoned = set()
        if trajectory.transitions:
            self._log_open_episodes(plan, trajectory.transitions, trajectory.recurrent[:, 0])
        return trajectory

    def _log_open_episodes(self, plan: Plan, record: Transitions, recurrent: np.ndarray) -> None:
        ended = record.terminated | record.truncated
        firsts = (ended * np.arange(1, ended.shape[1] + 1)).max(axis=1).tolist()
        for lane, first in enumerate(firsts):
            is_new = first or lane not in self._open
            seed, actions = (int(plan.seeds[lane, 0]) + first, []) if is_new else self._open[lane][:2]
            actions.append(record.actions[lane, first:].copy())
            self._open[lane] = seed, actions, recurrent[lane]

    def _episodes(self) -> dict[int, OpenEpisode]:
        return {lane: OpenEpisode(seed, np.concatenate(x), last) for lane, (seed, x, last) in self._open.items()}

    def catch_up(self, worker: int) -> Call:
        own = {lane: episode for lane, episode in self._episodes().items() if self._owner(lane) == worker}
        return Call(self._role, "replay", (own,))

    def abandon(self, groups: np.ndarray) -> bool:
        self._abandoned |= {lane for lane in groups.tolist() if self._open.pop(lane, None)}
        return True

    def state(self) -> State:
        return {
            f"{lane}.{key}": np.asarray(value)
            for lane, episode in self._episodes().items()
            for key, value in zip(("seed", "actions", "recurrent"), episode, strict=True)
        }

    def restore(self, state: State) -> int:
        lanes = sorted({int(key.split(".")[0]) for key in state})
        self._open = {n: (int(state[f"{n}.seed"]), [state[f"{n}.actions"]], state[f"{n}.recurrent"]) for n in lanes}
        workers = sorted({self._owner(lane) for lane in lanes})
        return sum(self._pool.run({worker: self.catch_up(worker) for worker in workers}, self.catch_up))

    def close(self) -> None:
        """The envs are the pool's to close."""
