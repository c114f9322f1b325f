"""Replayed turns: members are tried on remembered states, where a critic of actions gives the credit, not the env."""

import math
from dataclasses import replace
from functools import cached_property, partial
from itertools import chain
from typing import Any, ClassVar

import numpy as np

from gres_gym.algorithms.base import Problem
from gres_gym.algorithms.gres_plus.action_critic import ActionCritic, Sizes
from gres_gym.algorithms.gres_plus.action_layout import ActionLayout
from gres_gym.algorithms.gres_plus.batch import Batch, Batches, input_count
from gres_gym.algorithms.gres_plus.experience import (
    MOST_BYTES,
    Experience,
    fitting_gamma,
    fitting_span,
    row_bytes,
    rows_of,
    slowness,
)
from gres_gym.algorithms.gres_plus.forecast import FORECASTS, Changes
from gres_gym.algorithms.gres_plus.handover import DROPPED, WARMING, Handover
from gres_gym.algorithms.gres_plus.replayed_policy import ReplayedPolicy, Verdict
from gres_gym.algorithms.gres_plus.scarcity import Scarcity
from gres_gym.algorithms.settings import Count, EvolutionSettings, NonNegative
from gres_gym.algorithms.side_work import Assistant
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.network import MLP
from gres_gym.policy.normaliser import Scaling
from gres_gym.population.population import normal_table
from gres_gym.rollout.trajectory import Transitions
from gres_gym.state import Stateful

BATCH = 256
_BATCHES_AT_ONCE, _NUMBERS_AT_ONCE = 8, 2**17
"""Limits on the batches that are made together, so that they stay in the cache."""
WIDEST_LAYER = 1024
WIDEST_ROUND = 4096
"""An env that gives more steps than this in a round gives them faster than they could be replayed."""
_LEAST_WINDOW = 10_000
_POLICY_DELAY = 3
"""The critic's updates for each of the policy's."""
_DECAY = 0.8
"""The share of the step lengths that is gone at the end of the budget."""
_SETTLING, _POLICY_SETTLING = 20_000, 10_000
"""Whatever the budget, steps also shrink as 1/√updates, once there have been about so many."""
USUAL_RATE = 0.08
"""The default learning_rate. Replay takes no more, as longer steps only make its policy wander."""
_POLICY_PACE = 0.4
"""The length of the policy's steps, as a share of learning_rate."""
_MEAN_SPAN, _MOST_MEAN_SHARE = 0.015, 0.3
"""The mean policy looks back over this share of replay's steps so far, and over a few generations at least."""
_MEMBERS, _UNIT_NOISE = 4, 0.3
_NUMBER_NOISE, _OPTION_NOISE, _NOISE_DECAY = 0.2, 0.25, 0.7
"""The deviations of an output in the env, and the share of them that is gone at the end of the budget."""
_SLOWEST_NOISE, _SEARCHING_NOISE = 0.6, 1.0
"""A number's noise on the slowest bodies, and while no step pays."""
_TEMPERATURE = 0.25
"""Choices are also drawn at random. On states that look alike, members would only repeat one cycle of actions."""
_TARGET_NOISE, _PESSIMISM = 0.1, 0.35
"""Where episodes terminate, a target's action is smoothed as in TD3, and its value lies this far from the two critics'
mean to the lower one."""
_GAP = 0.5


class ReplaySettings(EvolutionSettings):
    replay_ratio: NonNegative | None = None
    """Replayed steps for each new one; 0 is no replay. By default up to 30 at 1M steps; more at fewer."""
    replay_start: Count | None = None
    """Steps of real turns alone. By default 150,000; fewer on a large task, or with decay_steps below 500,000."""


def can_replay(settings: Any, architecture: Architecture) -> bool:
    network = architecture.network
    if not isinstance(network, MLP) or network.toeplitz or network.recurrent or architecture.actions.squash:
        return False
    if settings.replay_ratio is None and settings.population * settings.turn_length > WIDEST_ROUND:
        return False
    is_whole = settings.credit == "advantage" and settings.projection and settings.whitening
    is_wanted = settings.replay_ratio != 0 and settings.decay_steps is not None
    return is_whole and is_wanted and max((network.inputs, *network.hidden)) <= WIDEST_LAYER


