"""The collector for simulators that step all their lanes in one call. Its arrays stay wherever theirs are."""

import math
from time import perf_counter
from typing import Any, NamedTuple, Protocol

import numpy as np

from gres_gym.arrays import Array, like, namespace, on_device, to_numpy, zeros
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.normaliser import Scaling
from gres_gym.population.bank import Bank, make_bank
from gres_gym.rollout.play import play
from gres_gym.rollout.trajectory import Plan, Trajectory, joined
from gres_gym.state import State

_LEAST_STEPS_BETWEEN_SYNCS = 16


class Outcome(NamedTuple):
    """One step of every lane."""

    next_observations: Array
    rewards: Array
    terminated: Array
    truncated: Array
    acted: Array
    """False for a lane that spent this step on its reset."""


class Simulator(Protocol):
    """Resets a lane by itself when its episode ends."""

    device: str | None
    lanes: int | None
    """None if it can have any number. Such a simulator also resets single lanes on request."""
    observations: Array
    """Flat; for a lane whose episode has ended, the first of the next."""
    mask_bias: Array | None
    final_info: dict[str, Array]
    """Numbers from the last step's `info`, one a lane, NaN where absent."""

    def begin(self, seeds: np.ndarray, fresh: np.ndarray, segment_steps: int) -> None:
        """Reset at least the `fresh` lanes."""

    def step(self, actions: Array) -> Outcome: ...

    def state(self) -> State:
        """Empty if its open episodes cannot be saved."""

    def restore(self, state: State) -> tuple[bool, int]:
        """Whether the open episodes are back, and the env steps that this took."""


class _Totals(NamedTuple):
    playing: Array
    scores: Array
    steps: Array
    moments: Array
    terminated: Array
    truncated: Array
    idle_steps: Array


def booked(totals: _Totals, observations: Array, at_turn: Array, outcome: Outcome, stops_at_end: bool) -> _Totals:
    """What GroupTurnEnv does for one env, for all lanes at once: book a step to the member whose turn it is."""
    xp, counted = namespace(observations), totals.playing & outcome.acted
    acting = at_turn & counted[:, None]
    totals = totals._replace(
        scores=totals.scores + xp.where(acting, outcome.rewards[:, None], 0.0), steps=totals.steps + acting
    )
    if not stops_at_end:
        return totals
    seen = xp.astype(xp.where(counted[:, None], observations, 0.0), xp.float64)
    terminated, truncated = counted & outcome.terminated, counted & outcome.truncated & ~outcome.terminated
    return totals._replace(
        playing=totals.playing & ~(terminated | truncated),
        moments=totals.moments + xp.stack([seen, seen * seen], axis=1),
        terminated=totals.terminated | terminated,
        truncated=totals.truncated | truncated,
        idle_steps=totals.idle_steps + (outcome.acted & ~totals.playing),
    )


