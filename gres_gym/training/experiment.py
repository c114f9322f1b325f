"""From a request, or a stored configuration, to an experiment: everything found and checked, and no work done yet."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from gres_gym.algorithms.interface import Algorithm, Job
from gres_gym.algorithms.settings import Settings, validate
from gres_gym.envs.naming import registering_module
from gres_gym.envs.task import Task
from gres_gym.errors import UsageError
from gres_gym.imports import import_extra, import_named
from gres_gym.memory import check_memory
from gres_gym.policy.architecture import KINDS, Architecture
from gres_gym.policy.policy import Policy
from gres_gym.rollout.placement import Resources
from gres_gym.runs.folder import RunFolder
from gres_gym.runs.hints import CODE_SETTINGS
from gres_gym.runs.policy_file import read_policy
from gres_gym.spaces.observations import ObservationCodec
from gres_gym.training import registry
from gres_gym.training.evaluation import check_evaluation_memory
from gres_gym.training.presets import find_preset, with_config_file
from gres_gym.training.request import Request, RunConfig, label, shared_options


@dataclass(frozen=True)
class Experiment:
    config: RunConfig
    algorithm: Algorithm
    job: Job
    test_task: Task
    """The job's own task, unless there are `eval_env_kwargs`. It gives the final score, and chooses nothing."""


