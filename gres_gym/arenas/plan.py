"""What a method asks an arena to play, and what comes back."""

from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np

from gres_gym.arrays import Array, like, namespace, on_device
from gres_gym.policy.observations import Scaling
from gres_gym.policy.population import Population
from gres_gym.state import State
from gres_gym.turns.order import turn_table


@dataclass(frozen=True)
class Plan:
    """One generation's play.

    Without a schedule, each group plays one whole episode for each of its seeds, with random
    turns. With one the plan *streams*: each group plays on in its open episode for as many turns
    as the schedule has. It has one seed, and an episode that starts after k steps gets seed + k.
    """

    population: Population
    seeds: np.ndarray
    """Shape (groups, episodes)."""
    turn_length: int = 1
    schedule: np.ndarray | None = None
    """Shape (groups, turns): the member who takes each turn."""
    action_noise: float = 0.0

    def subset(self, groups: np.ndarray) -> "Plan":
        schedule = None if self.schedule is None else self.schedule[groups]
        return replace(self, population=self.population.subset(groups), seeds=self.seeds[groups], schedule=schedule)

    def turns(self, limit: int) -> tuple[np.ndarray, int]:
        """The member of each turn, shape (groups, episodes, turns), and the length of a turn."""
        if self.schedule is not None:
            return self.schedule[:, None], self.turn_length
        size = self.population.group_size
        length = self.turn_length if size > 1 else max(limit, 1)
        rounds = max(1, -(-limit // (size * length)))
        if self.population.mirrored and size > 1:
            return turn_table(self.seeds[::2], size, rounds).repeat(2, axis=0), length
        return turn_table(self.seeds, size, rounds), length


@dataclass
class _Arrays:
    def arrays(self) -> dict[str, Array]:
        return {name: value for name, value in vars(self).items() if hasattr(value, "shape")}

    def to(self, device: str | None) -> Self:
        return replace(self, **{name: on_device(value, device) for name, value in self.arrays().items()})


@dataclass
class Steps(_Arrays):
    """Every step of a streamed generation. Each array starts with the axes (groups, steps)."""

    observations: Array
    next_observations: Array
    """Where an episode ended, its final observation."""
    memories: Array
    """The recurrent state before the step."""
    rewards: Array
    terminated: Array
    truncated: Array
    valid: Array
    """False for a step that must not count: a vector env's reset step, or play that met a NaN.

    Such a step holds zeros, and is marked terminated so that nothing is bootstrapped across it.
    """

    def keep(self, valid: Array) -> "Steps":
        xp, valid = namespace(valid), valid & self.valid
        zeroed = {
            name: xp.where(valid[..., None] if value.ndim == 3 else valid, value, xp.zeros_like(value))
            for name, value in self.arrays().items()
        }
        return Steps(**zeroed | {"terminated": self.terminated | ~valid})


@dataclass
class Trace(_Arrays):
    """A generation's results. Each array starts with the axes (groups, episodes)."""

    scores: Array
    """The reward that each member collected."""
    steps: Array
    """The steps that each member took."""
    sums: Array
    """The sum and the sum of squares of the observations acted on: (..., 2, features)."""
    finished: Array
    """False where the step limit cut the episode short."""
    record: Steps | None = None
    idle_steps: int = 0
    """Steps that a vector env took in lanes whose episode was over."""

    @classmethod
    def blank(cls, plan: Plan, features: int) -> "Trace":
        shape, size = plan.seeds.shape, plan.population.group_size
        return cls(
            np.zeros((*shape, size)),
            np.zeros((*shape, size), np.int64),
            np.zeros((*shape, 2, features)),
            np.zeros(shape, bool),
        )

    def to(self, device: str | None) -> "Trace":
        if device is None and isinstance(self.scores, np.ndarray):
            return self
        return replace(super().to(device), record=self.record and self.record.to(device))

    def sound(self) -> Array:
        """Which episodes met no NaN or infinite reward or observation."""
        xp = namespace(self.scores)
        sound = xp.isfinite(xp.sum(self.scores, axis=-1) + xp.sum(self.sums[:, :, 1], axis=-1))
        if self.record is None:
            return sound
        recorded = xp.isfinite(self.record.next_observations) & xp.isfinite(self.record.rewards)[..., None]
        return sound & xp.all(recorded, axis=(1, 2))[:, None]

    def keep(self, sound: Array) -> "Trace":
        """This trace as if the other episodes had not been played."""
        xp = namespace(sound)
        return replace(
            self,
            scores=xp.where(sound[..., None], self.scores, 0.0),
            steps=self.steps * sound[..., None],
            sums=xp.where(sound[..., None, None], self.sums, 0.0),
            record=self.record and self.record.keep(sound),
        )


def joined(parts: list[Any], groups: list[np.ndarray]) -> Any:
    """Traces of some groups each, as one trace in the order of the groups."""
    if len(parts) == 1:
        return parts[0]
    first, order = parts[0], np.argsort(np.concatenate(groups))
    merged = {}
    for name, value in first.arrays().items():
        merged[name] = namespace(value).concat([getattr(part, name) for part in parts])[like(value, order)]
    if isinstance(first, Trace):
        merged["record"] = first.record and joined([part.record for part in parts], groups)
        merged["idle_steps"] = sum(part.idle_steps for part in parts)
    return replace(first, **merged)


class Arena(Protocol):
    masked: bool
    """Whether the env has given an action mask."""

    def play(self, plan: Plan, scaling: Scaling, limit: int) -> Trace:
        """Play a plan, taking at most `limit` steps an episode. A limit of 0 only builds and compiles."""

    def abandon(self, groups: np.ndarray) -> None:
        """Give up the open episodes of these streaming groups."""

    def state(self) -> State | None:
        """What is needed to carry open episodes on, or None while that cannot be saved."""

    def restore(self, state: State) -> int:
        """The inverse of `state`. Returns the env steps that it took."""
