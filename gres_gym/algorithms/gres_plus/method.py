"""GrES with advantage credit, projection and a whitened step. This project's extension, not the paper's method."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, ClassVar, Literal

import numpy as np
from gymnasium import Space
from gymnasium.spaces import flatdim

from gres_gym.algorithms.base import Method, Problem
from gres_gym.algorithms.gres_plus.advantages import (
    MOST_INPUTS,
    MOST_REPLAYED,
    Advantages,
    CriticSettings,
    horizons,
    standard_scores,
)
from gres_gym.algorithms.gres_plus.experience import row_bytes
from gres_gym.algorithms.gres_plus.exploration import Exploration, ExplorationSettings
from gres_gym.algorithms.gres_plus.handover import SMALL_TASK, WARMING
from gres_gym.algorithms.gres_plus.projection import Whitener, clipped_change, projected, with_ones
from gres_gym.algorithms.gres_plus.replayed_turns import (
    USUAL_RATE,
    WIDEST_LAYER,
    WIDEST_ROUND,
    ReplayedTurns,
    ReplaySettings,
    can_replay,
    capacity,
)
from gres_gym.algorithms.settings import Count, NonNegative, Positive, Share, Widths
from gres_gym.arrays import Array, like, namespace
from gres_gym.errors import UsageError
from gres_gym.policy.network import MLP
from gres_gym.policy.normaliser import Scaling
from gres_gym.population.population import Population
from gres_gym.rollout.trajectory import Plan, Trajectory, Transitions
from gres_gym.seeding import SEED_RANGE, TRAINING
from gres_gym.spaces.actions import ActionCodec
from gres_gym.spaces.observations import ObservationCodec
from gres_gym.turns.credit import credit_rule

_HIGHEST_RATE = 0.2
_MANY_FEATURES = 32
_CREDIT_LIMIT = 4.0
_HIDDEN_SCALE, _HIDDEN_PACE = 0.5, 0.6
"""Hidden layers get less noise, and step less far for it, as most of it never reaches the action."""
_DAMPING = 0.2
"""Added to the covariance of a layer's inputs, as a share of its mean variance."""
_AVERAGING = 0.7
"""The policy handed back is a running mean of the parents, which keeps this share each round."""
_CRITIC_EFFORT = 3.0
"""Remembered steps that the critic trains on for each new one."""
_BOLDNESS = 0.9
"""The share of a survival bonus that is refunded when an episode terminates. It fades over decay_steps."""
_RUIN = 100.0
"""An infinite reward counts as this many times the largest finite one."""
_WIDE_GENERATION = 16_384
"""On a wide vector env, groups shrink until a round is no more steps than this."""
_LEAST_GENERATIONS = 40
"""Rounds are joined only while the run so far is this many generations long, so that little of a budget is left."""


