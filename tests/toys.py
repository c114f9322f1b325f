"""Small envs with known answers, and envs that misbehave."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from gres_gym import load


def weights(run):
    return load(run.dir).parameters


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.glob("[!.]*")}


class Echo(gym.Env):
    """Earns 1 for naming the sign that it was shown: `length` at best, half that by chance."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def __init__(self, length=8, offset=0.0):
        self.length, self.offset = length, offset

    def show(self):
        self.bit = int(self.np_random.integers(2))
        return np.array([2.0 * self.bit - 1], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = 0
        return self.show(), {}

    def step(self, action):
        reward, self.clock = float(action == self.bit) + self.offset, self.clock + 1
        return self.show(), reward, self.clock == self.length, False, {}


class Gamble(Echo):
    """One step. Action 0 earns `safe`; action 1 earns `win`, or with some chance `loss`."""

    def __init__(self, loss, chance=0.2, win=2.0, safe=1.0):
        self.loss, self.chance, self.win, self.safe = loss, chance, win, safe

    def show(self):
        return np.zeros(1, np.float32)

    def step(self, action):
        is_lost = self.np_random.random() < self.chance
        return self.show(), self.safe if not action else self.loss if is_lost else self.win, True, False, {}


class Recall(Echo):
    """Shows the sign once, and asks for it three blank steps later."""

    def step(self, action):
        self.clock += 1
        return np.zeros(1, np.float32), float(self.clock == 4 and action == self.bit), self.clock == 4, False, {}


class Spot(Echo):
    """Shows a bright square somewhere in the left or the right half of a picture."""

    observation_space = spaces.Box(0, 255, (16, 16, 3), np.uint8)

    def show(self):
        super().show()
        picture, (row, column) = np.zeros((16, 16, 3), np.uint8), self.np_random.integers([13, 5])
        picture[row : row + 4, 8 * self.bit + column :][:, :4] = 255
        return picture


class Codes(gym.Env):
    """Shows a category code in a byte, as grid worlds do, and a number in tiny units."""

    observation_space = spaces.Dict(code=spaces.Box(0, 255, (1,), np.uint8), tiny=spaces.Box(-1, 1, (1,)))
    action_space = spaces.Discrete(2)

    def show(self):
        self.bit = int(self.np_random.integers(2))
        return {"code": np.uint8([1 + self.bit]), "tiny": np.float32([1e-8 * self.np_random.random()])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.show(), {}

    def step(self, action):
        reward = float(action == self.bit)
        return self.show(), reward, True, False, {}


class Reusing(Echo):
    buffer = None

    def show(self):
        self.buffer = np.zeros(1, np.float32) if self.buffer is None else self.buffer
        self.buffer[:] = super().show()
        return self.buffer


class Uneven(Echo):
    """Pays 1 a step. Half of its episodes last 1 step, and half 99."""

    def reset(self, **options):
        start = super().reset(**options)
        self.length = 99 if self.bit else 1
        return start

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, 1.0, *rest


class Masked(Echo):
    """Forbids two of five actions at random, and would pay best for a forbidden one."""

    action_space = spaces.Discrete(5, start=-2)

    def info(self):
        self.mask = self.np_random.permutation([1, 1, 1, 0, 0]).astype(np.int8)
        return {"action_mask": self.mask}

    def reset(self, **options):
        return super().reset(**options)[0], self.info()

    def step(self, action):
        assert self.mask[action + 2], "a forbidden action was taken"
        observation, _, terminated, truncated, _ = super().step(0)
        return observation, float(action), terminated, truncated, self.info()


class Spoiled(Echo):
    """Gives a bad reward or observation in a share of its steps."""

    def __init__(self, chance, what="reward", value=np.nan):
        super().__init__()
        self.chance, self.what, self.value = chance, what, value

    def step(self, action):
        observation, reward, terminated, *rest = super().step(action)
        if self.np_random.random() < self.chance and not terminated:
            observation, reward = (
                (observation, self.value) if self.what == "reward" else (observation * 0 + self.value, reward)
            )
        return observation, reward, terminated, *rest


class Failing(Echo):
    """Raises, crashes or hangs for as long as the file `fuse` exists, except in the process `spared`."""

    def __init__(self, how, fuse, spared=None):
        super().__init__()
        self.how, self.fuse, self.spared = how, Path(fuse), spared

    def step(self, action):
        if self.clock == 0 and self.fuse.exists() and os.getpid() != self.spared:
            if self.how == "raise":
                raise RuntimeError("the simulator fell over")
            os._exit(7) if self.how == "crash" else time.sleep(600)
        return super().step(action)


class AnySpaces(gym.Env):
    """Insists that every action is a member of its space."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.clock = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), f"{action!r} is not in {self.action_space}"
        self.clock += 1
        reward = float(np.tanh(spaces.flatten(self.action_space, action).astype(float)).sum())
        return self.observation_space.sample(), reward, False, self.clock == 3, {}


class Counting(gym.Wrapper):
    steps = 0

    def step(self, action):
        Counting.steps += 1
        return self.env.step(action)


gym.register("Echo-v0", Echo, reward_threshold=7.5)
gym.register("Failing-v0", Failing)
