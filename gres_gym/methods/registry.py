"""Algorithms by name. Ours are imported on first use; the user's join through `register`."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from gres_gym.errors import UsageError, unknown
from gres_gym.imports import import_named
from gres_gym.methods.base import Method
from gres_gym.methods.settings import validate

BUILT_IN = {
    "gres-plus": "gres_plus:GresPlus",
    "gres": "gres:Gres",
    "es": "es:ES",
    "ars": "ars:ARS",
    "cem": "cem:CEM",
    "cma-es": "cma_es:CMAES",
    "fd": "fd:FiniteDifferences",
    "guided-es": "guided_es:GuidedES",
    "orthogonal-es": "orthogonal_es:OrthogonalES",
    "pgpe": "pgpe:PGPE",
    "trust-region-es": "trust_region_es:TrustRegionES",
    "ppo": "baselines:PPO",
    "a2c": "baselines:A2C",
}
_registered: dict[str, type[Method]] = {}
_Registered = TypeVar("_Registered", bound=type[Method])


def register(name: str) -> Callable[[_Registered], _Registered]:
    """A class decorator that makes a method available under `name`."""
    if name in BUILT_IN:
        raise UsageError(f"{name!r} is one of gres-gym's own algorithms; choose another name")

    def add(method: _Registered) -> _Registered:
        _registered[name] = method
        return method

    return add


def names() -> list[str]:
    return [*BUILT_IN, *_registered]


def find(algo: str | type[Method]) -> Any:
    """The class for a name, for `module:Class`, or for itself."""
    if isinstance(algo, str) and ":" not in algo:
        if algo in _registered:
            return _registered[algo]
        if algo not in BUILT_IN:
            raise unknown("algorithm", algo, names())
        module, _, name = BUILT_IN[algo].partition(":")
        return getattr(import_module(f"gres_gym.methods.{module}"), name)
    found = import_named(algo) if isinstance(algo, str) else algo
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise UsageError(f"{algo!r} is not an algorithm; give a name, or a subclass of gres_gym.Method")
    return found


def optimiser(algo: str | type[Method], start: ArrayLike, seed: int = 0, **settings: Any) -> Method:
    """An ask-and-tell maximiser of any function of a vector. Its current answer is `.parent`."""
    method = find(algo)
    if not issubclass(method, Method) or method.Settings.streams:
        raise UsageError(
            f"{algo} learns from an env's steps, not from one fitness a member; use es, cma-es or the like"
        )
    parent = np.array(start, np.float32)
    if parent.ndim != 1 or not parent.size:
        raise UsageError(f"start has shape {parent.shape}; give a flat vector")
    return method(parent, validate(method.Settings, settings), seed)
