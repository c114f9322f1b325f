"""Evolution as an algorithm for the training loop. `EvolutionLearner.advance` is one generation, top to bottom."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from threadpoolctl import threadpool_limits

from gres_gym.algorithms.base import Method, Problem
from gres_gym.algorithms.interface import Job
from gres_gym.algorithms.memory import check_evolution_memory
from gres_gym.algorithms.side_work import SideWork
from gres_gym.arrays import on_device, to_numpy
from gres_gym.envs.task import Task
from gres_gym.errors import GresError, UsageError
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.normaliser import Normaliser, Scaling
from gres_gym.policy.policy import Policy
from gres_gym.rollout.episodes import Episodes, EpisodeTracker
from gres_gym.rollout.placement import Placement, Resources, place, training_collector
from gres_gym.rollout.workers import WorkerPool
from gres_gym.state import State, Stateful, prefixed, section

_INHERITED_OBSERVATIONS = 100_000  # How firmly a run holds to the normaliser of the policy it starts from.


class EvolutionLearner(Stateful):
    checkpoint_keys: ClassVar = {
        "method": "method",
        "normaliser": "normaliser",
        "episodes": "_tracker",
        "last_steps": "_last_steps",
        "longest_episode": "_longest_episode",
        "masked": "_masked",
    }

    def __init__(self, method: type[Method], job: Job, pool: WorkerPool) -> None:
        self._method_class, self._job, self._stack = method, job, ExitStack()
        architecture, init, placement = job.architecture, job.init, job.placement
        is_on_device = placement.backend == "compiled" or job.task.vector_device is not None
        self._device = placement.device if method.runs_on_tensors and is_on_device else None
        first = init.parameters if init else architecture.network.initial(np.random.default_rng([job.seed, 1, 1]))
        self.method = self._new_method(first)
        self.normaliser = Normaliser(architecture.observations, self.method.parent, job.task.traits.first_observations)
        self._fixed_scaling = init.scaling if init else Scaling.identity(architecture.observations.size)
        # A policy that was trained on raw observations would be thrown off by a normaliser.
        self._normalises = job.settings.normalise and (not init or init.scaling.is_standardising)
        if init and self._normalises:
            self.normaliser.start_from(init.scaling, _INHERITED_OBSERVATIONS)
        self._last_steps = self._longest_episode = 0
        self._masked = job.task.traits.gives_masks
        with ExitStack() as stack:
            self._collector = stack.enter_context(closing(training_collector(job.task, architecture, placement, pool)))
            self._tracker = EpisodeTracker(self._collector, job.settings.groups)
            # Once glibc has freed a block this large, it stops handing each generation's arrays back to the system.
            np.empty(30 * 2**20, np.uint8)
            self._collector.collect(self.method.plan(), self._scaling(), 0)
            # Our matrices are small, so threads would only fight the workers for their cores. torch is loaded by now.
            stack.enter_context(threadpool_limits(1))
            self._side_work = stack.enter_context(closing(SideWork(pool if placement.trains_in_pool else None)))
            self._stack = stack.pop_all()

    def advance(self, steps_left: int, seconds_left: float, before_cut: Callable[[], None]) -> Episodes | None:
        # 1. Ask: the method perturbs its parent, and says how the members shall take turns.
        plan, scaling, task = self.method.plan(), self._scaling(), self._job.task

        # 2. Fit that into the budget. Whole episodes may be shorter than the time limit, so they are
        # played for as long as a generation like the last still fits.
        lanes, wanted = task.lanes_stepped(plan.population.groups) * plan.seeds.shape[1], plan.length(task.horizon)
        limit = min(wanted, steps_left // lanes)
        if limit < wanted and (plan.rounds or not limit or steps_left < self._last_steps):
            return None

        # 3. Collect: the bank runs the members, and the envs step. Meanwhile the method may learn from older steps.
        plan = replace(plan, expected_length=self._longest_episode) if self._job.placement.device else plan
        with self._side_work.alongside(self.method.side_work(scaling)):
            trajectory = self._collector.collect(plan, scaling, limit, seconds_left).to(self._device)
        self._masked |= trajectory.masked
        if trajectory.timed_out:
            self.restart_episodes()
            steps = int(trajectory.steps.sum()) + int(trajectory.idle_steps)
            return Episodes(steps, compile_seconds=self._side_work.compile_seconds)
        if limit < wanted and not (trajectory.terminated | trajectory.truncated).all():
            before_cut()

        # 4. Count the episodes that ended, and deal with any that met a NaN.
        trajectory, episodes = self._tracker.add(trajectory)
        self._last_steps, self._longest_episode = episodes.steps, int(episodes.lengths.max(initial=0))
        if self.method.needs_staggered_episodes:
            self._tracker.stagger(limit)

        # 5. Update the parent, and the normaliser for the next generation.
        self.method.learn(plan, trajectory, scaling)
        self.normaliser.add(trajectory.counted_steps, trajectory.moments.sum((0, 1)))
        return episodes._replace(compile_seconds=self._side_work.compile_seconds)

    def _new_method(self, parent: np.ndarray) -> Method:
        job = self._job
        problem = Problem(job.architecture, job.task.horizon)
        return self._method_class(on_device(parent, self._device), job.settings, job.seed, problem)

    def _scaling(self) -> Scaling:
        return self.normaliser.scaling() if self._normalises else self._fixed_scaling

    def restart_episodes(self) -> None:
        self._tracker.restart()

    def policy(self) -> Policy:
        architecture, (mean, scale, limit) = self._job.architecture, self._scaling()
        parameters = np.array(to_numpy(self.method.best_guess()), np.float32)
        if not np.isfinite(parameters).all():
            raise GresError("the weights are no longer finite, so they are not kept; use a smaller learning_rate")
        noise = np.full(architecture.actions.outputs, self._job.settings.action_noise, np.float32)
        return Policy(architecture, parameters, Scaling(to_numpy(mean), to_numpy(scale), limit), noise, self._masked)

    def diagnostics(self) -> dict[str, float]:
        return self.method.diagnostics()

    def state(self) -> State:
        return super().state() | prefixed("collector", self._collector.state())

    def restore(self, state: State) -> int:  # type: ignore[override]
        if section("method", state).keys() <= {"parent", "generation", "steps"}:
            # The method has changed since it was saved. It starts anew from the saved parent and counters.
            self.method = self._new_method(state["method.parent"])
        super().restore(super().state() | state)
        if not (open_episodes := section("collector", state)):
            self.restart_episodes()
        return self._collector.restore(open_episodes)

    def close(self) -> None:
        self._stack.close()


class Evolution:
    """A Method, as an Algorithm."""

    backends: tuple[str, ...] = ("gymnasium", "compiled", "ray")

    def __init__(self, method: type[Method]) -> None:
        self.method, self.Settings, self.default_steps = method, method.Settings, method.default_steps
        self.summary = (method.__doc__ or "").partition("\n")[0]

    def squash(self, values: Mapping[str, Any]) -> float:
        return 0.0

    def usual_policy(self, task: Task) -> str:
        return self.method.usual_policy(task.observation_space, task.traits.first_observations)

    def defaults_for(self, task: Task, given: Mapping[str, Any]) -> dict[str, Any]:
        return self.method.defaults_for(task.observation_space, task.action_space, given, task.lanes)

    def least_default_steps(self, task: Task, settings: Any) -> int:
        """A wide vector env makes every generation long, and a run still needs enough of them."""
        lanes = task.lanes_stepped(settings.groups) if task.vector else 0
        return self.method.least_generations * lanes * settings.lane_steps(min(task.horizon, 200))

    def place(self, resources: Resources, task: Task, architecture: Architecture, settings: Any) -> Placement:
        placement = place(resources, task, architecture, settings)
        check_evolution_memory(self.method, settings, task, architecture, placement)
        least = task.lanes_stepped(settings.groups) * settings.lane_steps(1)
        if resources.steps is not None and resources.steps < least:
            raise UsageError(
                f"steps={resources.steps} is less than one generation takes; give {least} or more, "
                f"or {'fewer lanes' if task.vector else 'a smaller population'}"
            )
        return placement

    def learner(self, job: Job, pool: WorkerPool) -> EvolutionLearner:
        return EvolutionLearner(self.method, job, pool)
