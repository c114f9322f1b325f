"""The global random generators of NumPy, Python and torch, which envs and libraries draw on behind our back."""

import random
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np


class _Generator(NamedTuple):
    get_state: Callable[[], Any]
    set_state: Callable[[Any], Any]
    seed: Callable[[int], Any]


def _generators() -> dict[str, _Generator]:
    found = {
        "numpy": _Generator(np.random.get_state, np.random.set_state, np.random.seed),
        "python": _Generator(random.getstate, random.setstate, random.seed),
    }
    if torch := sys.modules.get("torch"):  # If nothing has imported it, nothing has drawn on it.
        found["torch"] = _Generator(torch.get_rng_state, torch.set_rng_state, torch.default_generator.manual_seed)
        if torch.cuda.is_initialized():
            cuda = torch.cuda
            found["cuda"] = _Generator(cuda.get_rng_state_all, cuda.set_rng_state_all, cuda.manual_seed_all)
    return found


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed them all for this block, and then give the caller's states back."""
    had_torch = "torch" in sys.modules
    saved = [(generator, generator.get_state()) for generator in _generators().values()]
    try:
        for generator, _ in saved:
            generator.seed(seed % 2**32)
        yield
    finally:
        for generator, state in saved:
            generator.set_state(state)
        if not had_torch and (torch := sys.modules.get("torch")):
            torch.default_generator.seed()  # As it is after a first import.


@contextmanager
def noting_draws(drawn: set[str]) -> Iterator[None]:
    """Add to `drawn` the name of each generator that this block draws on or seeds."""
    before = {name: generator.get_state() for name, generator in _generators().items()}
    yield
    for name, generator in _generators().items():
        parts = [x if isinstance(x, tuple | list) else [x] for x in (before.get(name, ()), generator.get_state())]
        if not all(np.array_equal(old, new) for old, new in zip(*parts, strict=False)):
            drawn.add(name)


class OwnGlobalStates(gym.Wrapper):
    """Swaps in this env's own states of the named generators while it runs, and seeds those with the episode."""

    def __init__(self, env: gym.Env, names: Collection[str]) -> None:
        super().__init__(env)
        self._generators = [generator for name, generator in _generators().items() if name in names]
        self._states = [generator.get_state() for generator in self._generators]

    def _swap(self) -> None:
        for index, generator in enumerate(self._generators):
            own, self._states[index] = self._states[index], generator.get_state()
            generator.set_state(own)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        self._swap()
        try:
            for generator in self._generators if seed is not None else ():
                generator.seed(int(seed or 0) % 2**32)
            return self.env.reset(seed=seed, options=options)
        finally:
            self._swap()

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self._swap()
        try:
            return self.env.step(action)
        finally:
            self._swap()
