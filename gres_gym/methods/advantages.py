"""Advantage credit: how much better each step turned out than a critic expected.

Crediting parameter noise this way is the idea of ZOAC (Lei et al., arXiv 2201.12518).
"""

import math
from typing import NamedTuple

import numpy as np

from gres_gym.arenas.plan import Steps
from gres_gym.arrays import Array, like, namespace
from gres_gym.methods.critic import BATCH, Critic, Transitions
from gres_gym.methods.replay import Replay, take_rows
from gres_gym.methods.settings import Count, EvolutionSettings, Momentum, Positive, Share
from gres_gym.policy.observations import Normaliser, Scaling
from gres_gym.state import Stateful

MOST_INPUTS = 128
"""Wider observations reach the critic through a fixed random projection."""
_SHORT_EPISODE = 128
_LOOKAHEAD = 8
"""The steps of real reward in each of the critic's targets."""


class CriticSettings(EvolutionSettings):
    discount: Momentum = 0.997
    """γ: what a reward is worth for each step that it comes later. Short truncated episodes lower it."""
    trace_decay: Share = 0.82
    """The λ of generalised advantage estimation, for each step. Lower values trust the critic more."""
    critic_effort: Positive = 3.0
    """Remembered steps that the critic trains on for each new one."""
    critic_memory: Count = 3000
    """The steps that the critic remembers; at least one generation's."""


class _Horizon(NamedTuple):
    discount: float
    trace_decay: float
    memory: int


# Where all pay comes last, a discount would favour haste over pay, and the critic has one number an episode to go on.
_LEAST_FOR_PAY_AT_END = _Horizon(discount=0.9999, trace_decay=0.93, memory=20_000)


def discounted_sums(values: Array, carries: Array, terms: int | None = None) -> Array:
    """y[t] = values[t] + carries[t] · y[t + 1] along the last axis, cut off after `terms`, a power of two.

    Each pass doubles the span that is summed, so there is no loop over steps.
    """
    sums, carries, span = values + 0, carries + 0, 1
    while span < min(terms or math.inf, values.shape[-1]):
        sums[..., :-span] += carries[..., :-span] * sums[..., span:]
        carries[..., :-span] = carries[..., :-span] * carries[..., span:]
        span *= 2
    return sums


def centred(values: Array, valid: Array) -> Array:
    """`values` less their mean over the valid places, and 0 elsewhere."""
    xp = namespace(values)
    return (values - xp.sum(values * valid) / xp.sum(valid)) * valid


def standard_scores(values: Array, valid: Array, floor: Array = 0.0) -> Array:
    """`centred`, then divided by the deviation plus `floor`."""
    xp, values = namespace(values), centred(values, valid)
    return values / (xp.sqrt(xp.sum(values * values) / xp.sum(valid)) + floor + 1e-30)


def look_ahead(steps: Transitions, goes_on: Array, valid: Array, terms: int) -> Transitions:
    """Join each valid step with those after it, up to `terms` in all, the episode's end or the round's.

    `steps` has the axes (groups, steps), and the result one row a valid step.
    """
    xp = namespace(valid)
    returns, lengths = discounted_sums(
        xp.stack([steps.rewards, xp.ones_like(goes_on)]), xp.stack([steps.discounts * goes_on, goes_on]), terms
    )
    firsts = xp.nonzero(valid.reshape(-1))[0]
    further = lengths.reshape(-1)[firsts] - 1
    lasts, width = firsts + xp.astype(further, xp.int64), steps.starts.shape[-1]
    return Transitions(
        take_rows(steps.starts.reshape(-1, width), firsts),
        take_rows(steps.ends.reshape(-1, width), lasts),
        returns.reshape(-1)[firsts],
        steps.discounts.reshape(-1)[firsts] ** further * steps.discounts.reshape(-1)[lasts],
    )


