"""What scoring a policy, and a finished run, report."""

import csv
import math
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field


class Point(NamedTuple):
    steps: int
    seconds: float
    mean_return: float


class Score(BaseModel):
    """A policy's returns on fresh episodes of the Gymnasium env. A figure is None where there is nothing to tell."""

    model_config = ConfigDict(defer_build=True, ser_json_inf_nan="constants")

    mean_return: float
    std_return: float
    standard_error: float | None
    episodes: int
    mean_length: float | None
    termination_rate: float | None
    """The share of episodes that the env terminated, as against truncated."""
    success_rate: float | None
    """The share whose last `info["is_success"]` was true."""
    dropped_episodes: int
    """Those that met a NaN. Each counts as the worst of the others."""
    distinct_episodes: int | None
    capped_episodes: int
    """Those that `episode_cap` cut short."""
    episode_cap: int | None
    """None if the env has a time limit of its own."""
    notes: list[str]
    """What a reader of these figures should know."""


class Evaluation(Score):
    returns: list[float] = Field(repr=False)
    video: Path | None = None
    """None if none was asked for, or if it could not be recorded; a note then says why."""


class Run(Score):
    """Its `dropped_episodes` counts those of training and validation too."""

    algo: str
    env: str
    seed: int
    backend: str
    device: str
    workers: int
    preset: bool
    steps: int
    """Training steps that the env really took."""
    eval_steps: int
    """All other steps: probing the env, validation, confirming a threshold and scoring."""
    validation_steps: int
    """The part of `eval_steps` that chose the policy."""
    repeated_steps: int
    """Steps that a resume took a second time, to get back to where the run was."""
    generations: int
    train_seconds: float
    """Without start-up, compiling, evaluation and checkpoints."""
    total_seconds: float
    policy_steps: int
    """The training steps after which the policy handed back was taken."""
    stopped_by: str
    """steps, seconds, target or callback."""
    threshold: float | None
    threshold_steps: int | None
    """When a policy first held the threshold over fresh episodes, if the run watched for that."""
    threshold_seconds: float | None
    curve: list[Point] = Field(repr=False)
    """Each evaluation of the policy on the Gymnasium env during training."""
    run_dir: Path

    @property
    def dir(self) -> Path:
        return self.run_dir

    def training_curve(self) -> list[tuple[int, float]]:
        """Steps and the mean return of recent training episodes, from metrics.csv if that is still there."""
        rows = []
        with suppress(OSError), (self.dir / "metrics.csv").open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        points = [(int(row["steps"]), float(row["train_return"] or "nan")) for row in rows]
        return [point for point in points if math.isfinite(point[1])]

    def _repr_html_(self) -> str:
        from gres_gym.runs.notebook import run_html

        return run_html(self)
