"""The learner for every evolution method: ask, play, clean, tell."""

from collections.abc import Callable
from contextlib import ExitStack, closing

import numpy as np

from gres_gym.arenas.batches import TensorBatch, UserBatch
from gres_gym.arenas.compiled import CompiledArena
from gres_gym.arenas.crew import Crew
from gres_gym.arenas.gymnasium import TRAINING_LANES, GymnasiumArena
from gres_gym.arenas.plan import Arena, Steps
from gres_gym.arenas.vector import VectorArena
from gres_gym.arrays import namespace, on_device, to_numpy
from gres_gym.errors import GresError
from gres_gym.methods.base import Method, Problem
from gres_gym.policy.observations import Normaliser, Scaling
from gres_gym.policy.policy import Policy
from gres_gym.state import State, Stateful, prefixed, section
from gres_gym.training.job import Job
from gres_gym.training.learner import Advance
from gres_gym.training.placement import compiled_dynamics

_INHERITED_OBSERVATIONS = 100_000  # How firmly a run holds to the normaliser of the policy it starts from.


def open_arena(job: Job, crew: Crew, stack: ExitStack) -> Arena:
    task, architecture, (backend, device, workers, _) = job.task, job.architecture, job.placement
    if task.vector:
        return VectorArena(UserBatch(task.vector, architecture), architecture, device)
    if backend == "compiled" and (dynamics := compiled_dynamics(task)):
        if device:
            return VectorArena(TensorBatch(dynamics, task.horizon, device), architecture, device)
        return stack.enter_context(closing(CompiledArena(dynamics, task.horizon, architecture, workers)))
    return GymnasiumArena(crew, "training", task.lanes or TRAINING_LANES, architecture.runs_on_numba(device))


class _OpenTotals(Stateful):
    """The return and length so far of each streaming group's open episode."""

    def __init__(self, groups: int) -> None:
        self.totals = np.zeros((2, groups))

    def add(self, record: Steps) -> tuple[int, float, float]:
        """The number, total return and total length of the episodes that ended."""
        valid = to_numpy(record.valid)
        ended = to_numpy(record.terminated | record.truncated) & valid
        gains = np.array([to_numpy(record.rewards), valid], np.float64)
        open_after = ~np.logical_or.accumulate(ended[:, ::-1], axis=1)[:, ::-1]
        before = self.totals + gains.sum(axis=2)
        self.totals = self.totals * open_after[:, 0] + np.vecdot(gains, open_after)
        returns, lengths = (before - self.totals).sum(axis=1)
        return int(ended.sum()), float(returns), float(lengths)


class Evolution(Stateful):
    def __init__(self, job: Job, arena: Arena) -> None:
        self._job, self._arena, self._settings = job, arena, job.settings
        architecture, seed = job.architecture, job.request.seed
        on_tensors = job.method.runs_on_tensors and job.placement.backend in ("compiled", "vector")
        self._device = job.placement.device if on_tensors else None
        self._groups = job.settings.population // job.settings.group_size
        parent = job.init.parameters if job.init else architecture.network.initial(np.random.default_rng([seed, 1, 1]))
        self.method: Method = job.method(
            on_device(parent, self._device), job.settings, seed, Problem(architecture, job.task.horizon)
        )
        self.normaliser = Normaliser(architecture.observations)
        self._fixed = job.init.scaling if job.init else Scaling.identity(architecture.observations.size)
        # A policy that was trained on raw observations would be thrown off by a normaliser.
        self._adapts = job.settings.normalise and (not job.init or job.init.scaling.limit < 1e30)
        if job.init and self._adapts:
            self.normaliser.start_from(job.init.scaling, _INHERITED_OBSERVATIONS)
        self.open_totals = _OpenTotals(self._groups if job.settings.streams else 0)
        self.last_steps = 0
        # Once glibc has freed a block this large, it stops handing each generation's arrays back to the system.
        np.empty(30 * 2**20, np.uint8)
        arena.play(self.method.plan(), self._scaling(), 0)

    def _scaling(self) -> Scaling:
        return self.normaliser.scaling() if self._adapts else self._fixed

    def advance(self, steps_left: int, before_cut: Callable[[], None]) -> Advance | None:
        plan, scaling, task = self.method.plan(), self._scaling(), self._job.task
        lanes = task.lanes_stepped(plan.population.groups) * plan.seeds.shape[1]
        wanted = task.horizon if plan.schedule is None else plan.schedule.shape[1] * plan.turn_length
        limit = min(wanted, steps_left // lanes)
        # Episodes may be shorter than the time limit, so play on while a generation like the last still fits.
        if limit < wanted and (plan.schedule is not None or not limit or steps_left < self.last_steps):
            return None
        trace = self._arena.play(plan, scaling, limit).to(self._device)
        xp = namespace(trace.scores)
        if limit < wanted and not xp.all(trace.finished):
            before_cut()
        played, sound = int(trace.steps.sum()), trace.sound()
        self.last_steps, dropped = played + trace.idle_steps, int((~sound).sum())
        if dropped:
            trace = trace.keep(sound)
            played = int(trace.steps.sum())
        self.method.learn(plan, trace, scaling)
        if not xp.isfinite(self.method.parent).all():
            raise GresError("the weights are no longer finite, so this step is not kept; use a smaller learning_rate")
        self.normaliser.add(played, xp.sum(trace.sums, axis=(0, 1)))
        if trace.record is None:
            return Advance(self.last_steps, plan.seeds.size - dropped, float(trace.scores.sum()), played, dropped)
        ended = self.open_totals.add(trace.record)
        if dropped:
            self._abandon(np.flatnonzero(~to_numpy(sound)))
        return Advance(self.last_steps, *ended, dropped)

    def _abandon(self, groups: np.ndarray) -> None:
        self._arena.abandon(groups)
        self.open_totals.totals[:, groups] = 0

    def restart_episodes(self) -> None:
        if self._settings.streams:
            self._abandon(np.arange(self._groups))

    def policy(self) -> Policy:
        architecture = self._job.architecture
        noise = np.full(architecture.actions.outputs, self._settings.action_noise, np.float32)
        parameters = np.array(to_numpy(self.method.best_guess()), np.float32)
        return Policy(architecture, parameters, self._scaling(), noise, self._arena.masked)

    def diagnostics(self) -> dict[str, float]:
        return self.method.diagnostics()

    def state(self) -> State | None:  # type: ignore[override]
        episodes = self._arena.state()
        return None if episodes is None else super().state() | prefixed("arena", episodes)

    def restore(self, state: State) -> int:  # type: ignore[override]
        super().restore(state)
        return self._arena.restore(section("arena", state))
