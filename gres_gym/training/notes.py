"""What a finished run has to say beyond its figures."""

import math

import numpy as np

from gres_gym.envs.task import Task
from gres_gym.formatting import number
from gres_gym.runs.summary import Evaluation
from gres_gym.training.evaluation import mean_and_error
from gres_gym.training.recent import RecentEpisodes


def about_the_env(task: Task) -> list[str]:
    notes = []
    if removed := sorted(task.removed_normalisers):
        notes.append(
            f"{' and '.join(removed)} left out, with any clipping of their output: scores are in the env's own "
            "reward, and the policy takes raw observations"
        )
    if task.traits.shares_simulator:
        notes.append("instances of this env disturb each other, so the run used one instance only")
    return notes


def about_learning(recent: RecentEpisodes, score: Evaluation, first_returns: np.ndarray) -> list[str]:
    """`first_returns` are those of the policy that the run began with, on the first of the scoring episodes."""
    if recent.lowest == recent.highest:
        return [
            f"the rewards never varied: every training episode returned {number(recent.lowest)}, so there was nothing "
            "to learn from; check the reward, or try a larger sigma, more steps, or shaping with --train-wrapper"
        ]
    if not len(first_returns):
        return []
    last_returns = np.array(score.returns[: len(first_returns)])
    (before, _), (after, _) = mean_and_error(first_returns), mean_and_error(last_returns)
    error = mean_and_error(last_returns - first_returns)[1] if math.isfinite(before - after) else 0.0
    if after > before + error:
        return []
    return [
        f"the run ended no better than it began ({number(after)} against {number(before)} on the same "
        f"{len(first_returns)} episodes); unless that is good already, try more steps, another algorithm, or tune"
    ]


def about_early_ends(score: Evaluation, task: Task) -> list[str]:
    """Where every step costs, ending the episode is a way to score."""
    is_early = (score.termination_rate or 0) > 0.5 and 1 < (score.mean_length or 0) < (task.time_limit or 0) / 10
    if not (is_early and score.mean_return < 0 and not score.success_rate):
        return []
    return [
        f"episodes terminate after {number(score.mean_length or 0)} of {task.time_limit:,} steps with a negative "
        "return; if ending early is a failure, it only saves the policy costs, so add a penalty for it or reward_shift"
    ]
