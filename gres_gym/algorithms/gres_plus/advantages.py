"""Advantage credit: how much better each step turned out than a critic expected.

Crediting parameter noise this way is the idea of ZOAC (Lei et al., arXiv 2201.12518).
"""

import math
from typing import ClassVar, NamedTuple

import numpy as np

from gres_gym.algorithms.gres_plus.critic import BATCH, Critic, TDBatch
from gres_gym.algorithms.gres_plus.replay import NStepRows, ReplayBuffer
from gres_gym.algorithms.settings import Count, EvolutionSettings, Momentum, Share
from gres_gym.arrays import Array, like, namespace
from gres_gym.rollout.trajectory import Transitions
from gres_gym.state import Stateful

MOST_INPUTS = 128
"""Wider observations reach the critic through a fixed random projection."""
_SHORT_EPISODE = 128
_FIRST_DISCOUNT = 0.9
MOST_REPLAYED = 16_384
"""Rows in one update. More would teach so small a critic nothing."""
_N_STEPS = 8
"""The steps of real reward in each of the critic's targets."""


class CriticSettings(EvolutionSettings):
    gamma: Momentum | None = None
    """The discount. By default 0.997; less for short truncated episodes, and more where all reward comes last."""
    foresight_steps: Count = 1
    """The discount rises from 0.9, where a critic learns fast, to its full value over so many steps. 1 is at once."""
    gae_lambda: Share | None = None
    """The λ of the advantage estimate; lower trusts the critic more. By default 0.82, or 0.93 if reward comes last."""
    critic_width: Count | None = None
    """The width of its two hidden layers. The default is 32, or 64 for more than 20 features."""


class _Horizon(NamedTuple):
    gamma: float
    gae_lambda: float
    window: int
    """The latest steps that the critic trains on."""


_USUAL = _Horizon(gamma=0.997, gae_lambda=0.82, window=3000)
# Where all reward comes last, a discount would favour haste, and the critic has one number an episode to go on.
_FOR_REWARD_AT_END = _Horizon(gamma=0.9999, gae_lambda=0.93, window=20_000)


def horizons(settings: CriticSettings) -> tuple[_Horizon, _Horizon]:
    """For the usual case, and for reward that comes only at the end. What the settings give stands in both."""
    given = settings.model_dump(include={"gamma", "gae_lambda"}, exclude_none=True)
    round_steps = settings.population * settings.turn_length
    usual, long = (x._replace(window=max(x.window, round_steps), **given) for x in (_USUAL, _FOR_REWARD_AT_END))
    return usual, long


def discounted_sums(values: Array, carries: Array, terms: int | None = None) -> Array:
    """y[t] = values[t] + carries[t] · y[t + 1] along the last axis, cut off after `terms`, a power of two.

    Each pass doubles the span that is summed, so there is no loop over steps.
    """
    sums, carries, span = values.reshape(-1) + 0, carries + 0, 1
    # With nothing carried from row to row they can lie end to end, and every slice is one block of memory.
    carries[..., -1] = 0
    carries = carries.reshape(-1)[:-1]
    while span < min(terms or math.inf, values.shape[-1]):
        sums[:-span] += carries * sums[span:]
        carries, span = carries[:-span] * carries[span:], 2 * span
    return sums.reshape(values.shape)


def centred(values: Array, weights: Array) -> Array:
    """`values` less their mean over the places whose weight is 1, and 0 at those whose weight is 0."""
    return (values - (values * weights).sum() / weights.sum()) * weights


def standard_scores(values: Array, weights: Array, floor: Array = 0.0) -> Array:
    """`centred`, then divided by the deviation plus `floor`."""
    values = centred(values, weights)
    return values / (((values * values).sum() / weights.sum()) ** 0.5 + floor + 1e-30)


