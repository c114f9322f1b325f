"""GroupTurnEnv: several policies take turns in one episode."""

import secrets
from collections.abc import Sequence
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.core import ActType, ObsType

from gres_gym.errors import UsageError
from gres_gym.turns.credit import CreditRule, credit_rule
from gres_gym.turns.order import turn_table

_ROUNDS_AHEAD = 32


class GroupTurnEnv(gym.Wrapper[ObsType, ActType, ObsType, ActType], gym.utils.RecordConstructorArgs):
    """Says whose turn it is in `info["member"]`, and books each reward to the member who acted.

    Members play `turn_length` steps each in a random order, drawn again when all have played.
    Observations, rewards and the wrapped env's random stream are untouched.

    >>> env = GroupTurnEnv(gym.make("CartPole-v1"), group_size=2, turn_length=3)
    >>> observation, info = env.reset(seed=0)
    >>> for _ in range(4):
    ...     observation, reward, terminated, truncated, info = env.step(0)
    >>> sorted(env.scores.tolist())
    [1.0, 3.0]
    """

    def __init__(
        self,
        env: gym.Env[ObsType, ActType],
        group_size: int = 4,
        turn_length: int = 10,
        credit: str | CreditRule = "paper",
    ) -> None:
        """`credit` is "paper", "own", "team", or a function from the members' scores to their fitness."""
        gym.utils.RecordConstructorArgs.__init__(self, group_size=group_size, turn_length=turn_length, credit=credit)
        gym.Wrapper.__init__(self, env)
        for name, value in (("group_size", group_size), ("turn_length", turn_length)):
            if not isinstance(value, int | np.integer) or value < 1:
                raise UsageError(f"{name}={value!r}; give a whole number, 1 or more")
        credit_rule(credit)  # A mistyped name fails here, not after the first episode.
        self.group_size, self.turn_length, self.credit = int(group_size), int(turn_length), credit
        self.member = 0
        self._order_seed = secrets.randbits(63)
        self._rounds_drawn = 0
        self._waiting: list[int] = []  # The next member is last.
        self._steps_left = 0
        self._scripted = False
        self.clear_scores()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[ObsType, dict[str, Any]]:
        """Start an episode and a new round. Scores carry on."""
        observation, info = self.env.reset(seed=seed, options=options)
        if not self._scripted:
            if seed is not None:
                self._order_seed, self._rounds_drawn = seed % 2**63, 0
            self._waiting = []
            self._pass_turn()
        return observation, {**info, "member": self.member}

    def step(self, action: ActType) -> tuple[ObsType, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._scores[self.member] += float(reward)
        self._steps[self.member] += 1
        self._steps_left -= 1
        if not self._steps_left:
            self._pass_turn()
        return observation, reward, terminated, truncated, {**info, "member": self.member}

    def follow(self, members: Sequence[int]) -> None:
        """Let `members[k]` take the k-th turn from now, across resets. Random turns resume after them."""
        if not len(members) or min(members) < 0 or max(members) >= self.group_size:
            raise UsageError(f"follow() takes one or more members from 0 to {self.group_size - 1}")
        self._waiting, self._scripted = list(members)[::-1], True
        self._pass_turn()

    def _pass_turn(self) -> None:
        if not self._waiting:
            table = turn_table(np.array([self._order_seed]), self.group_size, _ROUNDS_AHEAD, self._rounds_drawn)
            self._waiting, self._scripted = table[0, ::-1].tolist(), False
            self._rounds_drawn += _ROUNDS_AHEAD
        self.member, self._steps_left = self._waiting.pop(), self.turn_length

    @property
    def scores(self) -> np.ndarray:
        """The reward that each member has collected since `clear_scores()`."""
        return np.array(self._scores)

    @property
    def steps(self) -> np.ndarray:
        """The steps that each member has taken since `clear_scores()`."""
        return np.array(self._steps)

    @property
    def played(self) -> np.ndarray:
        """False for each member who has had no turn since `clear_scores()`."""
        return self.steps > 0

    def fitness(self) -> np.ndarray:
        """Each member's credit. One who has had no turn ranks just below all who have."""
        fitness, played = credit_rule(self.credit)(self.scores), self.played
        if played.any():
            fitness[~played] = np.nextafter(fitness[played].min(), -np.inf)
        return fitness

    def clear_scores(self) -> None:
        self._scores = [0.0] * self.group_size
        self._steps = [0] * self.group_size
