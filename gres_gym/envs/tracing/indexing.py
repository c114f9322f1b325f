"""Reading and writing at an index that differs between lanes."""

from collections.abc import Callable
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from gres_gym.envs.tracing.structures import array_of, filled, flattened, is_equal, is_traced, layout, merged, numeric
from gres_gym.envs.tracing.values import (
    NUMBERS,
    UntraceableError,
    Value,
    cast,
    either,
    kind_of,
    negation,
    where,
    widest,
)

Fail: TypeAlias = Callable[[Any], None]
"""Takes the condition under which plain Python would raise."""

_LONGEST_CHAIN = 4  # Up to this length, comparing with every index is faster than reading memory.


class Table:
    """Fixed numbers, to be read at traced positions."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = np.array(values, np.float64).ravel()

    def __hash__(self) -> int:
        return hash(self.values[:64].tobytes())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Table) and self.values.tobytes() == other.values.tobytes()


def _position(index: Any, length: int, fail: Fail) -> Any:
    """From 0 to `length` − 1 whatever the index, since lanes also compute the branches that they do not take."""
    if not isinstance(index, Value):
        return range(length)[index]
    index = cast(index, int)
    index = where(index < 0, index + length, index)
    is_inside = (index >= 0) & (index < length)
    fail(negation(is_inside))
    return where(is_inside, index, 0)


def _offset(x: Any) -> tuple[Any, Any]:
    """`x` as a traced part plus a fixed one."""
    if isinstance(x, Value) and x.operation in ("add", "subtract"):
        a, b = x.arguments
        if not isinstance(b, Value):
            base, offset = _offset(a)
            return base, offset + (b if x.operation == "add" else -b)
        if not isinstance(a, Value) and x.operation == "add":
            base, offset = _offset(b)
            return base, offset + a
    return x, 0


def _window(part: slice, length: int, fail: Fail) -> np.ndarray:
    (start, first), (stop, last) = _offset(part.start), _offset(part.stop)
    if start is not stop or isinstance(part.step, Value) or (part.step or 1) < 0:
        raise UntraceableError("the length of this slice is not fixed; write it as [i : i + n], with a fixed n")
    fail((part.start < 0) | (part.stop > length))
    return array_of([part.start + n for n in range(0, last - first, part.step or 1)])


def _is_traced_index(index: Any) -> bool:
    keys = index if isinstance(index, tuple) else (index,)
    return any(is_traced((x.start, x.stop, x.step) if isinstance(x, slice) else x) for x in keys)


def _chosen(options: list[Any], position: Any) -> Any:
    if not isinstance(position, Value):
        return options[position]
    return reduce(lambda rest, n: merged(position == n, options[n], rest), range(1, len(options)), options[0])


def _positions(shape: tuple[int, ...], index: Any, fail: Fail) -> Any:
    """The flat position of each element that `index` picks."""
    keys = list(index) if isinstance(index, tuple) else [index]
    if any(key is None or key is Ellipsis for key in keys) or len(keys) > len(shape):
        raise UntraceableError(f"this index does not fit the shape {shape}; give one number or slice for each axis")
    if sum(isinstance(key, list | np.ndarray) for key in keys) > 1:
        raise UntraceableError("only one axis can be indexed by an array; loop over the others")
    flat: Any = np.array(0, object)
    for key, length in zip(keys + [slice(None)] * len(shape), shape, strict=False):
        if isinstance(key, slice):
            key = _window(key, length, fail) if _is_traced_index(key) else np.arange(length)[key]
        key = array_of(key)
        if key.ndim and widest(*key.flat) is bool:
            raise UntraceableError("a mask that depends on the state picks no fixed number of values; use np.where")
        places = array_of([_position(x, length, fail) for x in key.flat]).reshape(key.shape)
        flat = np.asarray(np.add.outer(np.asarray(flat * length, object), places), object)
    return flat


def read(container: Any, index: Any, fail: Fail) -> Any:
    if not _is_traced_index(index):
        return container[numeric(index)]
    if isinstance(container, dict):
        hits = [is_equal(key, index) for key in container]
        fail(negation(reduce(either, hits)))
        values = list(container.values())
        return reduce(lambda rest, n: merged(hits[n], values[n], rest), range(1, len(values)), values[0])
    if not isinstance(container, np.ndarray):
        if isinstance(index, slice):
            return type(container)(read(container, x, fail) for x in _window(index, len(container), fail))
        rows = list(container)
        is_table = len(rows) > _LONGEST_CHAIN and all(isinstance(x, NUMBERS) for x in flattened(rows))
        if not is_table or any(isinstance(row, dict) or layout(row) != layout(rows[0]) for row in rows):
            return _chosen(rows, _position(index, len(rows), fail))
        columns = zip(*map(flattened, rows), strict=True)
        return filled(rows[0], (read(np.array(column), index, fail) for column in columns))
    positions = _positions(container.shape, index, fail)
    if container.size <= _LONGEST_CHAIN or is_traced(container):
        values = [_chosen(container.ravel().tolist(), position) for position in positions.flat]
    else:
        table, kind = Table(container), kind_of(container.flat[0])
        lookups = (Value("lookup", (x,), int if kind is bool else kind, table) for x in positions.flat)
        values = [cast(x, kind) for x in lookups]
    return array_of(values).reshape(positions.shape)[()]


def write(container: Any, index: Any, value: Any, fail: Fail) -> None:
    if isinstance(container, np.ndarray):  # It keeps its kind, as it would its dtype.
        value = array_of(value, widest(*container.flat[:1]) if container.size else None)
        value = value.item() if value.size == 1 else value
    if not _is_traced_index(index):
        container[numeric(index)] = value
    elif isinstance(container, list) and isinstance(index, Value):
        position = _position(index, len(container), fail)
        container[:] = [merged(position == n, value, old) for n, old in enumerate(container)]
    elif not isinstance(container, np.ndarray):
        raise UntraceableError(f"a {type(container).__name__} cannot be written at such an index; use an array")
    elif np.shape(index) == container.shape and widest(*flattened(index)) is bool and not np.ndim(value):
        container.flat[:] = [where(x, value, old) for x, old in zip(flattened(index), container.flat, strict=True)]
    else:
        positions = _positions(container.shape, index, fail)
        for position, new in zip(positions.flat, np.broadcast_to(value, positions.shape).flat, strict=True):
            container.flat[:] = [where(position == n, new, old) for n, old in enumerate(container.flat)]
