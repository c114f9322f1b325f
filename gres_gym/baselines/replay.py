"""Stable-Baselines3's replay buffer, saved in chunks so that a checkpoint writes only what is new."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer

from gres_gym.state import CHUNKS, State, prefixed, section

LEAST_CHUNK_BYTES, _MOST_CHUNKS = 2**20, 256
_COLUMNS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")


class ChunkedReplayBuffer(ReplayBuffer):
    """A chunk is a fixed stretch of the ring, in one lap. The rows since the last whole chunk go in the checkpoint."""

    added = 0

    def add(self, *step: Any, **named: Any) -> None:
        super().add(*step, **named)
        self.added += 1

    def _rows(self, rows: slice) -> State:
        return {name: getattr(self, name)[rows] for name in _COLUMNS}

    def _parts(self, length: int) -> Iterator[tuple[str, slice]]:
        """Each part's name and rows. The newest come last, as they lie over the start of the oldest chunk."""
        lap, newest = self.added // self.buffer_size, self.pos - self.pos % length
        for start in range(0, self.buffer_size if lap else newest, length):
            name = f"replay-{lap if start < newest else lap - 1}-{start // length}"
            yield f"{CHUNKS}.{name}", slice(start, start + length)
        yield "replay.newest", slice(newest, self.pos)

    def state(self) -> State:
        row_bytes = sum(column.nbytes for column in self._rows(slice(1)).values())
        length = max(LEAST_CHUNK_BYTES // row_bytes, self.buffer_size // _MOST_CHUNKS, 1)
        state = {"replay.added": np.asarray(self.added), "replay.chunk_rows": np.asarray(length)}
        for name, rows in self._parts(length):
            state |= prefixed(name, self._rows(rows))
        return state

    def restore(self, state: State) -> None:
        self.added = int(state["replay.added"])
        self.pos, self.full = self.added % self.buffer_size, self.added >= self.buffer_size
        for name, rows in self._parts(int(state["replay.chunk_rows"])):
            for column, values in section(name, state).items():
                self._rows(rows)[column][:] = values
