"""Nested Gymnasium spaces as lists of leaves, and as plain data for storing."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from gres_gym.errors import UsageError

Path = tuple[Any, ...]


def leaves(space: Space, path: Path = (), role: str = "action") -> list[tuple[Path, Any]]:
    """Each Box, Discrete, MultiDiscrete and MultiBinary in `space`, with the keys that lead to it."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        parts = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        return [leaf for key, part in parts for leaf in leaves(part, (*path, key), role)]
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return [(path, space)]
    name, remedy = type(space).__name__, "Box, Discrete, MultiDiscrete or MultiBinary, alone or in a Dict or Tuple"
    if path and role == "observation":
        remedy += ", or leave that part out with the wrapper FilterObservation"
    where = "".join(f"[{key!r}]" for key in path)
    raise UsageError(
        f"the {role}{where} is a {name}, and {name} spaces are not supported; wrap the env so that it uses {remedy}"
    )


def alike(ours: Space, theirs: Space) -> bool:
    """Whether two observation spaces differ in nothing but the bounds and dtypes of their Boxes."""
    layouts = [
        [(path, leaf.shape if isinstance(leaf, spaces.Box) else leaf) for path, leaf in leaves(x, role="observation")]
        for x in (ours, theirs)
    ]
    return layouts[0] == layouts[1]


def pick(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def nest(space: Space, values: Iterator[Any]) -> Any:
    """The inverse of `leaves`: one value a leaf, put into the structure of `space`."""
    if isinstance(space, spaces.Dict):
        return {key: nest(part, values) for key, part in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(nest(part, values) for part in space)
    return next(values)


def element_count(leaf: Any) -> int:
    return math.prod(leaf.shape)


def choices(leaf: Any) -> tuple[np.ndarray, np.ndarray]:
    """The first value and the number of values of each element of a leaf that is not a Box."""
    if isinstance(leaf, spaces.MultiBinary):
        return np.zeros(element_count(leaf), np.int64), np.full(element_count(leaf), 2)
    counts = leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec
    return np.ravel(leaf.start).astype(np.int64), np.ravel(counts).astype(np.int64)


def describe(space: Any) -> dict[str, Any]:
    """`space` as JSON data."""
    if isinstance(space, spaces.Dict):
        return {"kind": "Dict", "parts": [[key, describe(part)] for key, part in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"kind": "Tuple", "parts": [describe(part) for part in space]}
    if isinstance(space, spaces.MultiBinary):
        return {"kind": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.Box):
        low, high = (_one_if_equal(bound) for bound in (space.low, space.high))
        return {"kind": "Box", "dtype": str(space.dtype), "shape": list(space.shape), "low": low, "high": high}
    kind, count = ("Discrete", space.n) if isinstance(space, spaces.Discrete) else ("MultiDiscrete", space.nvec)
    return {"kind": kind, "dtype": str(space.dtype), "n": count.tolist(), "start": space.start.tolist()}


def _one_if_equal(bound: np.ndarray) -> Any:
    return bound.flat[0].item() if bound.size and (bound == bound.flat[0]).all() else bound.tolist()


def rebuild(data: dict[str, Any]) -> Space:
    """The inverse of `describe`."""
    match data["kind"]:
        case "Dict":
            return spaces.Dict([(key, rebuild(part)) for key, part in data["parts"]])
        case "Tuple":
            return spaces.Tuple([rebuild(part) for part in data["parts"]])
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case "Box":
            low, high = (np.full(data["shape"], data[key], data["dtype"]) for key in ("low", "high"))
            return spaces.Box(low, high, dtype=data["dtype"])
        case "Discrete":
            return spaces.Discrete(data["n"], start=data["start"], dtype=data["dtype"])
        case _:
            return spaces.MultiDiscrete(data["n"], start=data["start"], dtype=data["dtype"])
