"""GrES with advantage credit, projection and a whitened step. This project's extension, not the paper's method."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, Literal

import numpy as np
from gymnasium import Space
from gymnasium.spaces import flatdim

from gres_gym.algorithms.base import Method, Problem
from gres_gym.algorithms.gres_plus.advantages import (
    MOST_INPUTS,
    MOST_REPLAYED,
    CriticSettings,
    horizons,
)
from gres_gym.algorithms.gres_plus.experience import row_bytes
from gres_gym.algorithms.gres_plus.exploration import ExplorationSettings
from gres_gym.algorithms.gres_plus.handover import SMALL_TASK, WARMING
from gres_gym.algorithms.gres_plus.real_turns import RealTurns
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
from gres_gym.algorithms.side_work import Assistant
from gres_gym.arrays import Array, like, namespace, on_host, to_numpy
from gres_gym.errors import UsageError
from gres_gym.policy.normaliser import Scaling
from gres_gym.population.population import Population
from gres_gym.rollout.trajectory import Plan, Trajectory, Transitions
from gres_gym.seeding import SEED_RANGE, TRAINING
from gres_gym.spaces.actions import ActionCodec
from gres_gym.spaces.observations import ObservationCodec

_HIGHEST_RATE = 0.2
_MANY_FEATURES = 32
_AVERAGING = 0.7
"""The policy handed back is a running mean of the parents, which keeps this share each round."""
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
        "advantages": "real.advantages",
        "whiteners": "real.whiteners",
        "exploration": "real.exploration",
        "average": "average",
        "largest_reward": "largest_reward",
        "replay": "replay",
        "before_replay": "before_replay",
    }

    def setup(self) -> None:
        if self.problem is None:
            raise UsageError("gres-plus learns from an env's single steps; to optimise a plain function, use es")
        architecture, settings, parent = self.problem.architecture, self.settings, self.parent
        self.real, self.average = RealTurns(settings, architecture, self.seed, parent), parent + 0
        # Wide observations dwarf an update's fixed costs, so holding more of them would only take memory.
        self._longest_generation = (
            self.real.advantages.usual.window if architecture.observations.size <= MOST_INPUTS else 0
        )
        self.largest_reward = like(parent, np.zeros(1, np.float32))
        has_replay = can_replay(settings, architecture)
        self.replay = ReplayedTurns(settings, self.problem, self.seed, to_numpy(parent)) if has_replay else None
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
            "td_error": float(self.real.advantages.error[0]),
            "replaying": float(self._replaying is not None),
        }

    @property
    def _replaying(self) -> ReplayedTurns | None:
        return self.replay if self.replay and self.replay.handover.is_replaying else None

    @property
    def _sigma(self) -> float:
        return self.real.exploration.sigma(self.progress)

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
            sigma = like(self.parent, self._replaying.sigma(self.steps))
            return replace(self.gaussian(rng, sigma), parent=self.average)
        sigma, drift = self._sigma * self.real.scales, self.settings.drift
        population = self.gaussian(rng, math.sqrt(1 - drift) * sigma)
        return replace(population, centres=self.parent + math.sqrt(drift) * sigma * self.real.exploration.drifts)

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

    def side_work(self, scaling: Scaling) -> Callable[[Assistant], None] | None:
        replay = self._replaying
        return partial(self._improve, replay, scaling) if replay and replay.experience.count else None

    def _improve(self, replay: ReplayedTurns, scaling: Scaling, assistant: Assistant) -> None:
        parent, average, mean, scale = on_host([self.parent, self.average, scaling.mean, scaling.scale])
        moved = replay.improve(parent, average, Scaling(mean, scale, scaling.limit), self.steps, self._rng, assistant)
        self.parent, self.average = (like(self.parent, vector) for vector in moved)

    def learn(self, plan: Plan, trajectory: Trajectory, scaling: Scaling) -> None:
        assert trajectory.transitions is not None
        count, steps = trajectory.counted_steps, self.steps + trajectory.counted_steps
        if count:
            record = replace(trajectory.transitions, rewards=self._finite(trajectory.transitions.rewards))
            self.real.exploration.note_rewards(record.rewards)
            if self.replay:
                self.replay.remember(record.to(None), steps)
            if not self._replaying:
                credit = self.real.credit(record, scaling, self.progress, self.rate, self._rng)
                if self.steps:  # The first generation played before there was a normaliser.
                    self._ascend(plan.population, record, credit, scaling)
        self.real.exploration.move_on(count, self.rounds, self._rng)
        if self.replay:
            was_replaying = self._replaying
            self.replay.handover.note(steps, trajectory.returns)
            if self._replaying and not was_replaying:
                self.parent = self.before_replay = self.average
            elif was_replaying and not self._replaying:
                self.parent = self.average = self.before_replay
        self.end_generation(count)

    def _ascend(self, population: Population, record: Transitions, credit: Array, scaling: Scaling) -> None:
        rounds = self.rounds
        step = self.real.step(self.parent, population, record, credit, scaling, rounds)
        self.parent = self.parent + math.sqrt(rounds) * self.rate * self.real.scales * step
        self.average = self.average + (1 - _AVERAGING**rounds) * (self.parent - self.average)

    def _finite(self, rewards: Array) -> Array:
        xp = namespace(rewards)
        is_finite = xp.isfinite(rewards)
        self.largest_reward = xp.maximum(self.largest_reward, xp.max(xp.where(is_finite, abs(rewards), 0.0)))
        stand_in = _RUIN * xp.where(self.largest_reward > 0, self.largest_reward, 1.0)
        return xp.where(is_finite, rewards, xp.sign(rewards) * stand_in)
