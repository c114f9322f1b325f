"""The bare `env.step` loop on every core, replaying the very steps that a run took.

Random actions would not do: what a physics step costs depends on what the policy does.
"""

import multiprocessing
import time
from typing import Any

import gymnasium as gym
from common import UNSCORED, run

from gres_gym.seeding import VALIDATION

Episode = tuple[int, list[Any]]


def record(algo: str, env_id: str, steps: int) -> list[Episode]:
    episodes: list[Episode] = []

    class Recorder(gym.Wrapper):
        def reset(self, *, seed: Any = None, options: Any = None) -> Any:
            self.actions: list[Any] = []
            if 1 < seed < VALIDATION:  # The probe before training uses seeds 0 and 1.
                episodes.append((seed, self.actions))
            return self.env.reset(seed=seed, options=options)

        def step(self, action: Any) -> Any:
            self.actions.append(action)
            return self.env.step(action)

    run(algo, env_id, settings=UNSCORED, steps=steps, wrappers=[Recorder], workers=1, preset=False)
    return episodes


def _replay(env_id: str, episodes: list[Episode], barrier: Any, rates: Any) -> None:
    env, steps = gym.make(env_id), 0
    barrier.wait()
    began = time.perf_counter()
    for seed, actions in episodes:
        env.reset(seed=seed)
        for action in actions:
            env.step(action)
        steps += len(actions)
    rates.put(steps / (time.perf_counter() - began))


def bare_rate(env_id: str, episodes: list[Episode], cores: int) -> float:
    """The sum of each core's own rate, so the bare loop loses nothing to an uneven split."""
    context = multiprocessing.get_context("spawn")
    barrier, rates = context.Barrier(cores), context.Queue()
    processes = [
        context.Process(target=_replay, args=(env_id, episodes[n::cores], barrier, rates)) for n in range(cores)
    ]
    for process in processes:
        process.start()
    total = sum(rates.get() for _ in processes)
    for process in processes:
        process.join()
    return total
