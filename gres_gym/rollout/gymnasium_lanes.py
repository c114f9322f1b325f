"""Gymnasium envs side by side in one process, each inside a GroupTurnEnv."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from gres_gym.kernels.mlp import add_moments
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.normaliser import Scaling
from gres_gym.population.bank import make_bank
from gres_gym.rollout.play import play
from gres_gym.rollout.trajectory import Plan, Trajectory
from gres_gym.spaces.actions import mask_bias
from gres_gym.spaces.observations import ObservationCodec
from gres_gym.turns.wrapper import GroupTurnEnv


class OpenEpisode(NamedTuple):
    """An env's state cannot be saved, but its seed and actions lead back to it."""

    seed: int
    actions: np.ndarray
    recurrent: np.ndarray


class Batch(NamedTuple):
    """Groups that play side by side, each in the lane given."""

    plan: Plan
    lanes: list[int]


@dataclass
class _Lane:
    env: gym.Env
    turns: Any = None
    left_at: tuple[Any, Any, Any] | None = None
    """The observation, recurrent state and mask bias of an episode that a segment left open."""


class _Encoded(gym.ObservationWrapper):
    def __init__(self, env: gym.Env, codec: ObservationCodec) -> None:
        super().__init__(env)
        self.observation = codec.encode_one  # type: ignore[method-assign]