class GresPlusSettings(ExplorationSettings, CriticSettings, ReplaySettings):
    mirrored: ClassVar[bool] = False

    hidden: Widths = (64,)
    """The widths of the hidden layers. Without a preset, larger tasks get 128, and large robots 128x128 with ReLU."""
    population: Count = 64
    """Members in a generation. Each plays one turn a round."""
    group_size: Count = 8
    """Members who take turns in one env."""
    turn_length: Count = 8
    """Steps in a turn."""
    learning_rate: Positive = USUAL_RATE
    """How far a step moves a layer's outputs, root mean square. Without a preset, small Box tasks get up to 0.2."""
    decay: Share = 0.9
    """The share of the learning rate that is gone after decay_steps."""
    credit: Literal["advantage", "paper", "own", "team"] = "advantage"
    """advantage asks a critic; the others share out the round's rewards as gres does."""
    projection: bool = True
    """Credit each step to the part of the noise that acted in it, not each turn to all of its noise."""
    whitening: bool = True
    """Divide a layer's step by the covariance of its inputs."""
    weight_decay: NonNegative = 0.05
    """Each step shrinks the last layer by this share of its learning rate."""

    def lane_steps(self, episode_length: int) -> int:
        return self.group_size * self.turn_length

    def fitting_population(self, given: set[str], lanes: int | None) -> tuple[int, str]:
        """Episodes run on between generations, so each lane keeps one group."""
        if lanes and "group_size" not in given:
            usual = min(self.group_size, _WIDE_GENERATION // (lanes * self.turn_length))
            self.group_size = max(1, 0 if "population" in given else usual, self.population // lanes)
        fitting, reason = super().fitting_population(given, None)
        if lanes:
            fitting, reason = (
                lanes * self.group_size,
                f"the env has {lanes} lanes, each for one group of {self.group_size}",
            )
        return fitting, reason


class GresPlus(Method):
    """Our extension of gres: short turns, credited by a critic, and a step that uses each layer's inputs."""

    Settings = GresPlusSettings
    runs_on_tensors = True
    default_steps = 500_000
    least_generations = 60
    checkpoint_keys: ClassVar = {
        "advantages": "advantages",
        "whiteners": "whiteners",
        "exploration": "exploration",
        "average": "average",
        "largest_reward": "largest_reward",
        "replay": "replay",
        "before_replay": "before_replay",
    }

    def setup(self) -> None:
        if self.problem is None:
            raise UsageError("gres-plus learns from an env's single steps; to optimise a plain function, use es")
        architecture, settings, parent = self.problem.architecture, self.settings, self.parent
        network, actions = architecture.network, architecture.actions
        self._layers = [slice(start, stop) for start, stop in pairwise(network.bounds)]
        self._columns = [slice(start, stop) for start, stop in pairwise(accumulate(network.widths, initial=0))]
        self._dense = network if isinstance(network, MLP) and not network.toeplitz else None
        # The more numbers an action has, the less each may stray before the whole is a different action.
        scales = np.full(len(parent), _HIDDEN_SCALE, np.float32)
        scales[self._layers[-1]] = len(actions.slots) ** -0.5
        self._scales, self._limits = like(parent, scales), like(parent, actions.output_limits())
        # Through a random projection, pixels give the critic more noise than foresight, so it is not shown them.
        self._is_blind = not isinstance(network, MLP) and architecture.observations.size > MOST_INPUTS
        features = 0 if self._is_blind else architecture.observations.size + network.state_size
        self.advantages = Advantages(settings, features, self.seed, parent)
        # Wide observations dwarf an update's fixed costs, so holding more of them would only take memory.
        self._longest_generation = self.advantages.usual.window if architecture.observations.size <= MOST_INPUTS else 0
        shapes = self._dense.shapes if self._dense and settings.whitening else []
        self.whiteners = [Whitener(rows + 1, _DAMPING, parent) for rows, _ in shapes]
        self.exploration, self.average = Exploration(settings, self.seed, parent), parent + 0
        self.largest_reward = like(parent, np.zeros(1, np.float32))
        has_replay = can_replay(settings, architecture)
        self.replay = ReplayedTurns(settings, self.problem, self.seed, parent) if has_replay else None
        self.before_replay = parent + 0
        """What real turns go on from if replay fails its trial."""

    @classmethod
    def usual_policy(cls, space: Space, first_observations: Sequence[Any]) -> str:
        """Projection, whitening and replay all need dense layers."""
        return "pooled" if ObservationCodec(space).has_pictures(first_observations) else "mlp"

    @classmethod
    def defaults_for(
        cls, observation_space: Space, action_space: Space, given: Mapping[str, Any], lanes: int | None
    ) -> dict[str, Any]:
        actions, features = ActionCodec(action_space), flatdim(observation_space)
        smallness = 2 * SMALL_TASK / (features * actions.outputs)
        if smallness < 1:
            # Replay gets more out of a deeper policy on a large robot. Real turns alone get less.
            is_robot = _MANY_FEATURES < features <= WIDEST_LAYER and not actions.is_choice.any()
            usual_round = (lanes or 1) * GresPlusSettings().lane_steps(0)
            is_replayed = given.get("replay_ratio") not in (0, "0") and usual_round <= WIDEST_ROUND
            is_deep = is_robot and is_replayed and not given.keys() & {"policy", "hidden", "activation"}
            return {"hidden": (128, 128), "activation": "relu"} if is_deep else {"hidden": (128,)}
        if actions.is_choice.any():  # A long step can settle a choice for good, before its rivals have been tried.
            return {}
        # The fewer things a generation has to tell apart, the further its direction can be trusted.
        return {"learning_rate": round(min(USUAL_RATE * math.sqrt(smallness), _HIGHEST_RATE), 3)}

    @classmethod
    def memory_needed(cls, settings: Any, size: int) -> int:
        return 4 * size * (8 + 3 * settings.groups)

    @classmethod
    def step_memory_needed(cls, settings: Any, problem: Problem) -> dict[str, float]:
        features, widths = problem.architecture.observations.size, problem.architecture.network.widths
        (usual, long), inputs = horizons(settings), min(features, MOST_INPUTS) + 2
        steps = usual.window if features <= MOST_INPUTS else settings.population * settings.turn_length
        width = settings.critic_width or 64
        architecture = problem.architecture
        rows = capacity(settings, architecture) if can_replay(settings, architecture) else 0
        return {
            # A checkpoint copies the rows.
            "replayed turns (replay_ratio)": 2 * rows * row_bytes(features, architecture.actions.outputs),
            "a generation's steps (population, turn_length)": steps * (40 * features + 24 * sum(widths)),
            "the critic's steps (population, turn_length)": 3 * long.window * (8 * inputs + 24),
            "the critic (critic_width)": width * (64 * width + 24 * (steps + MOST_REPLAYED)),
        }

    def best_guess(self) -> Array:
        return self.average

    def diagnostics(self) -> dict[str, float]:
        return {
            "sigma": self._sigma,
            "learning_rate": self.rate,
            "td_error": float(self.advantages.error[0]),
            "replaying": float(self._replaying is not None),
        }

    @property
    def _replaying(self) -> ReplayedTurns | None:
        return self.replay if self.replay and self.replay.handover.is_replaying else None

    @property
    def _sigma(self) -> float:
        return self.exploration.sigma(self.progress)

    @property
    def rounds(self) -> int:
        """The rounds in this generation.

        One step √k times as long on k rounds gains as much, and strays as far, as k steps on one round each. It needs
        one update, not k, and is safe while it is no longer than the run's first steps.
        """
        settings = self.settings
        slowing = (settings.learning_rate / (self.rate + 1e-9)) ** 2
        longest = min(self._longest_generation, self.steps // _LEAST_GENERATIONS)
        return max(1, min(round(slowing), longest // (settings.population * settings.turn_length)))

    def sample(self, rng: np.random.Generator) -> Population:
        if self._replaying:
            return replace(self.gaussian(rng, self._replaying.sigma(self.steps)), parent=self.average)
        sigma, drift = self._sigma * self._scales, self.settings.drift
        population = self.gaussian(rng, math.sqrt(1 - drift) * sigma)
        return replace(population, centres=self.parent + math.sqrt(drift) * sigma * self.exploration.drifts)

    def plan(self) -> Plan:
        population, settings = self.ask(), self.settings
        seeds = TRAINING + self._rng.integers(SEED_RANGE, size=(population.groups, 1))
        if self._replaying:
            # Turns of one step keep a member's noise out of the rest of a target. A short run learns more often.
            rounds = min(max(settings.decay_steps // (50 * settings.population), 1), settings.turn_length)
            return Plan(population, seeds, 1, rounds, self._replaying.action_noise(self.steps))
        # Members are drawn anew each generation, so their own order is already a random one.
        return Plan(population, seeds, settings.turn_length, self.rounds, settings.action_noise)

    @property
    def needs_staggered_episodes(self) -> bool:
        """Replay favours new steps, so with all lanes in step it would forget how episodes begin."""
        # Not while the critic warms up, as the few episodes that end then give the score to beat.
        return self._replaying is not None and self._replaying.handover.stage != WARMING

    def side_work(self, scaling: Scaling) -> Callable[[], None] | None:
        replay = self._replaying
        return partial(self._improve, replay, scaling) if replay and replay.experience.count else None

    def _improve(self, replay: ReplayedTurns, scaling: Scaling) -> None:
        self.parent, self.average = replay.improve(self.parent, self.average, scaling, self.steps, self._rng)

    def learn(self, plan: Plan, trajectory: Trajectory, scaling: Scaling) -> None:
        assert trajectory.transitions is not None
        count, steps = trajectory.counted_steps, self.steps + trajectory.counted_steps
        if count:
            record = replace(trajectory.transitions, rewards=self._finite(trajectory.transitions.rewards))
            self.exploration.note_rewards(record.rewards)
            if self.replay:
                self.replay.remember(record, steps)
            if not self._replaying:
                credit = self._credit(record, scaling)
                if self.steps:  # The first generation played before there was a normaliser.
                    self._ascend(plan.population, record, credit, scaling)
        self.exploration.move_on(count, self.rounds, self._rng)
        if self.replay:
            was_replaying = self._replaying
            self.replay.handover.note(steps, trajectory.returns)
            if self._replaying and not was_replaying:
                self.parent = self.before_replay = self.average
            elif was_replaying and not self._replaying:
                self.parent = self.average = self.before_replay
        self.end_generation(count)

    def _finite(self, rewards: Array) -> Array:
        xp = namespace(rewards)
        is_finite = xp.isfinite(rewards)
        self.largest_reward = xp.maximum(self.largest_reward, xp.max(xp.where(is_finite, abs(rewards), 0.0)))
        stand_in = _RUIN * xp.where(self.largest_reward > 0, self.largest_reward, 1.0)
        return xp.where(is_finite, rewards, xp.sign(rewards) * stand_in)

    def _credit(self, record: Transitions, scaling: Scaling) -> Array:
        """Each step's credit, shape (groups, rounds, group_size, turn_length)."""
        xp, settings = namespace(record.rewards), self.settings
        turns = (len(record.rewards), -1, settings.group_size, settings.turn_length)
        if settings.credit == "advantage":
            boldness = _BOLDNESS * (1 - self.progress)
            curiosity = settings.curiosity * self.exploration.searching
            if self._is_blind:  # Nor can it then tell a novel state, or a dangerous one.
                boldness, curiosity, nothing = 0.0, 0.0, record.observations[..., :0]
                record = replace(record, observations=nothing, next_observations=nothing)
            elif record.observations.shape[-1] + record.recurrent.shape[-1] > MOST_INPUTS:
                # A random projection of raw features would show only those with the largest units.
                before, after = scaling.apply(record.observations), scaling.apply(record.next_observations)
                record = replace(record, observations=before, next_observations=after)
            # The slower the policy moves, the less the critic has to catch up on.
            effort = _CRITIC_EFFORT * self.rate / settings.learning_rate
            credit = self.advantages.score(record, effort, boldness, curiosity, self._rng)
        else:
            rewards = xp.astype(record.rewards, xp.float64) + settings.reward_shift
            fitness = credit_rule(settings.credit)(xp.sum(rewards.reshape(turns), axis=-1))
            credit = standard_scores(fitness[..., None], record.valid.reshape(turns))
        return xp.astype(credit.clip(-_CREDIT_LIMIT, _CREDIT_LIMIT), xp.float32).reshape(turns)

    def _ascend(self, population: Population, record: Transitions, credit: Array, scaling: Scaling) -> None:
        xp, settings, network = namespace(credit), self.settings, self._dense
        inputs: list[Array] = []
        if network:
            seen = [_rows(scaling.apply(record.observations)), _rows(record.recurrent)]
            parent = network.activations(self.parent, *seen)
            inputs = [with_ones(values) for values in parent[:-1]]
        if network and settings.projection:
            members = [_rows(record.activations)[:, layer] for layer in self._columns]
            changes = [theirs - own for theirs, own in zip(members[:-1], parent[1:-1], strict=True)]
            changes.append(clipped_change(parent[-1], members[-1], self._limits))
            layers = [projected(x, change, credit.reshape(-1)) for x, change in zip(inputs, changes, strict=True)]
            gradient = xp.concat([layer.reshape(-1) for layer in layers])
            self.exploration.adapt(changes[-1], credit.reshape(-1))
        else:
            # Without a critic to foresee the rest of a turn, its first step's credit would miss much of it.
            of_turns = xp.mean(credit, axis=-1) if self._is_blind else credit[..., 0]
            gradient = self._weighted_noise(population, xp.sum(of_turns, axis=1))
        step = self._unit_step(gradient, inputs, record.valid.reshape(-1))
        last, rounds = self._layers[-1], self.rounds
        step[: last.start] *= _HIDDEN_PACE
        step[last] -= math.sqrt(rounds) * settings.weight_decay * self.parent[last]
        self.parent = self.parent + math.sqrt(rounds) * self.rate * self._scales * step
        self.average = self.average + (1 - _AVERAGING**rounds) * (self.parent - self.average)

    def _weighted_noise(self, population: Population, fitness: Array) -> Array:
        """Σ fitness · noise over the members, who have the axes (groups, group_size): the gradient of plain ES."""
        drift, of_groups = self.settings.drift, namespace(fitness).sum(fitness, axis=1)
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
