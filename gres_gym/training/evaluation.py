"""Playing a policy on whole episodes of the real Gymnasium env, and scoring it on them."""

import math
from collections.abc import Callable
from time import perf_counter
from typing import Any, ClassVar, NamedTuple

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from gres_gym.envs.sb3_vec_env import VecEnvAdapter
from gres_gym.envs.task import Task
from gres_gym.errors import EnvError
from gres_gym.memory import check_memory
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.policy import Policy
from gres_gym.population.population import Population
from gres_gym.rollout.batched_lanes import BatchedCollector
from gres_gym.rollout.pooled import EVALUATION_LANES, PooledCollector
from gres_gym.rollout.trajectory import Collector, Plan
from gres_gym.rollout.vector_env import VectorEnvSimulator
from gres_gym.rollout.workers import WorkerPool
from gres_gym.runs.summary import Evaluation
from gres_gym.state import Stateful

FAULT = "the env gave a NaN reward, or a NaN or infinite observation,"
CHEAP_STEPS = 10_000
"""So many steps of evaluation are never out of proportion, unless the env is slow."""
_MOST_EPISODES = 1000


class Outcomes(NamedTuple):
    """One entry an episode."""

    returns: np.ndarray
    """NaN for one that failed."""
    lengths: np.ndarray
    terminated: np.ndarray
    successes: np.ndarray
    """NaN where the env did not say."""
    checksums: np.ndarray
    """Of the observations, to tell episodes with one return apart."""

    def __add__(self, other: Any) -> Any:
        return Outcomes(*map(np.append, self, other))

    def distinct(self, first: int | None = None) -> int:
        rows = np.nan_to_num(np.stack([self.returns, self.lengths, self.checksums], axis=1)[:first])
        return len(np.unique(rows, axis=0))


class Allowance(NamedTuple):
    """What a default number of episodes may cost."""

    episodes: int
    steps: int
    seconds: float
    step_seconds: float


def check_evaluation_memory(episodes: int, architecture: Architecture) -> None:
    check_memory({"the results of evaluation (its episodes)": episodes * (48 * architecture.observations.size + 400)})


def mean_and_error(values: np.ndarray) -> tuple[float, float]:
    """An infinite mean, or a single value, has no error to speak of."""
    mean = -math.inf if (values == -math.inf).any() else float(values.mean())
    has_error = len(values) > 1 and math.isfinite(mean)
    return mean, float(values.std(ddof=1)) / math.sqrt(len(values)) if has_error else 0.0


def failures_as_worst(returns: np.ndarray, worst: float = math.inf) -> np.ndarray:
    """Leaving failed episodes out would flatter a policy that fails where it would have done badly."""
    failed = np.isnan(returns)
    return np.where(failed, -math.inf if failed.all() else min(worst, returns[~failed].min()), returns)


def play_out(
    env: Any, policy: Policy, observation: Any, info: dict[str, Any], after_step: Callable[[], Any] = int
) -> int:
    """Play one env to the end of its episode, or to a NaN, and return the steps taken."""
    architecture, state, steps, done = policy.architecture, None, 0, False
    while not done and not np.isnan(architecture.observations.flatten(observation)).any():
        allowed = architecture.actions.allowed(info.get("action_mask"))
        action, state = policy.predict(observation, state, action_mask=allowed)
        observation, _, terminated, truncated, info = env.step(action)
        steps, done = steps + 1, terminated or truncated
        after_step()
    return steps


