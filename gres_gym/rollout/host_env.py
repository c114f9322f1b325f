"""The collector for low-rank members in a functional env on the CPU.

The fused kernel runs a few lanes at a time, which would leave no weights to share. Here all lanes step together.
"""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gres_gym.arrays import Array
from gres_gym.envs.tracing.dynamics import Dynamics
from gres_gym.kernels.machine_code import MachineCode, Output, Place, call_for_each
from gres_gym.kernels.simd import WIDTH
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.normaliser import Scaling
from gres_gym.rollout.batched_lanes import BatchedCollector, Outcome
from gres_gym.rollout.trajectory import Plan, Trajectory, joined
from gres_gym.state import State

_WORK_OF_A_STEP_IN_PYTHON = 8_000_000  # In the policy's multiplications.


class HostSimulator:
    """Steps its lanes a vector at a time. It plays whole episodes only, so it resets no lane by itself."""

    device: str | None = None
    lanes: int | None = None
    mask_bias: Array | None = None

    def __init__(self, dynamics: Dynamics, horizon: int, architecture: Architecture) -> None:
        self._horizon, self.final_info = horizon, dict[str, Array]()
        # Each name has a table with one row a lane.
        widths = {"state": dynamics.size, "seen": dynamics.codec.size, "outcome": 2, "seed": 1, "age": 1}
        widths["action"] = len(architecture.actions.slots)
        self._places = {
            name: Place(number, "float32" if name == "seen" else "float64", 0, 1, width)
            for number, (name, width) in enumerate(widths.items())
        }
        self._reset, self._step = (
            MachineCode(
                [Output(name, n, x) for name, part in zip(widths, parts, strict=False) for n, x in enumerate(part)],
                self._places,
                dynamics.precision,
                WIDTH,
            )
            for parts in (dynamics.reset, dynamics.step)
        )

    def begin(self, seeds: np.ndarray, fresh: np.ndarray, segment_steps: int) -> None:
        assert not segment_steps
        count, vectors = len(seeds), -(-len(seeds) // WIDTH)
        tables = {name: np.zeros((vectors * WIDTH, x.lane_step), x.dtype) for name, x in self._places.items()}
        firsts = np.arange(vectors) * WIDTH
        self._addresses = np.stack([x.ctypes.data + firsts * x.strides[0] for x in tables.values()], axis=1)
        self._tables, self._everyone = {name: x[:count] for name, x in tables.items()}, np.ones(count, bool)
        self._tables["seed"][:, 0] = seeds
        self._run(self._reset)

    def _run(self, code: MachineCode) -> None:
        call_for_each(code.address, self._addresses)
        self.observations = self._tables["seen"].copy()

    def step(self, actions: Array) -> Outcome:
        tables = self._tables
        tables["action"][:] = actions
        self._run(self._step)
        tables["age"] += 1
        terminated = tables["outcome"][:, 1] > 0
        truncated = (tables["age"][:, 0] >= self._horizon) & ~terminated
        return Outcome(self.observations, tables["outcome"][:, 0], terminated, truncated, self._everyone)

    def state(self) -> State:
        return {}

    def restore(self, state: State) -> tuple[bool, int]:
        return False, 0


class HostCollector:
    """Each thread plays its share of the groups from start to end, so that none waits for another at every step."""

    def __init__(self, dynamics: Dynamics, horizon: int, architecture: Architecture, threads: int) -> None:
        self._size, self._threads, self._pool = architecture.size, threads, ThreadPoolExecutor(max(threads - 1, 1))
        self._new = lambda: BatchedCollector(HostSimulator(dynamics, horizon, architecture), architecture, None)
        self._collectors: list[BatchedCollector] = []

    def collect(self, plan: Plan, scaling: Scaling, limit: int, seconds: float = math.inf) -> Trajectory:
        groups = np.arange(plan.population.groups)
        # Threads take turns at Python, so one's kernel must last as long as the others' Python together.
        threads = min(self._threads, len(groups), math.isqrt(len(groups) * self._size // _WORK_OF_A_STEP_IN_PYTHON))
        shares = np.array_split(groups, max(threads, 1))
        self._collectors += [self._new() for _ in shares[len(self._collectors) :]]

        def play(number: int) -> Trajectory:
            return self._collectors[number].collect(plan.subset(shares[number]), scaling, limit, seconds)

        others = self._pool.map(play, range(1, len(shares)))
        return joined([play(0), *others], shares)

    def abandon(self, groups: np.ndarray) -> bool:
        return True

    def state(self) -> State:
        return {}

    def restore(self, state: State) -> int:
        return 0

    def close(self) -> None:
        self._pool.shutdown()
