"""Calls of library functions. Only those without effects are allowed: a trace would freeze a clock or a generator."""

import copy
import dataclasses
import enum
import functools
import math
import os
import site
import sysconfig
from collections.abc import Callable
from typing import Any

import numpy as np

from gres_gym.envs import functional
from gres_gym.envs.tracing.draws import Draws
from gres_gym.envs.tracing.library import SCALAR, TRACED, Filtered, elementwise, numeric_call, tidied
from gres_gym.envs.tracing.paths import Paths
from gres_gym.envs.tracing.structures import array_of, filled, flattened, is_traced
from gres_gym.envs.tracing.values import UntraceableError, Value

_INSTALLED = tuple(sysconfig.get_paths()[name] for name in ("stdlib", "platstdlib", "purelib", "platlib"))
# pip may also install for one user, and NumPy may come from the system or from PYTHONPATH.
_INSTALLED += (*site.getsitepackages(), site.getusersitepackages(), np.__path__[0] + os.sep)
# They only pass their arguments on, so it is all one whether those are traced.
_STRUCTURAL = {len, range, zip, enumerate, reversed, list, tuple, dict, slice, sum, getattr, hasattr, copy.copy}
_STRUCTURAL |= {dataclasses.replace, dataclasses.astuple, functools.reduce, functional.takes_params}
_STRUCTURAL |= {np.reshape, np.ravel, np.transpose, np.squeeze, np.flip, np.shape, np.size, np.ndim}
_ON_FIXED_VALUES = {isinstance, type, str, set, frozenset}
_PURE_MODULES = ("math", "numpy", "itertools", "operator", "_operator")
# These only move, add and multiply, so they work on arrays of objects as they are.
_ON_OBJECTS = {"concatenate", "append", "stack", "hstack", "vstack", "column_stack", "insert", "delete", "pad", "copy"}
_ON_OBJECTS |= {"roll", "repeat", "tile", "atleast_1d", "expand_dims", "diag", "trace", "diff", "polyval", "cross"}
_ON_OBJECTS |= {"dot", "inner", "outer", "matmul", "prod", "cumsum", "cumprod"}
_IN_PLACE: dict[str, Any] = {"fill": np.full_like, "sort": np.sort}
_VIEWS = {"reshape", "ravel", "transpose", "squeeze", "swapaxes", "item", "tolist"}
_CHANGES = {"append", "extend", "insert", "pop", "clear", "reverse", "update", "setdefault"}
_READINGS = {"copy", "get", "items", "keys", "values", "index", "count", "startswith", "endswith", "lower"}


def is_installed(function: Any) -> bool:
    return function.__code__.co_filename.startswith((*_INSTALLED, "<frozen"))


def _method(paths: Paths, owner: Any, name: str, *arguments: Any, **named: Any) -> Any:
    if isinstance(owner, np.ndarray | np.generic):
        if name in ("astype", "copy", "flatten"):
            array = array_of(owner, *arguments[:1] if name == "astype" else ())
            return array.ravel() if name == "flatten" else array[()]
        if name in _IN_PLACE:
            paths.check_changeable(owner)
            np.copyto(np.asarray(owner), call_library(paths, _IN_PLACE[name], owner, *arguments, **named))
            return None
        if name not in _VIEWS:
            return call_library(paths, getattr(np, name), owner, *arguments, **named)
    elif name in _CHANGES:
        paths.check_changeable(owner)
    elif name not in _READINGS:
        raise UntraceableError(
            f"{type(owner).__name__}.{name} has no compiled version; write it out with ifs and loops"
        )
    if isinstance(owner, dict) and name != "update" and is_traced(arguments[:1]):
        raise UntraceableError(f"dict.{name} needs a fixed key; write table[key], after `if key in table`")
    return getattr(owner, name)(*arguments, **named)


def _is_record_type(function: Any) -> bool:
    is_class = isinstance(function, type)
    return is_class and (issubclass(function, tuple | enum.Enum) or dataclasses.is_dataclass(function))


def call_library(paths: Paths, function: Callable[..., Any], /, *arguments: Any, **named: Any) -> Any:
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", type(function).__name__)
    if isinstance(owner, Draws) or _is_record_type(function) or (_is_record_type(type(owner)) and name[0] == "_"):
        return function(*arguments, **named)
    if isinstance(owner, np.ndarray | np.generic | tuple | list | dict | str):
        return _method(paths, owner, name, *arguments, **named)
    if arguments and isinstance(arguments[0], Filtered):
        return call_library(paths, sum if function is len else function, arguments[0].padded(function), *arguments[1:])
    if function in (copy.deepcopy, functional.copied):
        return filled(arguments[0], iter(flattened(arguments[0])))
    if function in _STRUCTURAL:
        return function(*arguments, **named)
    module = getattr(function, "__module__", None) or type(owner or function).__module__
    if "random" in module:
        raise UntraceableError(f"{name} draws from another generator than the function's own; draw from rng")
    is_pure = module.partition(".")[0] in _PURE_MODULES or isinstance(function, np.ufunc)
    if not (is_pure or function in TRACED or function in _ON_FIXED_VALUES):
        raise UntraceableError(f"{name} has no compiled version; use arithmetic, math, NumPy and functions of your own")
    if "out" in named or name in ("at", "put", "copyto", "fill_diagonal", "place", "putmask"):
        raise UntraceableError(f"{name} writes into its argument; assign the result instead")
    # An iterator would hide the traced numbers in it.
    arguments = tuple(list(x) if hasattr(x, "__next__") or isinstance(x, type({}.values())) else x for x in arguments)
    if not is_traced((arguments, named)) and "key" not in named and function is not np.asarray:
        return numeric_call(function, *arguments, **named)
    if function in TRACED:
        return TRACED[function](*arguments, **named)
    if function is isinstance and not isinstance(arguments[0], Value):
        return isinstance(*arguments)
    if isinstance(function, np.ufunc) and name in SCALAR:
        return elementwise(SCALAR[name], *arguments, **named)
    if function is math.prod or module in ("itertools", "_operator"):
        return function(*arguments, **named)
    if name not in _ON_OBJECTS or owner is not None:
        raise UntraceableError(f"{name} has no compiled version for numbers that change; write it out")
    dtype, result = named.pop("dtype", None), function(*arguments, **named)
    return tidied(result) if dtype is None else array_of(result, dtype)[()]