class Evaluator(Stateful):
    """Every seed gets its one whole episode, so short episodes are not favoured."""

    checkpoint_keys: ClassVar = {"steps": "steps", "failed": "failed", "in_sequence": "_in_sequence"}

    def __init__(self, task: Task, architecture: Architecture, pool: WorkerPool, role: str) -> None:
        vector = task.evaluation_vector or task.vector
        self.task, self._lanes = task, vector.num_envs if vector else task.lanes or EVALUATION_LANES
        self.disturbs_training = bool(task.lanes) and not task.evaluation_vector
        self._collector: Collector
        if vector:
            simulator = VectorEnvSimulator(vector, task.vector_device, architecture, task.traits)
            self._collector = BatchedCollector(simulator, architecture, task.vector_device)
        else:
            self._collector = PooledCollector(pool, role, self._lanes, architecture, task)
        self.steps = self.failed = 0
        # Where the seed does not choose the episode, every new instance would start on the same few.
        has_instances = not vector or isinstance(vector.unwrapped, SyncVectorEnv | AsyncVectorEnv | VecEnvAdapter)
        self._in_sequence = has_instances and not task.traits.repeats_from_seed
        self._may_ignore_seeds = has_instances and not task.is_trusted

    def lanes_stepped(self, episodes: int) -> int:
        return -(-episodes // self._lanes) * self._lanes if self.task.vector else episodes

    def play(self, policy: Policy, seeds: np.ndarray) -> Outcomes:
        live = self.task.live
        if live and live.open:  # Training left the one instance in mid-episode.
            self.steps += play_out(live, policy, *live.open)
        outcomes, side_by_side = self._play(policy, seeds), min(len(seeds), self._lanes)
        if (
            self._may_ignore_seeds
            and not self._in_sequence
            and side_by_side > 1
            and outcomes.distinct(side_by_side) == 1
        ):
            self._in_sequence = True
            outcomes = self._play(policy, seeds)
        self.failed += int(np.isnan(outcomes.returns).sum())
        return outcomes

    def _play(self, policy: Policy, seeds: np.ndarray) -> Outcomes:
        table, horizon = seeds[None] if self._in_sequence else seeds[:, None], self.task.horizon
        plan = Plan(Population.copies(policy.parameters, len(table)), table, turn_length=horizon)
        played = self._collector.collect(plan, policy.scaling, horizon).to(None)
        self.steps += int(played.steps.sum()) + int(played.idle_steps)
        failed = played.failed().ravel()
        successes = played.infos.get("is_success", np.full(len(seeds), np.nan)).ravel()
        with np.errstate(invalid="ignore"):
            checksums = played.moments.reshape(len(seeds), -1) @ np.linspace(1, 2, played.moments[0, 0].size)
        returns = np.where(failed, np.nan, played.scores.ravel())
        return Outcomes(returns, played.steps.ravel(), played.terminated.ravel(), successes * ~failed, checksums)

    def play_within(self, policy: Policy, first_seed: int, allowance: Allowance, may_add: bool) -> Outcomes:
        """The usual episodes or as many as the allowance covers; with `may_add`, more if they are short and noisy."""
        began, most_steps, outcomes = perf_counter(), allowance.steps, None
        most_steps = min(most_steps, int(allowance.seconds / (allowance.step_seconds + 1e-12)))
        count = allowance.episodes if self.task.vector else most_steps // self.task.horizon
        done, count = 0, min(max(count, 1), allowance.episodes)
        while outcomes is None or count > 0:
            more = self.play(policy, first_seed + np.arange(done, done + count))
            outcomes, done = more if outcomes is None else outcomes + more, done + count
            length, wanted = outcomes.lengths.mean(), allowance.episodes
            if may_add and not self.task.vector and len(np.unique(outcomes.returns)) > 1:
                wanted = max(wanted, min(int(CHEAP_STEPS / length), _MOST_EPISODES))
            elapsed = perf_counter() - began
            in_time = int((allowance.seconds - elapsed) * done / elapsed) if elapsed > allowance.seconds / 5 else wanted
            count = min(wanted - done, int(most_steps / length) - done, in_time, 4 * done)
        return outcomes

    def score(self, outcomes: Outcomes) -> Evaluation:
        count, failed, task = len(outcomes.returns), np.isnan(outcomes.returns), self.task
        if failed.all() or (count >= 10 and failed.mean() > 0.5):
            raise EnvError(f"{FAULT} in {failed.sum()} of {count} evaluation episodes; fix the env")
        returns = failures_as_worst(outcomes.returns)
        (mean, error), notes = mean_and_error(returns), []
        if failed.any():
            notes.append(f"{failed.sum()} of the {count} episodes met a NaN; each counts as the worst of the others")
        if count > 1 and outcomes.distinct() == 1:
            notes.append(
                f"all {count} episodes were one and the same, so this is the score of a single scenario; "
                "if the env should vary, draw its start from self.np_random"
            )
        is_capped = (outcomes.lengths == task.horizon) & ~outcomes.terminated
        return Evaluation(
            mean_return=mean,
            std_return=returns.std() if math.isfinite(mean) else math.inf,
            standard_error=error if count > 1 and math.isfinite(mean) else None,
            episodes=count,
            mean_length=outcomes.lengths.mean(),
            termination_rate=outcomes.terminated.mean(),
            success_rate=None if np.isnan(outcomes.successes).all() else (outcomes.successes > 0).mean(),
            dropped_episodes=failed.sum(),
            distinct_episodes=outcomes.distinct(),
            capped_episodes=0 if task.time_limit else is_capped.sum(),
            episode_cap=None if task.time_limit else task.horizon,
            notes=notes,
            returns=returns.tolist(),
        )
