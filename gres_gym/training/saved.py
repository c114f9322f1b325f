"""Using a trained policy: `load`, `evaluate` and `export`."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from gres_gym.algorithms.settings import Settings
from gres_gym.envs.global_generators import seeded_globals
from gres_gym.envs.identity import differences
from gres_gym.envs.naming import EnvSource, WrapperSource
from gres_gym.envs.task import Task
from gres_gym.errors import UnknownEnvError, UsageError
from gres_gym.imports import import_extra
from gres_gym.policy.policy import Policy
from gres_gym.rollout.workers import OneProcess, Setup
from gres_gym.runs.folder import RunFolder
from gres_gym.runs.hints import env_hint
from gres_gym.runs.storage import write_atomically
from gres_gym.runs.summary import Evaluation, Run
from gres_gym.seeding import SCORING, episode_seeds
from gres_gym.training.evaluation import Allowance, Evaluator, check_evaluation_memory
from gres_gym.training.experiment import imported, open_test_task
from gres_gym.training.notes import about_early_ends, about_the_env
from gres_gym.training.stored import revived
from gres_gym.training.video import record

_USUAL = Allowance(episodes=100, steps=100_000, seconds=60.0, step_seconds=0.0)


def load(run_dir: Run | Path | str, policy: Any = None) -> Policy:
    """A run's policy. If that is your own torch module, pass it again as `policy`."""
    return RunFolder(run_dir).policy(imported({"policy": policy})["policy"])


def evaluate(
    run_dir: Run | Path | str | Policy,
    *,
    episodes: int | None = None,
    seed: int = 0,
    env: EnvSource | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[WrapperSource] = (),
    policy: Any = None,
    video: Path | str | None = None,
) -> Evaluation:
    """Score a run's policy on episodes that the run never saw, and record one to `video` if given.

    The default is 100 episodes, or fewer where they are dear. A Policy has no env of its own, so name one.
    If the video cannot be recorded, the score has `video=None` and a note that says why.
    """
    if (episodes is not None and episodes < 1) or seed < 0:
        raise UsageError(f"episodes={episodes}, seed={seed}; give 1 or more episodes and a seed of 0 or more")
    allowance, run_seed, notes = _USUAL, 0, list[str]()
    if isinstance(run_dir, Policy):
        if env is None:
            raise UsageError("a Policy does not know its env; pass env=...")
        saved, task = run_dir, Task(env, env_kwargs or {}, wrappers, Settings().episode_cap)
    else:
        folder, saved = RunFolder(run_dir), load(run_dir, policy)
        request = folder.manifest()["request"]
        task, notes = _task_of(request, env, env_kwargs, wrappers)
        run_seed, allowance = request["seed"], _USUAL._replace(steps=max(_USUAL.steps, 5 * (request["steps"] or 0)))
    seeds = episode_seeds(SCORING, (run_seed, seed + 1), 1)
    with closing(task), seeded_globals(seed):
        saved.architecture.check_spaces(task.observation_space, task.action_space, task.name)
        check_evaluation_memory(episodes or 0, saved.architecture)
        with closing(OneProcess(Setup({"test": task.make}, saved.architecture, None))) as pool:
            tester = Evaluator(task, saved.architecture, pool, "test")
            if episodes:
                outcomes = tester.play(saved, episode_seeds(SCORING, (run_seed, seed + 1), episodes))
            else:
                allowance = allowance._replace(step_seconds=task.traits.step_seconds)
                outcomes = tester.play_within(saved, seeds[0], allowance, may_add=False)
        score = tester.score(outcomes)
        score.notes += notes + about_early_ends(score, task) + about_the_env(task)
        if video and (fault := record(task, saved, int(seeds[0]), Path(video))):
            score.notes.append(f"no video: {fault}")
        elif video:
            score.video = Path(video)
    return score


def _task_of(request: dict[str, Any], env: Any, env_kwargs: Any, wrappers: Any) -> tuple[Task, list[str]]:
    """The run's test env, or the one that the caller asks for, and a note if that is another."""
    own_kwargs = {key: x for key, x in (env_kwargs or {}).items() if key in request["eval_env_kwargs"]}
    given = {"env": env, "env_kwargs": env_kwargs, "eval_env_kwargs": own_kwargs, "wrappers": wrappers}
    config = revived(request, given, to_train=False)
    try:
        task = open_test_task(config, config.settings["episode_cap"])
    except UnknownEnvError as error:
        if env is not None:
            raise
        raise UsageError(f"{request['env']} is not registered in this process; {env_hint(request)}") from error
    identity = request["test_env_identity"] or request["env_identity"]
    # What the caller did not ask to change has to be as it was.
    asked = {*(env_kwargs or ()), *(["time limit"] if "max_episode_steps" in (env_kwargs or ()) else ())}
    asked |= {key for key in task.identity | (identity or {}) if wrappers and key.startswith((".", "wrappers", "time"))}
    if identity and env is None and (change := differences(identity, task.identity, ignoring=asked)):
        task.close()
        raise UsageError(
            f"{request['env']} is now another env than the run's ({change}); {env_hint(request)}, "
            f"or to score on it as it is, say so with --env {request['env']}"
        )
    change = differences(identity, task.identity) if identity else ""
    return task, [f"this is another env than the run's ({change})"] if change else []


def export(run_dir: Run | Path | str | Policy, policy: Any = None, *, out: Path | str | None = None) -> Path:
    """Write an ONNX file that has been checked against `predict`: to `out`, or as the run's policy.onnx."""
    if isinstance(run_dir, Policy):
        saved, path = run_dir, Path(out or "policy.onnx")
        if not out and path.exists():
            raise UsageError(f"{path} exists already; say where to write with out=...")
    else:
        saved, path = load(run_dir, policy), Path(out or RunFolder(run_dir).path / "policy.onnx")
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "export")
    from gres_gym.policy.onnx_export import onnx_model

    write_atomically(path, onnx_model(saved))
    return path
