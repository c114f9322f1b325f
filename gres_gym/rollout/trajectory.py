"""What an algorithm asks a collector to play, and what comes back."""

from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self

import numpy as np

from gres_gym.arrays import Array, like, namespace, on_device, zeros
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.normaliser import Scaling
from gres_gym.population.population import Population
from gres_gym.state import State
from gres_gym.turns.order import turn_table


@dataclass(frozen=True)
class Plan:
    """One generation's rollout. Each group of the population takes turns in a lane: one copy of the env."""

    population: Population
    seeds: np.ndarray
    """Shape (groups, episodes): the reset seeds."""
    turn_length: int = 1
    rounds: int | None = None
    """None plays a whole episode for each seed, with turns in random order.

    A number plays a *segment* of so many rounds, with the members in order, and records every step. Episodes then
    run on from one plan into the next. There is one seed, and an episode that starts after k steps gets seed + k.
    """
    action_noise: float = 0.0
    expected_length: int = 0
    """Of the longest episode, if known. It tells a GPU when it is worth asking whether all are over."""

    def subset(self, groups: np.ndarray) -> "Plan":
        return replace(self, population=self.population.subset(groups), seeds=self.seeds[groups])

    def length(self, horizon: int) -> int:
        """The most steps that a lane takes for each seed."""
        return self.rounds * self.population.group_size * self.turn_length if self.rounds else horizon

    def turns(self, limit: int) -> tuple[np.ndarray, int]:
        """The member of each turn, shape (groups, episodes, turns), and the length of a turn."""
        size = self.population.group_size
        if self.rounds:
            return np.tile(np.arange(size), (*self.seeds.shape, self.rounds)), self.turn_length
        length = self.turn_length if size > 1 else max(limit, 1)
        rounds = max(1, -(-limit // (size * length)))
        if self.population.mirrored and size > 1:
            return turn_table(self.seeds[::2], size, rounds).repeat(2, axis=0), length
        return turn_table(self.seeds, size, rounds), length


@dataclass
class _Arrays:
    def arrays(self) -> dict[str, Array]:
        return {name: value for name, value in vars(self).items() if getattr(value, "ndim", 0)}

    def to(self, device: str | None) -> Self:
        return replace(self, **{name: on_device(value, device) for name, value in self.arrays().items()})


@dataclass
class Transitions(_Arrays):
    """Every step of a segment. Each array starts with the axes (groups, steps)."""

    observations: Array
    recurrent: Array
    """The recurrent state before the step."""
    forbidden: Array
    """For each output, whether the action mask ruled it out."""
    activations: Array
    """The values of the acting member's layers, end to end, with the outputs last."""
    actions: Array
    """As slot values."""
    next_observations: Array
    """Where an episode ended, its final observation."""
    rewards: Array
    terminated: Array
    truncated: Array
    valid: Array
    """False for a step that must not count: a vector env's reset step, or one of a failed episode."""

    @classmethod
    def blank(cls, architecture: Architecture, groups: int, steps: int, device: str | None = None) -> "Transitions":
        def table(dtype: str, *width: int) -> Array:
            return zeros((groups, steps, *width), dtype, device)

        features, network, actions = architecture.observations.size, architecture.network, architecture.actions
        return cls(
            observations=table("float32", features),
            recurrent=table("float32", network.state_size),
            forbidden=table("bool", actions.outputs),
            activations=table("float32", sum(network.widths)),
            actions=table("float64", len(actions.slots)),
            next_observations=table("float32", features),
            rewards=table("float32"),
            terminated=table("bool"),
            truncated=table("bool"),
            valid=~table("bool"),
        )

    def keep(self, valid: Array) -> "Transitions":
        """The other steps hold zeros, and are marked terminated so that nothing is bootstrapped across them."""
        xp, valid = namespace(valid), valid & self.valid
        zeroed = {
            name: xp.where(valid[..., None] if value.ndim == 3 else valid, value, xp.zeros_like(value))
            for name, value in self.arrays().items()
        }
        return Transitions(**zeroed | {"terminated": self.terminated | ~valid})


@dataclass
class Trajectory(_Arrays):
    """A plan's results. Each array starts with the axes (groups, episodes)."""

    scores: Array
    """The reward that each member collected."""
    steps: Array
    """The steps that each member took."""
    moments: Array
    """The sum and the sum of squares of the observations acted on: (..., 2, features). A segment leaves it to
    `EpisodeTracker`."""
    terminated: Array
    truncated: Array
    """Both are False where the step limit cut the play short, and for a segment."""
    recurrent: Array
    """The recurrent state after the last step."""
    transitions: Transitions | None = None
    infos: dict[str, np.ndarray] = field(default_factory=dict)
    """The numbers in the `info` of an episode's last step, NaN where absent. For a segment, of its last to end."""
    counted_steps: int = 0
    """The steps that `moments` covers, once failed episodes have been dealt with."""
    returns: tuple[float, ...] = ()
    """Of the sound episodes that ended in a segment. `EpisodeTracker` fills it in."""
    idle_steps: Array = 0
    """Steps that a vector env took in lanes whose episode was over."""
    masked: bool = False
    """Whether the env gave an action mask."""
    timed_out: bool = False
    """Whether the time ran out first. Only the counts of steps then mean anything."""

    @classmethod
    def blank(cls, architecture: Architecture, plan: Plan, device: str | None = None) -> "Trajectory":
        shape, size = plan.seeds.shape, plan.population.group_size
        return cls(
            scores=zeros((*shape, size), "float64", device),
            steps=zeros((*shape, size), "int64", device),
            moments=zeros((*shape, 2, architecture.observations.size), "float64", device),
            terminated=zeros(shape, "bool", device),
            truncated=zeros(shape, "bool", device),
            recurrent=zeros((*shape, architecture.network.state_size), "float32", device),
        )

    def to(self, device: str | None) -> "Trajectory":
        if device is None and isinstance(self.scores, np.ndarray):
            return self
        idle_steps = self.idle_steps if device else int(self.idle_steps)
        return replace(
            super().to(device), transitions=self.transitions and self.transitions.to(device), idle_steps=idle_steps
        )

    def failed(self) -> Array:
        """Which episodes met a NaN reward, or an observation that is not finite."""
        xp = namespace(self.scores)
        return xp.isnan(self.scores.sum(-1)) | ~xp.isfinite(self.moments[:, :, 1].sum(-1))

    def note_info(self, group: int, episode: int, info: dict[str, Any]) -> None:
        for key, value in info.items():
            if isinstance(value, int | float | np.number | np.bool_) or getattr(value, "shape", None) == ():
                if key not in self.infos:
                    self.infos[key] = np.full(self.terminated.shape, np.nan)
                self.infos[key][group, episode] = value


def joined(parts: list[Trajectory], groups: list[np.ndarray]) -> Trajectory:
    """Trajectories of some groups each, as one in the order of the groups. Rows beyond a part's groups are left out."""
    count = sum(map(len, groups))
    if len(parts) == 1 and len(parts[0].scores) == count:
        return parts[0]

    def gathered(tables: list[dict[str, Array]]) -> dict[str, Array]:
        merged = {}
        for table, rows in zip(tables, groups, strict=True):
            for name, value in table.items():
                if name not in merged:
                    merged[name] = namespace(value).empty(
                        (count, *value.shape[1:]), dtype=value.dtype, device=value.device
                    )
                merged[name][like(value, rows)] = value[: len(rows)]
        return merged

    missing = {key: np.full((count, parts[0].scores.shape[1]), np.nan) for part in parts for key in part.infos}
    recorded = [part.transitions.arrays() for part in parts if part.transitions]
    return Trajectory(
        **gathered([part.arrays() for part in parts]),
        transitions=Transitions(**gathered(recorded)) if recorded else None,
        infos=gathered([missing | part.infos for part in parts]),
        idle_steps=sum(part.idle_steps for part in parts),
        masked=any(part.masked for part in parts),
        timed_out=any(part.timed_out for part in parts),
    )


class Collector(Protocol):
    """Plays plans on one kind of env."""

    def collect(self, plan: Plan, scaling: Scaling, limit: int, seconds: float = ...) -> Trajectory:
        """Take at most `limit` steps for each seed, and stop after `seconds`. A limit of 0 only builds and compiles."""

    def abandon(self, groups: np.ndarray) -> bool:
        """Give up these groups' open episodes, and say whether that could be done."""

    def state(self) -> State:
        """What is needed to carry the open episodes on."""

    def restore(self, state: State) -> int:
        """The inverse of `state`. Returns the env steps that it took."""

    def close(self) -> None: ...
