"""Real turns: members are credited by what follows their steps in the env, and the parent moves towards the better."""

import math
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from gres_gym.algorithms.gres_plus.advantages import MOST_INPUTS, Advantages, standard_scores
from gres_gym.algorithms.gres_plus.exploration import Exploration
from gres_gym.algorithms.gres_plus.projection import Whitener, clipped_change, projected, with_ones
from gres_gym.arrays import Array, like, namespace
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.network import MLP
from gres_gym.policy.normaliser import Scaling
from gres_gym.population.population import Population
from gres_gym.rollout.trajectory import Transitions
from gres_gym.turns.credit import credit_rule

_CREDIT_LIMIT = 4.0
_HIDDEN_SCALE, _HIDDEN_PACE = 0.5, 0.6
"""Hidden layers get less noise, and step less far for it, as most of it never reaches the action."""
_DAMPING = 0.2
"""Added to the covariance of a layer's inputs, as a share of its mean variance."""
_CRITIC_EFFORT = 3.0
"""Remembered steps that the critic trains on for each new one."""
_BOLDNESS = 0.9
"""The share of a survival bonus that is refunded when an episode terminates. It fades over decay_steps."""


class RealTurns:
    def __init__(self, settings: Any, architecture: Architecture, seed: int, parent: Array) -> None:
        self._settings, self.exploration = settings, Exploration(settings, seed, parent)
        network, actions = architecture.network, architecture.actions
        self._layers = [slice(start, stop) for start, stop in pairwise(network.bounds)]
        self._columns = [slice(start, stop) for start, stop in pairwise(accumulate(network.widths, initial=0))]
        self._dense = network if isinstance(network, MLP) and not network.toeplitz else None
        # The more numbers an action has, the less each may stray before the whole is a different action.
        scales = np.full(len(parent), _HIDDEN_SCALE, np.float32)
        scales[self._layers[-1]] = len(actions.slots) ** -0.5
        self.scales, self._limits = like(parent, scales), like(parent, actions.output_limits())
        # Through a random projection, pixels give the critic more noise than foresight, so it is not shown them.
        self._is_blind = not isinstance(network, MLP) and architecture.observations.size > MOST_INPUTS
        features = 0 if self._is_blind else architecture.observations.size + network.state_size
        self.advantages = Advantages(settings, features, seed, parent)
        shapes = self._dense.shapes if self._dense and settings.whitening else []
        self.whiteners = [Whitener(rows + 1, _DAMPING, parent) for rows, _ in shapes]

    def credit(
        self, record: Transitions, scaling: Scaling, progress: float, rate: float, rng: np.random.Generator
    ) -> Array:
        """Each step's credit, shape (groups, rounds, group_size, turn_length)."""
        xp, settings = namespace(record.rewards), self._settings
        turns = (len(record.rewards), -1, settings.group_size, settings.turn_length)
        if settings.credit == "advantage":
            boldness = _BOLDNESS * (1 - progress)
            curiosity = settings.curiosity * self.exploration.searching
            if self._is_blind:  # Nor can it then tell a novel state, or a dangerous one.
                boldness, curiosity, nothing = 0.0, 0.0, record.observations[..., :0]
                record = replace(record, observations=nothing, next_observations=nothing)
            elif record.observations.shape[-1] + record.recurrent.shape[-1] > MOST_INPUTS:
                # A random projection of raw features would show only those with the largest units.
                before, after = scaling.apply(record.observations), scaling.apply(record.next_observations)
                record = replace(record, observations=before, next_observations=after)
            # The slower the policy moves, the less the critic has to catch up on.
            effort = _CRITIC_EFFORT * rate / settings.learning_rate
            credit = self.advantages.score(record, effort, boldness, curiosity, rng)
        else:
            rewards = xp.astype(record.rewards, xp.float64) + settings.reward_shift
            fitness = credit_rule(settings.credit)(xp.sum(rewards.reshape(turns), axis=-1))
            credit = standard_scores(fitness[..., None], record.valid.reshape(turns))
        return xp.astype(credit.clip(-_CREDIT_LIMIT, _CREDIT_LIMIT), xp.float32).reshape(turns)

    def step(
        self, parent: Array, population: Population, record: Transitions, credit: Array, scaling: Scaling, rounds: int
    ) -> Array:
        """The parent's step, in units of `scales` and the learning rate."""
        xp, settings, network = namespace(credit), self._settings, self._dense
        inputs: list[Array] = []
        if network:
            seen = [_rows(scaling.apply(record.observations)), _rows(record.recurrent)]
            played = network.activations(parent, *seen)
            inputs = [with_ones(values) for values in played[:-1]]
        if network and settings.projection:
            members = [_rows(record.activations)[:, layer] for layer in self._columns]
            changes = [theirs - own for theirs, own in zip(members[:-1], played[1:-1], strict=True)]
            changes.append(clipped_change(played[-1], members[-1], self._limits))
            layers = [projected(x, change, credit.reshape(-1)) for x, change in zip(inputs, changes, strict=True)]
            gradient = xp.concat([layer.reshape(-1) for layer in layers])
            self.exploration.adapt(changes[-1], credit.reshape(-1))
        else:
            # Without a critic to foresee the rest of a turn, its first step's credit would miss much of it.
            of_turns = xp.mean(credit, axis=-1) if self._is_blind else credit[..., 0]
            gradient = self._weighted_noise(population, xp.sum(of_turns, axis=1))
        step = self._unit_step(gradient, inputs, record.valid.reshape(-1))
        last = self._layers[-1]
        step[: last.start] *= _HIDDEN_PACE
        step[last] -= math.sqrt(rounds) * settings.weight_decay * parent[last]
        return step

    def _weighted_noise(self, population: Population, fitness: Array) -> Array:
        """Σ fitness · noise over the members, who have the axes (groups, group_size): the gradient of plain ES."""
        drift, of_groups = self._settings.drift, namespace(fitness).sum(fitness, axis=1)
        own, common = population.combine(fitness.reshape(-1)), of_groups @ self.exploration.drifts
        return math.sqrt(1 - drift) * own + math.sqrt(drift) * common

    def _unit_step(self, gradient: Array, inputs: list[Array], valid: Array) -> Array:
        """Along the gradient, as far as moves each layer's outputs by 1 or, without whitening, its weights."""
        xp, gradients = namespace(valid), [gradient[layer] for layer in self._layers]
        if not self.whiteners:
            return xp.concat([part / (xp.sqrt(xp.mean(part * part)) + 1e-30) for part in gradients])
        if not xp.all(valid):
            inputs = [rows[valid] for rows in inputs]
        layers = zip(self.whiteners, gradients, inputs, strict=True)
        return xp.concat(
            [white.step(part.reshape(rows.shape[1], -1), rows).reshape(-1) for white, part, rows in layers]
        )


def _rows(values: Array) -> Array:
    """All axes but the last as one."""
    return values.reshape(math.prod(values.shape[:-1]), values.shape[-1])
