"""The one training loop: budget, validation, metrics and checkpoints, for every algorithm."""

import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from time import perf_counter
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gres_gym.algorithms.interface import Learner
from gres_gym.envs.global_generators import seeded_globals
from gres_gym.policy.policy import Policy
from gres_gym.rollout.placement import open_pool
from gres_gym.rollout.workers import Setup, WorkerPool
from gres_gym.runs.folder import RunFolder
from gres_gym.runs.migrations import with_normaliser_floors
from gres_gym.runs.policy_file import write_policy
from gres_gym.runs.summary import Evaluation, Point, Run
from gres_gym.seeding import SCORING, episode_seeds
from gres_gym.state import State, Stateful, prefixed, section
from gres_gym.training import notes
from gres_gym.training.display import Display
from gres_gym.training.evaluation import CHEAP_STEPS, Allowance, Evaluator, failures_as_worst
from gres_gym.training.experiment import Experiment
from gres_gym.training.progress import Callback, Progress, TensorBoardLog
from gres_gym.training.recent import RecentEpisodes
from gres_gym.training.request import label
from gres_gym.training.selection import Candidate, Selector
from gres_gym.training.stored import stored

_CHECKPOINT_TIME_SHARE = 0.02
_SCORING_EPISODES, _SCORING_SECONDS = 50, 5.0


def run_experiment(
    experiment: Experiment,
    folder: RunFolder,
    began: float,
    start: Candidate | None = None,
    callbacks: Sequence[Callback] = (),
    display: Display | None = None,
) -> Run:
    """Train in a claimed folder, from its checkpoint if it has one. `start` is a saved policy that must not be lost."""
    config, job = experiment.config, experiment.job
    if start is None and job.init:
        start = Candidate(job.init, 0)
    if is_new := not folder.started:
        if job.init:
            write_policy(folder.initial, job.init)
        folder.write_manifest(stored(config), start.steps if start else None)
    if config.watch or config.target is not None:
        job.task.build_evaluation_vector()
    makers = {"training": job.task.make_training, "validation": job.task.make, "test": experiment.test_task.make}
    with ExitStack() as stack:
        stack.enter_context(seeded_globals(config.seed))
        pool = open_pool(
            Setup(makers, job.architecture, None), job.placement, config.address, job.settings.stall_seconds
        )
        stack.enter_context(closing(pool))
        learner = stack.enter_context(closing(experiment.algorithm.learner(job, pool)))
        loop = _Loop(experiment, folder, learner, pool, began, start, display or Display(), is_new)
        board = stack.enter_context(closing(TensorBoardLog(folder.path, loop.steps))) if config.tensorboard else None
        return loop.finish(loop.train(callbacks, board))


class _Snapshot(NamedTuple):
    rows: list[dict[str, Any]]
    state: State
    policy: Policy


