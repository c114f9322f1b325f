"""Builtins, `math` and NumPy on traced numbers."""

import math
import operator
from collections.abc import Callable, Iterable
from functools import partial, reduce
from typing import Any

import numpy as np

from gres_gym.envs.tracing.indexing import read
from gres_gym.envs.tracing.structures import array_of, is_equal, merged, numeric
from gres_gym.envs.tracing.values import (
    FUNCTIONS,
    UntraceableError,
    apply,
    both,
    cast,
    either,
    negation,
    truth,
    where,
    widest,
)

Function = Callable[..., Any]
_LARGEST = float(np.finfo(float).max)


class Filtered:
    """A comprehension whose `if` differs between lanes."""

    def __init__(self, kept: list[Any], values: list[Any]) -> None:
        self._pairs = list(zip(kept, values, strict=True))

    def __iter__(self) -> Any:
        raise UntraceableError("the length of this comprehension is not fixed; only sum, len, any and all can take it")

    def padded(self, function: Any) -> list[Any]:
        if function not in (sum, len, any, all):
            iter(self)
        return [kept if function is len else merged(kept, x, function is all) for kept, x in self._pairs]


def _extreme(beats: Function, *values: Any, key: Function = lambda x: x, **unused: Any) -> Any:
    """As Python's own `min` and `max`, in which the first stays unless another beats it."""
    options = values if len(values) > 1 else values[0]
    return reduce(lambda best, x: merged(truth(beats(key(x), key(best))), x, best), options)


def _sorted(values: Iterable[Any], key: Function = lambda x: x, reverse: bool = False) -> list[Any]:
    items = list(values)
    for end in range(len(items) - 1, 0, -1):
        for n in range(end):
            a, b = items[n : n + 2]
            swap = key(a) < key(b) if reverse else key(b) < key(a)
            items[n : n + 2] = merged(swap, (b, a), (a, b))
    return items


def _round(x: Any, digits: int | None = None) -> Any:
    return apply("rint", int, x) if digits is None else apply("rint", float, x * 10.0**digits) / 10.0**digits


def _log(x: Any, base: Any = None) -> Any:
    if base is None:
        return apply("log", float, x)
    ratio = _log(x) / _log(base)
    whole = apply("rint", float, ratio)
    return where(abs(ratio - whole) < 1e-14, whole, ratio)  # So that int(log10(1000)) is 3.


