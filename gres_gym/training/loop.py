"""The one training loop: budget, looks at the policy, metrics and checkpoints, for every algorithm."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from time import perf_counter
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from gres_gym.arenas.crew import Crew, OneProcess, Processes, Setup
from gres_gym.errors import EnvError
from gres_gym.methods.base import Method
from gres_gym.seeding import SCORING, episode_seeds
from gres_gym.state import Stateful, prefixed, section
from gres_gym.training.evaluation import NOT_FINITE, Evaluator
from gres_gym.training.evolution import Evolution, open_arena
from gres_gym.training.folder import RunFolder
from gres_gym.training.job import Job
from gres_gym.training.judge import Judge
from gres_gym.training.learner import Advance, Learner
from gres_gym.training.progress import Callback, Progress, TensorBoardLog
from gres_gym.training.record import Point, Run
from gres_gym.training.request import label

_RECENT_EPISODES = 20
_FAULT_WINDOW, _FREQUENT_FAULTS = 200, 0.25
_CHECKPOINT_TIME_SHARE = 0.02


def open_crew(job: Job) -> Crew:
    backend, device, workers, _ = job.placement
    is_evolution = issubclass(job.method, Method)
    makers = {"training": job.task.make, "evaluation": job.eval_task.make}
    setup = Setup(makers, job.architecture, device if backend != "compiled" and is_evolution else None)
    if backend == "ray":
        from gres_gym.arenas.cluster import RayCrew

        return RayCrew(setup, workers, job.request.address, job.settings.stall_seconds)
    if backend == "gymnasium" and workers > 1 and is_evolution:
        return Processes(setup, workers, job.settings.stall_seconds)
    return OneProcess(setup)


def run_job(job: Job, folder: RunFolder, callbacks: Sequence[Callback], began: float) -> Run:
    folder.write_request(job.request.stored())
    if job.init:
        job.init.save(folder.initial)
    with ExitStack() as stack:
        crew = stack.enter_context(closing(open_crew(job)))
        if issubclass(job.method, Method):
            # Our matrices are small, so BLAS threads would only fight the workers for their cores.
            stack.enter_context(threadpool_limits(1))
            learner: Learner = Evolution(job, open_arena(job, crew, stack))
        else:
            learner = stack.enter_context(closing(job.method.learner(job)))
        if job.placement.backend == "ray":  # Only now is the cluster's size known.
            job = replace(job, placement=job.placement._replace(workers=crew.size))
        evaluator = Evaluator(job.eval_task, job.architecture, crew, crew.device)
        loop = _Loop(job, folder, learner, evaluator, began)
        if job.request.tensorboard:
            callbacks = [stack.enter_context(closing(TensorBoardLog(folder.path, loop.steps))), *callbacks]
        return loop.finish(loop.train(callbacks))


class _Loop(Stateful):
    def __init__(self, job: Job, folder: RunFolder, learner: Learner, evaluator: Evaluator, began: float) -> None:
        self._job, self._folder, self._learner, self._began = job, folder, learner, began
        self.evaluator, self.judge = evaluator, Judge(job, evaluator, learner.policy())
        self.steps = self.generations = self.dropped = self.repeated_steps = self.next_row = 0
        self.train_seconds = self.earlier_seconds = 0.0
        # Fading sums over recent episodes.
        self.episodes = self.returns = self.lengths = self.tried = self.faults = 0.0
        self._rows: list[dict[str, Any]] = []
        self._eval_return: float | None = None
        self._next_checkpoint = perf_counter() + job.settings.checkpoint_seconds
        self._is_cut = False
        if saved := folder.checkpoint():
            self._rows, state = saved
            self.restore(state)
            self.repeated_steps += learner.restore(section("learner", state))
        evaluator.steps += job.placement.probe_steps

    def train(self, callbacks: Sequence[Callback]) -> str:
        """Train until something ends the run, and return what did."""
        steps, seconds = self._job.request.steps or 2**62, self._job.request.seconds or math.inf
        while not self.judge.target_met:
            if self.train_seconds >= seconds:
                return "seconds"
            began = perf_counter()
            advance = self._learner.advance(steps - self.steps, self._before_cut)
            if advance is None:
                return "steps"
            self.train_seconds += perf_counter() - began
            self._count(advance)
            row = self._look_and_log()
            if callbacks:
                fraction = min(max(self.steps / steps, self.train_seconds / seconds), 1.0)
                progress = Progress(
                    self.steps, self.generations, self.train_seconds, fraction,
                    self._train_return(), self._eval_return, self._learner.policy, row,
                )  # fmt: skip
                answers = [callback(progress) for callback in callbacks]
                if any(answer is not None and not answer for answer in answers):
                    return "callback"
            if perf_counter() >= self._next_checkpoint:
                self._checkpoint()
        return "target"

    def _count(self, advance: Advance) -> None:
        self.steps, self.generations = self.steps + advance.steps, self.generations + 1
        kept = max(0.0, 1 - advance.episodes / _RECENT_EPISODES)
        self.episodes = kept * self.episodes + advance.episodes
        self.returns = kept * self.returns + advance.total_return
        self.lengths = kept * self.lengths + advance.total_length
        tried = advance.episodes + advance.dropped
        kept = max(0.0, 1 - tried / _FAULT_WINDOW)
        self.tried, self.faults = kept * self.tried + tried, kept * self.faults + advance.dropped
        self.dropped += advance.dropped
        if self.faults > max(20, _FREQUENT_FAULTS * self.tried):
            raise EnvError(f"{NOT_FINITE} in {self.faults / self.tried:.0%} of recent episodes; fix the env")

    def _train_return(self) -> float | None:
        return self.returns / self.episodes if self.episodes else None

    def _look_and_log(self) -> dict[str, Any] | None:
        looked, length = None, self.lengths / self.episodes if self.episodes else None
        if self.steps >= self.judge.next_look:
            before = self.evaluator.steps
            looked = self.judge.look(
                self._learner.policy(), self.steps, self.train_seconds, length or self._job.task.horizon
            )
            self._eval_return = self._eval_return if looked is None else looked
            if self._job.task.lanes and self.evaluator.steps > before:
                self._learner.restart_episodes()
        if looked is None and self.steps < self.next_row:
            return None
        # Rows thin out as the run goes on, so that their number hardly grows with its length.
        self.next_row = self.steps + max(self.steps // 50, self._job.settings.decay_steps // 200)
        row = {"steps": self.steps, "seconds": self.train_seconds, "generation": self.generations}
        self._rows.append(
            row
            | {"train_return": self._train_return(), "episode_length": length, "eval_return": looked}
            | self._learner.diagnostics()
        )
        return self._rows[-1]

    def _before_cut(self) -> None:
        """The checkpoint stays where a run with a larger budget would still be the same."""
        self._checkpoint()
        self._is_cut = True

    def _checkpoint(self) -> None:
        if self._is_cut or (learnt := self._learner.state()) is None:
            return
        began = perf_counter()
        state = self.state() | prefixed("learner", learnt) | {"earlier_seconds": np.asarray(self._total_seconds())}
        self._folder.write_checkpoint(self._rows, state)
        self._folder.write_results(self._learner.policy(), self._rows)
        spent = perf_counter() - began
        interval = self._job.settings.checkpoint_seconds
        self._next_checkpoint = perf_counter() + (interval and max(interval, spent / _CHECKPOINT_TIME_SHARE))

    def _total_seconds(self) -> float:
        return self.earlier_seconds + perf_counter() - self._began

    def finish(self, stopped_by: str) -> Run:
        request, settings, placement, judge = (self._job.request, self._job.settings, self._job.placement, self.judge)
        if self._job.task.vector:
            self._learner.restart_episodes()
        self._checkpoint()
        policy, policy_steps = judge.choose(self._learner.policy(), self.steps)
        self._folder.write_results(policy, self._rows)
        score = self.evaluator.score(policy, episode_seeds(SCORING, (request.seed,), settings.eval_episodes))
        hope = score.mean_return + 2 * score.std_return / math.sqrt(score.episodes)
        judge.confirm(policy, self.steps, self.train_seconds, hope)
        reached = judge.reached_steps >= 0
        run = Run(
            **score.model_dump(),
            algo=label(request.algo),
            env=self._job.task.name,
            seed=request.seed,
            backend=placement.backend,
            device=placement.device or "cpu",
            workers=placement.workers,
            preset=request.preset,
            steps=self.steps,
            eval_steps=self.evaluator.steps,
            validation_steps=judge.validation_steps,
            repeated_steps=self.repeated_steps,
            generations=self.generations,
            train_seconds=self.train_seconds,
            total_seconds=self._total_seconds(),
            policy_steps=policy_steps,
            dropped_episodes=self.dropped + self.evaluator.dropped,
            stopped_by=stopped_by,
            threshold=request.threshold,
            threshold_steps=judge.reached_steps if reached else None,
            threshold_seconds=judge.reached_seconds if reached else None,
            curve=[
                Point(r["steps"], r["seconds"], r["eval_return"]) for r in self._rows if r["eval_return"] is not None
            ],
            run_dir=self._folder.path,
        )
        self._folder.write_summary(run)
        return run
