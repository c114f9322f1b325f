"""Common functions as polynomials, which run on whole vectors. The C library would take one lane at a time."""

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from gres_gym.envs.tracing.values import apply, where

_HALF_PI_REST, _LOG_2_REST = 6.123233995736766e-17, 2.3190468138462996e-17  # What float64 leaves out.


def _fma(a: Any, b: Any, c: Any) -> Any:
    return apply("fma", float, a, b, c)


def _polynomial(x: Any, coefficients: list[float]) -> Any:
    return reduce(lambda total, coefficient: _fma(total, x, coefficient), reversed(coefficients))


def _reduced(x: Any, period: float, rest: float, dtype: Any) -> tuple[Any, Any]:
    """The nearest count of periods, and what is left. In two parts, the period keeps the remainder's digits."""
    count, high = apply("rint", float, x * (1 / period)), float(dtype(period))
    return count, _fma(count, high - period - rest, _fma(count, -high, x))


def _sine(quarters: int, dtype: Any, x: Any) -> Any:
    """Of x plus so many quarter turns."""
    count, x = _reduced(x, math.pi / 2, _HALF_PI_REST, dtype)
    terms = range(9 if dtype is np.float64 else 5)
    sin = x * _polynomial(x * x, [(-1) ** n / math.factorial(2 * n + 1) for n in terms])
    cos = _polynomial(x * x, [(-1) ** n / math.factorial(2 * n) for n in terms])
    halves = apply("floor", float, (count + quarters) * 0.5)
    value = where(halves == (count + quarters) * 0.5, sin, cos)
    return where(apply("floor", float, halves * 0.5) == halves * 0.5, value, -value)


def _exp(dtype: Any, x: Any) -> Any:
    reach = 1.1 * -math.log(np.finfo(dtype).smallest_subnormal)
    count, x = _reduced(where(x < -reach, -reach, where(x > reach, reach, x)), math.log(2), _LOG_2_REST, dtype)
    value = _polynomial(x, [1 / math.factorial(n) for n in range(14 if dtype is np.float64 else 8)])
    half = apply("floor", float, count * 0.5)  # In one piece, the power of two could overflow.
    return value * apply("two_to", float, half) * apply("two_to", float, count - half)


def _log(dtype: Any, x: Any) -> Any:
    shift = where(x < 1, 60.0, -2.0)  # Away from the subnormal numbers, and from overflow.
    shifted = x * where(x < 1, 2.0**60, 0.25)
    exponent = apply("exponent", float, shifted * math.sqrt(2))
    mantissa = shifted * apply("two_to", float, -exponent)
    s = (mantissa - 1) / (mantissa + 1)
    value = s * _polynomial(s * s, [2 / (2 * n + 1) for n in range(11 if dtype is np.float64 else 5)])
    value = _fma(exponent - shift, math.log(2), value)
    return where((x > 0) & (x < math.inf), value, where(x == 0, -math.inf, where(x > 0, x, math.nan)))


def _tanh(dtype: Any, x: Any) -> Any:
    near_zero = x * _polynomial(x * x, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    return where(abs(x) < (0.04 if dtype is np.float64 else 0.25), near_zero, 1 - 2 / (apply("exp", float, 2 * x) + 1))


def expansions(precision: str) -> dict[str, Callable[..., Any]]:
    dtype = np.dtype(precision).type
    return {
        "sin": partial(_sine, 0, dtype),
        "cos": partial(_sine, 1, dtype),
        "exp": partial(_exp, dtype),
        "log": partial(_log, dtype),
        "tanh": partial(_tanh, dtype),
    }
