"""Validation during training: choosing the policy to hand back, and confirming that a threshold is met."""

import math
from dataclasses import replace
from statistics import NormalDist
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gres_gym.policy.policy import Policy
from gres_gym.seeding import CONFIRMATION, VALIDATION, episode_seeds
from gres_gym.state import State, Stateful
from gres_gym.training.evaluation import CHEAP_STEPS, Evaluator, failures_as_worst, mean_and_error
from gres_gym.training.request import RunConfig

VALIDATION_SHARE = 0.1
FALSE_STOP_RATE = 0.05
"""The most that a run risks, over all its tries, of stopping on a target that its policy does not meet."""
_USUAL_EPISODES, _MOST_EPISODES = 10, 640
_SCREENING_EPISODES, _CONFIRMING_EPISODES = 25, (100, 400)
_GROWTH = 0.12


class Candidate(NamedTuple):
    policy: Policy
    steps: int
    """The training steps after which it was taken."""


class Selector(Stateful):
    """Evaluations fall at fixed step counts, whatever the budget, so that a longer run repeats a shorter one.

    One counts as validation only while validation stays within its share of the training steps.
    A run that watches for a threshold makes the others too, but they choose nothing.
    """

    checkpoint_keys: ClassVar = {
        "evaluator": "evaluator",
        "next_validation": "next_evaluation",
        "last_validation": "_last_validation",
        "validation_steps": "validation_steps",
        "episode_length": "_episode_length",
        "best": "_best",
        "best_steps": "_best_steps",
        "best_training_return": "_best_training_return",
        "worst_return": "worst_return",
        "tries": "_tries",
        "reached_steps": "reached_steps",
        "reached_seconds": "reached_seconds",
    }

    def __init__(self, config: RunConfig, settings: Any, evaluator: Evaluator, first: Policy) -> None:
        self._config, self._settings, self.evaluator = config, settings, evaluator
        self.watches = config.watch or config.target is not None
        self._episodes = settings.validation_episodes or _USUAL_EPISODES
        self.next_evaluation = self._last_validation = self.validation_steps = self._tries = 0
        self._episode_length = self.reached_seconds = 0.0
        self._best_steps = self.reached_steps = self._confirmed_at = -1
        self._best = [first.parameters, first.scaling.mean, first.scaling.scale]
        self._best_return: float | None = -math.inf
        self._best_training_return = -math.inf
        self.worst_return = math.inf
        """Of the run so far. A failed episode counts as no better."""

    def restore(self, state: State) -> None:  # type: ignore[override]
        super().restore(self.state() | state)
        # The env's code may have been edited since, so the best so far is scored again.
        self._best_return = None if self._best_steps >= 0 else -math.inf

    @property
    def target_met(self) -> bool:
        return self._config.target is not None and self.reached_steps >= 0

    @property
    def _has_met_ruin(self) -> bool:
        """After a return of −inf, a few equal returns do not show that a policy is safe."""
        return self.worst_return == -math.inf

    def _returns(self, policy: Policy, seeds: np.ndarray) -> np.ndarray:
        return failures_as_worst(self.evaluator.play(policy, seeds).returns, self.worst_return)

    def _best_policy(self, like: Policy) -> Policy:
        parameters, mean, scale = self._best
        return replace(like, parameters=parameters, scaling=like.scaling._replace(mean=mean, scale=scale))

    def due(self, steps: int, training_length: float) -> tuple[bool, bool]:
        """Whether to evaluate now, and whether that is a validation."""
        if steps < self.next_evaluation:
            return False, False
        span = self._settings.decay_steps
        self.next_evaluation = steps + max(math.ceil(_GROWTH * steps), span // 200)
        cost = max(
            self._episodes * self._episode_length, self.evaluator.lanes_stepped(self._episodes) * training_length
        )
        is_spaced = steps - self._last_validation >= 0.1 * max(span, steps)
        validates = is_spaced and self.validation_steps + cost <= VALIDATION_SHARE * steps
        return validates or self.watches, validates

    def offer(self, policy: Policy, steps: int, training_return: float) -> None:
        """In place of a validation that would cut short the episodes in all of a vector env's lanes."""
        self._last_validation = steps
        if training_return >= self._best_training_return:
            self._best_steps, self._best_training_return = steps, training_return
            self._best = [policy.parameters, policy.scaling.mean, policy.scaling.scale]

    def evaluate(self, policy: Policy, steps: int, seconds: float, validates: bool) -> float:
        """The policy's mean return on the validation episodes."""
        returns, cost = self._validate(policy, may_add=validates)
        if validates and self._best_return is None:  # Second, so that a resume does not change the first one's cost.
            self._best_return = mean_and_error(self._validate(self._best_policy(policy), may_add=True)[0])[0]
        mean, error = mean_and_error(returns)
        if validates:
            self.validation_steps += cost
            self._last_validation, self._episode_length = steps, cost / len(returns)
            if self._best_steps < 0 or self._best_return is None or mean >= self._best_return:
                self._best_steps, self._best_return = steps, mean
                self._best = [policy.parameters, policy.scaling.mean, policy.scaling.scale]
        # The validation episodes may be harder than most, so a near miss is followed up too.
        self.confirm(policy, steps, seconds, mean + 2 * error)
        return mean

    def _validate(self, policy: Policy, may_add: bool) -> tuple[np.ndarray, int]:
        """The returns and their cost. Short noisy episodes get as many repeats as a twelfth of the share covers."""
        seeds = episode_seeds(VALIDATION, (self._config.seed,), max(self._episodes, _MOST_EPISODES))
        before = self.evaluator.steps
        returns = self._returns(policy, seeds[: self._episodes])
        is_noisy = mean_and_error(returns)[1] > 0 or self._has_met_ruin
        if may_add and is_noisy and not self._settings.validation_episodes:
            # Training steps may be far cheaper than these, as on a compiled env, so the share alone is no bound.
            share = min(VALIDATION_SHARE * self._settings.decay_steps / 12, CHEAP_STEPS / 5)
            count = min(int(len(returns) * share / (self.evaluator.steps - before)), _MOST_EPISODES)
            if count >= 2 * len(returns):
                returns = np.append(returns, self._returns(policy, seeds[len(returns) : count]))
        return returns, self.evaluator.steps - before

    def confirm(self, policy: Policy, steps: int, seconds: float, upper_estimate: float) -> None:
        """Note when a policy first holds the threshold over fresh episodes."""
        threshold = self._config.threshold
        is_open = self.watches and self.reached_steps < 0 and steps != self._confirmed_at
        if threshold is None or not is_open or upper_estimate < threshold:
            return
        self._confirmed_at = steps
        seeds = episode_seeds(CONFIRMATION, (self._config.seed, steps), _SCREENING_EPISODES + _CONFIRMING_EPISODES[-1])
        returns = self._returns(policy, seeds[:_SCREENING_EPISODES])
        mean, error = mean_and_error(returns)
        if self._config.target is not None:
            # The screen decides whether to spend a try, so its episodes are no part of the test.
            is_met = mean >= threshold and self._passes_test(policy, threshold, seeds[_SCREENING_EPISODES:])
        elif is_met := mean + 2 * error >= threshold:
            rest = self._returns(policy, seeds[_SCREENING_EPISODES : _CONFIRMING_EPISODES[0]])
            is_met = mean_and_error(np.append(returns, rest))[0] >= threshold
        if is_met:
            self.reached_steps, self.reached_seconds = steps, seconds

    def _passes_test(self, policy: Policy, target: float, seeds: np.ndarray) -> bool:
        """A one-sided t-test. Try k may be wrong with 1 / (k · (k + 1)) of the rate, and those shares add up to 1."""
        self._tries += 1
        risk = FALSE_STOP_RATE / (self._tries * (self._tries + 1) * len(_CONFIRMING_EPISODES))
        z, returns = NormalDist().inv_cdf(1 - risk), np.zeros(0)
        for count in _CONFIRMING_EPISODES:
            returns = np.append(returns, self._returns(policy, seeds[len(returns) : count]))
            mean, error = mean_and_error(returns)
            margin = z * (1 + (z * z + 1) / (4 * (count - 1))) * error  # Student's quantile, to first order.
            if mean - margin >= target:
                return True
            if mean - margin / 2 < target:  # Four times the episodes would only halve the margin.
                break
        return False

    def choose(self, last: Candidate, start: Candidate | None) -> Candidate:
        """On fresh episodes: the last policy, unless the best validated one is clearly better or `start` is better."""
        candidates = [last]
        if not self.target_met and self._best_steps not in (-1, last.steps):
            candidates.append(Candidate(self._best_policy(last.policy), self._best_steps))
        if start and start.policy.acts_like(last.policy):
            return start
        candidates += [start] if start else []
        if len(candidates) == 1:
            return last
        returns, chosen = self._race([candidate.policy for candidate in candidates], last.steps, start is not None), 0
        for number, candidate in enumerate(candidates):
            lead, error = mean_and_error(returns[number] - returns[chosen])
            if lead > (0 if candidate is start else error):
                chosen = number
        return candidates[chosen]

    def _race(self, policies: list[Policy], steps: int, guards_start: bool) -> np.ndarray:
        """Each policy's returns on the same episodes, doubled until one policy leads clearly or they cost too much."""
        budget = 0.0 if self._settings.validation_episodes else min(VALIDATION_SHARE * steps / 3, CHEAP_STEPS)
        count = self._episodes
        if guards_start:
            budget = min(max(steps, CHEAP_STEPS), 10 * CHEAP_STEPS)
            length = self._episode_length or self.evaluator.task.horizon
            count = min(max(int(budget / (len(policies) * length)), 1), 3 * _USUAL_EPISODES)
        seeds = episode_seeds(VALIDATION, (self._config.seed, steps), max(count, _MOST_EPISODES))
        before, played = self.evaluator.steps, np.zeros((len(policies), 0))
        while True:
            more = [self.evaluator.play(policy, seeds[played.shape[1] : count]).returns for policy in policies]
            played, spent = np.concatenate([played, more], axis=1), self.evaluator.steps - before
            returns = _comparable(failures_as_worst(played, self.worst_return))
            second, first = np.argsort(returns.mean(axis=1))[-2:]
            lead, error = mean_and_error(returns[first] - returns[second])
            is_decided = count >= self._episodes and lead >= 3 * error and not self._has_met_ruin
            if is_decided or 2 * spent > budget or 2 * count > len(seeds):
                self.validation_steps += spent
                return returns
            count *= 2


def _comparable(returns: np.ndarray) -> np.ndarray:
    """With infinities as numbers that outweigh all the others, so that differences can be taken."""
    reach = 1e6 * (1 + np.abs(returns[np.isfinite(returns)]).max(initial=0))
    return returns.clip(-reach, reach)