def capacity(settings: Any, architecture: Architecture) -> int:
    fitting = MOST_BYTES // row_bytes(architecture.observations.size, architecture.actions.outputs)
    return min(max(settings.decay_steps // 2, _LEAST_WINDOW), fitting)


class ReplayedTurns(Stateful):
    """On the CPU, also where a GPU plays: an update is a long chain of small steps, each of which would be a launch."""

    checkpoint_keys: ClassVar = {
        "handover": "handover",
        "experience": "experience",
        "critic": "critic",
        "changes": "changes",
        "scarcity": "scarcity",
        "preconditioners": "policy.preconditioners",
        "updates": "updates",
        "paid_steps": "paid_steps",
        "feature_size": "policy.feature_size",
        "span": "span",
        "gamma": "gamma",
        "terminates": "_terminates",
    }

    def __init__(self, settings: Any, problem: Problem, seed: int, parent: np.ndarray) -> None:
        architecture, self._horizon = problem
        network = architecture.network
        assert isinstance(network, MLP)
        self._settings, self._network, self._table = settings, network, normal_table(seed, parent)
        self._layout = layout = ActionLayout(architecture.actions)
        self.handover = Handover(settings.replay_start, settings.decay_steps, network.inputs * network.outputs)
        self.experience = Experience(capacity(settings, architecture), network.inputs, layout)
        inputs = input_count(network.inputs, len(layout.numbers))
        is_small = network.inputs + len(layout.numbers) < 8
        width = settings.critic_width or (64 if is_small else 128)
        # A policy finds the errors of a critic over a Box, so a second one checks it. Choices need the optimism.
        networks = 2 if len(layout.numbers) and not is_small else 1
        forecasts = FORECASTS if len(layout.numbers) and network.inputs > FORECASTS else 0
        sizes = Sizes(inputs, width, 1 + len(layout.options), networks, forecasts)
        self.critic = ActionCritic(sizes, np.random.default_rng([seed, 2, 3]))
        self.changes = Changes(network.inputs, np.random.default_rng([seed, 2, 4])) if forecasts else None
        self.policy = ReplayedPolicy(network, layout, parent, _POLICY_PACE * min(settings.learning_rate, USUAL_RATE))
        self.updates = self.paid_steps = 0
        self.span, self.gamma, self._terminates, self.scarcity = 0, 0.0, False, Scarcity()
        # Inverses cost the cube of a layer's inputs.
        self._refresh_interval = 64 if inputs < 100 else 128
        self._number_noise = _NUMBER_NOISE * (2 if len(layout.numbers) == 1 else 1)  # No other helps it to explore.
        weights = np.zeros((2, len(parent)), np.float32)
        network.matrices(weights[0])[-1][:] = architecture.actions.is_choice
        network.matrices(weights[1])[-1][:] = ~architecture.actions.is_choice
        self._option_weights, self._number_weights = settings.sigma * weights

    @cached_property
    def _nudges(self) -> np.ndarray:
        return _UNIT_NOISE * self._table

    def sigma(self, steps: int) -> np.ndarray:
        """For the members that play in the env. They only have to explore, so only their last layer is noisy."""
        left = self._noise_left(steps)
        of_numbers = self._number_noise * left + self._extra_noise() * (1 - self.handover.progress(steps))
        of_outputs = self._option_weights * (_OPTION_NOISE * left) + self._number_weights * of_numbers
        return of_outputs / self.policy.feature_size

    def _extra_noise(self) -> float:
        """A slow body averages noise away, and scarce reward has to be found. More is safe where nothing terminates."""
        wanted = max(min(_NUMBER_NOISE * slowness(self.span), _SLOWEST_NOISE), _SEARCHING_NOISE * self.scarcity.level)
        return 0.0 if self._terminates else max(wanted - self._number_noise, 0.0)

    def action_noise(self, steps: int) -> float:
        """For the members that play in the env."""
        own = 0.0 if len(self._layout.numbers) else _TEMPERATURE * self._settings.sigma * self._noise_left(steps)
        return max(own, self._settings.action_noise)

    def _noise_left(self, steps: int) -> float:
        left = 1 - _NOISE_DECAY * self.handover.progress(steps)
        # A slope shows only through noise, but what is known of an option stays known.
        return left if len(self._layout.numbers) else left * self._settled(_SETTLING)

    def _settled(self, updates: int) -> float:
        return (1 + self.updates / updates) ** -0.5

    def remember(self, record: Transitions, steps: int) -> None:
        """Keep these steps, which bring the run to `steps`, unless they would never be replayed."""
        start, settings = self.handover.start, self._settings
        self._terminates = self._terminates or bool((record.terminated & record.valid).any())
        self.handover.note_rewards(record)
        if self.handover.stage == DROPPED:
            self.experience.count = 0
        elif steps > start - _window(start):
            if len(self._layout.numbers) and not self._terminates:
                self.scarcity.note(record)
            record = replace(record, rewards=record.rewards + settings.reward_shift)
            if not self.span:  # Once, as a mix of discounts would look like reward.
                self.span = fitting_span(record, self._horizon)
                self.gamma = fitting_gamma(self.span, self._terminates) if settings.gamma is None else settings.gamma
            self.experience.add(rows_of(record, self._layout, self.span, self.gamma))

    def improve(
        self,
        parent: np.ndarray,
        mean: np.ndarray,
        scaling: Scaling,
        steps: int,
        rng: np.random.Generator,
        assistant: Assistant,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The parent and its running mean, after the updates that the steps since the last call pay for.

        The parent follows every swing of the critic, so it is the mean that plays, and that the critic values.
        """
        settings, pace, start = self._settings, 1 - _DECAY * self.handover.progress(steps), self.handover.start
        ratio = settings.replay_ratio or _usual_ratio(max(settings.decay_steps, steps), self.critic.sizes.inputs)
        paid, self.paid_steps = max(self.paid_steps, start), steps
        count = int(steps * ratio / BATCH) - int(paid * ratio / BATCH)
        layers, mean_layers = ([x * len(x) ** -0.5 for x in self._network.matrices(own)] for own in (parent, mean))
        policy, window, jobs = self.policy, _window(steps), []
        batches = Batches(self.experience, self._layout, scaling, partial(policy.numbers, mean_layers))
        at_once = min(max(_NUMBERS_AT_ONCE // (BATCH * self.critic.sizes.inputs), 1), _BATCHES_AT_ONCE)
        draws = [self._draw(min(at_once, left), BATCH, window, rng) for left in range(count, 0, -at_once)]
        # The critic needs only the mean policy, so the assistant may move the parent some updates behind it.
        for batch in chain.from_iterable(assistant.map(batches.at, draws)):
            if self.updates % self._refresh_interval == 0 or self.updates in (4, 12, 32):
                (sample,) = batches.at(*self._draw(1, 4 * BATCH, window, rng))
                jobs.append(assistant.start(policy.observe, layers, sample.starts, not self.updates))
                self._observe(sample)
            regrets = self._fit_critic(batch, pace * self._settled(_SETTLING))
            self.updates += 1
            if self.handover.stage != WARMING and self.updates % _POLICY_DELAY == 0:
                noise = [_part(self._nudges, rng, _MEMBERS, BATCH, width) for width in self._network.hidden]
                verdict, own_pace = self._verdict(regrets), pace * self._settled(_POLICY_SETTLING)
                jobs.append(assistant.start(policy.ascend, layers, batch, verdict, noise, own_pace))
        for wait in jobs:
            wait()
        parent = np.concat([(layer * len(layer) ** 0.5).reshape(-1) for layer in layers])
        share = min((steps - paid) / (_MEAN_SPAN * (steps - start) + 1), _MOST_MEAN_SHARE)
        return parent, mean + share * (parent - mean)

    def _draw(self, batches: int, rows: int, window: int, rng: np.random.Generator) -> tuple[np.ndarray, Any]:
        """The places of some batches' rows, and the noise that smooths their targets."""
        places, numbers = self.experience.draw((batches, rows), window, rng), len(self._layout.numbers)
        return places, _TARGET_NOISE * _part(self._table, rng, batches, rows, numbers) if self._terminates else 0.0

    def _observe(self, sample: Batch) -> None:
        self.critic.observe(sample.inputs, not self.updates)
        if self.changes:
            self.changes.observe(sample.starts, sample.ends, not self.updates)

    def _fit_critic(self, batch: Batch, pace: float) -> np.ndarray:
        """One step towards each row's reward plus the value at its end. Returns the options' regrets, if any."""
        targets, regrets = batch.returns + batch.discounts * self._values_at_end(batch), batch.taken[:, :0]
        if len(self._layout.options):
            # Advantage learning (Bellemare et al., 2016) widens the gaps between options, and keeps the best.
            regrets = self._layout.regrets(self.critic.outputs(batch.inputs).mean(axis=0), batch.forbidden)
            targets -= _GAP * np.vecdot(regrets, batch.taken)
        changes = self.changes.between(batch.starts, batch.ends) if self.changes else None
        self.critic.fit(batch.inputs, batch.readout, targets, pace, changes)
        return regrets

    def _values_at_end(self, batch: Batch) -> np.ndarray:
        if not self._terminates:
            return self._layout.best_values(self.critic.second_opinions(batch.inputs_at_end), batch.forbidden_at_end)
        values = self._layout.best_values(self.critic.outputs(batch.inputs_at_end), batch.forbidden_at_end)
        return (values[0] + values[-1] - _PESSIMISM * abs(values[0] - values[-1])) / 2

    def _verdict(self, regrets: np.ndarray) -> Verdict:
        weights = self.critic.snapshot(self.updates // _POLICY_DELAY % self.critic.sizes.networks)
        # The critic's ignorance matters for good where a wrong action can end the episode.
        return Verdict(weights, regrets, 1 if self._terminates else self._settled(_POLICY_SETTLING))


def _part(table: np.ndarray, rng: np.random.Generator, *shape: int) -> np.ndarray:
    first = int(rng.integers(len(table) - math.prod(shape)))
    return table[first : first + math.prod(shape)].reshape(shape)


def _usual_ratio(budget: int, inputs: int) -> float:
    """More where steps are few, and less where an update is dear."""
    return 30 * (1e6 / max(budget, 5000) * min(max(64 / inputs, 0.5), 1)) ** (1 / 3)


def _window(steps: int) -> int:
    """How many of the latest steps are replayed. A beginner's wild ones would swamp the finer differences."""
    return max(steps // 2, _LEAST_WINDOW)