def imported(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Settings that the user gave, with each `module:name` replaced by what it names."""
    return {
        name: import_named(value) if name in CODE_SETTINGS and isinstance(value, str) and ":" in value else value
        for name, value in settings.items()
    }


def open_test_task(config: Request | RunConfig, episode_cap: int) -> Task:
    return Task(config.env, {**config.env_kwargs, **config.eval_env_kwargs}, config.wrappers, episode_cap)


@contextmanager
def _tasks(config: Request | RunConfig, episode_cap: int) -> Iterator[tuple[Task, Task]]:
    with ExitStack() as stack:
        task = Task(config.env, config.env_kwargs, config.wrappers, episode_cap, config.train_wrappers)
        test_task = stack.enter_context(closing(task))
        if config.eval_env_kwargs:
            test_task = stack.enter_context(closing(open_test_task(config, episode_cap)))
        yield task, test_task


@contextmanager
def resolve(request: Request) -> Iterator[Experiment]:
    """From weakest to strongest, a setting comes from its default, the preset, the config file and `settings`."""
    request = with_config_file(request)
    algorithm, given = registry.find(request.algo), imported(request.settings)
    with _tasks(request, _common(algorithm, given).episode_cap) as (task, test_task):
        preset = find_preset(label(request.algo), task.id) if request.preset else None
        init = _initial_policy(request.init, given.get("policy"))
        values = preset.settings if preset else algorithm.defaults_for(task, given)
        values = values | ({"normalise": True} if task.removed_normalisers else {}) | _settings_of(init) | given
        architecture = _architecture(algorithm, values, task, request.seed, init)
        settings = _settings(algorithm, values, set(given), task, architecture)
        usual_steps = (preset and preset.steps) or algorithm.default_steps
        usual_steps = max(usual_steps, algorithm.least_default_steps(task, settings))
        steps = int(request.steps) if request.steps else None if request.seconds else usual_steps
        settings.decay_steps = settings.decay_steps or steps or usual_steps
        named = {name: request.settings[name] for name in CODE_SETTINGS if name in request.settings}
        resolved: dict[str, Any] = {
            "settings": settings.model_dump(mode="json") | named,
            "preset": preset is not None,
            "threshold": next((x for x in (request.target, request.threshold, task.threshold) if x is not None), None),
            "init": request.init if isinstance(request.init, Policy | None) else _folder_of(request.init).resolve(),
        }
        config = RunConfig(
            **shared_options(request) | resolved,
            algo=request.algo,
            env=request.env,
            steps=steps,
            env_module=registering_module(task.spec) if task.spec and ":" not in request.env else None,
            env_identity=task.identity,
            test_env_identity=test_task.identity if test_task is not task else None,
        )
        yield _placed(config, algorithm, settings, architecture, init, task, test_task)


@contextmanager
def reopen(config: RunConfig, folder: RunFolder) -> Iterator[Experiment]:
    """Presets have nothing to add to a resolved configuration. `folder` is its own, and may be empty yet."""
    algorithm, values = registry.find(config.algo), imported(config.settings)
    with _tasks(config, values["episode_cap"]) as (task, test_task):
        module = values["policy"]
        init = read_policy(folder.initial, module) if folder.initial.is_file() else _initial_policy(config.init, module)
        architecture = _architecture(algorithm, values, task, config.seed, init)
        if folder.has_policy and not init:  # It has the origin of the observations, and a module's constants.
            architecture = folder.policy(module).architecture
            architecture.check_spaces(task.observation_space, task.action_space, task.name)
        # The number of envs was checked when the run began, and what is stored may be a preset's.
        settings = _settings(algorithm, values, set(values) - {"n_envs"}, task, architecture)
        yield _placed(config, algorithm, settings, architecture, init, task, test_task)


def _placed(
    config: RunConfig,
    algorithm: Algorithm,
    settings: Any,
    architecture: Architecture,
    init: Policy | None,
    task: Task,
    test_task: Task,
) -> Experiment:
    if config.tensorboard:
        import_extra("tensorboard", "tensorboard", "TensorBoard logging")
    if config.address and config.backend != "ray":
        raise UsageError(f"address={config.address!r} is for a Ray cluster; add backend=ray")
    architecture.check_spaces(test_task.observation_space, test_task.action_space, "the evaluation env")
    check_evaluation_memory(max(settings.eval_episodes or 0, settings.validation_episodes or 0), architecture)
    resources = Resources(
        config.backend, config.device, config.workers, config.steps, config.seconds, config.target is not None
    )
    placement = algorithm.place(resources, task, architecture, settings)
    return Experiment(config, algorithm, Job(task, architecture, settings, config.seed, placement, init), test_task)


def on_one_node(config: Any) -> Any:
    """Where Ray spreads whole runs, each is an ordinary run on its node."""
    return replace(config, backend="auto", address=None) if config.backend == "ray" else config


def _common(algorithm: Algorithm, values: dict[str, Any]) -> Settings:
    """The settings that all algorithms have. The env and the network are built from them, before the rest."""
    fields = algorithm.Settings.model_fields
    return validate(Settings, {name: values.get(name, fields[name].default) for name in Settings.model_fields})


def _settings(algorithm: Algorithm, values: dict[str, Any], given: set[str], task: Task, shape: Architecture) -> Any:
    known = {"lanes": task.lanes, "layers": len(shape.network.bounds) - 1, "network": shape.network}
    return validate(algorithm.Settings, values, given=given, **known)


def _folder_of(run: Any) -> Path:
    if not isinstance(path := getattr(run, "run_dir", run), str | Path):
        raise UsageError(f"init={run!r}; give a run, its folder, or a Policy such as gres_gym.from_sb3(model) makes")
    return Path(path)


def _initial_policy(init: Any, module: Any) -> Policy | None:
    if isinstance(init, Policy | None):
        return init
    if _folder_of(init).suffix == ".zip":
        raise UsageError(
            f"{init} holds pickles, which gres-gym never opens. If you trust it, load it yourself in Python:\n"
            f"  model = stable_baselines3.PPO.load({str(init)!r})\n"
            "  gres_gym.train(env=..., init=gres_gym.from_sb3(model))"
        )
    return RunFolder(_folder_of(init)).policy(module)


def _settings_of(policy: Policy | None) -> dict[str, Any]:
    if policy is None:
        return {}
    saved = policy.architecture
    values = {"hidden": saved.hidden, "activation": saved.activation, "normalise": policy.scaling.is_standardising}
    return values | ({"policy": saved.kind} if saved.kind in KINDS else {})


def _architecture(algorithm: Algorithm, values: dict[str, Any], task: Task, seed: int, init: Policy | None) -> Any:
    common = _common(algorithm, values)
    check_memory({"the policy (hidden)": 16.0 * sum(a * b for a, b in pairwise(common.hidden))})
    origin = None
    if common.normalise and not task.is_trusted:
        origin = ObservationCodec(task.observation_space).origin_for(task.traits.first_observations)
    spaces, squash = (task.observation_space, task.action_space), algorithm.squash(values)
    policy = algorithm.usual_policy(task) if common.policy == "auto" else common.policy
    asked = Architecture(*spaces, policy, common.hidden, common.activation, seed, squash, origin)
    if init is None:
        return asked
    init.architecture.check_spaces(*spaces, task.name)
    for name in ("kind", "hidden", "activation"):
        saved, wanted = (getattr(x, name) for x in (init.architecture, asked))
        if saved != wanted:
            raise UsageError(
                f"the policy to start from has {saved!r} where the settings say {wanted!r}; drop that setting"
            )
    return init.architecture