def n_step_rows(
    states: Array, rewards: Array, stops: Array, goes_on: Array, valid: Array, discount: float
) -> NStepRows:
    """Join each valid step with those after it, up to _N_STEPS in all, the episode's end or the round's.

    The steps have the axes (groups, steps), and the result one row a valid step.
    """
    xp, is_break = namespace(valid), goes_on == 0
    is_break[:, -1] = True
    firsts, breaks = xp.nonzero(valid.reshape(-1))[0], xp.nonzero(is_break.reshape(-1))[0]
    lasts = xp.minimum(firsts + (_N_STEPS - 1), breaks[xp.searchsorted(breaks, firsts)])
    returns = discounted_sums(rewards, discount * goes_on, _N_STEPS).reshape(-1)[firsts]
    reach, stopped = discount ** xp.astype(lasts - firsts, xp.float64), stops.reshape(-1)[lasts]
    count = math.prod(valid.shape)
    return NStepRows(
        xp.take(states.reshape(2 * count, -1), xp.concat([firsts, lasts + count]), axis=0).reshape(2, len(firsts), -1),
        xp.concat([returns, discount * reach * ~stopped, reach * stopped]).reshape(3, -1),
    )


class Advantages(Stateful):
    """Fits a critic to the steps that it is shown, and scores them with it."""

    checkpoint_keys: ClassVar = {
        "critic": "critic",
        "replay": "replay",
        "ages": "ages",
        "rewards_at_end": "rewards_at_end",
        "steps": "steps",
        "truncations": "truncations",
        "first_bonus": "first_bonus",
        "error": "error",
    }

    def __init__(self, settings: CriticSettings, features: int, seed: int, reference: Array) -> None:
        """`features` counts observations and recurrent state. Its arrays live where `reference` does."""
        self._settings, rng = settings, np.random.default_rng([seed, 2, 1])
        self._sketch = None
        if features > MOST_INPUTS:
            self._sketch = like(reference, rng.standard_normal((features, MOST_INPUTS), np.float32))
        self._inputs = min(features, MOST_INPUTS) + 2
        self.critic = Critic(self._inputs, settings.critic_width or (32 if features <= 20 else 64), rng, reference)
        self.usual, self._long = horizons(settings)
        self.replay = ReplayBuffer(self._long.window, self._inputs, reference)
        self.ages = like(reference, np.zeros((settings.groups, 1)))
        self.rewards_at_end = 1
        """1 until some reward comes before an episode's last step."""
        self.steps = self.truncations = 0
        self.first_bonus = like(reference, np.zeros(1))
        self.error = like(reference, np.zeros(1))
        """The root mean square of the last round's one-step errors."""

    def score(
        self, record: Transitions, effort: float, boldness: float, curiosity: float, rng: np.random.Generator
    ) -> Array:
        """Standardised advantages, shape (groups, steps). At least one step must be valid."""
        xp, settings, ended = namespace(record.rewards), self._settings, record.terminated | record.truncated
        discount, gae_lambda, window = self._horizon(record, ended)
        stops = (
            ended if self.rewards_at_end else record.terminated
        )  # A time limit that brings the reward is a true end.
        weights, goes_on = xp.astype(record.valid, xp.float64), xp.astype(~ended, xp.float64)
        rewards, states = xp.astype(record.rewards, xp.float64) + settings.reward_shift, self._states(record, goes_on)
        # Replayed steps get today's refund too. A mix of old ones would look like reward.
        refund = boldness * self._survival_bonus(rewards, goes_on) / (1 - discount)
        self.replay.add(n_step_rows(states, rewards, stops, goes_on, record.valid, discount))

        scaling = self.replay.scaling()
        # Reward at the end grows with the episode's age, which no observation need show. Elsewhere age only distracts.
        scaling.scale[-2] *= self.rewards_at_end
        count = min(max(round(effort * math.prod(ended.shape)), BATCH), MOST_REPLAYED)
        replayed, (returns, discounts, falls) = self.replay.sample(count, window, rng)
        batch = TDBatch(scaling.apply(replayed), returns + refund * falls, discounts)
        steps = TDBatch(scaling.apply(states), rewards + refund * stops, discount * (weights * ~stops))
        targets = self.critic.solve_head(batch)
        errors = centred(self.critic.errors(steps), weights)
        self.critic.train_body(batch.states[0], targets)
        self.error = ((errors * errors).sum() / weights.sum()).reshape(1) ** 0.5

        carries = gae_lambda * discount * goes_on
        # The floor keeps the rounding errors of a flat reward from passing as signal.
        floor = 1e-5 * abs(rewards).sum() / weights.sum()
        advantages = standard_scores(discounted_sums(errors, carries), weights, floor)
        if curiosity > 0.01:
            before, after = xp.sum(steps.states[..., :-2] ** 2, axis=-1, dtype=xp.float64)
            # An episode's last state is always an unusual one, and falling into a hole is no discovery.
            outward = centred((after - before) * goes_on, weights)
            advantages += curiosity * standard_scores(discounted_sums(outward, carries), weights)
        return advantages

    def _horizon(self, record: Transitions, ended: Array) -> _Horizon:
        """How far to look ahead and back, given these steps and all before them."""
        if self.rewards_at_end and ((record.rewards != 0) & ~ended).any():
            self.rewards_at_end = 0
        self.steps += int(record.valid.sum())
        self.truncations += int((record.truncated & ~record.terminated).sum())
        if self.rewards_at_end:
            return self._long
        discount, youth = self.usual.gamma, 1 - self.steps / self._settings.foresight_steps
        if youth > 0 and discount > _FIRST_DISCOUNT:
            discount = 1 - (1 - discount) ** (1 - youth) * (1 - _FIRST_DISCOUNT) ** youth
        if self._settings.gamma is None and self.steps <= _SHORT_EPISODE * self.truncations:
            # Beyond a time limit there is no data, only the critic's own guess, and that can feed on itself.
            # A power of two keeps the discount steady: a mix of discounts in the buffer would look like reward.
            discount = min(discount, 1 - 0.5 ** math.ceil(math.log2(self.steps / self.truncations)))
        return self.usual._replace(gamma=discount)

    def _survival_bonus(self, rewards: Array, goes_on: Array) -> Array:
        """The reward for merely being alive: what the untrained policy got, or this one if that is less.

        Fear of losing it keeps a walker standing still. Some of the fear is left, as staying alive may be the task.
        """
        bonus = ((rewards * goes_on).sum().reshape(1) / (goes_on.sum() + 1e-30)).clip(0, 1e300)
        if not self.replay.count:
            self.first_bonus = bonus
        return namespace(bonus).minimum(bonus, self.first_bonus)

    def _states(self, record: Transitions, goes_on: Array) -> Array:
        """What the critic knows before and after each step: observation, recurrent state, the episode's age, and 1."""
        xp, recurrent = namespace(goes_on), record.recurrent
        seen = [record.observations, record.next_observations]
        if recurrent.shape[-1]:
            # The state after an episode's or a round's last step is not recorded; the one before it stands in.
            following = xp.concat([recurrent[:, 1:], recurrent[:, -1:]], axis=1)
            following = xp.where(goes_on[..., None] > 0, following, recurrent)
            seen = [xp.concat(parts, axis=-1) for parts in zip(seen, (recurrent, following), strict=True)]
        states = xp.ones((2, *goes_on.shape, self._inputs), dtype=xp.float32, device=goes_on.device)
        for side, values in enumerate(seen):
            states[side, ..., :-2] = values if self._sketch is None else values @ self._sketch
        if self.rewards_at_end:  # Otherwise the age is not used.
            backward = xp.flip(xp.concat([self.ages, goes_on], axis=1), axis=1)
            ages = xp.flip(discounted_sums(backward, backward), axis=1)
            states[0, ..., -2], states[1, ..., -2], self.ages = ages[:, :-1], ages[:, :-1] + 1, ages[:, -1:]
        return states