class _Loop(Stateful):
    checkpoint_keys: ClassVar = {
        "selector": "_selector",
        "recent": "_recent",
        "steps": "steps",
        "generations": "_generations",
        "repeated_steps": "_repeated_steps",
        "next_row": "_next_row",
        "train_seconds": "_train_seconds",
        "earlier_seconds": "_earlier_seconds",
    }

    def __init__(
        self,
        experiment: Experiment,
        folder: RunFolder,
        learner: Learner,
        pool: WorkerPool,
        began: float,
        start: Candidate | None,
        display: Display,
        is_new: bool,
    ) -> None:
        self._experiment, self._config, self._job = experiment, experiment.config, experiment.job
        self._folder, self._learner, self._pool, self._began = folder, learner, pool, began
        self._start, self._display, self._first_policy = start, display, self._job.init or learner.policy()
        self._has_written = is_new  # Until a resumed run has something to save, its folder stays as it was.
        self._evaluator = Evaluator(self._job.task, self._job.architecture, pool, "validation")
        self._selector = Selector(self._config, self._job.settings, self._evaluator, self._first_policy)
        self._recent = RecentEpisodes()
        self.steps = self._generations = self._repeated_steps = self._next_row = 0
        self._train_seconds = self._earlier_seconds = 0.0
        self._rows: list[dict[str, Any]] = []
        self._eval_return: float | None = None
        self._next_checkpoint = perf_counter() + self._job.settings.checkpoint_seconds
        self._at_cut: _Snapshot | None = None
        if saved := folder.checkpoint():
            self._rows, state = saved[0], with_normaliser_floors(saved[1], self._job.architecture.observations)
            self.restore(self.state() | state)
            self._repeated_steps += learner.restore(section("learner", state))
        if folder.finished:  # The last checkpoint came before the last evaluations.
            self._evaluator.steps = folder.summary().eval_steps
        self._evaluator.steps += sum(task.traits.steps for task in {self._job.task, experiment.test_task})

    def train(self, callbacks: Sequence[Callback], board: TensorBoardLog | None) -> str:
        """Train until something ends the run, and return what did."""
        steps, seconds = self._config.steps or 2**62, self._config.seconds or math.inf
        while not self._selector.target_met:
            if self._train_seconds >= seconds:
                return "seconds"
            began = perf_counter()
            episodes = self._learner.advance(steps - self.steps, seconds - self._train_seconds, self._before_cut)
            if episodes is None:
                return "steps"
            self._train_seconds += perf_counter() - began - episodes.compile_seconds
            self.steps, self._generations = self.steps + episodes.steps, self._generations + 1
            self._recent.add(episodes)
            fraction = min(max(self.steps / steps, self._train_seconds / seconds), 1.0)
            row = self._log(self._evaluate(fraction), board)
            shown = self._recent.mean_return if self._eval_return is None else self._eval_return
            self._display.training(self.steps, self._train_seconds, fraction, shown)
            if callbacks:
                progress = Progress(
                    self.steps, self._generations, self._train_seconds, fraction,
                    self._recent.mean_return, self._eval_return, self._learner.policy, row or self._row(None),
                )  # fmt: skip
                answers = [callback(progress) for callback in callbacks]
                if any(answer is not None and not answer for answer in answers):
                    return "callback"
            if perf_counter() >= self._next_checkpoint and not self._at_cut:
                self._checkpoint()
        return "target"

    def _evaluate(self, fraction: float) -> float | None:
        evaluates, validates = self._selector.due(self.steps, self._recent.mean_length or self._job.task.horizon)
        if not evaluates:
            return None
        if self._job.task.vector and self._evaluator.disturbs_training and not self._selector.watches:
            if self._recent.mean_return is not None:
                self._selector.offer(self._learner.policy(), self.steps, self._recent.mean_return)
            return None
        self._display.evaluating(self.steps, fraction)
        self._selector.worst_return = self._recent.lowest
        self._eval_return = self._selector.evaluate(self._learner.policy(), self.steps, self._train_seconds, validates)
        if self._evaluator.disturbs_training:
            self._learner.restart_episodes()
        return self._eval_return

    def _row(self, eval_return: float | None) -> dict[str, Any]:
        recent = self._recent
        row = {"steps": self.steps, "seconds": self._train_seconds, "generation": self._generations}
        returns = {"train_return": recent.mean_return, "episode_length": recent.mean_length, "eval_return": eval_return}
        return row | returns | self._learner.diagnostics() | {f"info/{key}": x for key, x in recent.infos.items()}

    def _log(self, eval_return: float | None, board: TensorBoardLog | None) -> dict[str, Any] | None:
        if eval_return is None and self.steps < self._next_row:
            return None
        # Rows thin out as the run goes on, so that their number hardly grows with its length.
        self._next_row = self.steps + max(self.steps // 50, self._job.settings.decay_steps // 200)
        self._rows.append(self._row(eval_return))
        if board:
            board.write(self._rows[-1])
        return dict(self._rows[-1])

    def _snapshot(self) -> _Snapshot:
        policy, state = self._learner.policy(), self.state() | prefixed("learner", self._learner.state())
        return _Snapshot(list(self._rows), state | {"earlier_seconds": np.asarray(self._total_seconds())}, policy)

    def _before_cut(self) -> None:
        """The checkpoint stays where a run with a larger budget would still be the same."""
        if not self._at_cut:
            snapshot = self._snapshot()
            self._at_cut = snapshot._replace(state={key: value.copy() for key, value in snapshot.state.items()})

    def _checkpoint(self, snapshot: _Snapshot | None = None) -> None:
        began, folder = perf_counter(), self._folder
        rows, state, policy = snapshot or self._snapshot()
        if not self._has_written:
            folder.write_manifest(stored(self._config), self._start.steps if self._start else None)
            self._has_written = True
        folder.write_checkpoint(rows, state)
        if not (self._start and folder.has_policy):
            folder.write_policy(self._start.policy if self._start else policy)
        folder.write_metrics(self._rows)
        interval, spent = self._job.settings.checkpoint_seconds, perf_counter() - began
        self._next_checkpoint = perf_counter() + (interval and max(interval, spent / _CHECKPOINT_TIME_SHARE))

    def _total_seconds(self) -> float:
        return self._earlier_seconds + perf_counter() - self._began

    def _score(self, policy: Policy) -> tuple[Evaluation, np.ndarray]:
        """The policy's score on the test env, and the first policy's returns on a few of the same episodes."""
        task, episodes = self._experiment.test_task, self._job.settings.eval_episodes
        is_shared = task is self._job.task
        tester = self._evaluator if is_shared else Evaluator(task, self._job.architecture, self._pool, "test")
        seeds = episode_seeds(SCORING, (self._config.seed,), episodes or _SCORING_EPISODES)
        step_seconds = task.traits.step_seconds or self._train_seconds / max(self.steps, 1)
        seconds = max(self._train_seconds, _SCORING_SECONDS)
        allowance = Allowance(_SCORING_EPISODES, max(5 * self.steps, CHEAP_STEPS), seconds, step_seconds)
        outcomes = tester.play(policy, seeds) if episodes else tester.play_within(policy, seeds[0], allowance, True)
        score, first_returns = tester.score(outcomes), np.zeros(0)
        if not episodes and score.episodes < _SCORING_EPISODES:
            score.notes.append(f"episodes are dear here, so only {score.episodes} scored it; eval_episodes sets that")
        if score.episodes > 1:
            few = seeds[0] + np.arange(math.ceil(score.episodes / 5))
            first_returns = failures_as_worst(tester.play(self._first_policy, few).returns)
        if is_shared:
            upper_estimate = score.mean_return + 2 * (score.standard_error or 0)
            self._selector.confirm(policy, self.steps, self._train_seconds, upper_estimate)
        else:
            self._evaluator.steps += tester.steps
            self._evaluator.failed += tester.failed
        return score, first_returns

    def finish(self, stopped_by: str) -> Run:
        config, task, placement, selector = self._config, self._job.task, self._job.placement, self._selector
        self._display.show("choosing the policy and scoring it", 1.0)
        snapshot, last = self._at_cut or self._snapshot(), Candidate(self._learner.policy(), self.steps)
        if is_saved := self._has_written:
            self._checkpoint(snapshot)
        chosen = selector.choose(last, self._start)
        if is_saved and chosen is not self._start:
            self._folder.write_policy(chosen.policy)
        score, first_returns = self._score(chosen.policy)
        if not is_saved:
            self._checkpoint(snapshot)
            if chosen is not self._start:
                self._folder.write_policy(chosen.policy)
        said = notes.about_learning(self._recent, score, first_returns) + notes.about_early_ends(score, task)
        if chosen is self._start:
            said.insert(0, "no later policy beat the one that this run started from, so that one is kept")
        reached = selector.reached_steps >= 0
        run = Run(
            **score.model_dump(exclude={"returns", "notes", "dropped_episodes"}),
            notes=said + score.notes + notes.about_the_env(task),
            dropped_episodes=self._recent.failed + self._evaluator.failed,
            algo=label(config.algo),
            env=task.name,
            seed=config.seed,
            backend=placement.backend,
            device=placement.device or "cpu",
            workers=self._pool.size if placement.trains_in_pool else placement.workers,
            preset=config.preset,
            steps=self.steps,
            eval_steps=self._evaluator.steps,
            validation_steps=selector.validation_steps,
            repeated_steps=self._repeated_steps,
            generations=self._generations,
            train_seconds=self._train_seconds,
            total_seconds=self._total_seconds(),
            policy_steps=chosen.steps,
            stopped_by=stopped_by,
            threshold=config.threshold,
            threshold_steps=selector.reached_steps if reached else None,
            threshold_seconds=selector.reached_seconds if reached else None,
            curve=[
                Point(r["steps"], r["seconds"], r["eval_return"]) for r in self._rows if r["eval_return"] is not None
            ],
            run_dir=self._folder.path,
        )
        self._folder.write_summary(run)
        return run
