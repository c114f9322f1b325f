"""The shell command that repeats a piece of work."""

import shlex
from collections.abc import Mapping
from typing import Any

_PAIRS = {"settings": "--set", "env_kwargs": "--env-kwarg", "eval_env_kwargs": "--eval-env-kwarg"}
_PLAIN = ("steps", "seconds", "target", "threshold", "workers", "init")


def spelled(value: Any) -> str:
    """A setting's value as `--set` takes it."""
    if isinstance(value, list | tuple):
        return "x".join(map(str, value)) or "none"
    return str(value).lower() if isinstance(value, bool) else str(value)


def options(request: Mapping[str, Any]) -> list[str]:
    """The options that train and compare share, from a stored request."""
    words = [word for name in _PLAIN if request[name] is not None for word in (f"--{name}", str(request[name]))]
    words += [
        word for name in ("backend", "device") if request[name] != "auto" for word in (f"--{name}", request[name])
    ]
    words += ["--no-preset"] * (not request["preset"])
    words += [word for wrapper in request["wrappers"] for word in ("--wrapper", wrapper)]
    for name, flag in _PAIRS.items():
        spell = spelled if name == "settings" else repr
        words += [
            word
            for key, x in request[name].items()
            if x is not None or name != "settings"
            for word in (flag, f"{key}={spell(x)}")
        ]
    return words


def train_command(request: Mapping[str, Any]) -> str:
    """With every setting spelled out, so that it does not depend on the presets of the day."""
    words = [
        "gres-gym",
        "train",
        "--algo",
        request["algo"],
        "--env",
        request["env"],
        "--seed",
        str(request["seed"]),
    ]
    return shlex.join(words + options({**request, "preset": False}))
