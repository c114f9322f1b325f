"""Gymnasium envs side by side in one process, each inside a GroupTurnEnv, all fed by one bank."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from gres_gym.arenas.plan import Plan, Steps, Trace
from gres_gym.errors import UsageError
from gres_gym.policy.actions import mask_bias
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.bank import make_bank
from gres_gym.policy.observations import Scaling
from gres_gym.policy.simd import kernel
from gres_gym.turns.wrapper import GroupTurnEnv


class OpenEpisode(NamedTuple):
    """An env's state cannot be saved, but its seed and actions lead back to it."""

    seed: int
    actions: np.ndarray
    memory: np.ndarray


class Wave(NamedTuple):
    """Groups that play side by side, each in the lane given."""

    plan: Plan
    lanes: list[int]


class Played(NamedTuple):
    trace: Trace
    masked: bool
    episodes: list[tuple[bool, OpenEpisode]]
    """For each streaming group: whether its open episode began in this wave, and this wave's part of it."""


@dataclass
class _Lane:
    env: gym.Env
    turns: GroupTurnEnv | None = None
    # The open episode of a streaming lane.
    seed: int | None = None
    observation: Any = None
    memory: Any = None
    bias: Any = 0


@kernel
def _tally(observations: np.ndarray, seats: np.ndarray, sums: np.ndarray) -> None:
    for lane in range(len(seats)):
        if seats[lane] >= 0:
            for index in range(observations.shape[1]):
                value = np.float64(observations[lane, index])
                sums[lane, 0, index] += value
                sums[lane, 1, index] += value * value


class _Flat(gym.ObservationWrapper):
    def observation(self, observation: Any) -> Any:
        return gym.spaces.flatten(self.env.observation_space, observation)


class Lanes:
    def __init__(self, make_env: Callable[[], gym.Env], architecture: Architecture, device: str | None) -> None:
        self._make_env, self._architecture = make_env, architecture
        self._bank = make_bank(architecture, device)
        self._lanes: dict[int, _Lane] = {}
        self.pulse: Callable[[], None] = lambda: None
        """Called after every step of a wave, to show that no env hangs."""

    def _lane(self, number: int) -> _Lane:
        if number not in self._lanes:
            env, space = self._make_env(), self._architecture.observations.space
            if any(env.unwrapped is lane.env.unwrapped for lane in self._lanes.values()):
                raise UsageError("the env factory returned the same env twice; build a new one, or pass the env itself")
            is_flat = isinstance(space, gym.spaces.Box) and len(space.shape) == 1
            self._lanes[number] = _Lane(env if is_flat else _Flat(env))
            self.pulse()
        return self._lanes[number]

    def play(self, waves: list[Wave], scaling: Scaling, limit: int, abandoned: list[int]) -> list[Played]:
        for number in abandoned:
            self._lane(number).seed = None
        results = []
        for plan, numbers in waves:
            lanes, size = [self._lane(number) for number in numbers], plan.population.group_size
            for lane in lanes:
                if not lane.turns or (lane.turns.group_size, lane.turns.turn_length) != (size, plan.turn_length):
                    lane.turns = GroupTurnEnv(lane.env, size, plan.turn_length)
            self._bank.load(plan.population, scaling)
            trace, masked, episodes = Trace.blank(plan, self._architecture.observations.size), False, []
            for episode in range(plan.seeds.shape[1]):
                play = _Play(self._architecture, plan, episode, lanes, limit)
                play.run(self._bank.act, self.pulse)
                episodes, masked = play.report(trace), masked or play.masked
            results.append(Played(trace, masked, episodes))
        return results

    def replay(self, episodes: dict[int, OpenEpisode]) -> int:
        """Bring lanes back to where they were, and return the steps that this took."""
        steps, actions = 0, self._architecture.actions
        for number, episode in episodes.items():
            lane = self._lane(number)
            observation, info = lane.env.reset(seed=episode.seed)
            lane.seed = episode.seed
            lane.memory = episode.memory
            for values, action in zip(episode.actions, actions.each(episode.actions), strict=True):
                if "action_mask" in info and not actions.permits(values, info["action_mask"]):
                    break
                observation, _, terminated, truncated, info = lane.env.step(action)
                steps += 1
                self.pulse()
                if terminated or truncated:  # The env does not repeat from its seed, so start afresh.
                    lane.seed = None
                    break
            lane.observation, lane.bias = (np.array(observation), mask_bias(actions.allowed(info.get("action_mask"))))
        return steps

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.env.close()


