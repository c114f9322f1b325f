"""A run's options, each declared once: as the user asks for them, and as they were resolved."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, with_config

from gres_gym.algorithms.settings import Count, Positive, naming_the_fault
from gres_gym.envs.identity import Identity
from gres_gym.errors import unknown
from gres_gym.imports import name_of
from gres_gym.training.progress import Callback


def _one_of(kind: str, *names: str) -> BeforeValidator:
    def check(value: Any) -> Any:
        if value not in names:
            raise unknown(kind, str(value), names)
        return value

    return BeforeValidator(check)


_STRICTLY = with_config(ConfigDict(extra="forbid", allow_inf_nan=False))


@dataclass(frozen=True, kw_only=True)
class _Options:
    seconds: Positive | None = None
    target: float | None = None
    threshold: float | None = None
    watch: bool = False
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    settings: Mapping[str, Any] = field(default_factory=dict)
    preset: bool = True
    env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    eval_env_kwargs: Mapping[str, Any] = field(default_factory=dict)
    wrappers: Sequence[Any] = ()
    train_wrappers: Sequence[Any] = ()
    workers: Count | None = None
    backend: Annotated[str, _one_of("backend", "auto", "gymnasium", "compiled", "ray")] = "auto"
    device: Annotated[str, _one_of("device", "auto", "cpu", "cuda")] = "auto"
    address: str | None = None
    init: Any = None
    tensorboard: bool = False


@_STRICTLY
@dataclass(frozen=True)
class Request(_Options):
    """What the user asked for: the arguments of `train`, which documents them."""

    algo: Any = None
    env: Any = None
    _: KW_ONLY
    steps: Annotated[int | str, BeforeValidator(lambda value: _adapter(Count).validate_python(value))] | None = None
    config: Path | str | None = None
    out: Path | str | None = None
    callbacks: Sequence[Callback] = ()
    progress: bool | None = None


@_STRICTLY
@dataclass(frozen=True, kw_only=True)
class RunConfig(_Options):
    """A request with everything filled in. `settings` has every setting, and `preset` says whether one was used."""

    algo: Any
    env: Any
    steps: Count | None
    env_module: str | None
    """The module that registers the env's id, where the id was given without one."""
    env_identity: Identity | None
    test_env_identity: Identity | None
    """Of the env with `eval_env_kwargs`, if there are any."""


def shared_options(options: _Options) -> dict[str, Any]:
    """Those that a Request and a RunConfig both have."""
    return {option.name: getattr(options, option.name) for option in fields(_Options)}


_Kind = TypeVar("_Kind", Request, RunConfig)
_adapter: Any = cache(TypeAdapter)


def checked(kind: type[_Kind], values: Mapping[str, Any]) -> _Kind:
    """The one place where options are validated. For a request, None stands for the default."""
    names = [option.name for option in fields(kind)]
    for name in values.keys() - set(names):
        raise unknown("option", name, names)
    values = {name: value for name, value in values.items() if value is not None or kind is RunConfig}
    with naming_the_fault(values):
        return _adapter(kind).validate_python(values)


def label(code: Any) -> str:
    return code if isinstance(code, str) else name_of(code)
