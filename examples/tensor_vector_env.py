"""A vector env that speaks torch tensors, as GPU simulators do. Training stays on its device."""

import gymnasium as gym
import torch

from gres_gym import train


class Targets(gym.vector.VectorEnv):
    """Steer 256 points to the origin in 30 steps. Standing still earns about 7; the best is near 28."""

    def __init__(self, device):
        self.num_envs, self.device = 256, device
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
        self.single_observation_space = self.single_action_space = gym.spaces.Box(-1, 1, (2,))
        self.generator = torch.Generator(device)

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator.manual_seed(seed)
        self.clock = 0
        self.points = 2 * torch.rand(self.num_envs, 2, generator=self.generator, device=self.device) - 1
        return self.points, {}

    def step(self, actions):
        self.points, self.clock = (self.points + 0.2 * actions).clamp(-1, 1), self.clock + 1
        rewards, info = 1 - self.points.norm(dim=1), {}
        truncated = torch.full_like(rewards, self.clock == 30, dtype=torch.bool)
        if self.clock == 30:
            info["final_obs"] = self.points
            self.reset()
        return self.points, rewards, torch.zeros_like(truncated), truncated, info


env = Targets("cuda" if torch.cuda.is_available() else "cpu")
run = train("es", env, steps=300_000, settings={"population": 256})
print("return:", run.mean_return)
