"""The replay buffer of the action critic."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gres_gym.algorithms.gres_plus.action_layout import ActionLayout
from gres_gym.rollout.trajectory import Transitions
from gres_gym.state import State, Stateful

MOST_BYTES = 2**29
_LEAST_SPAN, _MOST_SPAN = 3, 8
"""The steps of real reward in a target. More would say too much about the noise and the policies of the past."""
_LEAST_ROWS = 100
"""A span grows only while so many fit into the time limit. In a short episode, reward has not far to travel."""
_LEAST_GAMMA, _MOST_GAMMA = 0.99, 0.997


class Rows(NamedTuple):
    """Runs of a few steps, one a row. Observations are raw, as the normaliser moves on."""

    starts: np.ndarray
    ends: np.ndarray
    numbers: np.ndarray
    taken: np.ndarray
    """With `numbers`, the first step's action."""
    forbidden: np.ndarray
    forbidden_at_end: np.ndarray
    returns: np.ndarray
    discounts: np.ndarray
    """On the value of the end: 0 after a termination."""


def fitting_span(record: Transitions, horizon: int) -> int:
    """The steps in a row: as many as the median feature takes to move by its own deviation, within limits."""
    starts, ends = (side[record.valid] for side in (record.observations, record.next_observations))
    paces = np.mean(np.square(ends - starts, dtype=np.float64), axis=0)
    moves = paces > 0  # A goal or a map says nothing about time.
    times = np.sqrt(starts.var(axis=0, dtype=np.float64)[moves] / paces[moves])
    return (
        max(min(int(np.median(times)), _MOST_SPAN, horizon // _LEAST_ROWS), _LEAST_SPAN) if len(times) else _LEAST_SPAN
    )


def slowness(span: int) -> float:
    """1 for the shortest span, and more the less happens in a step."""
    return (span / _LEAST_SPAN) ** 1.5


def fitting_gamma(span: int, terminates: bool) -> float:
    """The less happens in a step, the more steps ahead a fall must be seen. With no falls, that only slows learning."""
    return min(1 - (1 - _LEAST_GAMMA) / slowness(span), _MOST_GAMMA) if terminates else _LEAST_GAMMA


def rows_of(record: Transitions, layout: ActionLayout, span: int, gamma: float) -> Rows:
    """Join each valid step with those after it, up to `span` in all, as far as the episode and the segment go."""
    is_break = record.terminated | record.truncated
    is_break[:, -1] = True
    steps = {name: value.reshape(-1, *value.shape[2:]) for name, value in record.arrays().items() if value.shape[-1]}
    is_break, firsts = is_break.reshape(-1), np.nonzero(steps["valid"])[0]
    lasts, returns = firsts, steps["rewards"][firsts]
    for ahead in range(1, span):
        goes_on = ~is_break[lasts]
        lasts = lasts + goes_on
        returns = returns + gamma**ahead * goes_on * steps["rewards"][lasts]
    stops, forbidden = steps["terminated"][lasts], steps["forbidden"][:, layout.options]
    rows = Rows(
        steps["observations"][firsts],
        steps["next_observations"][lasts],
        *layout.encode(steps["actions"][firsts]),
        forbidden[firsts],
        forbidden[lasts + ~is_break[lasts]],
        np.astype(returns, np.float32),
        gamma ** np.astype(lasts - firsts + 1, np.float32) * ~stops,
    )
    if forbidden.any():  # The mask that follows a break is not recorded, and the value there depends on it.
        known = np.nonzero(stops | ~is_break[lasts])[0]
        rows = Rows._make(column[known] for column in rows)
    return rows


def row_bytes(features: int, outputs: int) -> int:
    return 8 * features + 6 * outputs + 8


class Experience(Stateful):
    """A ring of the latest rows."""

    def __init__(self, capacity: int, features: int, layout: ActionLayout) -> None:
        self.capacity, self.count = capacity, 0
        numbers, options = (len(layout.numbers),), (len(layout.options),)
        shapes = (features,), (features,), numbers, options, options, options, (), ()
        self.columns = Rows._make(
            np.zeros((capacity, *shape), bool if "forbidden" in name else np.float32)
            for name, shape in zip(Rows._fields, shapes, strict=True)
        )

    def add(self, rows: Rows) -> None:
        count = min(len(rows.returns), self.capacity)
        first = self.count % self.capacity
        fitting = min(count, self.capacity - first)
        for column, values in zip(self.columns, rows, strict=True):
            column[first : first + fitting], column[: count - fitting] = values[:fitting], values[fitting:count]
        self.count += count

    def draw(self, shape: tuple[int, ...], latest: int, rng: np.random.Generator) -> np.ndarray:
        """Places among the `latest` rows. Newer ones are likelier, as they have been replayed less."""
        ages = min(latest, self.count, self.capacity) * rng.random(shape) ** 1.5
        return (self.count - 1 - ages.astype(np.int64)) % self.capacity

    def state(self) -> State:
        """Only the rows in use."""
        used = {name: column[: self.count] for name, column in self.columns._asdict().items()}
        return used | {"count": np.asarray(self.count)}

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        self.count = int(state["count"])
        for name, column in self.columns._asdict().items():
            column[: len(state[name])] = state[name]
