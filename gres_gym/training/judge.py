"""Looking at the policy during training: choosing the one to hand back, and confirming a threshold."""

import math
from dataclasses import replace

import numpy as np

from gres_gym.policy.policy import Policy
from gres_gym.seeding import CONFIRMATION, VALIDATION, episode_seeds
from gres_gym.state import Stateful
from gres_gym.training.evaluation import Evaluator
from gres_gym.training.job import Job
from gres_gym.training.request import CONFIRMING_EPISODES

VALIDATION_SHARE = 0.1
_FIRST_CONFIRMING = 25
_LOOK_GROWTH = 0.12


def _mean_and_error(values: np.ndarray) -> tuple[float, float]:
    values = values[np.isfinite(values)]
    if len(values) < 2:
        return float(values[0]) if len(values) else -math.inf, 0.0
    return float(values.mean()), float(values.std(ddof=1)) / math.sqrt(len(values))


class Judge(Stateful):
    """Looks fall at fixed step counts, whatever the budget, so that a longer run repeats a shorter one.

    A look counts as validation only while validation stays within its share of the training steps.
    A run that watches for a threshold takes the other looks too, but they choose nothing.
    """

    def __init__(self, job: Job, evaluator: Evaluator, first: Policy) -> None:
        self._request, self._settings, self._evaluator = job.request, job.settings, evaluator
        self._watches = job.request.watch or job.request.target is not None
        self._seeds = episode_seeds(VALIDATION, (job.request.seed,), job.settings.validation_episodes)
        self.next_look = self.last_validation = self.validation_steps = 0
        self.episode_length = 0.0
        self.best_steps = self.reached_steps = -1
        self.reached_seconds = 0.0
        self.best_returns = np.zeros(len(self._seeds))
        self.best = [first.parameters, first.scaling.mean, first.scaling.scale]
        self._latest: tuple[int, np.ndarray] | None = None
        self._confirmed_at = -1

    @property
    def target_met(self) -> bool:
        return self._request.target is not None and self.reached_steps >= 0

    def look(self, policy: Policy, steps: int, seconds: float, training_length: float) -> float | None:
        """The policy's mean return, unless this look is skipped."""
        span = self._settings.decay_steps
        self.next_look = steps + max(math.ceil(_LOOK_GROWTH * steps), span // 200)
        cost = len(self._seeds) * max(self.episode_length, training_length)
        is_spaced = steps - self.last_validation >= 0.1 * max(span, steps)
        validates = is_spaced and self.validation_steps + cost <= VALIDATION_SHARE * steps
        if not (validates or self._watches):
            return None
        returns = self._play(policy, steps, validates)
        mean, error = _mean_and_error(returns)
        if validates and (self.best_steps < 0 or mean >= _mean_and_error(self.best_returns)[0]):
            self.best_steps, self.best_returns = steps, returns
            self.best = [policy.parameters, policy.scaling.mean, policy.scaling.scale]
        # The validation episodes may be harder than most, so a near miss is followed up too.
        self.confirm(policy, steps, seconds, mean + 2 * error)
        return mean if math.isfinite(mean) else None

    def _play(self, policy: Policy, steps: int, validates: bool) -> np.ndarray:
        before = self._evaluator.steps
        if self._latest is None or self._latest[0] != steps:
            self._latest = steps, self._evaluator.returns(policy, self._seeds)
        if validates:
            spent = self._evaluator.steps - before
            self.validation_steps += spent
            self.last_validation, self.episode_length = steps, spent / len(self._seeds)
        return self._latest[1]

    def confirm(self, policy: Policy, steps: int, seconds: float, hope: float) -> None:
        """Note when a policy first holds the threshold over fresh episodes. `hope` is an upper estimate."""
        threshold = self._request.threshold
        if (
            not self._watches
            or threshold is None
            or self.reached_steps >= 0
            or hope < threshold
            or steps == self._confirmed_at
        ):
            return
        self._confirmed_at = steps
        seeds = episode_seeds(CONFIRMATION, (self._request.seed, steps), CONFIRMING_EPISODES)
        returns = self._evaluator.returns(policy, seeds[:_FIRST_CONFIRMING])
        mean, error = _mean_and_error(returns)
        if mean + 2 * error < threshold:
            return
        mean, error = _mean_and_error(np.append(returns, self._evaluator.returns(policy, seeds[_FIRST_CONFIRMING:])))
        # A run gets many tries at its target, so stopping needs a standard error to spare.
        if mean - (0 if self._request.target is None else error) >= threshold:
            self.reached_steps, self.reached_seconds = steps, seconds

    def choose(self, last: Policy, steps: int) -> tuple[Policy, int]:
        """The last policy, unless an earlier one is clearly better on the same validation episodes."""
        if self.target_met or self.best_steps in (-1, steps):
            return last, steps
        lead, error = _mean_and_error(self.best_returns - self._play(last, steps, validates=True))
        if lead <= error:
            return last, steps
        scaling = last.scaling._replace(mean=self.best[1], scale=self.best[2])
        return replace(last, parameters=self.best[0], scaling=scaling), self.best_steps
