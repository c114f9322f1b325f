"""From the names that users give envs and wrappers to the things themselves, and back."""

import ast
import inspect
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, find_highest_version, get_env_id, load_env_creator, parse_env_id
from gymnasium.vector import VectorEnv

from gres_gym.errors import UnknownEnvError, UsageError, unknown
from gres_gym.imports import import_extra, import_named, import_user_module, module_name, name_of

EnvSource: TypeAlias = str | Callable[..., gym.Env | VectorEnv] | gym.Env | VectorEnv
WrapperSource: TypeAlias = str | Callable[[Any], Any]


def find_env(name: str) -> EnvSpec | Callable[..., Any]:
    """What `Env-v0`, `module:Env-v0`, `module:factory` or `module:Class` stands for."""
    module, _, env_id = name.rpartition(":")
    if module:
        found = getattr(import_user_module(module), env_id, None)
        if callable(found) and env_id not in gym.registry:
            return found
    elif env_id.startswith("ALE/") or "NoFrameskip" in env_id:
        import_extra("ale_py", "atari", env_id)
    try:
        namespace, bare, version = parse_env_id(env_id)
        version = find_highest_version(namespace, bare) if version is None else version
        spec = gym.registry[get_env_id(namespace, bare, version)]
    except (KeyError, gym.error.Error):
        if module and env_id.isidentifier():
            return import_named(name)  # Raises, with the module's nearest names.
        hint = "" if module else f". If a package or file of yours registers it, write that first: my_module:{env_id}"
        raise UnknownEnvError(f"{unknown('env', env_id, gym.registry)}{hint}") from None
    if isinstance(spec.entry_point, str) and spec.entry_point.startswith("__main__:"):
        creator: Any = load_env_creator(spec.entry_point)  # Workers have another __main__.
        spec = replace(spec, entry_point=creator)
    # These wrappers cost time on every step. Collectors always reset first, and `Contract` does the checking.
    return replace(spec, order_enforce=False, disable_env_checker=True)


def registering_module(spec: EnvSpec) -> str | None:
    """The module that a new process would have to import to know this id, as far as can be told."""
    with suppress(OSError, TypeError, SyntaxError):
        script = ast.parse(inspect.getsource(sys.modules["__main__"]))
        calls = (ast.unparse(node) for node in ast.walk(script) if isinstance(node, ast.Call))
        if any(call.partition("(")[0].endswith("register") and spec.name in call for call in calls):
            return module_name("__main__")
    entry = spec.entry_point
    home = entry.partition(":")[0] if isinstance(entry, str) else module_name(getattr(entry, "__module__", "__main__"))
    return None if home.startswith(("gymnasium.", "ale_py")) else home


def find_wrapper(source: WrapperSource) -> Callable[[Any], Any]:
    """`Name` from `gymnasium.wrappers` or `module:Name`, with literal arguments in brackets if any."""
    if not isinstance(source, str):
        return source
    name, bracket, rest = source.strip().partition("(")
    wrapper = import_named(name if ":" in name else f"gymnasium.wrappers:{name}")
    try:
        call: Any = ast.parse(f"f({rest if bracket else ')'}", mode="eval").body
        values = [ast.literal_eval(value) for value in call.args]
        named = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, AttributeError) as error:
        raise UsageError(f"cannot read the wrapper {source!r}; write it as Name or Name(key=value, ...)") from error
    return lambda env: wrapper(env, *values, **named)


def wrapper_label(source: WrapperSource) -> str:
    """As `find_wrapper` reads it, where there is such a spelling."""
    if isinstance(source, str):
        return source.strip()
    if isinstance(source, partial) and not source.args:
        with suppress(ValueError, SyntaxError):
            if repr(ast.literal_eval(repr(source.keywords))) == repr(source.keywords):
                return f"{wrapper_label(source.func)}({', '.join(f'{k}={x!r}' for k, x in source.keywords.items())})"
    name = getattr(source, "__name__", "")
    is_gymnasiums = getattr(source, "__module__", "").startswith("gymnasium.") and hasattr(gym.wrappers, name)
    return name if is_gymnasiums and getattr(gym.wrappers, name) is source else name_of(source)


def is_safe_to_rebuild(label: str) -> bool:
    """Whether a stored wrapper label is one of Gymnasium's own classes, and writes no files."""
    name = label.partition("(")[0].strip()
    return name in gym.wrappers.__all__ and name[0].isupper() and name != "RecordVideo"
