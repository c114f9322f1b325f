"""The arena for envs that step in a batch. Its arrays stay wherever the env's are."""

from typing import Any

import numpy as np

from gres_gym.arenas.batches import Batch, Transition
from gres_gym.arenas.plan import Plan, Steps, Trace, joined
from gres_gym.arrays import Array, like, namespace, on_device, to_numpy
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.bank import make_bank
from gres_gym.policy.observations import Scaling
from gres_gym.state import State

# Asking whether every episode is over makes the host wait for the device, so a GPU is asked rarely.
_STEPS_BETWEEN_SYNCS = 64


def _book(totals: tuple[Array, ...], observations: Array, playing: Array, at_turn: Array, step: Transition) -> Any:
    """Add one step to the running scores, step counts, observation sums and count of idle steps."""
    xp, (scores, steps, sums, idle) = namespace(observations), totals
    counted = playing & step.acted
    acting = at_turn & counted[:, None]
    seen = xp.astype(xp.where(counted[:, None], observations, 0.0), xp.float64)
    scores = scores + xp.where(acting, step.rewards[:, None], 0.0)
    return (scores, steps + acting, sums + xp.stack([seen, seen * seen], axis=1), idle + (step.acted & ~playing))


class VectorArena:
    def __init__(self, batch: Batch, architecture: Architecture, device: str | None) -> None:
        self._batch, self._architecture, self._device = batch, architecture, device
        self._bank, self._book = make_bank(architecture, device), _book
        if device is not None:
            from gres_gym.policy.torch_bank import fuse

            self._book = fuse(_book, device)
        self._running = np.zeros(0, bool)  # Which streaming lanes have an open episode.
        self._memory: Array = None
        self.masked = False

    def _zeros(self, *shape: int, dtype: Any = np.float64) -> Array:
        return on_device(np.zeros(shape, dtype), self._device)

    def play(self, plan: Plan, scaling: Scaling, limit: int) -> Trace:
        if not limit and self._batch.lanes is None:  # Our own equations: a step of them has torch compile.
            self.play(plan, scaling, 1)
            self._running = np.zeros(0, bool)
        groups = plan.population.groups
        lanes = self._batch.lanes or groups
        waves = [np.arange(first, min(first + lanes, groups)) for first in range(0, groups, lanes)]
        traces = []
        for wave in waves:
            # Spare lanes have to step too. They repeat groups of the wave, and are not scored.
            part = plan if lanes == groups else plan.subset(np.resize(wave, lanes))
            self._bank.load(part.population, scaling)
            episodes = [self._play(part, episode, len(wave), limit) for episode in range(plan.seeds.shape[1])]
            xp = namespace(episodes[0].scores)
            stacked = {
                n: xp.stack([getattr(e, n)[: len(wave)] for e in episodes], axis=1) for n in episodes[0].arrays()
            }
            traces.append(Trace(**stacked, record=episodes[0].record, idle_steps=sum(e.idle_steps for e in episodes)))
        return joined(traces, waves)

    def _play(self, plan: Plan, episode: int, scored: int, limit: int) -> Trace:
        """One episode a lane, or one stretch of streaming. The trace has no axis for episodes."""
        batch, architecture, streaming = self._batch, self._architecture, plan.schedule is not None
        seeds, (lanes, size) = plan.seeds[:, episode], plan.population.offsets.shape
        scores, steps = self._zeros(lanes, size), self._zeros(lanes, size, dtype=np.int64)
        totals = scores, steps, self._zeros(lanes, 2, architecture.observations.size), steps[:, 0] * 0
        playing, xp = like(scores, np.arange(lanes) < scored), namespace(scores)
        if not limit:
            return Trace(*totals[:3], ~playing)
        running = self._running if streaming and len(self._running) else np.zeros(lanes, bool)
        batch.begin(seeds, ~running, limit if streaming else 0)
        memory = self._zeros(lanes, architecture.network.memory, dtype=np.float32)
        if running.any():
            memory = self._memory * like(memory, running)[:, None]
        order, turn_length = plan.turns(limit)
        order, first_seats = np.ascontiguousarray(order[:, episode].T), np.arange(lanes) * size
        members, everyone = like(scores, order), like(scores, np.arange(size))
        if plan.action_noise:
            noise = like(scores, np.float32(plan.action_noise) * architecture.actions.noise(seeds, np.arange(limit)))
        sync_every = 1 if self._device in (None, "cpu") else _STEPS_BETWEEN_SYNCS
        rows = []
        for step in range(limit):
            if step % turn_length == 0:
                turn = step // turn_length
                seats, at_turn = first_seats + order[turn], members[turn, :, None] == everyone
            observations, bias, remembered = (batch.observations, batch.bias, memory * 1 if streaming else memory)
            self.masked |= bias is not None
            if plan.action_noise:
                bias = noise[:, step] * 1 if bias is None else bias + noise[:, step]
            outcome = batch.step(self._bank.act(observations, seats, memory, bias))
            totals = self._book(totals, observations, playing, at_turn, outcome)
            done = outcome.terminated | outcome.truncated
            if streaming:
                memory = memory * (outcome.acted & ~done)[:, None]
                rows.append((observations, outcome[0], remembered, xp.astype(outcome[1], xp.float32), *outcome[2:]))
            else:
                playing = playing & ~done
                if (step + 1) % sync_every == 0 and not xp.any(playing):
                    break
        self._running, self._memory = np.full(lanes if streaming else 0, True), memory
        record = Steps(*(xp.stack(column, axis=1) for column in zip(*rows, strict=True))) if streaming else None
        idle = int(xp.sum(totals[3])) if batch.lanes else 0
        return Trace(*totals[:3], ~playing, record and record.keep(record.valid), idle)

    def abandon(self, groups: np.ndarray) -> None:
        if len(self._running):
            self._running[slice(None) if self._batch.lanes else groups] = False

    def state(self) -> State | None:
        if not self._running.any():
            return {}
        state = self._batch.state()
        return state and {**state, "running": self._running, "memories": to_numpy(self._memory)}

    def restore(self, state: State) -> int:
        if state:
            self._batch.restore(state)
            self._running, self._memory = state["running"], on_device(state["memories"], self._device)
        return 0
