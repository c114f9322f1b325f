"""What a finished run reports."""

from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict


class Point(NamedTuple):
    steps: int
    seconds: float
    mean_return: float


class Score(BaseModel):
    """A policy's returns on fresh episodes of the Gymnasium env."""

    model_config = ConfigDict(defer_build=True)

    mean_return: float
    std_return: float
    episodes: int
    capped_episodes: int
    """Those of them that `episode_cap` cut short."""
    episode_cap: int | None
    """None if the env has a time limit of its own."""


class Run(Score):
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
    """All other steps: validation, confirming a threshold, scoring and timing the env."""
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
    dropped_episodes: int
    """Episodes left out because of a NaN or infinite reward or observation."""
    stopped_by: str
    """steps, seconds, target or callback."""
    threshold: float | None
    threshold_steps: int | None
    """When a policy first held the threshold over 100 fresh episodes, if the run watched for that."""
    threshold_seconds: float | None
    curve: list[Point]
    """Each look at the policy on the Gymnasium env during training."""
    run_dir: Path

    @property
    def dir(self) -> Path:
        return self.run_dir