class GymnasiumLanes:
    device: str | None = None

    def __init__(self, lanes: list[_Lane], architecture: Architecture) -> None:
        self._lanes, self._actions, count = lanes, architecture.actions, len(lanes)
        self.observations = np.zeros((count, architecture.observations.size), np.float32)
        self.recurrent = np.zeros((count, architecture.network.state_size), np.float32)
        self.mask_bias: np.ndarray | None = None
        self.acting = np.full(count, -1)

    def begin(self, plan: Plan, episode: int, limit: int, into: Trajectory) -> None:
        self._seeds, self._episode, self._into, self._record = plan.seeds[:, episode], episode, into, into.transitions
        self._moments = np.zeros((len(self._lanes), 2, self.observations.shape[1]))
        self._rewards: list[Any] = []
        size = plan.population.group_size
        for index, lane in enumerate(self._lanes):
            if not lane.turns or (lane.turns.group_size, lane.turns.turn_length) != (size, plan.turn_length):
                lane.turns = GroupTurnEnv(lane.env, size, plan.turn_length)
            lane.turns.clear_scores()
            if plan.rounds:
                lane.turns.follow([*range(size)] * plan.rounds + [0])
            if plan.rounds and lane.left_at:
                self.observations[index], self.recurrent[index], bias = lane.left_at
                if bias is not None:
                    self._biases()[index] = bias
            else:
                self._reset(index, 0)
            self.acting[index], lane.left_at = index * size + lane.turns.member, None
        self._playing = [(index, lane.turns.step, index * size) for index, lane in enumerate(self._lanes)]

    def _biases(self) -> np.ndarray:
        if self.mask_bias is None:
            self.mask_bias = np.zeros((len(self._lanes), self._actions.outputs), np.float32)
        return self.mask_bias

    def _obey(self, index: int, info: dict[str, Any]) -> None:
        self._biases()[index] = mask_bias(self._actions.allowed(info.get("action_mask")))

    def _reset(self, index: int, step: int) -> None:
        self.observations[index], info = self._lanes[index].turns.reset(seed=int(self._seeds[index]) + step)
        self.recurrent[index] = 0
        if self.mask_bias is not None or "action_mask" in info:
            self._obey(index, info)

    def step(self, actions: np.ndarray, step: int) -> bool:
        record, observations, acting = self._record, self.observations, self.acting.data
        if not record:
            add_moments(observations, self.acting, self._moments)
        # The loop over lanes is all that stands between us and the bare env, so it reads only locals.
        each, ended, masked = self._actions.each(actions), [], self.mask_bias is not None
        keep_reward = self._rewards.append if record else id
        for index, step_env, first_member in self._playing:
            observations[index], reward, terminated, truncated, info = step_env(each[index])
            acting[index] = first_member + info["member"]
            keep_reward(reward)
            if masked or "action_mask" in info:
                self._obey(index, info)
            if terminated or truncated:
                ended.append((index, terminated, info))
        if record:
            record.next_observations[:, step] = observations
        for index, terminated, info in ended:
            del info["member"]
            self._into.note_info(index, self._episode, info)
            if record:
                (record.terminated if terminated else record.truncated)[index, step] = True
                self._reset(index, step + 1)
            else:
                (self._into.terminated if terminated else self._into.truncated)[index, self._episode] = True
                acting[index] = -1
        if ended and not record:
            self._playing = [entry for entry in self._playing if acting[entry[0]] >= 0]
        return bool(self._playing)

    def end(self) -> None:
        into, episode, count = self._into, self._episode, len(self._lanes)
        into.scores[:, episode] = [lane.turns.scores for lane in self._lanes]
        into.steps[:, episode] = [lane.turns.steps for lane in self._lanes]
        into.moments[:, episode] = self._moments
        if self._record:
            self._record.rewards[:, : len(self._rewards) // count] = np.reshape(self._rewards, (-1, count)).T
            for index, lane in enumerate(self._lanes):
                bias = None if self.mask_bias is None else self.mask_bias[index]
                lane.left_at = self.observations[index], self.recurrent[index], bias


class WorkerEnvs:
    """One worker's envs for one role, and the bank that acts in them."""

    def __init__(self, make_env: Callable[[int], gym.Env], architecture: Architecture, device: str | None) -> None:
        self._make_env, self._architecture, self._device = make_env, architecture, device
        self._lanes: dict[int, _Lane] = {}
        self.heartbeat: Callable[[], None] = lambda: None
        self.next_in_queue: Callable[[], int | None] = lambda: None

    def _lane(self, number: int) -> _Lane:
        if not self._lanes:
            self._bank = make_bank(self._architecture, self._device)
        if number not in self._lanes:
            env, codec = self._make_env(number), self._architecture.observations
            self._lanes[number] = _Lane(env if codec.is_plain else _Encoded(env, codec))
            self.heartbeat()
        return self._lanes[number]

    def collect(
        self, batches: Iterable[Batch], scaling: Scaling, limit: int, seconds: float, abandoned: list[int]
    ) -> list[Trajectory]:
        deadline, architecture, results = perf_counter() + seconds, self._architecture, []
        for number in abandoned:
            self._lane(number).left_at = None
        for plan, numbers in batches:
            lanes = GymnasiumLanes([self._lane(number) for number in numbers], architecture)
            self._bank.load(plan.population, scaling)
            if limit:
                results.append(play(lanes, self._bank, architecture, plan, limit, deadline, self.heartbeat))
            else:
                add_moments(lanes.observations, lanes.acting, np.zeros((0, 2, 0)))
                for bias in (None, np.zeros((len(numbers), architecture.actions.outputs), np.float32)):
                    self._bank.act(lanes.observations, lanes.acting, lanes.recurrent, bias)
                results.append(Trajectory.blank(architecture, plan))
        return results

    def collect_while_any(
        self, plan: Plan, parts: list[np.ndarray], scaling: Scaling, limit: int, seconds: float
    ) -> list[tuple[int, Trajectory]]:
        """Play whichever part of the groups is next in the pool's queue, until none is left."""
        taken = []

        def batches() -> Iterator[Batch]:
            while (number := self.next_in_queue()) is not None:
                taken.append(number)
                yield Batch(plan.subset(parts[number]), [*range(len(parts[number]))])

        played = self.collect(batches(), scaling, limit, seconds, [])
        return list(zip(taken, played, strict=True))

    def replay(self, episodes: dict[int, OpenEpisode]) -> int:
        """Bring lanes back to where they were, and return the steps that this took."""
        steps, actions = 0, self._architecture.actions
        for number, episode in episodes.items():
            lane, is_open = self._lane(number), True
            observation, info = lane.env.reset(seed=episode.seed)
            for values, action in zip(episode.actions, actions.each(episode.actions), strict=True):
                if not is_open or ("action_mask" in info and not actions.permits(values, info["action_mask"])):
                    break
                observation, _, terminated, truncated, info = lane.env.step(action)
                # If it ends, the env does not repeat from its seed, and the lane starts afresh.
                steps, is_open = steps + 1, not (terminated or truncated)
                self.heartbeat()
            bias = mask_bias(actions.allowed(info["action_mask"])) if "action_mask" in info else None
            lane.left_at = (np.array(observation), episode.recurrent, bias) if is_open else None
        return steps

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.env.close()
