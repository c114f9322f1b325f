"""An env of your own, from its first line to an exported policy. Needs the onnx extra."""

import gymnasium as gym
import numpy as np
import onnxruntime
from gymnasium import spaces

from gres_gym import export, train


class Thermostat(gym.Env):
    """Hold a draughty room at a set temperature. Each step within half a degree earns 1."""

    observation_space = spaces.Dict(room=spaces.Box(-50, 80), wanted=spaces.Box(15, 25))
    action_space = spaces.Box(0, 3000)  # Watts.

    def observe(self):
        return {"room": np.float32([self.room]), "wanted": np.float32([self.wanted])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.room, self.wanted = self.np_random.uniform(15, 25, size=2)
        return self.observe(), {}

    def step(self, watts):
        self.room += float(watts[0]) / 1500 - 0.05 * self.room + self.np_random.normal(0, 0.05)
        return self.observe(), float(abs(self.room - self.wanted) < 0.5), False, False, {}


gym.register("Thermostat-v0", Thermostat, max_episode_steps=100)

if __name__ == "__main__":  # So that `gres-gym train --env custom_env:Thermostat-v0` can import this file.
    run = train(env="Thermostat-v0", steps=20_000)
    session = onnxruntime.InferenceSession(export(run.dir))
    cold_room = {"observation.room": np.float32([[16]]), "observation.wanted": np.float32([[21]])}
    print("watts for a cold room:", session.run(None, cold_room)[0].item())
    print("return:", run.mean_return)
