"""A traced env as two pieces of machine code, reset and step, and the memory that they share with the fused kernel."""

from typing import Any

import numpy as np

from gres_gym.envs.tracing.dynamics import Dynamics
from gres_gym.envs.tracing.values import Program, given, where
from gres_gym.kernels.machine_code import MachineCode, Output, Place
from gres_gym.kernels.packing import Packing, aligned_zeros
from gres_gym.kernels.simd import WIDTH

# Rows of the float64 table, which has one column a lane. From SEEN on come the observation, its sum and its sum of
# squares, and then the state.
REWARD, TERMINATED, EARNED, RESTARTED, SEED, AGE, SEEN = range(7)
_CACHE_BYTES = 47_000  # The weights in play should fit the first-level cache.


def _rows(name: str, values: list[Any], adds: bool = False) -> list[Output]:
    return [Output(name, number, value, adds) for number, value in enumerate(values)]


def _inputs(seen: list[Any]) -> list[Output]:
    """What the policy gets. A NaN counts as the lowest, so that every action is valid."""
    limit, scaled = given("limit"), [(x - given("mean", n)) * given("scale", n) for n, x in enumerate(seen)]
    raised = [where(x > -limit, x, -limit) for x in scaled]
    return _rows("x", [where(x < limit, x, limit) for x in raised])


class LaneEnv:
    def __init__(self, dynamics: Dynamics, architecture: Any) -> None:
        packing, features, self._size = Packing(architecture.network), architecture.observations.size, dynamics.size
        self._width, self._slots, self._features = packing.width, len(architecture.actions.slots), features
        self.scaling = np.zeros((3, features), dynamics.precision)
        """The normaliser's mean, scale and limit, for the caller to fill in."""
        operations = len(Program([x for part in dynamics.step for x in part]).steps)
        fitting = min(max(_CACHE_BYTES // (4 * packing.member_size), 1), WIDTH)
        self.count = 1 << fitting.bit_length() - 1  # The env's vectors cost the same, full or not.

        self.work = 500 + 4 * operations
        """Roughly the cost of a lane's step, in the policy's multiplications."""

        rows = {"outcome": REWARD, "earned": EARNED, "restarted": RESTARTED, "seed": SEED, "age": AGE, "seen": SEEN}
        rows |= {"sums": SEEN + features, "state": SEEN + 3 * features}
        places = {name: Place(0, "float64", row * WIDTH, WIDTH, 1) for name, row in rows.items()}
        places |= {"x": Place(1, "float32", 0, 1, self._width), "action": Place(2, "float64", 0, 1, self._slots)}
        places |= {
            name: Place(3, dynamics.precision, n * features, 1, 0) for n, name in enumerate(["mean", "scale", "limit"])
        }

        before, (state, seen) = [given("seen", n) for n in range(features)], dynamics.reset
        # The other lanes keep their very bits, or a result would depend on which jobs share a thread.
        seen = [where(given("restarted", kind=bool), new, old) for new, old in zip(seen, before, strict=True)]
        outputs = _rows("state", state) + _rows("seen", seen) + _inputs(seen) + _rows("restarted", [0])
        self.reset = MachineCode(outputs, places, dynamics.precision, self.count)
        """Draws a first state where the age is 0, and observes the lanes marked RESTARTED."""

        state, seen, outcome = dynamics.step
        outputs = _rows("state", state) + _rows("seen", seen) + _inputs(seen) + _rows("outcome", outcome)
        for name, values in (("earned", outcome[:1]), ("age", [1]), ("sums", before + [x * x for x in before])):
            outputs += _rows(name, values, adds=True)
        self.step = MachineCode(outputs, places, dynamics.precision, self.count)

    def memory(self) -> tuple[np.ndarray, ...]:
        """For one thread: the table, the policy's inputs, the actions, and the addresses to call the code with."""
        table = aligned_zeros(SEEN + 3 * self._features + self._size, 2 * WIDTH).view(np.float64)
        arrays = table, aligned_zeros(self.count, self._width), np.zeros((WIDTH, self._slots))
        return *arrays, np.array([array.ctypes.data for array in (*arrays, self.scaling)], np.int64)

    def try_steps(self, states: np.ndarray, seeds: np.ndarray, ages: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """For each row: the state and observation after a reset, those after a step, the reward and "terminated"."""
        (table, _x, acted, addresses), results = self.memory(), []
        state, seen = table[SEEN + 3 * self._features :], table[SEEN : SEEN + self._features]
        for first in range(0, len(states), self.count):
            rows = np.arange(first, first + WIDTH) % len(states)
            state[:], table[SEED], table[AGE], table[RESTARTED] = states[rows].T, seeds[rows], ages[rows], 1
            self.reset(addresses)
            acted[:], start = actions[rows], np.concatenate([state, seen])
            self.step(addresses)
            results.append(np.concatenate([start, state, seen, table[REWARD : TERMINATED + 1]]).T[: self.count])
        return np.concatenate(results)[: len(states)]
