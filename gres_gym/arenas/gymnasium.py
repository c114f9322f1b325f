"""The arena for any Gymnasium env: it deals groups out to lanes, and lanes out to a crew."""

from functools import cache
from typing import Any

import numpy as np

from gres_gym.arenas.crew import Call, Crew
from gres_gym.arenas.lanes import OpenEpisode, Wave
from gres_gym.arenas.plan import Plan, Trace, joined
from gres_gym.policy.observations import Scaling
from gres_gym.state import State

TRAINING_LANES, EVALUATION_LANES = 64, 16
TORCH_WAVE = 8
_NUMBA_WAVE = 32


class GymnasiumArena:
    """A group's lane, and so the history of its env instance, does not depend on the crew's size."""

    def __init__(self, crew: Crew, role: str, lanes: int, on_numba: bool) -> None:
        self._crew, self._role, self._lanes = crew, role, lanes
        # torch's rounding varies with the batch, so there the waves must not depend on the crew either.
        self._block, self._wave = (1, _NUMBA_WAVE) if on_numba else (TORCH_WAVE, TORCH_WAVE)
        self._open: dict[int, OpenEpisode] = {}
        self._abandoned: set[int] = set()
        self._shares = cache(self._deal)
        self.masked = False

    def _owner(self, lane: Any) -> Any:
        return lane // self._block % self._crew.size

    def _deal(self, groups: int, streaming: bool) -> dict[int, list[tuple[np.ndarray, list[int]]]]:
        """Each worker's waves: their groups, and the lane of each."""
        lanes = np.arange(groups) % (groups if streaming else self._lanes)
        owners, shares = self._owner(lanes), {}
        for worker in np.unique(owners).tolist():
            own = np.flatnonzero(owners == worker)
            width = min(self._wave, len(np.unique(lanes[own])))
            shares[worker] = [(x, lanes[x].tolist()) for x in np.split(own, range(width, len(own), width))]
        return shares

    def play(self, plan: Plan, scaling: Scaling, limit: int) -> Trace:
        calls, dealt = {}, []
        for worker, share in self._shares(plan.population.groups, plan.schedule is not None).items():
            waves = [Wave(plan.subset(groups), lanes) for groups, lanes in share]
            abandoned = [lane for lane in self._abandoned if self._owner(lane) == worker]
            calls[worker] = Call(self._role, "play", (waves, scaling, limit, abandoned))
            dealt += [groups for groups, _ in share]
        results = [played for reply in self._crew.run(calls, self.catch_up) for played in reply]
        self._abandoned = set()
        for batch, played in zip(dealt, results, strict=True):
            self.masked |= played.masked
            for lane, (is_new, episode) in zip(batch.tolist(), played.episodes, strict=False):
                if not is_new:
                    episode = episode._replace(actions=np.concatenate([self._open[lane].actions, episode.actions]))
                self._open[lane] = episode
        return joined([played.trace for played in results], dealt)

    def catch_up(self, worker: int) -> Call:
        own = {lane: episode for lane, episode in self._open.items() if self._owner(lane) == worker}
        return Call(self._role, "replay", (own,))

    def abandon(self, groups: np.ndarray) -> None:
        for lane in groups.tolist():
            if self._open.pop(lane, None):
                self._abandoned.add(lane)

    def state(self) -> State:
        return {
            f"{lane}.{name}": np.asarray(value)
            for lane, episode in self._open.items()
            for name, value in episode._asdict().items()
        }

    def restore(self, state: State) -> int:
        lanes = sorted({int(name.split(".")[0]) for name in state})
        self._open = {
            n: OpenEpisode(int(state[f"{n}.seed"]), state[f"{n}.actions"], state[f"{n}.memory"]) for n in lanes
        }
        workers = sorted({self._owner(lane) for lane in lanes})
        return sum(self._crew.run({worker: self.catch_up(worker) for worker in workers}, self.catch_up))