class Advantages(Stateful):
    """Fits a critic to the steps that it is shown, and scores them with it."""

    def __init__(self, settings: CriticSettings, features: int, seed: int, reference: Array) -> None:
        """`features` counts observations and recurrent state. Its arrays live where `reference` does."""
        self._settings, rng = settings, np.random.default_rng([seed, 2, 1])
        self._sketch = None
        if features > MOST_INPUTS:
            self._sketch = like(reference, rng.standard_normal((features, MOST_INPUTS), np.float32))
        inputs = min(features, MOST_INPUTS) + 1
        self.critic = Critic(inputs, rng, reference)
        memory = max(settings.critic_memory, settings.population * settings.turn_length)
        self._usual = _Horizon(settings.discount, settings.trace_decay, memory)
        self._long = _Horizon._make(map(max, self._usual, _LEAST_FOR_PAY_AT_END))
        self.replay = Replay(self._long.memory, inputs, reference)
        self.ages = like(reference, np.zeros((settings.population // settings.group_size, 1)))
        self.pays_at_end = 1
        """1 until some reward comes before an episode's last step."""
        self.steps = self.truncations = 0
        self.first_pay = like(reference, np.zeros(1))
        self.error = like(reference, np.zeros(1))
        """The root mean square of the last round's one-step errors."""

    def score(self, record: Steps, boldness: float, curiosity: float, rng: np.random.Generator) -> Array:
        """Standardised advantages, shape (groups, steps). At least one step must be valid."""
        xp, settings, valid = namespace(record.rewards), self._settings, record.valid
        ended = record.terminated | record.truncated
        if self.pays_at_end and xp.any((record.rewards != 0) & ~ended):
            self.pays_at_end = 0
        discount, trace_decay, memory = self._long if self.pays_at_end else self._usual
        self.steps += int(xp.sum(valid))
        self.truncations += int(xp.sum(record.truncated & ~record.terminated))
        if not self.pays_at_end and self.steps <= _SHORT_EPISODE * self.truncations:
            # Beyond a time limit there is no data, only the critic's own guess, and that can feed on itself.
            # A power of two keeps the discount steady: a mix of discounts in the memory would look like reward.
            discount = min(discount, 1 - 0.5 ** math.ceil(math.log2(self.steps / self.truncations)))
        stops = ended if self.pays_at_end else record.terminated  # A time limit that pays is a true end.
        goes_on, rewards = xp.astype(~ended, xp.float64), xp.astype(record.rewards, xp.float64) + settings.reward_shift
        refund = boldness * self._survival_bonus(rewards, goes_on) / (1 - discount)
        steps = Transitions(
            *self._inputs(record, goes_on), rewards + refund * stops, discount * xp.astype(~stops, xp.float64)
        )
        self.replay.add(look_ahead(steps, goes_on, valid, _LOOKAHEAD))

        batch = self.replay.sample(max(round(settings.critic_effort * math.prod(valid.shape)), BATCH), memory, rng)
        batch, steps = self._standardised(batch, steps)
        targets = self.critic.solve_head(batch)
        errors = centred(self.critic.errors(steps), valid)
        self.critic.train_body(batch.starts, targets)
        self.error = xp.sqrt(xp.mean(errors * errors)).reshape(1)

        carries = trace_decay * discount * goes_on
        # The floor keeps the rounding errors of a flat reward from passing as signal.
        advantages = standard_scores(discounted_sums(errors, carries), valid, 1e-5 * xp.mean(abs(rewards)))
        if curiosity > 0.01:
            outward = xp.sum(steps.ends[..., :-1] ** 2 - steps.starts[..., :-1] ** 2, axis=-1, dtype=xp.float64)
            advantages += curiosity * standard_scores(discounted_sums(centred(outward, valid), carries), valid)
        return advantages

    def _survival_bonus(self, rewards: Array, goes_on: Array) -> Array:
        """What a step pays for merely being alive: what the untrained policy got, or this one if that is less.

        Fear of losing it keeps a walker standing still. Some of the fear is left, as staying alive may be the task.
        """
        xp = namespace(rewards)
        pay = (xp.sum(rewards * goes_on) / (xp.sum(goes_on) + 1e-30)).clip(0, None).reshape(1)
        if not self.replay.count:
            self.first_pay = pay
        return xp.minimum(pay, self.first_pay)

    def _inputs(self, record: Steps, goes_on: Array) -> tuple[Array, Array]:
        """What the critic knows before and after each step: observation, recurrent state and the episode's age."""
        xp, memories = namespace(goes_on), record.memories
        ages = xp.concat([self.ages, goes_on], axis=1)
        if self.pays_at_end:  # Otherwise the age is not used.
            backward = xp.flip(ages, axis=1)
            ages = xp.flip(discounted_sums(backward, backward), axis=1)
            self.ages = ages[:, -1:]
        ages = xp.astype(ages[:, :-1, None], xp.float32)
        # The state after an episode's or a round's last step is not recorded; the one before it stands in.
        following = xp.concat([memories[:, 1:], memories[:, -1:]], axis=1)
        following = xp.where(goes_on[..., None] > 0, following, memories)

        def joined(observations: Array, memory: Array, age: Array) -> Array:
            seen = xp.concat([observations, memory], axis=-1)
            return xp.concat([seen if self._sketch is None else seen @ self._sketch, age], axis=-1)

        return joined(record.observations, memories, ages), joined(record.next_observations, following, ages + 1)

    def _standardised(self, *parts: Transitions) -> list[Transitions]:
        scaling = Scaling(*self.replay.mean_and_scale(), Normaliser.LIMIT)
        # Pay at the end grows with the episode's age, which no observation need show. Elsewhere age only distracts.
        scaling.scale[-1] *= self.pays_at_end
        return [part._replace(starts=scaling.apply(part.starts), ends=scaling.apply(part.ends)) for part in parts]
