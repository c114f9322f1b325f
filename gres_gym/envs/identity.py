"""What tells one env from another: a flat table of short texts, which a run stores and later compares."""

import dataclasses
import hashlib
import inspect
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from enum import Enum
from functools import partial
from pathlib import PurePath
from typing import Any, TypeAlias

import numpy as np
from gymnasium.vector import AsyncVectorEnv

from gres_gym.envs.sb3_vec_env import VecEnvAdapter
from gres_gym.envs.stack import lanes_in_sight, layers

Identity: TypeAlias = dict[str, str]

_ATTRIBUTE = "."  # Starts the keys of what was read off an instance, and so may be missing from another.
_LONGEST = 120
_BESIDE_THE_POINT = {"env", "spec", "metadata", "render_mode", "np_random", "max_episode_steps", "copy"}
_BESIDE_THE_POINT |= {
    "num_envs",
    "vectorization_mode",
    "vector_kwargs",
    "wrappers",
    "venv",
    "observation_space",
    "action_space",
}
_INERT_WRAPPERS = {"OrderEnforcing", "PassiveEnvChecker", "TimeLimit", "RecordEpisodeStatistics", "Monitor"}
_INERT_WRAPPERS |= {"Contract", "MaskInInfo", "RecordVideo", "QuickAtariReset", "FreshWorld"}
_INERT_WRAPPERS |= {"VecMonitor", "VecCheckNan", "VecVideoRecorder"}
_SCALARS = (bool, int, float, complex, str, bytes, range, Enum, PurePath, type(None))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


def fingerprint(value: Any, depth: int = 4) -> str:
    """A text that is the same for equal values in any process."""
    text = _spelled(value.item() if isinstance(value, np.generic) else value, depth)
    return text if len(text) <= _LONGEST else f"{text[:40]}…{_digest(text.encode())}"


def _spelled(value: Any, depth: int) -> str:
    inner = partial(fingerprint, depth=depth - 1)
    if isinstance(value, _SCALARS):
        return repr(value)
    if isinstance(value, type) or depth < 0:
        return getattr(value, "__qualname__", type(value).__qualname__)
    if isinstance(value, Mapping):
        return "{" + ", ".join(sorted(f"{inner(key)}: {inner(part)}" for key, part in value.items())) + "}"
    if isinstance(value, list | tuple | set | frozenset):
        parts = ", ".join((list if isinstance(value, list | tuple) else sorted)(map(inner, value)))
        return f"[{parts}]" if isinstance(value, list) else f"({parts})" if isinstance(value, tuple) else f"{{{parts}}}"
    if isinstance(value, partial):
        return f"partial{inner((value.func, value.args, value.keywords))}"
    if inspect.isfunction(value):
        held = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # An empty cell.
                held.append(cell.cell_contents)
        # What else a closure holds is likely to be state, such as a list that it appends to.
        constants = [x for x in (*value.__code__.co_consts, *held) if isinstance(x, int | float | tuple | np.ndarray)]
        return f"{value.__name__}{inner((*constants, *(value.__defaults__ or ())))}"
    if hasattr(value, "__array__"):
        with suppress(TypeError, ValueError, RuntimeError):
            array = np.asarray(value)
            data = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
            return f"array({array.tolist() if array.size <= 8 else f'{array.shape}, {_digest(data)}'})"
    arguments = ", ".join(f"{name}={inner(x)}" for name, x in _arguments(value).items())
    return f"{getattr(value, '__qualname__', type(value).__qualname__)}({arguments})"


