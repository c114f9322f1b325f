"""Settings files: the presets that we ship, and the user's own, which have the same form."""

import re
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from gres_gym.errors import UsageError
from gres_gym.imports import fits_a_command
from gres_gym.runs.migrations import is_format_1_config, migrated_settings, without_retired
from gres_gym.runs.values import decoded, is_whole
from gres_gym.training.request import Request, checked, label

_FOLDER = Path(__file__).parent / "presets"
DEFAULT_ALGO = "gres-plus"
KWARG_TABLES, WRAPPER_LISTS = ("env_kwargs", "eval_env_kwargs"), ("wrappers", "train_wrappers")


class Config(NamedTuple):
    settings: dict[str, Any]
    steps: Any = None
    algo: str | None = None
    env: str | None = None
    env_options: dict[str, Any] | None = None
    """Its kwargs and wrappers, as far as the file gives them."""


def read_config(path: Path) -> Config:
    """A TOML file of settings, which may also give `steps`, the `algo`, and the `env` with its kwargs and wrappers."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f'{path} is not TOML: {error}; write lines such as sigma = 0.3 or credit = "own"') from error
    if is_format_1_config(values):
        values = without_retired(values["algo"], migrated_settings(values["algo"], values))
        values = {name: x for name, x in values.items() if x is not None}
    env_options = {name: values.pop(name) for name in KWARG_TABLES + WRAPPER_LISTS if name in values}
    for name, value in env_options.items():
        is_list = isinstance(value, list) and all(isinstance(text, str) for text in value)
        if not (isinstance(value, dict) if name in KWARG_TABLES else is_list):
            form = f"a table, as {name} = {{ g = 9.81 }}" if name in KWARG_TABLES else f'a list, as {name} = ["Name"]'
            raise UsageError(f"{path} has {name} = {value!r}; write it as {form}")
    for name, value in values.items():
        if isinstance(value, dict):
            raise UsageError(f"{path} has the table [{name}]; put settings at the top level, one file an algorithm")
        if name in ("algo", "env") and not (isinstance(value, str) and value):
            raise UsageError(f"{path} has {name} = {value!r}; give a name in quotes, or drop the line")
    steps, algo, env = (values.pop(name, None) for name in ("steps", "algo", "env"))
    return Config(values, steps, algo, env, env_options or None)


def env_options_for(request: Request, config: Config, path: Path | str) -> dict[str, Any]:
    """The request's kwargs and wrappers, with those of a config file that is for the same env beneath them."""
    is_other_env = (
        config.env and isinstance(request.env, str) and request.env.rpartition(":")[2] != config.env.rpartition(":")[2]
    )
    options: dict[str, Any] = {}
    for name, own in {}.items() if is_other_env else (config.env_options or {}).items():
        given = getattr(request, name)
        if name in KWARG_TABLES:
            lacking = [key for key, data in own.items() if not is_whole(data) and key not in given]
            options[name] = {key: decoded(data) for key, data in own.items()} | dict(given)
        else:
            lacking = [] if given else [text for text in own if not fits_a_command(text)]
            options[name] = given or own
        if lacking:
            raise UsageError(f"{path} can only describe {lacking[0]} of its {name}; pass that again in Python")
    return options


def with_config_file(request: Request) -> Request:
    """A request that names its algorithm and env, and has taken in its config file."""
    if request.env is None and _is_an_env(request.algo):
        raise UsageError(
            f"{label(request.algo)} looks like an env, but the first argument is the algorithm and the second the env; "
            f"write train(env={repr(request.algo) if isinstance(request.algo, str) else '...'})"
        )
    config = read_config(Path(request.config)) if request.config else Config({})
    if request.algo and config.algo and label(request.algo) != config.algo:
        raise UsageError(
            f"{request.config} holds settings for {config.algo}, not {label(request.algo)}; drop one of them"
        )
    if request.env is None and config.env is None:
        raise UsageError("no env was given; name one, such as --env Pendulum-v1")
    return replace(
        request,
        algo=request.algo or config.algo or DEFAULT_ALGO,
        env=config.env if request.env is None else request.env,
        steps=request.steps or (config.steps is not None and checked(Request, {"steps": config.steps}).steps) or None,
        settings=config.settings | dict(request.settings),
        config=None,
        **env_options_for(request, config, request.config or ""),
    )


def _is_an_env(algo: Any) -> bool:
    if isinstance(algo, str):
        return re.search(r"-v\d+$", algo) is not None
    return algo is not None and not hasattr(algo, "Settings")


def preset_tasks(algo: str) -> list[str]:
    return sorted(path.stem for folder in _FOLDER.iterdir() if folder.name == algo for path in folder.glob("*.toml"))


def find_preset(algo: str, env_id: str | None) -> Config | None:
    return read_config(_FOLDER / algo / f"{env_id}.toml") if env_id in preset_tasks(algo) else None
