"""What the user asked of one run, and the form in which a run folder keeps it."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

from gres_gym.errors import UsageError, unknown
from gres_gym.imports import name_of
from gres_gym.methods.settings import CODE_SETTINGS, Count, Positive, validate

CONFIRMING_EPISODES = 100
"""The fresh episodes over which a policy must hold a target."""
# Settings that leave the course of training alone, so that a resumed run may change them.
_ADJUSTABLE = ("eval_episodes", "checkpoint_seconds", "stall_seconds")


def _one_of(kind: str, *names: str) -> BeforeValidator:
    def check(value: Any) -> Any:
        if value not in names:
            raise unknown(kind, str(value), names)
        return value

    return BeforeValidator(check)


class Request(BaseModel):
    """The arguments of `train`, which documents them."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    algo: Any = None
    env: Any = None
    steps: Count | None = None
    seconds: Positive | None = None
    target: float | None = None
    threshold: float | None = None
    watch: bool = False
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    settings: dict[str, Any] = {}
    config: Path | None = None
    preset: bool = True
    env_kwargs: dict[str, Any] = {}
    eval_env_kwargs: dict[str, Any] = {}
    wrappers: list[Any] = []
    workers: Count | None = None
    backend: Annotated[
        Literal["auto", "gymnasium", "compiled", "ray"], _one_of("backend", "auto", "gymnasium", "compiled", "ray")
    ] = "auto"
    device: Annotated[Literal["auto", "cpu", "cuda"], _one_of("device", "auto", "cpu", "cuda")] = "auto"
    address: str | None = None
    init: Path | None = None
    tensorboard: bool = False

    def on_one_node(self) -> "Request":
        """Where Ray spreads whole runs, each is an ordinary run on its node."""
        return self.model_copy(update={"backend": "auto", "address": None}) if self.backend == "ray" else self

    def stored(self) -> dict[str, Any]:
        """This request as JSON data. The user's code becomes a label, listed under `needs`."""
        data = self.model_dump(
            exclude={"config", "address", "algo", "env", "wrappers", "env_kwargs", "eval_env_kwargs", "settings"},
            mode="json",
        )
        data |= {"algo": label(self.algo), "env": label(self.env), "wrappers": [label(w) for w in self.wrappers]}
        data["settings"] = {name: label(x) if callable(x) else x for name, x in self.settings.items()}
        data["needs"] = []
        for name in ("env_kwargs", "eval_env_kwargs"):
            data[name] = json.loads(json.dumps(getattr(self, name), default=repr, skipkeys=True))
            if not _survives_json(getattr(self, name)):
                data["needs"].append(name)
        return data


def label(code: Any) -> str:
    return code if isinstance(code, str) else name_of(code)


def _survives_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _survives_json(part) for key, part in value.items())
    if isinstance(value, list | tuple):
        return all(map(_survives_json, value))
    return value is None or isinstance(value, str | int | float)


def revive(stored: dict[str, Any], given: dict[str, Any], to_train: bool) -> Request:
    """A stored request, with the user's code named again in `given`. No label is ever imported."""
    given = {name: value for name, value in given.items() if value not in (None, {}, [], ())}
    settings = dict(given.get("settings", {}))
    missing = [f"--env {stored['env']}"] if ":" in stored["env"] and "env" not in given else []
    if "wrappers" not in given:
        missing += [f"--wrapper {name!r}" for name in stored["wrappers"]]
    missing += [f"{name}={stored[name]}" for name in stored["needs"] if name not in given]
    if to_train and ":" in stored["algo"] and "algo" not in given:
        missing.append(f"--algo {stored['algo']}")
    for name in CODE_SETTINGS if to_train else ():
        if ":" in str(stored["settings"].get(name)) and name not in settings:
            missing.append(f"--set {name}={stored['settings'][name]}")
    if missing:
        raise UsageError(
            "this run needs your own code, and nothing named in a run folder is imported; "
            f"name it again with {' '.join(missing)} (in Python, pass the objects themselves)"
        )
    for name in settings:
        is_code = name in CODE_SETTINGS and ":" in str(stored["settings"].get(name))
        if not is_code and name not in _ADJUSTABLE:
            raise UsageError(f"{name} is fixed for this run; to change it, start another with --init")
    merged = {name: stored[name] | given.get(name, {}) for name in ("settings", "env_kwargs", "eval_env_kwargs")}
    return validate(Request, {name: x for name, x in stored.items() if name != "needs"} | given | merged)
