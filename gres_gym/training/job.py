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
from gres_gym.training.memory import check_memory, memory_needs
from gres_gym.training.placement import Placement, place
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
    named = {"algo": request.algo or config.algo or DEFAULT_ALGO, "env": env, "steps": request.steps or config.steps}
    return validate(Request, dict(request) | named), config


@contextmanager
def prepare(request: Request, is_resolved: bool = False, folder: RunFolder | None = None) -> Iterator[Job]:
    """A resolved request comes from an earlier job, so presets have nothing to add. `folder` is its own."""
    request, config = _with_config(request)
    method, asked = registry.find(request.algo), config.settings | request.settings
    given = imported(asked)
    if request.tensorboard:
        import_extra("tensorboard", "tensorboard", "TensorBoard logging")
    with ExitStack() as stack:
        cap = _common(method, given).episode_cap
        task = eval_task = stack.enter_context(closing(Task(request.env, request.env_kwargs, request.wrappers, cap)))
        if request.eval_env_kwargs:
            eval_task = stack.enter_context(closing(open_eval_task(request, cap)))
        preset = find_preset(label(request.algo), task.id) if request.preset and not is_resolved else None
        usual_steps = (preset and preset.steps) or method.default_steps
        steps = request.steps or (None if request.seconds else usual_steps)
        init = _initial_policy(request, folder, given.get("policy"))
        values = {"decay_steps": steps or usual_steps} | (preset.settings if preset else {}) | _shape_of(init) | given
        settings, architecture = _resolve(method, values, set(given), task, request.seed)
        architecture.check_spaces(eval_task.observation_space, eval_task.action_space, "the evaluation env")
        if init:
            _check_init(init, architecture, task)
        resolved = {
            "steps": steps,
            "settings": settings.model_dump(mode="json") | {x: asked[x] for x in CODE_SETTINGS if x in asked},
            "preset": request.preset if is_resolved else preset is not None,
            "threshold": next((x for x in (request.target, request.threshold, task.threshold) if x is not None), None),
            "init": request.init and request.init.resolve(),
            "config": None,
        }
        request = request.model_copy(update=resolved)
        if issubclass(method, Method):
            placement = place(request, task, architecture, settings)
            check_memory(memory_needs(method, settings, architecture, placement, task.horizon))
            _check_budget(steps, settings, task)
        else:
            placement = method.place(request, task, architecture, settings)
        yield Job(request, method, settings, task, eval_task, architecture, placement, init)


def _common(method: Any, values: dict[str, Any]) -> Settings:
    """The settings that all algorithms have. The env and the network are built from them, before the rest."""
    fields = method.Settings.model_fields
    return validate(Settings, {name: values.get(name, fields[name].default) for name in Settings.model_fields})


def _initial_policy(request: Request, folder: RunFolder | None, module: Any) -> Policy | None:
    if folder and folder.initial.is_file():
        return Policy.read(folder.initial, module)
    return RunFolder(request.init).policy(module) if request.init else None


def _shape_of(policy: Policy | None) -> dict[str, Any]:
    if policy is None:
        return {}
    saved = policy.architecture
    return {"hidden": saved.hidden, "activation": saved.activation} | (
        {"policy": saved.kind} if saved.kind in KINDS else {}
    )


def _resolve(method: Any, values: dict[str, Any], given: set[str], task: Task, seed: int) -> tuple[Any, Architecture]:
    common, spaces = _common(method, values), (task.observation_space, task.action_space)
    check_memory({"the policy (hidden)": 16.0 * sum(a * b for a, b in pairwise(common.hidden))})
    architecture = Architecture(*spaces, common.policy, common.hidden, common.activation, seed)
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
