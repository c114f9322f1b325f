"""`train` and `resume`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

from gres_gym.arenas.task import EnvSource, WrapperSource
from gres_gym.errors import UsageError
from gres_gym.methods.base import Method
from gres_gym.methods.settings import validate
from gres_gym.training.folder import RunFolder, claim, fresh_folder
from gres_gym.training.job import prepare
from gres_gym.training.loop import run_job
from gres_gym.training.progress import Callback
from gres_gym.training.record import Run
from gres_gym.training.request import Request, label, revive


def train(
    algo: str | type[Method] | None = None,
    env: EnvSource | None = None,
    *,
    steps: int | str | None = None,
    seconds: float | None = None,
    target: float | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    config: Path | str | None = None,
    preset: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[WrapperSource] = (),
    workers: int | None = None,
    backend: str = "auto",
    device: str = "auto",
    address: str | None = None,
    init: Path | str | None = None,
    threshold: float | None = None,
    watch: bool = False,
    tensorboard: bool = False,
    out: Path | str | None = None,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Train a policy, score it on fresh episodes and save it.

    Args:
        algo: A name from `gres-gym list`, or a Method. The default is gres-plus.
        env: An id, a function that makes the env, a vector env, or one live instance.
        steps: The most training steps to take. With neither this nor `seconds`, the preset's budget.
        seconds: Stop after this much training time.
        target: Stop once a policy holds this mean return over 100 fresh episodes.
        settings: The algorithm's settings. They override `config`, which overrides the preset.
        config: A TOML file of settings.
        preset: False ignores the settings tuned for this env.
        eval_env_kwargs: Changes to `env_kwargs` for evaluation.
        wrappers: Applied to every env, in order.
        workers: Processes, or threads on a compiled env. The default suits the env and the cores.
        backend: auto, gymnasium, compiled or ray.
        device: auto, cpu or cuda.
        address: The Ray cluster to join.
        init: A run folder whose policy to start from.
        threshold: The return that counts as solved, in place of the env's own.
        watch: Look at the policy often, for a full curve and the time to the threshold.
        out: The run folder. The default is a new one under runs/.
        callbacks: Called after each generation. One that returns False ends the run.
    """
    arguments = {name: value for name, value in locals().items() if name in Request.model_fields and value is not None}
    return start(validate(Request, arguments), out, callbacks)


def start(request: Request, out: Path | str | None, callbacks: Sequence[Callback] = ()) -> Run:
    began = perf_counter()
    with prepare(request) as job:
        folder = RunFolder(out or fresh_folder(label(job.request.algo), job.task.name))
        with claim(folder.path, must_be_empty=True):
            return run_job(job, folder, callbacks, began)


def resume(
    run_dir: Path | str,
    *,
    steps: int | str | None = None,
    seconds: float | None = None,
    algo: str | type[Method] | None = None,
    env: EnvSource | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    eval_env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[WrapperSource] = (),
    settings: Mapping[str, Any] | None = None,
    workers: int | None = None,
    device: str | None = None,
    address: str | None = None,
    callbacks: Sequence[Callback] = (),
) -> Run:
    """Go on from a run's last checkpoint. `steps` or `seconds` sets a new total, which extends a finished run.

    Nothing named in a run folder is imported, so pass again whatever of your own code the run used.
    """
    given = {name: value for name, value in locals().items() if name in Request.model_fields}
    began, folder = perf_counter(), RunFolder(run_dir)
    stored = folder.manifest()["request"]
    with claim(folder.path, must_be_empty=False):
        done = folder.summary() if folder.finished else None
        if steps is None and seconds is None:
            if done and done.stopped_by != "callback":
                return done
        else:
            stored |= {"steps": None, "seconds": None}
        for own, named in ((stored["algo"], algo), (stored["env"], env)):
            if isinstance(named, str) and ":" not in own + named and named != own:
                raise UsageError(f"this run uses {own}, not {named}; to switch, start another with --init")
        request = revive(stored, given, to_train=True)
        if done and request.steps is not None and request.steps < done.steps:
            raise UsageError(f"steps={request.steps}, but the run has already taken {done.steps}; give the new total")
        if done and done.stopped_by == "target":
            request = request.model_copy(update={"target": None})
        return carry_on(request, folder, callbacks, began)


def carry_on(request: Request, folder: RunFolder, callbacks: Sequence[Callback], began: float) -> Run:
    """Run a resolved request in a claimed folder, from its checkpoint if it has one."""
    with prepare(request, is_resolved=True, folder=folder) as job:
        if folder.has_policy:
            saved = folder.policy(job.settings.policy).architecture
            saved.check_spaces(job.task.observation_space, job.task.action_space, job.task.name)
            job.architecture.network.restore_constants(saved.network.constants())
        folder.checkpoint()  # A damaged one must fail before anything is written.
        return run_job(job, folder, callbacks, began)
