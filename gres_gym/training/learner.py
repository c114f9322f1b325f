"""What the training loop needs of an algorithm."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from gres_gym.policy.policy import Policy
from gres_gym.state import State


class Advance(NamedTuple):
    """One generation, or one rollout and its updates."""

    steps: int
    episodes: int
    """The sound episodes that ended in it."""
    total_return: float
    total_length: float
    dropped: int


class Learner(Protocol):
    def advance(self, steps_left: int, before_cut: Callable[[], None]) -> Advance | None:
        """Train a little, or return None if `steps_left` is too few.

        `before_cut` is called before learning from episodes that the budget cut short. From there
        on the run differs from one with a larger budget.
        """

    def policy(self) -> Policy: ...

    def diagnostics(self) -> dict[str, float]: ...

    def restart_episodes(self) -> None:
        """Give up open episodes, because evaluation has used the same env."""

    def state(self) -> State | None:
        """None while the learner cannot be saved."""

    def restore(self, state: State) -> int:
        """Returns the env steps that it took."""
