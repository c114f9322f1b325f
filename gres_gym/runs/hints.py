"""Which of the user's code a stored request needs again, and the commands that name it."""

import shlex
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gres_gym.envs.naming import is_safe_to_rebuild
from gres_gym.imports import fits_a_command
from gres_gym.runs.values import is_whole, spelled_value

CODE_SETTINGS = ("policy", "credit", "surrogate")
"""Where `module:name` stands for the user's own code."""


class Need(NamedTuple):
    argument: str
    """Of `resume` or `evaluate`."""
    key: str | None
    """Within that argument, if it is a dict."""
    flag: str
    value: str


def env_reference(request: Mapping[str, Any]) -> str:
    """The env as a new process has to name it."""
    return f"{request['env_module']}:{request['env']}" if request["env_module"] else request["env"]


def env_hint(request: Mapping[str, Any]) -> str:
    """For an id that this process does not know, or knows as another env."""
    if request["env_module"] and fits_a_command(env_reference(request)):
        return f"name the module that registers it with {shlex.join(['--env', env_reference(request)])}"
    return f"register it as the run did, or name the module that does, as in --env my_module:{request['env']}"


def needs(request: Mapping[str, Any], to_train: bool) -> Iterator[Need]:
    """Without an id's module, which this process may well have imported."""
    if ":" in request["env"]:
        yield Need("env", None, "--env", request["env"])
    for argument in ("wrappers", "train_wrappers") if to_train else ("wrappers",):
        flag = f"--{argument.removesuffix('s').replace('_', '-')}"
        yield from (Need(argument, None, flag, label) for label in request[argument] if not is_safe_to_rebuild(label))
    for argument in ("env_kwargs", "eval_env_kwargs"):
        for key, data in request[argument].items():
            if not is_whole(data):
                yield Need(argument, key, "--env-kwarg", f"{key}={spelled_value(data)}")
    if to_train and ":" in request["algo"]:
        yield Need("algo", None, "--algo", request["algo"])
    for name in CODE_SETTINGS if to_train else ():
        if ":" in str(request["settings"].get(name)):
            yield Need("settings", name, "--set", f"{name}={request['settings'][name]}")


def resume_command(folder: Path, requests: Sequence[Mapping[str, Any]], is_comparison: bool) -> str:
    """For a shell, or for Python where only that can name the code."""
    lists = [list(needs(request | {"env": env_reference(request)}, to_train=True)) for request in map(dict, requests)]
    # Within a run the same wrapper may come twice. Between a comparison's runs, once is enough.
    needed = [need for n, own in enumerate(lists) for need in own if not any(need in x for x in lists[:n])]
    if all(fits_a_command(need.value) for need in needed):
        algos = ",".join(need.value for need in needed if need.flag == "--algo")
        words = [word for need in needed if need.flag != "--algo" for word in (need.flag, need.value)]
        return shlex.join(["gres-gym", "resume", str(folder), *words, *(("--algo", algos) if algos else ())])
    plural = {"env": "envs", "algo": "algos"} if is_comparison else {}
    arguments = dict.fromkeys(f"{plural.get(need.argument, need.argument)}=..." for need in needed)
    return f"gres_gym.resume{'_comparison' * is_comparison}({str(folder)!r}, {', '.join(arguments)}) in Python"
