"""Using a saved run: `load`, `evaluate` and `export`."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from gres_gym.arenas.crew import OneProcess, Setup
from gres_gym.arenas.task import EnvSource, Task, WrapperSource
from gres_gym.errors import UsageError
from gres_gym.imports import import_extra
from gres_gym.policy.policy import Policy
from gres_gym.seeding import SCORING, episode_seeds
from gres_gym.training.evaluation import Evaluator, play_out
from gres_gym.training.folder import RunFolder
from gres_gym.training.job import imported, open_eval_task
from gres_gym.training.record import Score
from gres_gym.training.request import revive


def load(run_dir: Path | str, policy: Any = None) -> Policy:
    """A run's policy. If that is your own torch module, pass it again as `policy`."""
    return RunFolder(run_dir).policy(imported({"policy": policy})["policy"])


def evaluate(
    run_dir: Path | str,
    *,
    episodes: int = 100,
    seed: int = 0,
    env: EnvSource | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[WrapperSource] = (),
    policy: Any = None,
    video: Path | str | None = None,
) -> Score:
    """Score a run's policy on episodes that the run never saw, and record one to `video` if given."""
    if episodes < 1 or seed < 0:
        raise UsageError(f"episodes={episodes}, seed={seed}; give 1 or more episodes and a seed of 0 or more")
    stored = RunFolder(run_dir).manifest()["request"]
    given = {"env": env, "env_kwargs": env_kwargs, "eval_env_kwargs": env_kwargs, "wrappers": wrappers}
    request, saved = revive(stored, given, to_train=False), load(run_dir, policy)
    seeds = episode_seeds(SCORING, (request.seed, seed + 1), episodes)
    with closing(open_eval_task(request, request.settings["episode_cap"])) as task:
        saved.architecture.check_spaces(task.observation_space, task.action_space, task.name)
        if video:
            _record(task, saved, int(seeds[0]), Path(video))
        with closing(OneProcess(Setup({"evaluation": task.make}, saved.architecture, None))) as crew:
            return Evaluator(task, saved.architecture, crew).score(saved, seeds)


def _record(task: Task, policy: Policy, seed: int, path: Path) -> None:
    imageio = import_extra("imageio.v2", "video", "recording a video")
    if task.vector or "rgb_array" not in task.render_modes:
        raise UsageError(f"{task.name} cannot be recorded; that needs a single env with the render mode rgb_array")
    try:
        env = task.live or replace(task.make, kwargs={**task.make.kwargs, "render_mode": "rgb_array"})()
    except TypeError:  # A factory that takes no arguments may have set the mode itself.
        env = task.make()
    with closing(env):
        if env.render_mode != "rgb_array":
            raise UsageError(f"the env has render_mode={env.render_mode!r}; build it with render_mode='rgb_array'")
        with imageio.get_writer(path, fps=env.metadata.get("render_fps") or 30, macro_block_size=2) as writer:
            observation, info = env.reset(seed=seed)
            writer.append_data(env.render())
            play_out(env, policy, observation, info, after_step=lambda: writer.append_data(env.render()))


def export(run_dir: Path | str, policy: Any = None) -> Path:
    """Write policy.onnx into a run's folder, once it has been checked against `predict`."""
    saved = load(run_dir, policy)
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx", "export")
    from gres_gym.policy.onnx_export import write_onnx

    return write_onnx(saved, Path(run_dir) / "policy.onnx")
