"""`train` and `resume`."""

import inspect
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import wraps
from pathlib import Path
from time import perf_counter
from typing import Any, ParamSpec, Unpack

from gres_gym.envs.identity import differences
from gres_gym.errors import FolderError, UnknownEnvError, UsageError
from gres_gym.runs.folder import RunFolder, claim, fresh_folder
from gres_gym.runs.hints import env_hint
from gres_gym.runs.summary import Run
from gres_gym.training.display import Display, open_display
from gres_gym.training.experiment import Experiment, reopen, resolve
from gres_gym.training.loop import run_experiment
from gres_gym.training.progress import Callback
from gres_gym.training.request import Request, RunConfig, checked, label
from gres_gym.training.selection import Candidate
from gres_gym.training.stored import Again, asked_changes, revived

_Options = ParamSpec("_Options")


def _taking(options: Callable[_Options, Request]) -> Callable[[Callable[[Request], Run]], Callable[_Options, Run]]:
    """Gives a function of a request the signature of the request itself, for people and for type checkers."""
    signature = inspect.signature(options).replace(return_annotation=Run)

    def decorate(function: Callable[[Request], Run]) -> Callable[_Options, Run]:
        @wraps(function)
        def call(*values: Any, **named: Any) -> Run:
            positional = signature.bind_partial(*values, **{x: named[x] for x in ("algo", "env") if x in named})
            return function(checked(Request, named | positional.arguments))

        call.__signature__ = signature  # type: ignore[attr-defined]
        return call

    return decorate


@_taking(Request)
def train(request: Request) -> Run:
    """Train a policy, score it on fresh episodes and save it.

    Args:
        algo: A name from `gres-gym list`, or a Method. The default is gres-plus.
        env: An id, a function that makes the env, a vector env, or one live instance.
        steps: The most training steps to take. With neither this nor `seconds`, the preset's budget.
        seconds: The most training time to take.
        target: Stop once fresh episodes confirm this mean return.
        settings: The algorithm's settings. They override `config`, which overrides the preset.
        config: A TOML file of settings.
        preset: False ignores the settings tuned for this env.
        eval_env_kwargs: Changes to `env_kwargs` for the final score. That env has no part in choosing the policy.
        wrappers: Applied to every env, in order.
        train_wrappers: Applied after those, for training only: reward shaping that scores must not see.
        workers: Processes, or threads on a compiled env. The default suits the env and the cores.
        backend: auto, gymnasium, compiled or ray.
        device: auto, cpu or cuda.
        address: The Ray cluster to join.
        init: The policy to start from: a run, its folder, or a Policy. It is kept unless a later one beats it.
        threshold: The return that counts as solved, in place of the env's own.
        watch: Evaluate the policy often, for a full curve and the time to the threshold.
        out: The run folder. The default is a new one under runs/.
        callbacks: Called after each generation. One that returns False ends the run.
        progress: By default it shows in a terminal or a notebook. False silences it; True shows it in a pipe too.
    """
    began = perf_counter()
    with resolve(request) as experiment:
        folder = RunFolder(request.out or fresh_folder(label(experiment.config.algo), experiment.job.task.name))
        with claim(folder.path, must_be_empty=True), open_display(request.progress) as display:
            return run_experiment(experiment, folder, began, None, request.callbacks, display)


def resume(
    run_dir: Run | Path | str,
    *,
    steps: int | str | None = None,
    seconds: float | None = None,
    callbacks: Sequence[Callback] = (),
    progress: bool | None = None,
    **again: Unpack[Again],
) -> Run:
    """Go on from a run's last checkpoint. `steps` or `seconds` sets a new total, which extends a finished run.

    Nothing named in a run folder is imported, so pass again whatever of your own code the run used.
    """
    began, folder = perf_counter(), RunFolder(run_dir)
    request, extends = folder.manifest()["request"], steps is not None or seconds is not None
    with claim(folder.path, must_be_empty=False):
        done = folder.summary() if folder.finished else None
        algo = again.get("algo")
        if isinstance(algo, str) and ":" not in algo + request["algo"] and algo != request["algo"]:
            raise UsageError(f"this run uses {request['algo']}, not {algo}; to switch, start another with --init")
        is_over = done is not None and done.stopped_by != "callback" and not extends
        if (
            done
            and is_over
            and not any(again.get(name) for name in Again.__annotations__ if "env" in name or "wrap" in name)
        ):
            return done
        budget = {"steps": None, "seconds": None} if extends else {}
        config = revived(request | budget, {**again, "steps": steps, "seconds": seconds}, to_train=True)
        if done and config.steps is not None and config.steps < done.steps and extends:
            raise UsageError(f"steps={config.steps}, but the run has already taken {done.steps}; give the new total")
        if done and done.stopped_by == "target":
            config = replace(config, target=None)
        with reopen_same(request, config, folder) as experiment:
            if done and is_over:
                return done
            with open_display(progress) as display:
                return carry_on(experiment, folder, began, extends, callbacks, display)


@contextmanager
def reopen_same(request: dict[str, Any], config: RunConfig, folder: RunFolder) -> Iterator[Experiment]:
    """`reopen`, but only on the env that the stored request describes."""

    def refuse(change: str) -> UsageError:
        path, is_registration = shlex.quote(str(folder.path)), config.env == request["env"] and request["env_module"]
        naming = f"{env_hint(request)}, or " if is_registration else ""
        return UsageError(f"this is another env than the run's ({change}); {naming}to train on it, use --init {path}")

    if change := asked_changes(request, config):
        raise refuse(change)
    try:
        with reopen(config, folder) as experiment:
            identities = {"env_identity": experiment.job.task.identity}
            identities |= {"test_env_identity": experiment.test_task.identity} if config.eval_env_kwargs else {}
            for name, identity in identities.items():
                if request[name] and (change := differences(request[name], identity)):
                    raise refuse(change)
            kept: dict[str, Any] = {name: x for name, x in identities.items() if not request[name]}
            if ":" not in request["env"]:  # Naming an id's module, or its factory, does not rename the run's env.
                module = config.env.rpartition(":")[0] if isinstance(config.env, str) else None
                kept |= {"env": request["env"], "env_module": request["env_module"] or module or None}
                experiment.job.task.name = request["env"]
            yield replace(experiment, config=replace(config, **kept))
    except UnknownEnvError as error:
        if config.env != request["env"]:
            raise
        raise UsageError(f"{request['env']} is not registered in this process; {env_hint(request)}") from error


def carry_on(
    experiment: Experiment,
    folder: RunFolder,
    began: float,
    extends: bool = False,
    callbacks: Sequence[Callback] = (),
    display: Display | None = None,
) -> Run:
    """Run in a claimed folder that may hold earlier work."""
    start = None
    if folder.has_policy:
        if not folder.has_checkpoint:
            raise FolderError(
                f"{folder.path} has lost its checkpoint, so it cannot go on; its policy is intact, and a new run "
                f"can start from it with --init {shlex.quote(str(folder.path))}"
            )
        kept = folder.summary().policy_steps if folder.finished else folder.manifest()["kept_policy_steps"]
        if kept is None and extends:
            kept = int((folder.checkpoint() or ([], {}))[1]["steps"])
        if kept is not None:
            start = Candidate(folder.policy(experiment.job.settings.policy), kept)
    return run_experiment(experiment, folder, began, start, callbacks, display)
