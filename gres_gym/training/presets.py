"""Settings files: the presets that we ship, and the user's own, which have the same form."""

import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from gres_gym.errors import UsageError

_FOLDER = Path(__file__).parent / "presets"


class Config(NamedTuple):
    settings: dict[str, Any]
    steps: Any = None
    algo: str | None = None
    env: str | None = None


def read_config(path: Path) -> Config:
    """A flat TOML file of settings, which may also give `steps`, and the `algo` and `env` that it is for."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f'{path} is not TOML: {error}; write lines such as sigma = 0.3 or credit = "own"') from error
    for name, value in values.items():
        if isinstance(value, dict):
            raise UsageError(f"{path} has the table [{name}]; put settings at the top level, one file an algorithm")
        if name in ("algo", "env") and not (isinstance(value, str) and value):
            raise UsageError(f"{path} has {name} = {value!r}; give a name in quotes, or drop the line")
    steps, algo, env = (values.pop(name, None) for name in ("steps", "algo", "env"))
    return Config(values, steps, algo, env)


def preset_tasks(algo: str) -> list[str]:
    return sorted(path.stem for folder in _FOLDER.iterdir() if folder.name == algo for path in folder.glob("*.toml"))


def find_preset(algo: str, env_id: str | None) -> Config | None:
    return read_config(_FOLDER / algo / f"{env_id}.toml") if env_id in preset_tasks(algo) else None
