"""Recording an episode of a saved policy."""

import os
import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from gres_gym.envs.task import Task
from gres_gym.errors import UsageError
from gres_gym.imports import import_extra
from gres_gym.policy.policy import Policy
from gres_gym.training.evaluation import play_out


def record(task: Task, policy: Policy, seed: int, path: Path) -> str | None:
    """Returns why there is no video, if so. Renderers fail in many ways, and none of them should cost the score."""
    unfinished = path.with_stem(f"{path.stem}-unfinished")
    try:
        _record(task, policy, seed, unfinished)
        unfinished.replace(path)
    except UsageError as error:
        return str(error)
    except Exception as error:
        return f"recording failed ({type(error).__name__}: {str(error).strip().partition(chr(10))[0]}){_remedy(error)}"
    finally:
        if unfinished.is_file():
            unfinished.unlink()
    return None


def _remedy(error: Exception) -> str:
    has_display = sys.platform != "linux" or os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    if has_display or isinstance(error, FileNotFoundError | PermissionError):
        return ""
    return (
        "; there is no display, so run the command under xvfb-run -a, or for a MuJoCo env set MUJOCO_GL=egl "
        "(with a GPU driver) or MUJOCO_GL=osmesa (with libosmesa6)"
    )


def _renderable(task: Task) -> Any:
    if task.vector or "rgb_array" not in task.render_modes:
        raise UsageError(f"{task.name} cannot be recorded; that needs a single env with the render mode rgb_array")
    try:
        return task.live or replace(task.make, kwargs={**task.make.kwargs, "render_mode": "rgb_array"})()
    except TypeError:  # A factory that takes no arguments may have set the mode itself.
        return task.make()


def _record(task: Task, policy: Policy, seed: int, path: Path) -> None:
    imageio = import_extra("imageio.v2", "video", "recording a video")
    with closing(_renderable(task)) as env:
        if env.render_mode != "rgb_array":
            raise UsageError(f"the env has render_mode={env.render_mode!r}; build it with render_mode='rgb_array'")
        with imageio.get_writer(path, fps=env.metadata.get("render_fps") or 30, macro_block_size=2) as writer:
            observation, info = env.reset(seed=seed)
            writer.append_data(env.render())
            play_out(env, policy, observation, info, after_step=lambda: writer.append_data(env.render()))
