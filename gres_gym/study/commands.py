"""The shell command that repeats a piece of work."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gres_gym.formatting import spelled
from gres_gym.runs.hints import env_reference
from gres_gym.runs.values import spelled_value

_PAIRS = {"settings": "--set", "env_kwargs": "--env-kwarg", "eval_env_kwargs": "--eval-env-kwarg"}
_PLAIN = ("steps", "seconds", "target", "threshold", "workers", "init")


def _options(request: Mapping[str, Any]) -> list[str]:
    """The options that train and compare share, from a stored request."""
    words = [word for name in _PLAIN if request[name] is not None for word in (f"--{name}", str(request[name]))]
    words += [
        word for name in ("backend", "device") if request[name] != "auto" for word in (f"--{name}", request[name])
    ]
    words += ["--no-preset"] * (not request["preset"])
    words += [word for wrapper in request["wrappers"] for word in ("--wrapper", wrapper)]
    words += [word for wrapper in request["train_wrappers"] for word in ("--train-wrapper", wrapper)]
    for name, flag in _PAIRS.items():
        spell = spelled if name == "settings" else spelled_value
        words += [
            word
            for key, x in request[name].items()
            if x is not None or name != "settings"
            for word in (flag, f"{key}={spell(x)}")
        ]
    return words


def train_command(request: Mapping[str, Any]) -> str:
    """With every setting spelled out, so that it does not depend on the presets of the day."""
    words = ["gres-gym", "train", "--algo", request["algo"], "--env", env_reference(request)]
    words += ["--seed", str(request["seed"])]
    return shlex.join(words + _options({**request, "preset": False}))


def compare_command(
    shared: Mapping[str, Any],
    algos: list[str],
    envs: list[str],
    seeds: str,
    vary: Mapping[str, Sequence[Any]],
    configs: list[Path],
) -> str:
    words = ["gres-gym", "compare", "--algos", ",".join(algos), "--seeds", seeds, "--seed", str(shared["seed"])]
    varied = [f"{key}={','.join(map(spelled, values))}" for key, values in vary.items()]
    for flag, texts in (("--env", envs), ("--vary", varied), ("--config", configs)):
        words += [word for text in texts for word in (flag, str(text))]
    return shlex.join(words + _options(shared))
