"""The `rng` of a compiled env: the methods of NumPy's Generator, on uniform numbers that are keyed by their place.

No method loops until it succeeds, so that a step takes the same operations in every lane.
"""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np

from gres_gym.envs.tracing.indexing import read
from gres_gym.envs.tracing.library import elementwise
from gres_gym.envs.tracing.structures import array_of
from gres_gym.envs.tracing.values import UntraceableError, Value, apply, cast, where

_LARGEST_INVERTED_MEAN = 16
_MOST_TRIALS = 1000


class Draws:
    def __init__(self, source: Callable[[Any], Any], is_plain: bool = False) -> None:
        """`source(n)` is the n-th uniform number. With `is_plain`, arrays have NumPy's own dtypes."""
        self._source, self._is_plain = source, is_plain
        self.taken = [0]
        """In a list, so that each branch of traced code keeps its own count."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        known = ", ".join(x for x in vars(Draws) if not x.startswith("_"))
        raise UntraceableError(f"rng.{name} has no compiled version; build it from {known}")

    def _unit(self) -> Any:
        self.taken[0] += 1
        return self._source(self.taken[0] - 1)

    def _each(self, draw: Callable[..., Any], size: Any, *parameters: Any) -> Any:
        arrays = [np.asarray(x, object) for x in parameters]
        shape = np.broadcast_shapes(*(x.shape for x in arrays)) if size is None else size
        drawn = elementwise(lambda _, *xs: draw(*xs), np.zeros(shape), *arrays)
        return np.array(drawn.tolist()) if self._is_plain and isinstance(drawn, np.ndarray) else drawn

    def random(self, size: Any = None) -> Any:
        return self._each(self._unit, size)

    def uniform(self, low: Any = 0.0, high: Any = 1.0, size: Any = None) -> Any:
        return self._each(lambda low, high: low + (high - low) * self._unit(), size, low, high)

    def integers(self, low: Any, high: Any = None, size: Any = None, *, endpoint: bool = False) -> Any:
        def draw(low: Any, high: Any) -> Any:
            return cast(low, int) + apply("floor", int, (high + endpoint - low) * self._unit())

        return self._each(draw, size, *((0, low) if high is None else (low, high)))

    def _normals(self) -> list[Any]:
        """Box and Muller's pair."""
        radius = apply("sqrt", float, -2 * apply("log", float, self._unit()))
        angle = 2 * math.pi * self._unit()
        return [radius * apply(name, float, angle) for name in ("cos", "sin")]

    def normal(self, loc: Any = 0.0, scale: Any = 1.0, size: Any = None) -> Any:
        spare: list[Any] = []

        def draw(loc: Any, scale: Any) -> Any:
            spare[:] = spare or self._normals()
            return loc + scale * spare.pop()

        return self._each(draw, size, loc, scale)

    def standard_normal(self, size: Any = None) -> Any:
        return self.normal(size=size)

    def lognormal(self, mean: Any = 0.0, sigma: Any = 1.0, size: Any = None) -> Any:
        return self._each(lambda *xs: apply("exp", float, self.normal(*xs)), size, mean, sigma)

    def exponential(self, scale: Any = 1.0, size: Any = None) -> Any:
        return self._each(lambda scale: -scale * apply("log", float, self._unit()), size, scale)

    def poisson(self, lam: Any = 1.0, size: Any = None) -> Any:
        return self._each(self._poisson, size, lam)

    def _poisson(self, mean: Any) -> Any:
        unit, w = self._unit(), self._normals()[0]
        # A small mean: count the values whose cumulative probability lies below the uniform number.
        most = _LARGEST_INVERTED_MEAN if isinstance(mean, Value) else min(max(mean, 0), _LARGEST_INVERTED_MEAN)
        ratios = (mean * (1 / k) for k in range(1, int(most + 7 * math.sqrt(most)) + 8))
        chances = accumulate(ratios, lambda chance, ratio: chance * ratio, initial=apply("exp", float, -mean))
        small = sum(below < unit for below in accumulate(chances))
        # A large one: the expansion of its quantile about the normal's (Giles, 2016).
        root, square = apply("sqrt", float, mean), w * w
        terms = (-8 / 405 + square * (7 / 810 + square / 270), -w * (1 / 36 + square / 72), 1 / 3 + square / 6)
        quantile = (
            mean + root * w + terms[2] + apply("divide", float, terms[1] + apply("divide", float, terms[0], root), root)
        )
        large = apply("floor", int, where(quantile > 0, quantile, 0.0))
        count = where(mean <= _LARGEST_INVERTED_MEAN, small, large)
        return where(mean >= 0, count, Value("same", (math.nan,), int) if isinstance(mean, Value) else math.nan)

    def binomial(self, n: Any, p: Any, size: Any = None) -> Any:
        def draw(n: Any, p: Any) -> Any:
            if isinstance(n, Value) or n > _MOST_TRIALS:
                raise UntraceableError(f"rng.binomial needs a fixed n of at most {_MOST_TRIALS}; use rng.poisson")
            return sum(self._unit() < p for _ in range(n))

        return self._each(draw, size, n, p)

    def choice(self, a: Any, size: Any = None, *, p: Any = None) -> Any:
        options = None if not np.ndim(a) else a if isinstance(a, np.ndarray) or self._is_plain else array_of(a)

        def draw() -> Any:
            if p is None:
                return self.integers(a if options is None else len(options))
            unit = self._unit()
            return sum(below < unit for below in accumulate(list(p)[:-1]))

        places = self._each(draw, size)
        if options is None or self._is_plain:
            return places if options is None else np.asarray(options)[places]
        return read(options, places, lambda _: None)
