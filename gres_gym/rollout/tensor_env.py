"""A functional env as a simulator on a torch device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from gres_gym.arrays import Array, on_device, to_numpy
from gres_gym.envs.tracing.dynamics import Dynamics, key_parts, signed
from gres_gym.envs.tracing.values import Program, Step
from gres_gym.population.torch_bank import fuse
from gres_gym.rollout.batched_lanes import Outcome
from gres_gym.rollout.compiled import fitted
from gres_gym.seeding import MIXING
from gres_gym.state import State

_TORCH_NAMES = {"equal": "eq", "power": "pow", "rint": "round"}
_MIXING = [(shift, signed(factor)) for shift, factor in MIXING]


def _shifted(bits: Array, places: int) -> Array:
    """As for unsigned numbers, which torch cannot shift."""
    return (bits >> places) & ((1 << 64 - places) - 1)


def _uniform(parts: tuple[int, ...], below_one: float, seeds: Array, ages: Array, count: Array) -> Array:
    bits = seeds * parts[0] + ages * parts[1] + count.long() * parts[2] + parts[3]
    for shift, factor in _MIXING:
        bits = (bits ^ _shifted(bits, shift)) * factor
    return ((_shifted(bits, 12).double() + 0.5) * 2.0**-52).clamp(max=below_one).to(count.dtype)


def _fma(a: Array, b: Array, c: Array) -> Array:
    """torch has no fused multiply-add. Products of halves are exact (Dekker, 1971)."""
    halves = []
    for x in (a, b):
        spread = x * (2**27 + 1 if x.dtype == torch.float64 else 2**12 + 1)
        high = spread - (spread - x)
        halves.append((high, x - high))
    (a, small_a), (b, small_b) = halves
    return c + a * b + a * small_b + small_a * b + small_a * small_b


class _TensorProgram:
    """Runs a program an operation at a time. On CUDA, `torch.compile` makes a few kernels of them."""

    def __init__(self, groups: Sequence[Sequence[Any]], dtype: torch.dtype, device: str) -> None:
        program, self._sizes = Program([x for group in groups for x in group]), [len(group) for group in groups]
        self._dtype, self._outputs = dtype, program.outputs
        self._constants, self._inputs = dict[int, Array](), dict[int, tuple[str, int]]()
        tables = {
            x.detail: torch.as_tensor(x.detail.values, dtype=dtype, device=device)
            for x in program.steps
            if x.operation == "lookup"
        }
        last_use = {n: number for number, step in enumerate(program.steps) for n in step.arguments}
        self._steps: list[tuple[int, Callable[..., Array], tuple[int, ...], list[int]]] = []
        for number, step in enumerate(program.steps):
            if step.operation == "constant":
                self._constants[number] = torch.tensor(step.detail, dtype=torch.float64).to(device, dtype)
            elif step.operation == "input":
                self._inputs[number] = step.detail
            else:
                spent = [n for n in set(step.arguments) if last_use[n] == number and n not in program.outputs]
                arguments = (-2, -1, *step.arguments) if step.operation == "uniform" else step.arguments
                self._steps.append((number, self._function(step, tables), arguments, spent))

    def _function(self, step: Step, tables: dict[Any, Array]) -> Callable[..., Array]:
        dtype, operation = self._dtype, step.operation
        if operation == "uniform":
            return partial(_uniform, key_parts(*step.detail), 1 - torch.finfo(dtype).eps / 2)
        if operation == "lookup":
            table = tables[step.detail]
            return lambda positions: table.take(positions.long())
        if operation in ("number", "single"):
            return lambda x: x.float().to(dtype)
        if operation == "fma":
            return _fma
        function = getattr(torch, _TORCH_NAMES.get(operation, operation))
        return (lambda a, b: function(a.long(), b.long()).to(dtype)) if "bitwise" in operation else function

    def __call__(self, states: Array, seeds: Array, ages: Array, actions: Array = None) -> Sequence[Array]:
        """A table for each group of outputs, with one row a lane."""
        inputs, values = {"state": states, "age": ages[:, None], "action": actions}, {-2: seeds, -1: ages}
        values.update(self._constants)
        for number, (name, column) in self._inputs.items():
            values[number] = inputs[name][:, column].to(self._dtype)
        for number, function, arguments, spent in self._steps:
            values[number] = function(*[values[n] for n in arguments])
            for n in spent:
                del values[n]
        return torch.stack([values[n].expand(len(seeds)) for n in self._outputs], 1).split(self._sizes, 1)


class TensorSimulator:
    lanes: int | None = None
    mask_bias: Array | None = None

    def __init__(self, dynamics: Dynamics, horizon: int, device: str) -> None:
        self._size, self._horizon, self._dtype = dynamics.size, horizon, getattr(torch, dynamics.precision)
        self.device: str | None = device
        self.final_info: dict[str, Array] = {}
        self._reset, self._step = (_TensorProgram(x, self._dtype, device) for x in (dynamics.reset, dynamics.step))
        self._advance = fuse(self.advanced, device)
        self.episodes: tuple[Array, ...] = ()
        """The states, and the seeds and ages of their episodes."""

    def begin(self, seeds: np.ndarray, fresh: np.ndarray, segment_steps: int) -> None:
        self._next_seeds, self._restarts = on_device(seeds.astype(np.int64), self.device), segment_steps > 0
        lanes = self._next_seeds
        states, ages = lanes.new_zeros((len(seeds), self._size), dtype=self._dtype), torch.zeros_like(lanes)
        if not fresh.all():
            is_open = on_device(~fresh, self.device)
            states, lanes, ages = self.episodes[0], self.episodes[1].where(is_open, lanes), self.episodes[2] * is_open
        states, seen = self._reset(states, lanes, ages)
        self.episodes, self.observations = (states.contiguous(), lanes.clone(), ages), _own(seen)

    def advanced(self, states: Array, seeds: Array, ages: Array, actions: Array, next_seeds: Array) -> tuple[Any, ...]:
        states, reached, outcome = self._step(states, seeds, ages, actions)
        terminated, ages, seen, next_seeds = outcome[:, 1] > 0, ages + 1, reached, next_seeds + 1
        done = terminated | (ages >= self._horizon)
        results = _own(reached), outcome[:, 0].double(), terminated, done & ~terminated, ages > 0
        if self._restarts:  # Otherwise nothing that a lane does after its episode's end is counted.
            seeds, ages = next_seeds.where(done, seeds), ages * ~done
            states, seen = self._reset(states, seeds, ages)
        return (states.contiguous(), seeds, ages), next_seeds, _own(seen), results

    def step(self, actions: Array) -> Outcome:
        self.episodes, self._next_seeds, self.observations, outcome = self._advance(
            *self.episodes, actions, self._next_seeds
        )
        return Outcome(*outcome)

    def try_steps(self, states: np.ndarray, seeds: np.ndarray, ages: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """As `LaneEnv.try_steps`."""
        states, seeds, ages, actions = (on_device(x, self.device) for x in (states, seeds, ages, actions))
        start = self._reset(states, seeds, ages)
        return to_numpy(torch.cat([*start, *self._step(start[0], seeds, ages, actions)], 1))

    def state(self) -> State:
        return {key: to_numpy(values) for key, values in zip(("states", "seeds", "ages"), self.episodes, strict=True)}

    def restore(self, state: State) -> tuple[bool, int]:
        state = fitted(state, self._size)
        self.episodes = tuple(on_device(state[key], self.device) for key in ("states", "seeds", "ages"))
        return True, 0


def _own(observations: Array) -> Array:
    return observations.float().contiguous()
