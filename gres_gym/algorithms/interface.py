"""What the training loop needs of an algorithm. Evolution methods and baselines meet it through this alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from gres_gym.envs.task import Task
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.policy import Policy
from gres_gym.rollout.episodes import Episodes
from gres_gym.rollout.placement import Placement, Resources
from gres_gym.rollout.workers import WorkerPool
from gres_gym.state import State


@dataclass(frozen=True)
class Job:
    """What a learner is built from."""

    task: Task
    architecture: Architecture
    settings: Any
    seed: int
    placement: Placement
    init: Policy | None
    """The policy to start from. Its architecture is `architecture`."""


class Learner(Protocol):
    def advance(self, steps_left: int, seconds_left: float, before_cut: Callable[[], None]) -> Episodes | None:
        """Train a little, and for no longer than `seconds_left`. Returns None if `steps_left` is too few.

        `before_cut` is called before learning from episodes that the budget cut short. From there
        on the run differs from one with a larger budget.
        """

    def policy(self) -> Policy: ...

    def diagnostics(self) -> dict[str, float]: ...

    def restart_episodes(self) -> None:
        """Give up open episodes, because evaluation has used the same env."""

    def state(self) -> State:
        """Its arrays need only stay as they are until the next `advance`."""

    def restore(self, state: State) -> int:
        """Returns the env steps that it took."""

    def close(self) -> None: ...


class Algorithm(Protocol):
    Settings: Any
    summary: str
    default_steps: int
    backends: tuple[str, ...]
    """Those that it can use, besides auto."""

    def squash(self, values: Mapping[str, Any]) -> float:
        """With these settings, the share of the action range that its policy's tanh may reach; 0 if it only clips."""

    def usual_policy(self, task: Task) -> str:
        """The kind that `policy=auto` stands for on this env."""

    def defaults_for(self, task: Task, given: Mapping[str, Any]) -> dict[str, Any]:
        """Settings that suit this env and those that the user has given, for when there is no preset."""

    def least_default_steps(self, task: Task, settings: Any) -> int:
        """The budget below which a default or a preset should not go on this env."""

    def place(self, resources: Resources, task: Task, architecture: Architecture, settings: Any) -> Placement:
        """Choose where to run, and refuse whatever cannot run or would not fit in memory."""

    def learner(self, job: Job, pool: WorkerPool) -> Learner: ...
