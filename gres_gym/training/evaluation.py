"""Scoring a policy on whole episodes of the real Gymnasium env."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gres_gym.arenas.batches import UserBatch, device_of
from gres_gym.arenas.crew import Crew
from gres_gym.arenas.gymnasium import EVALUATION_LANES, GymnasiumArena
from gres_gym.arenas.plan import Arena, Plan
from gres_gym.arenas.task import Task
from gres_gym.arenas.vector import VectorArena
from gres_gym.errors import EnvError
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.policy import Policy
from gres_gym.policy.population import Population
from gres_gym.state import Stateful
from gres_gym.training.record import Score

NOT_FINITE = "the env gave NaN or infinite rewards or observations"


def play_out(
    env: Any, policy: Policy, observation: Any, info: dict[str, Any], after_step: Callable[[], Any] = int
) -> int:
    """Play one env to the end of its episode, and return the steps taken."""
    state, steps, done = None, 0, False
    while not done:
        action, state = policy.predict(observation, state, action_mask=info.get("action_mask"))
        observation, _, terminated, truncated, info = env.step(action)
        steps, done = steps + 1, terminated or truncated
        after_step()
    return steps


class Evaluator(Stateful):
    """Every seed gets its one whole episode, so short episodes are not favoured."""

    def __init__(self, task: Task, architecture: Architecture, crew: Crew, device: str | None = None) -> None:
        self._task = task
        self._arena: Arena
        if task.vector:
            self._arena = VectorArena(UserBatch(task.vector, architecture), architecture, device_of(task.vector))
        else:
            lanes = task.lanes or EVALUATION_LANES
            self._arena = GymnasiumArena(crew, "evaluation", lanes, architecture.runs_on_numba(device))
        self.steps = self.dropped = self._capped = 0

    def returns(self, policy: Policy, seeds: np.ndarray) -> np.ndarray:
        """The return of each seed's episode; NaN for one that was dropped."""
        live = self._task.live
        if live and live.open:  # Training left the one instance in mid-episode.
            self.steps += play_out(live, policy, *live.open)
        plan = Plan(Population.copies(policy.parameters, len(seeds)), seeds[:, None], turn_length=self._task.horizon)
        trace = self._arena.play(plan, policy.scaling, self._task.horizon).to(None)
        sound, lengths = trace.sound()[:, 0], trace.steps[:, 0, 0]
        self.steps += int(lengths.sum()) + trace.idle_steps
        self.dropped += int((~sound).sum())
        self._capped = 0 if self._task.time_limit else int((lengths[sound] == self._task.horizon).sum())
        if len(seeds) >= 10 and sound.mean() < 0.5:
            raise EnvError(f"{NOT_FINITE} in {(~sound).sum()} of {len(seeds)} evaluation episodes; fix the env")
        return np.where(sound, trace.scores[:, 0, 0], np.nan)

    def score(self, policy: Policy, seeds: np.ndarray) -> Score:
        returns = self.returns(policy, seeds)
        returns = returns[np.isfinite(returns)]
        if not len(returns):
            raise EnvError(f"{NOT_FINITE} in every evaluation episode; fix the env")
        return Score(
            mean_return=returns.mean(),
            std_return=returns.std(),
            episodes=len(returns),
            capped_episodes=self._capped,
            episode_cap=None if self._task.time_limit else self._task.horizon,
        )
