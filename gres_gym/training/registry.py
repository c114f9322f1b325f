"""Algorithms by name. Ours are imported on first use; the user's join through `register`."""

from collections.abc import Callable
from importlib import import_module
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from gres_gym.algorithms.base import Method
from gres_gym.algorithms.evolution import Evolution
from gres_gym.algorithms.interface import Algorithm
from gres_gym.algorithms.settings import EpisodeSettings, validate
from gres_gym.errors import UsageError, unknown
from gres_gym.imports import import_named

BUILT_IN = {
    "gres-plus": "algorithms.gres_plus.method:GresPlus",
    "gres": "algorithms.gres:Gres",
    "es": "algorithms.es:ES",
    "ars": "algorithms.ars:ARS",
    "cem": "algorithms.cem:CEM",
    "cma-es": "algorithms.cma_es:CMAES",
    "fd": "algorithms.fd:FiniteDifferences",
    "guided-es": "algorithms.guided_es:GuidedES",
    "orthogonal-es": "algorithms.orthogonal_es:OrthogonalES",
    "pgpe": "algorithms.pgpe:PGPE",
    "trust-region-es": "algorithms.trust_region_es:TrustRegionES",
    "ppo": "baselines.algorithms:PPO",
    "a2c": "baselines.algorithms:A2C",
    "sac": "baselines.algorithms:SAC",
    "td3": "baselines.algorithms:TD3",
    "dqn": "baselines.algorithms:DQN",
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


def is_baseline(name: str) -> bool:
    return BUILT_IN.get(name, "").startswith("baselines.")


def find_class(algo: str | type[Method]) -> Any:
    """The class for a name, for `module:Class`, or for itself."""
    if isinstance(algo, str) and ":" not in algo:
        if algo in _registered:
            return _registered[algo]
        if algo not in BUILT_IN:
            raise unknown("algorithm", algo, names())
        module, _, name = BUILT_IN[algo].partition(":")
        return getattr(import_module(f"gres_gym.{module}"), name)
    found = import_named(algo) if isinstance(algo, str) else algo
    if Method not in getattr(found, "__mro__", ()):
        raise UsageError(f"{algo!r} is not an algorithm; give a name, or a subclass of gres_gym.Method")
    return found


def find(algo: str | type[Method]) -> Algorithm:
    found = find_class(algo)
    return found() if hasattr(found, "learner") else Evolution(found)


def optimiser(algo: str | type[Method], start: ArrayLike, seed: int = 0, **settings: Any) -> Method:
    """An ask-and-tell maximiser of any function of a vector. Its current answer is `.parent`."""
    method = find_class(algo)
    if EpisodeSettings not in method.Settings.__mro__:
        raise UsageError(
            f"{algo} learns from an env's steps, not from one fitness a member; use es, cma-es or the like"
        )
    parent = np.array(start, np.float32)
    if parent.ndim != 1 or not parent.size:
        raise UsageError(f"start has shape {parent.shape}; give a flat vector")
    return method(parent, validate(method.Settings, settings), seed)
