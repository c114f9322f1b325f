"""Running figures over the training episodes, and the stop when too many of them fail."""

import math
from typing import ClassVar

from gres_gym.errors import EnvError
from gres_gym.rollout.episodes import Episodes
from gres_gym.state import Stateful
from gres_gym.training.evaluation import FAULT

_RECENT_EPISODES = 20
_FAULT_WINDOW, _FREQUENT_FAULTS, _LEAST_FAULTS = 200, 0.25, 20
_MOST_INFO_KEYS = 100


class RecentEpisodes(Stateful):
    checkpoint_keys: ClassVar = {
        "episodes": "_episodes",
        "returns": "_returns",
        "lengths": "_lengths",
        "tried": "_tried",
        "faults": "_faults",
        "dropped": "failed",
        "lowest": "lowest",
        "highest": "highest",
    }

    def __init__(self) -> None:
        self._episodes = self._returns = self._lengths = self._tried = self._faults = 0.0  # Sums that fade.
        self.failed = 0
        self.lowest, self.highest = math.inf, -math.inf
        """The extremes of all returns so far."""
        self.infos: dict[str, float] = {}

    def add(self, episodes: Episodes) -> None:
        if ended := len(episodes.returns):
            kept, lowest = max(0.0, 1 - ended / _RECENT_EPISODES), float(episodes.returns.min())
            # An infinite return shows, but would never fade.
            self._returns = kept * (self._returns if math.isfinite(self._returns) else 0.0)
            self._returns += lowest if lowest == -math.inf else float(episodes.returns.sum())
            self._episodes = kept * self._episodes + ended
            self._lengths = kept * self._lengths + float(episodes.lengths.sum())
            self.lowest, self.highest = min(self.lowest, lowest), max(self.highest, float(episodes.returns.max()))
            for key, value in (episodes.infos or {}).items():
                if math.isfinite(value) and (key in self.infos or len(self.infos) < _MOST_INFO_KEYS):
                    self.infos[key] = value + (self.infos.get(key, value) - value) * (1 - ended / self._episodes)
        tried = ended + episodes.failed
        kept = max(0.0, 1 - tried / _FAULT_WINDOW)
        self._tried, self._faults = kept * self._tried + tried, kept * self._faults + episodes.failed
        self.failed += episodes.failed
        # A failure is known before its episode would have ended, so at first the open episodes count as sound.
        rate = self._faults / max(self._tried, episodes.still_open, 1)
        if self._faults > _LEAST_FAULTS and rate > _FREQUENT_FAULTS:
            raise EnvError(f"{FAULT} in {rate:.0%} of recent episodes; fix the env")

    @property
    def mean_return(self) -> float | None:
        return self._returns / self._episodes if self._episodes else None

    @property
    def mean_length(self) -> float | None:
        return self._lengths / self._episodes if self._episodes else None