class BatchedLanes:
    def __init__(self, simulator: Any, architecture: Architecture) -> None:
        self.simulator, self._architecture, self.device, self._book = simulator, architecture, simulator.device, booked
        if self.device is not None:
            from gres_gym.population.torch_bank import fuse

            self._book = fuse(booked, self.device)
        self.is_open = np.zeros(0, bool)
        """Which lanes have an episode that a segment left open."""
        self.scored = 0
        """The lanes beyond this many are spare. They have to step too."""
        self.recurrent: Array = None

    def begin(self, plan: Plan, episode: int, limit: int, into: Trajectory) -> None:
        (lanes, size), self._into, self._episode = plan.population.offsets.shape, into, episode
        carried = self.is_open if plan.rounds and len(self.is_open) else np.zeros(lanes, bool)
        self.simulator.begin(plan.seeds[:, episode], ~carried, limit if plan.rounds else 0)
        self.is_open = np.full(lanes if plan.rounds else 0, True)
        blank = zeros((lanes, self._architecture.network.state_size), "float32", self.device)
        self.recurrent = self.recurrent * like(blank, carried)[:, None] if carried.any() else blank
        order, self._turn_length = plan.turns(limit)
        self._order, self._first_members = np.ascontiguousarray(order[:, episode].T), np.arange(lanes) * size
        self._order_on_device, self._everyone = like(blank, self._order), like(blank, np.arange(size))
        sums = (getattr(into, name)[:, episode] for name in _Totals._fields[1:-1])
        playing = like(blank, np.arange(lanes) < self.scored)
        self._totals = _Totals(playing, *sums, zeros((lanes,), "int64", self.device))  # type: ignore[call-arg]
        self._infos: dict[str, Array] = {}
        # Asking whether every episode is over makes the host wait for a GPU, so that is asked late or not at all.
        self._is_on_gpu, self._limit = self.device not in (None, "cpu"), limit
        self._next_check = (limit if 2 * plan.expected_length >= limit else plan.expected_length) * self._is_on_gpu
        self._next_turn(0)

    def _next_turn(self, step: int) -> None:
        self.observations, self.mask_bias = self.simulator.observations, self.simulator.mask_bias
        turn, offset = divmod(step, self._turn_length)
        if not offset and turn < len(self._order):
            self.acting = self._first_members + self._order[turn]
            self._at_turn = self._order_on_device[turn, :, None] == self._everyone

    def step(self, actions: Array, step: int) -> bool:
        xp, record, playing = namespace(actions), self._into.transitions, self._totals.playing
        outcome = self.simulator.step(actions)
        self._totals = self._book(self._totals, self.observations, self._at_turn, outcome, not record)
        for key, values in self.simulator.final_info.items():
            ending = playing & outcome.acted & (outcome.terminated | outcome.truncated)
            self._infos[key] = xp.where(ending, values, self._infos.get(key, math.nan))
        self._next_turn(step + 1)
        if not record:
            if self.device is None and not self.simulator.lanes:  # The bank can skip lanes whose episode is over.
                self.acting = np.where(self._totals.playing, self.acting, -1)
            return self._is_any_playing(step)
        record.next_observations[:, step], record.rewards[:, step] = outcome.next_observations, outcome.rewards
        record.terminated[:, step], record.truncated[:, step] = outcome.terminated, outcome.truncated
        record.valid[:, step] = outcome.acted
        if self.recurrent.shape[1]:
            self.recurrent = self.recurrent * (outcome.acted & ~(outcome.terminated | outcome.truncated))[:, None]
        return True

    def _is_any_playing(self, step: int) -> bool:
        if step + 1 < self._next_check or step + 1 == self._limit:
            return True
        self._next_check = (step + max(step // 4, _LEAST_STEPS_BETWEEN_SYNCS)) * self._is_on_gpu
        return bool(self._totals.playing.any())

    def end(self) -> None:
        into, episode = self._into, self._episode
        for name in _Totals._fields[1:-1]:
            getattr(into, name)[:, episode] = getattr(self._totals, name)
        for key, values in self._infos.items():
            into.infos.setdefault(key, np.full(into.terminated.shape, np.nan))[:, episode] = to_numpy(values)
        if self.simulator.lanes:  # Our own equations cost no env steps.
            into.idle_steps = into.idle_steps + self._totals.idle_steps.sum()


class _Still:
    """Stands in for a simulator, with arrays of the same kinds in which nothing happens."""

    def __init__(self, like_this: Any, architecture: Architecture) -> None:
        self.device, self.lanes, self.final_info = like_this.device, like_this.lanes, dict[str, Array]()
        self.observations = zeros((self.lanes, architecture.observations.size), "float32", self.device)
        no_bias = zeros((self.lanes, architecture.actions.outputs), "float32", self.device)
        self.mask_bias = no_bias if like_this.gives_masks else None

    def begin(self, seeds: np.ndarray, fresh: np.ndarray, segment_steps: int) -> None:
        pass

    def step(self, actions: Array) -> Outcome:
        rewards, *flags = (zeros((self.lanes,), x, self.device) for x in ("float64", "bool", "bool", "bool"))
        return Outcome(self.observations * 1, rewards, *flags)


class BatchedCollector:
    def __init__(self, simulator: Simulator, architecture: Architecture, bank_device: str | None) -> None:
        """The bank may be on a device though the simulator speaks NumPy."""
        self._simulator, self._architecture = simulator, architecture
        self._lanes, self._bank = BatchedLanes(simulator, architecture), make_bank(architecture, bank_device)

    def collect(self, plan: Plan, scaling: Scaling, limit: int, seconds: float = math.inf) -> Trajectory:
        if not limit:
            return self._compile(plan, scaling)
        groups, deadline, parts = plan.population.groups, perf_counter() + seconds, []
        lanes = self._simulator.lanes or groups
        batches = np.split(np.arange(groups), range(lanes, groups, lanes))
        for batch in batches:
            part = plan if lanes == groups else plan.subset(np.resize(batch, lanes))
            self._bank.load(part.population, scaling)
            self._lanes.scored = len(batch)
            parts.append(play(self._lanes, self._bank_for(plan), self._architecture, part, limit, deadline))
        return joined(parts, batches)

    def _bank_for(self, plan: Plan) -> Bank | None:
        return self._bank

    def _compile(self, plan: Plan, scaling: Scaling) -> Trajectory:
        """One step of a generation's very shapes. A user's simulator is spared it, as its steps count."""
        simulator = self._simulator
        if simulator.lanes is not None:
            self._lanes.simulator = _Still(simulator, self._architecture)
        self.collect(plan, scaling, 1)
        self._lanes.simulator, self._lanes.is_open = simulator, np.zeros(0, bool)
        return Trajectory.blank(self._architecture, plan, simulator.device)

    def abandon(self, groups: np.ndarray) -> bool:
        is_open = self._lanes.is_open
        can = self._simulator.lanes is None or len(groups) >= len(is_open)  # A vector env resets all lanes or none.
        if can and len(is_open):
            is_open[groups] = False
        return can

    def state(self) -> State:
        state = self._simulator.state() if self._lanes.is_open.any() else {}
        return state and {**state, "is_open": self._lanes.is_open.copy(), "recurrent": to_numpy(self._lanes.recurrent)}

    def restore(self, state: State) -> int:
        is_back, steps = self._simulator.restore(state) if state else (False, 0)
        if is_back:
            self._lanes.is_open = state["is_open"].copy()
            self._lanes.recurrent = on_device(state["recurrent"], self._simulator.device)
        return steps

    def close(self) -> None:
        """A vector env is its task's to close."""
