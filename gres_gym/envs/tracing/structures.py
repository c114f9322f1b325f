"""Traced numbers in tuples, lists, dicts, dataclasses and arrays.

An array that traced code made holds objects, all of one kind. An array with a numeric dtype is one of the env's tables.
"""

import dataclasses
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from gres_gym.envs.tracing.values import NUMBERS, UntraceableError, Value, both, cast, where, widest


def is_record(x: Any) -> bool:
    return dataclasses.is_dataclass(x) and not isinstance(x, type)


def parts(x: Any) -> list[Any] | None:
    """None for what is not a container."""
    if isinstance(x, np.ndarray):
        return x.ravel().tolist()
    if isinstance(x, tuple | list | dict):
        return list(x.values() if isinstance(x, dict) else x)
    return [getattr(x, field.name) for field in dataclasses.fields(x)] if is_record(x) else None


def rebuilt(x: Any, values: list[Any]) -> Any:
    """A container like `x`, with other parts."""
    if isinstance(x, np.ndarray):
        return array_of(values).reshape(x.shape)
    if isinstance(x, dict):
        return dict(zip(x, values, strict=True))
    if is_record(x):
        record = object.__new__(type(x))
        for field, value in zip(dataclasses.fields(x), values, strict=True):
            object.__setattr__(record, field.name, value)
        return record
    return type(x)(*values) if hasattr(x, "_fields") else type(x)(values)


def flattened(x: Any) -> list[Any]:
    inner = parts(x)
    return [x] if inner is None else [leaf for part in inner for leaf in flattened(part)]


def filled(template: Any, leaves: Iterator[Any]) -> Any:
    inner = parts(template)
    return next(leaves) if inner is None else rebuilt(template, [filled(part, leaves) for part in inner])


def is_traced(x: Any) -> bool:
    if isinstance(x, np.ndarray) and x.dtype != object:
        return False
    return isinstance(x, Value) or any(map(is_traced, parts(x) or ()))


def array_of(x: Any, dtype: Any = None) -> np.ndarray:
    """A new array, as `np.array` makes it."""
    array = np.array(x, object)
    values = [value.item() if isinstance(value, np.ndarray) else value for value in array.flat]
    kind = widest(*values) if dtype is None else {"b": bool, "f": float}.get(np.dtype(dtype).kind, int)
    return np.array([cast(value, kind) for value in values], object).reshape(array.shape)


def numeric(x: Any) -> Any:
    """Without traced numbers in it, `x` as NumPy would have it."""
    if isinstance(x, np.ndarray) and x.dtype == object:
        return np.array(x.tolist())
    return type(x)(map(numeric, x)) if type(x) in (tuple, list) and any(isinstance(p, np.ndarray) for p in x) else x


def layout(x: Any) -> Any:
    """Equal for two containers whose parts correspond."""
    if isinstance(x, np.ndarray):
        return x.shape
    return tuple(x) if isinstance(x, dict) else None if parts(x) is None else (len(parts(x) or ()),)


def is_equal(a: Any, b: Any) -> Any:
    """`==` on two containers would ask each pair of traced numbers for a plain answer."""
    if parts(a) is None or parts(b) is None:
        return a == b
    return layout(a) == layout(b) and reduce(both, map(is_equal, parts(a) or (), parts(b) or ()), True)


def merged(condition: Any, a: Any, b: Any, note: Callable[[Any, Any, Any], None] = lambda *_: None) -> Any:
    """`a if condition else b`. `note` gets each container that had to be made, and the two that it stands for."""
    if a is b:
        return a
    a, b = (x.item() if isinstance(x, np.ndarray) and not x.ndim else x for x in (a, b))
    if isinstance(a, (Value, *NUMBERS)) and isinstance(b, (Value, *NUMBERS)):
        return where(condition, a, b)
    if isinstance(a, dict) and isinstance(b, dict) and a.keys() == b.keys():
        theirs = [b[key] for key in a]
    elif parts(a) is not None and layout(a) == layout(b):
        theirs = parts(b) or []
    elif isinstance(a, str) and a == b:
        return a
    else:
        raise UntraceableError(
            f"the state or action decides between {_described(a)} and {_described(b)}; "
            "give numbers, in the same shape on every path"
        )
    values = [merged(condition, x, y, note) for x, y in zip(parts(a) or (), theirs, strict=True)]
    result = rebuilt(b if isinstance(b, np.ndarray) else a, values)
    note(result, a, b)
    return result


def _described(x: Any) -> str:
    if parts(x) is not None:
        return f"a {type(x).__name__} of {len(parts(x) or ())}"
    return "a number" if isinstance(x, (Value, *NUMBERS)) else repr(x)