def _is_close(a: Any, b: Any, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> Any:
    return (a == b) | (abs(a - b) <= _maximum(rel_tol * _maximum(abs(a), abs(b)), abs_tol))


def _maximum(a: Any, b: Any) -> Any:
    return where(either(b > a, b != b), b, a)


def _minimum(a: Any, b: Any) -> Any:
    return where(either(b < a, b != b), b, a)


def _clip(x: Any, low: Any, high: Any) -> Any:
    x = x if low is None else where(x < low, low, x)
    return x if high is None else where(x > high, high, x)


# By the names of NumPy's ufuncs.
SCALAR: dict[str, Function] = {
    **{name: partial(apply, name, float) for name in (*FUNCTIONS, "floor", "trunc", "rint")},
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "power": operator.pow,
    "negative": operator.neg,
    "positive": operator.pos,
    "absolute": abs,
    "fabs": abs,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": operator.lshift,
    "right_shift": operator.rshift,
    "invert": lambda x: negation(x) if widest(x) is bool else ~x,
    "logical_and": both,
    "logical_or": either,
    "logical_not": negation,
    "logical_xor": lambda a, b: truth(a) != truth(b),
    "maximum": _maximum,
    "minimum": _minimum,
    "ceil": lambda x: -apply("floor", float, -x),
    "sign": lambda x: where(x > 0, 1, where(x < 0, -1, x)),
    "copysign": lambda x, sign: where(sign < 0, -abs(x), abs(x)),
    "fmod": lambda a, b: where(a < 0, -(-a % abs(b)), a % abs(b)),
    "square": lambda x: x * x,
    "hypot": lambda *xs: apply("sqrt", float, sum(x * x for x in xs)),
    "exp2": lambda x: 2.0**x,
    "log2": partial(_log, base=2),
    "log10": partial(_log, base=10),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    **dict.fromkeys(["radians", "deg2rad"], lambda x: x * (math.pi / 180)),
    **dict.fromkeys(["degrees", "rad2deg"], lambda x: x * (180 / math.pi)),
}


def tidied(result: Any) -> Any:
    return array_of(result)[()] if isinstance(result, np.ndarray) else result


def elementwise(function: Function, *arguments: Any) -> Any:
    with np.errstate(all="ignore"):
        return tidied(np.frompyfunc(function, len(arguments), 1)(*(np.asarray(x, object) for x in arguments)))


def _along(function: Function) -> Function:
    """From a function of a list to a NumPy function with `axis`."""

    def compute(values: Any, axis: int | None = None) -> Any:
        rows = array_of(values).ravel() if axis is None else np.moveaxis(array_of(values), axis, -1)
        results = [function(row) for row in rows.reshape(-1, rows.shape[-1]).tolist()]
        return array_of(results).reshape(rows.shape[:-1])[()]

    return compute


def _place_of(beats: Function, values: list[Any]) -> Any:
    return _extreme(beats, list(enumerate(values)), key=operator.itemgetter(1))[0]


def _variance(values: list[Any]) -> Any:
    mean = sum(values) / len(values)
    return sum((x - mean) ** 2 for x in values) / len(values)


def _interpolated(x: Any, knots: Any, values: Any) -> Any:
    knots, values = array_of(knots, float), array_of(values, float)

    def at(x: Any) -> Any:
        x, n = _clip(x, knots[0], knots[-1]), sum(x >= knot for knot in knots[1:-1])
        slopes = np.diff(values) / np.diff(knots)
        start, slope, knot = (read(table, n, lambda _: None) for table in (values, slopes, knots))
        return start + slope * (x - knot)

    return elementwise(at, x)


def _array(values: Any, dtype: Any = None, copy: bool = True) -> Any:
    return array_of(values, dtype)


def _as_array(values: Any, dtype: Any = None) -> Any:
    is_same = isinstance(values, np.ndarray) and (
        dtype is None or widest(*values.flat) is widest(np.dtype(dtype).type())
    )
    return values if is_same else array_of(values, dtype)


def _full_like(values: Any, fill_value: Any, dtype: Any = None) -> Any:
    return array_of(np.full(np.shape(values), fill_value, object), dtype or widest(*array_of(values).flat))


def _scalar(kind: type, x: Any) -> Any:
    return cast(x.item() if isinstance(x, np.ndarray) else x, kind)


def _np_clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    return elementwise(_clip, a, min if a_min is None else a_min, max if a_max is None else a_max)


def contains(container: Any, x: Any) -> Any:
    return reduce(either, (is_equal(x, option) for option in container), False)


_MATH_NAMES = {"asin": "arcsin", "acos": "arccos", "atan": "arctan", "atan2": "arctan2"}
_CASTS = (np.float64, np.float32, np.int64, np.int32, np.int16, np.int8, np.uint8, np.bool_)

TRACED: dict[Any, Function] = {
    **{
        f: SCALAR[_MATH_NAMES.get(name, name)]
        for name, f in vars(math).items()
        if _MATH_NAMES.get(name, name) in SCALAR
    },
    **{kind: partial(_scalar, kind) for kind in (bool, int, float)},
    **{kind: partial(lambda kind, x: array_of(x, kind)[()], kind) for kind in _CASTS},
    abs: abs,
    pow: operator.pow,
    round: _round,
    divmod: lambda a, b: (a // b, a % b),
    min: partial(_extreme, operator.lt),
    max: partial(_extreme, operator.gt),
    any: lambda values: reduce(either, values, False),
    all: lambda values: reduce(both, values, True),
    sorted: _sorted,
    math.floor: partial(apply, "floor", int),
    math.ceil: lambda x: -apply("floor", int, -x),
    math.trunc: partial(_scalar, int),
    math.pow: lambda a, b: cast(a, float) ** b,
    math.log: _log,
    math.fsum: sum,
    math.dist: lambda a, b: SCALAR["hypot"](*(x - y for x, y in zip(a, b, strict=True))),
    math.isclose: _is_close,
    math.remainder: lambda a, b: a - b * apply("rint", float, a / b),
    np.array: _array,
    np.asarray: _as_array,
    np.full: lambda shape, fill_value, dtype=None: array_of(np.full(shape, fill_value, object), dtype),
    np.full_like: _full_like,
    np.zeros_like: lambda values, dtype=None: _full_like(values, 0, dtype),
    np.empty_like: lambda values, dtype=None: _full_like(values, 0, dtype),
    np.ones_like: lambda values, dtype=None: _full_like(values, 1, dtype),
    np.where: partial(elementwise, where),
    np.clip: _np_clip,
    np.nan_to_num: lambda x, *, nan=0.0: elementwise(lambda x: where(x != x, nan, _clip(x, -_LARGEST, _LARGEST)), x),
    np.isclose: lambda a, b, rtol=1e-5, atol=1e-8: elementwise(lambda a, b: abs(a - b) <= atol + rtol * abs(b), a, b),
    np.round: lambda a, decimals=0: elementwise(_round, a, decimals),
    np.interp: _interpolated,
    np.sort: lambda values: array_of(_sorted(values)),
    np.array_equal: lambda a, b: is_equal(array_of(a), array_of(b)),
    np.searchsorted: lambda a, v, side="left": elementwise(
        lambda x: sum(y < x if side == "left" else y <= x for y in a), v
    ),
    np.max: _along(partial(reduce, _maximum)),
    np.min: _along(partial(reduce, _minimum)),
    np.argmax: _along(partial(_place_of, operator.gt)),
    np.argmin: _along(partial(_place_of, operator.lt)),
    np.any: _along(lambda values: reduce(either, values, False)),
    np.all: _along(lambda values: reduce(both, values, True)),
    np.count_nonzero: _along(lambda values: sum(map(truth, values))),
    np.sum: _along(sum),
    np.mean: _along(lambda values: sum(values) / len(values)),
    np.var: _along(_variance),
    np.std: _along(lambda values: _variance(values) ** 0.5),
    np.linalg.norm: lambda x, *, axis=None: _along(lambda values: SCALAR["hypot"](*values))(x, axis),
}
TRACED |= {np.amax: TRACED[np.max], np.amin: TRACED[np.min], np.around: TRACED[np.round]}


def numeric_call(function: Function, *arguments: Any, **named: Any) -> Any:
    """A call without traced numbers. What it makes may get some later."""
    result = function(*map(numeric, arguments), **{name: numeric(x) for name, x in named.items()})
    is_new = isinstance(result, np.ndarray) and not any(result is x for x in arguments)
    return result.astype(object) if is_new and result.dtype.kind in "biuf" else result
