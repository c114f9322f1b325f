"""An env's kwargs as JSON or TOML data, from which they come back with their exact types."""

from pathlib import Path, PurePath
from typing import Any

import numpy as np

from gres_gym.envs.identity import fingerprint

OBJECT = "$object"
"""Tags a value that cannot be stored without code. It is described, and has to be passed again."""
_MOST_NUMBERS = 100_000
_COLLECTIONS: dict[str, Any] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}


def encoded(value: Any, has_null: bool = True) -> Any:
    """TOML has no null, so for it `has_null` is False."""
    kind = type(value)
    if kind in (bool, int, float, str) or (value is None and has_null):
        return value
    if value is None:
        return {"$none": True}
    if kind is list:
        return [encoded(part, has_null) for part in value]
    if kind is dict and all(type(key) is str and not key.startswith("$") for key in value):
        return {key: encoded(part, has_null) for key, part in value.items()}
    if kind is dict:
        return {"$dict": encoded([list(pair) for pair in value.items()], has_null)}
    if kind in _COLLECTIONS.values():
        return {f"${kind.__name__}": encoded(list(value) if kind is tuple else sorted(value, key=repr), has_null)}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufU":
        if value.size <= _MOST_NUMBERS:
            tag = "$array" if kind is np.ndarray else "$scalar"
            return {tag: [value.dtype.str, list(value.shape), value.ravel().tolist()]}
    elif isinstance(value, Path):
        return {"$path": PurePath(value).as_posix()}
    elif kind is bytes:
        return {"$bytes": value.hex()}
    elif kind is complex:
        return {"$complex": [value.real, value.imag]}
    elif kind is range:
        return {"$range": [value.start, value.stop, value.step]}
    return {OBJECT: fingerprint(value)}


def is_whole(data: Any) -> bool:
    """Whether encoded data holds everything that is needed to decode it."""
    if isinstance(data, dict):
        return OBJECT not in data and all(map(is_whole, data.values()))
    return not isinstance(data, list) or all(map(is_whole, data))


def decoded(data: Any) -> Any:
    if isinstance(data, list):
        return [decoded(part) for part in data]
    if not isinstance(data, dict):
        return data
    match list(data.items()):
        case [("$none", _)]:
            return None
        case [("$dict", pairs)]:
            return dict(decoded(pairs))
        case [(tag, parts)] if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](decoded(parts))
        case [("$array" | "$scalar" as tag, (dtype, shape, numbers))]:
            array = np.array(numbers, dtype).reshape(shape)
            return array if tag == "$array" else array[()]
        case [("$path", text)]:
            return Path(text)
        case [("$bytes", text)]:
            return bytes.fromhex(text)
        case [("$complex", parts)]:
            return complex(*parts)
        case [("$range", parts)]:
            return range(*parts)
    return {key: decoded(part) for key, part in data.items()}


def spelled_value(data: Any) -> str:
    """Encoded data as `--env-kwarg` takes it, or else as a description."""
    return (
        repr(decoded(data))
        if is_whole(data)
        else f"<object>{fingerprint(data.get(OBJECT, data) if isinstance(data, dict) else data)}"
    )
