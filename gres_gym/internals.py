"""Every use of another library's private names, for which it has no public way.

pyproject.toml bounds each library's version, and tests/test_internals.py checks each use.
"""

import gc
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np

# Numba

WITHOUT_REFERENCE_COUNTS = {"_nrt": False}
"""For functions that allocate nothing. Counting references would cost more than a small layer."""


def quick_to_compile(dispatcher: Any) -> Any:
    """Numba would compile it again for each constant that a caller passes, even a counter's first value.

    It also makes so many objects that collecting them would take a tenth of the time.
    """
    from numba.core.types import unliteral

    template, compile_ = dispatcher.get_call_template, dispatcher.compile

    def compile_in_peace(signature: Any) -> Any:
        with ExitStack() as stack:
            if gc.isenabled():
                stack.callback(gc.enable)
                gc.disable()
            return compile_(signature)

    dispatcher.get_call_template = lambda kinds, named: template(tuple(map(unliteral, kinds)), named)
    dispatcher.compile = compile_in_peace
    return dispatcher


def only_inlined(function: Callable[..., Any], **options: Any) -> Any:
    """`njit`, but for Numba code alone to call. Only its callers are optimised and made into machine code."""
    from numba import extending, types
    from numba.core import cgutils, compiler, registry

    target = registry.cpu_target
    flags: Any = compiler.Flags()
    target.options.parse_as_flags(flags, {"nopython": True, "forceinline": True, "no_cpython_wrapper": True} | options)
    flags.no_compile = True

    @cache
    def compiled(kinds: tuple[Any, ...]) -> Any:
        library = target.target_context.codegen().create_library(function.__qualname__)
        library._optimize_final_module = lambda: None
        library._finalize_final_module = lambda: setattr(library, "_finalized", True)
        return compiler.compile_extra(
            target.typing_context, target.target_context, function, kinds, None, flags, {}, library
        )

    def typed(_: Any, *kinds: Any) -> Any:
        result = compiled(tuple(map(types.unliteral, kinds)))

        def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            context.add_linking_libs([result.library])
            return context.call_internal(
                builder, result.fndesc, result.signature, cgutils.unpack_tuple(builder, arguments[0])
            )

        return result.signature.return_type(types.StarArgTuple(result.signature.args)), emit

    return extending.intrinsic(typed)


# Gymnasium

STEP_LIMIT = "_max_episode_steps"


def step_limit(time_limit: Any) -> int:
    """Of a TimeLimit wrapper. Its spec has the number only if the env came from the registry."""
    return getattr(time_limit, STEP_LIMIT)


# ale-py


def reseeded_atari_state(serialised: bytes, rng: np.random.Generator) -> Any:
    """A saved console with another random stream. The library's only way to seed it is to load the ROM again.

    The generator is saved as text: the 624 words of a Mersenne Twister, which any order of them also is.
    """
    from ale_py import ALEState

    found = [*re.finditer(rb"(?<=\0)(?:\d+ ){624}", serialised)][-1]
    words = found[0].split()
    shuffled = b"".join(words[index] + b" " for index in rng.permutation(len(words)))
    return ALEState(serialised[: found.start()] + shuffled + serialised[found.end() :])


# Stable-Baselines3


def reset_envs_on_next_learn(model: Any) -> None:
    """`set_env` does this too, but wraps and checks the env again."""
    model._last_obs = None


def restore_target_clock(dqn: Any) -> None:
    """DQN times its target network by a count of its own, which only its pickles hold."""
    dqn._n_calls = dqn.num_timesteps // dqn.n_envs


# cmaes

_CMA_STATE = {
    "mean": "_mean",
    "sigma": "_sigma",
    "covariance": "_C",
    "eigenvectors": "_B",
    "deviations": "_D",
    "sigma_path": "_p_sigma",
    "covariance_path": "_pc",
    "generation": "_g",
}


def cma_state(search: Any) -> dict[str, np.ndarray]:
    """The library's only public way to save itself is pickle."""
    return {key: np.array(vars(search)[name]) for key, name in _CMA_STATE.items() if name in vars(search)}


def restore_cma(search: Any, state: Mapping[str, np.ndarray]) -> None:
    vars(search).update({_CMA_STATE[key]: x if x.ndim else x.item() for key, x in state.items()})


def cma_sigma(search: Any) -> float:
    return float(search._sigma)


@contextmanager
def cma_ties_shared(search: Any, losses: np.ndarray) -> Iterator[None]:
    """For one `tell`, candidates with equal losses share the weights of their ranks. The library goes by order."""
    _, ties, counts = np.unique(np.sort(losses), return_inverse=True, return_counts=True)
    with ExitStack() as stack:
        if len(counts) < len(losses):
            usual = np.pad(search._weights, (0, len(losses) - len(search._weights)))
            gains, losses = ((np.bincount(ties, x) / counts)[ties] for x in (usual.clip(0), usual.clip(None, 0)))
            shared = {
                "_weights": np.where(gains > 0, gains, losses),
                "_mu": int((gains > 0).sum()),
                "_mu_eff": 1 / (gains @ gains),
            }
            for name, value in shared.items():
                stack.enter_context(_replaced(search, name, value))
        yield


# Ray


@contextmanager
def ray_on_loopback() -> Iterator[None]:
    """A Ray instance started in this block stays on the loopback address.

    Its API server is left out, because that calls cloud metadata addresses even with usage reports off.
    """
    from ray._private import node, ray_constants

    with ExitStack() as stack:
        for name in ("RAY_USAGE_STATS_ENABLED", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"):
            stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, "0")
        stack.enter_context(_replaced(node.Node, "start_api_server", lambda *arguments, **options: None))
        stack.enter_context(_replaced(ray_constants, "ENABLE_RAY_CLUSTER", False))
        yield


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        del os.environ[name]
    else:
        os.environ[name] = value


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    usual = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, usual)
