"""A run's configuration as its folder keeps it, and the way back. The user's code is a label, and is never imported."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, TypedDict

from gres_gym.envs.identity import fingerprint
from gres_gym.envs.naming import EnvSource, WrapperSource, is_safe_to_rebuild, wrapper_label
from gres_gym.errors import UsageError, unknown
from gres_gym.imports import name_of, naming_hint
from gres_gym.runs.hints import CODE_SETTINGS, Need, needs
from gres_gym.runs.migrations import without_retired
from gres_gym.runs.values import decoded, encoded, is_whole
from gres_gym.training.request import Request, RunConfig, checked, label

# Settings that leave the course of training alone, so that a resumed run may change them.
_ADJUSTABLE = ("eval_episodes", "checkpoint_seconds", "stall_seconds")
_KWARGS, _WRAPPERS = ("env_kwargs", "eval_env_kwargs"), ("wrappers", "train_wrappers")
_NOT_STORED = ("address", "config", "out", "callbacks", "progress")


class Again(TypedDict, total=False):
    """What a resumed run can be given: the user's code, named again, and where to run."""

    algo: Any
    env: EnvSource | None
    env_kwargs: Mapping[str, Any] | None
    eval_env_kwargs: Mapping[str, Any] | None
    wrappers: Sequence[WrapperSource]
    train_wrappers: Sequence[WrapperSource]
    settings: Mapping[str, Any] | None
    workers: int | None
    device: str | None
    address: str | None


def stored(config: Request | RunConfig) -> dict[str, Any]:
    data = {option.name: getattr(config, option.name) for option in fields(config) if option.name not in _NOT_STORED}
    data |= {"algo": label(config.algo), "env": label(config.env)}
    if not isinstance(config.env, str | type) and not hasattr(config.env, "__qualname__"):
        data["env"] += "<object>"  # Its class alone would be another env.
    data |= {name: [wrapper_label(wrapper) for wrapper in data[name]] for name in _WRAPPERS}
    data |= {name: {key: encoded(value) for key, value in data[name].items()} for name in _KWARGS}
    data["settings"] = {name: label(x) if callable(x) else x for name, x in config.settings.items()}
    is_policy = hasattr(config.init, "predict")
    return data | {"init": f"{name_of(config.init)}<object>" if is_policy else config.init and str(config.init)}


def _wrappers(labels: list[str], given: Sequence[WrapperSource]) -> Sequence[WrapperSource]:
    """All of them may be given, or only those that cannot be rebuilt."""
    places = [place for place, text in enumerate(labels) if not is_safe_to_rebuild(text)]
    if given and len(given) != len(places):
        return given
    own = dict(zip(places, given, strict=True))
    return [own.get(place, text) for place, text in enumerate(labels)]


def _is_met(need: Need, given: Mapping[str, Any]) -> bool:
    return need.argument in given and (need.key is None or need.key in given[need.argument])


def revived(request: dict[str, Any], given: Mapping[str, Any], to_train: bool) -> RunConfig:
    """A stored configuration, with the user's code named again in `given`."""
    for name in given.keys() - {*Again.__annotations__, "steps", "seconds"}:
        raise unknown("option for a saved run", name, Again.__annotations__)
    given = {
        name: x for name, x in given.items() if x is not None and not (isinstance(x, dict | list | tuple) and not x)
    }
    if missing := [need for need in needs(request, to_train) if not _is_met(need, given)]:
        hint = naming_hint([(need.flag, need.value) for need in missing], [need.argument for need in missing])
        raise UsageError(f"this run needs your own code, and nothing named in a run folder is imported; {hint}")
    for name in given.get("settings", {}):
        is_code = name in CODE_SETTINGS and ":" in str(request["settings"].get(name))
        if not is_code and name not in _ADJUSTABLE:
            raise UsageError(f"{name} is fixed for this run; to change it, start another with --init")
    settings = without_retired(request["algo"], request["settings"], to_train) | dict(given.get("settings", {}))
    merged: dict[str, Any] = {"settings": settings, "train_wrappers": ()}
    for name in _KWARGS:
        merged[name] = {key: decoded(x) for key, x in request[name].items() if is_whole(x)} | dict(given.get(name, {}))
    for name in _WRAPPERS if to_train else _WRAPPERS[:1]:
        merged[name] = _wrappers(request[name], given.get(name, ()))
    return checked(RunConfig, request | given | merged)


def asked_changes(request: dict[str, Any], config: RunConfig) -> str:
    """How a revived configuration departs from the stored one, as far as shows without building the env."""
    now = stored(config)
    for name in _KWARGS:
        for key, value in getattr(config, name).items():
            before = request[name].get(key, "unset")
            if key not in request[name] or (is_whole(before) and fingerprint(decoded(before)) != fingerprint(value)):
                return f"{key}={fingerprint(value)} where the run had {decoded(before)}"
    # A run that has no identity stored can tell its env by these labels alone.
    for name in ("train_wrappers", *(() if request["env_identity"] else ("env", "wrappers"))):
        bare = [[str(x).partition("(")[0].rpartition(":")[2] for x in _listed(side[name])] for side in (request, now)]
        is_respelled = any("<" in text for texts in bare for text in texts) and len(bare[0]) == len(bare[1])
        if bare[0] != bare[1] and not is_respelled:
            return f"{name.replace('_', ' ')} {now[name]} where the run had {request[name]}"
    return ""


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