class _Play:
    """One wave's episode, or its stretch of streaming."""

    def __init__(self, architecture: Architecture, plan: Plan, episode: int, lanes: list[_Lane], limit: int) -> None:
        self.plan, self.episode, self.lanes, self.limit = plan, episode, lanes, limit
        self.codec = architecture.actions
        count, features, memory = len(lanes), architecture.observations.size, architecture.network.memory
        self.envs: list[Any] = [lane.turns for lane in lanes]
        self.seeds = plan.seeds[:, episode]
        self.observations = np.zeros((count, features), np.float32)
        self.memory = np.zeros((count, memory), np.float32)
        self.bias, self.masked = np.zeros((count, self.codec.outputs), np.float32), False
        self.seats = np.full(count, -1)
        self.sums = np.zeros((count, 2, features))
        self.streaming = plan.schedule is not None
        steps = limit if self.streaming else 0
        self.seen = np.zeros((2, steps, count, features), np.float32)
        self.remembered = np.zeros((steps, count, memory), np.float32)
        self.actions = np.zeros((steps, count, len(self.codec.slots)))
        self.endings = np.zeros((2, count, steps), bool)
        self.rewards: list[Any] = []
        self.began: dict[int, int] = {}

    def obey(self, index: int, info: dict[str, Any]) -> None:
        self.bias[index], self.masked = mask_bias(self.codec.allowed(info.get("action_mask"))), True

    def reset(self, index: int, step: int) -> None:
        seed = int(self.seeds[index]) + step
        self.observations[index], info = self.envs[index].reset(seed=seed)
        self.memory[index], self.began[index] = 0, step
        self.lanes[index].seed = seed if self.streaming else None
        if self.masked or "action_mask" in info:
            self.obey(index, info)

    def start(self) -> None:
        for index, (lane, env) in enumerate(zip(self.lanes, self.envs, strict=True)):
            env.clear_scores()
            if self.plan.schedule is not None:
                env.follow([*self.plan.schedule[index].tolist(), 0])
            if self.streaming and lane.seed is not None:
                self.observations[index] = lane.observation
                self.memory[index] = lane.memory
                self.bias[index] = lane.bias
            else:
                self.reset(index, 0)
            self.seats[index] = index * env.group_size + env.member
        self.masked |= bool(self.bias.any())

    def run(self, act: Callable[..., np.ndarray], pulse: Callable[[], None]) -> None:
        observations, seats, memory, sums = self.observations, self.seats, self.memory, self.sums
        if not self.limit:
            _tally(observations, seats, sums)
            act(observations, seats, memory)
            return
        self.start()
        # The loop over lanes is all that stands between us and the bare env, so it reads only locals.
        live = [(index, env.step, index * env.group_size) for index, env in enumerate(self.envs)]
        seat_of, each, streaming, noise = (seats.data, self.codec.each, self.streaming, self.plan.action_noise)
        keep_reward = self.rewards.append if streaming else id
        (before, after), remembers = self.seen, memory.size > 0
        for step in range(self.limit):
            bias = self.bias if self.masked else None
            if noise:
                bias = self.bias + np.float32(noise) * self.codec.noise(self.seeds, np.array([step]))[:, 0]
            _tally(observations, seats, sums)
            if streaming:
                before[step] = observations
                if remembers:
                    self.remembered[step] = memory
            values = act(observations, seats, memory, bias)
            actions, ended, masked = each(values), [], self.masked
            for index, step_env, first_seat in live:
                observations[index], reward, terminated, truncated, info = step_env(actions[index])
                seat_of[index] = first_seat + info["member"]
                keep_reward(reward)
                if masked or "action_mask" in info:
                    self.obey(index, info)
                if terminated or truncated:
                    ended.append((index, terminated))
            pulse()
            if streaming:
                after[step], self.actions[step] = observations, values
                for index, terminated in ended:
                    self.endings[0 if terminated else 1, index, step] = True
                    self.reset(index, step + 1)
            elif ended:
                for index, _ in ended:
                    seat_of[index] = -1
                if not (live := [entry for entry in live if seat_of[entry[0]] >= 0]):
                    break

    def report(self, trace: Trace) -> list[tuple[bool, OpenEpisode]]:
        trace.scores[:, self.episode] = [env.scores for env in self.envs]
        trace.steps[:, self.episode] = [env.steps for env in self.envs]
        trace.sums[:, self.episode], trace.finished[:, self.episode] = self.sums, self.seats < 0
        if not (self.streaming and self.limit):
            return []
        rewards = np.array(self.rewards, np.float32).reshape(self.limit, -1)
        by_group = (np.ascontiguousarray(x.swapaxes(0, 1)) for x in (*self.seen, self.remembered, rewards))
        trace.record = Steps(*by_group, *self.endings, np.ones(rewards.T.shape, bool))  # type: ignore[call-arg]
        episodes = []
        for index, lane in enumerate(self.lanes):
            lane.observation, lane.memory, lane.bias = (self.observations[index], self.memory[index], self.bias[index])
            actions = self.actions[self.began.get(index, 0) :, index]
            episodes.append((index in self.began, OpenEpisode(lane.seed or 0, actions, lane.memory)))
        return episodes
