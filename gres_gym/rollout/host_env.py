"""A functional env as a simulator that speaks NumPy, for members that the fused kernel cannot run."""

import numpy as np

from gres_gym.arrays import Array
from gres_gym.envs.tracing.dynamics import Dynamics
from gres_gym.kernels.machine_code import MachineCode, Output, Place, call_for_each
from gres_gym.kernels.simd import WIDTH
from gres_gym.policy.architecture import Architecture
from gres_gym.rollout.batched_lanes import Outcome
from gres_gym.state import State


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
