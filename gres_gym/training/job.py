"""From a request to a job: every name found, every setting resolved and checked, and no work done yet."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from gres_gym.arenas.task import Task
from gres_gym.errors import UsageError
from gres_gym.imports import import_extra, import_named
from gres_gym.methods import registry
from gres_gym.methods.base import Method
from gres_gym.methods.settings import CODE_SETTINGS, Settings, validate
from gres_gym.policy.architecture import KINDS, Architecture
from gres_gym.policy.policy import Policy
from gres_gym.training.folder import RunFolder
from gres_gym.training.placement import Placement, check_memory, memory_needs, place
from gres_gym.training.presets import Config, find_preset, read_config
from gres_gym.training.request import Request, label

DEFAULT_ALGO = "gres-plus"


@dataclass(frozen=True)
class Job:
    request: Request
    """With algorithm, env, budget and every setting filled in. `preset` says whether one was used."""
    method: Any
    settings: Any
    task: Task
    eval_task: Task
    architecture: Architecture
    placement: Placement
    init: Policy | None


def imported(settings: dict[str, Any]) -> dict[str, Any]:
    """Settings that the user gave, with each `module:name` replaced by what it names."""
    return {
        name: import_named(value) if name in CODE_SETTINGS and isinstance(value, str) and ":" in value else value
        for name, value in settings.items()
    }


def open_eval_task(request: Request, episode_cap: int) -> Task:
    return Task(request.env, request.env_kwargs | request.eval_env_kwargs, request.wrappers, episode_cap)


def _with_config(request: Request) -> tuple[Request, Config]:
    config = read_config(request.config) if request.config else Config({})
    if request.algo and config.algo and label(request.algo) != config.algo:
        raise UsageError(
            f"{request.config} holds settings for {config.algo}, not {label(request.algo)}; drop one of them"
        )
    env = config.env if request.env is None else request.env
    if env is None:
        raise UsageError("no env was given; name one, such as --env Pendulum-v1")
    named = {
        "algo": request.algo or config.algo or DEFAULT_ALGO,
        "env": env,
        "steps": request.steps or config.steps,
    }
    return validate(Request, dict(request) | named), config


@contextmanager
def prepare(request: Request, is_resolved: bool = False) -> Iterator[Job]:
    """`is_resolved`: the request comes from a run folder, so that presets have nothing to add."""
    request, config = _with_config(request)
    method = registry.find(request.algo)
    asked = config.settings | request.settings
    given = imported(asked)
    # The env must be built to know its preset, and its episode cap must be known to build it.
    common = validate(Settings, {name: x for name, x in given.items() if name in Settings.model_fields})
    if request.tensorboard:
        import_extra("tensorboard", "tensorboard", "TensorBoard logging")
    with ExitStack() as stack:
        task = eval_task = stack.enter_context(
            closing(Task(request.env, request.env_kwargs, request.wrappers, common.episode_cap))
        )
        if request.eval_env_kwargs:
            eval_task = stack.enter_context(closing(open_eval_task(request, common.episode_cap)))
        preset = find_preset(label(request.algo), task.id) if request.preset and not is_resolved else None
        usual_steps = (preset and preset.steps) or method.default_steps
        steps = request.steps or (None if request.seconds else usual_steps)
        values = {"decay_steps": steps or usual_steps} | (preset.settings if preset else {})
        init = RunFolder(request.init).policy(given.get("policy")) if request.init else None
        if init:
            saved = init.architecture
            values |= {"hidden": saved.hidden, "activation": saved.activation}
            values |= {"policy": saved.kind} if saved.kind in KINDS else {}
        settings, architecture = _resolve(method, values | given, set(given), task, request.seed)
        architecture.check_spaces(eval_task.observation_space, eval_task.action_space, "the evaluation env")
        if init:
            _check_init(init, architecture, task)
        code = {name: asked[name] for name in CODE_SETTINGS if name in asked}
        resolved = {
            "steps": steps,
            "settings": settings.model_dump(mode="json") | code,
            "preset": request.preset if is_resolved else preset is not None,
            "threshold": next((x for x in (request.target, request.threshold, task.threshold) if x is not None), None),
            "init": request.init and request.init.resolve(),
        }
        request = request.model_copy(update=resolved)
        if issubclass(method, Method):
            placement = place(request, task, architecture, settings)
            check_memory(memory_needs(method, settings, architecture, placement, task.horizon))
            _check_budget(steps, settings, task)
        else:
            placement = method.place(request, task, architecture, settings)
        yield Job(request, method, settings, task, eval_task, architecture, placement, init)


def _resolve(method: Any, values: dict[str, Any], given: set[str], task: Task, seed: int) -> tuple[Any, Architecture]:
    shape = validate(
        Settings,
        {name: values.get(name, method.Settings.model_fields[name].default) for name in Settings.model_fields},
    )
    check_memory({"the policy (hidden)": 16.0 * sum(a * b for a, b in pairwise(shape.hidden))})
    architecture = Architecture(
        task.observation_space, task.action_space, shape.policy, shape.hidden, shape.activation, seed
    )
    layers = len(architecture.network.bounds) - 1
    return validate(method.Settings, values, given=given, lanes=task.lanes, layers=layers), architecture


def _check_init(init: Policy, architecture: Architecture, task: Task) -> None:
    init.architecture.check_spaces(task.observation_space, task.action_space, task.name)
    for name in ("kind", "hidden", "activation"):
        saved, asked = getattr(init.architecture, name), getattr(architecture, name)
        if saved != asked:
            raise UsageError(
                f"the policy to start from has {saved!r} where the settings say {asked!r}; drop that setting"
            )
    architecture.network.restore_constants(init.architecture.network.constants())


def _check_budget(steps: int | None, settings: Any, task: Task) -> None:
    groups = settings.population // settings.group_size
    least = (
        settings.population * settings.turn_length
        if settings.streams
        else task.lanes_stepped(groups) * settings.episodes
    )
    if steps is not None and steps < least:
        raise UsageError(
            f"steps={steps} is less than one generation takes; give {least} or more, or a smaller population"
        )