def _arguments(instance: Any) -> dict[str, Any]:
    """What an object seems to have been built from: its attributes that are named as its constructor's parameters."""
    own = getattr(instance, "__dict__", {})
    if dataclasses.is_dataclass(instance):
        return {field.name: getattr(instance, field.name, None) for field in dataclasses.fields(instance)}
    names: list[str] = []
    for cls in type(instance).__mro__[:-1]:
        with suppress(TypeError, ValueError):
            names += inspect.signature(cls.__init__).parameters  # type: ignore[misc]
    if not any(name not in ("self", "args", "kwargs") for name in names):  # A bag of settings.
        names = [name for name in own if not name.startswith("_")] if not hasattr(instance, "step") else []
    keys = {name: name if name in own else f"_{name}" for name in names if name not in _BESIDE_THE_POINT}
    return {name: own[key] for name, key in keys.items() if key in own}


def identity_of(env: Any, kwargs: Mapping[str, Any], attributes: str) -> Identity:
    """`attributes` says which of the env's own to read too, where no kwargs describe it: none, arguments or all."""
    *wrappers, base = layers(env)
    if isinstance(base, VecEnvAdapter):
        *inner, vec_env = base.vec_layers()
        wrappers, base = wrappers + inner, base if base.spec and not lanes_in_sight(base) else vec_env
    base = getattr(base, "simulator", base) if type(base).__module__.startswith("gres_gym.") else base
    if lanes := lanes_in_sight(base):
        *inner, base = layers(lanes[0])
        wrappers += inner
    spec = base.get_attr("spec")[0] if isinstance(base, AsyncVectorEnv) else getattr(base, "spec", None)
    given = {**kwargs, **getattr(spec, "kwargs", {})} if attributes == "none" else getattr(spec, "kwargs", None) or {}
    if hasattr(config := getattr(spec, "config", None), "_asdict"):  # EnvPool's kwargs.
        given = {name: x for name, x in config._asdict().items() if not re.search("seed|thread|path|batch", name)}  # type: ignore[union-attr]
    identity = {"class": type(base).__qualname__, "id": str(getattr(spec, "id", None))}
    if isinstance(entry_point := getattr(spec, "entry_point", None), str):
        # The running script has other names elsewhere, so a module counts only where it is a package's.
        module = entry_point.partition(":")[0]
        identity["entry point"] = entry_point if "." in module else entry_point.partition(":")[2]
    identity |= {name: fingerprint(x) for name, x in given.items() if name not in _BESIDE_THE_POINT}
    kept = [layer for layer in reversed(wrappers) if type(layer).__name__ not in _INERT_WRAPPERS]
    identity["wrappers"] = "[" + ", ".join(type(layer).__name__ for layer in kept) + "]"
    read = {"": _arguments(base) if attributes != "none" else {}}
    if attributes == "all" and spec is None:
        read[""] |= {name: x for name, x in vars(base).items() if name[0] != "_" and name not in _BESIDE_THE_POINT}
    read |= {f"{type(layer).__name__}{number}.": _arguments(layer) for number, layer in enumerate(kept, start=1)}
    return identity | {f"{_ATTRIBUTE}{at}{name}": fingerprint(x) for at, xs in read.items() for name, x in xs.items()}


def in_common(ours: Identity, theirs: Identity) -> Identity:
    """Without the attributes that two views of one env disagree on, which are state or chance."""
    return {key: text for key, text in ours.items() if not key.startswith(_ATTRIBUTE) or theirs.get(key) == text}


def differing_keys(ours: Identity, theirs: Identity) -> list[str]:
    def is_optional(key: str) -> bool:
        return key.startswith(_ATTRIBUTE) or key == "entry point"

    keys = [key for key in ours | theirs if not is_optional(key) or (key in ours and key in theirs)]
    return [key for key in keys if ours.get(key) != theirs.get(key)]


def entry(identity: Identity, key: str) -> str:
    return f"{key.removeprefix(_ATTRIBUTE)}={identity.get(key, 'unset')}"


def differences(stored: Identity, now: Identity, ignoring: Collection[str] = ()) -> str:
    """Empty for the same env."""
    keys = [key for key in differing_keys(stored, now) if key not in ignoring]
    return "; ".join(f"{entry(now, key)} where the run had {stored.get(key, 'none')}" for key in keys[:3])
