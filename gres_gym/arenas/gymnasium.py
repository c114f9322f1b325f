"""The arena for any Gymnasium env: it deals groups out to lanes, and lanes out to a crew."""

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
        self.masked = False

    def _owner(self, lane: int) -> int:
        return lane // self._block % self._crew.size

    def play(self, plan: Plan, scaling: Scaling, limit: int) -> Trace:
        groups = plan.population.groups
        lanes = np.arange(groups) % (self._lanes if plan.schedule is None else groups)
        owners, calls, dealt = lanes // self._block % self._crew.size, {}, []
        for worker in np.unique(owners).tolist():
            own = np.flatnonzero(owners == worker)
            width = min(self._wave, len(np.unique(lanes[own])))
            batches = [own[first : first + width] for first in range(0, len(own), width)]
            waves = [Wave(plan.subset(batch), lanes[batch].tolist()) for batch in batches]
            abandoned = [lane for lane in self._abandoned if self._owner(lane) == worker]
            calls[worker] = Call(self._role, "play", (waves, scaling, limit, abandoned))
            dealt += batches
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
