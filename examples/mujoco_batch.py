"""A MuJoCo robot of your own as a vector env, stepped on all cores by mujoco.batch. Needs the mujoco extra."""

import gymnasium as gym
import mujoco
import numpy as np
from mujoco.batch import Batch

from gres_gym import train

ARM = """
<mujoco>
  <option timestep="0.02" gravity="0 0 0"/>
  <default>
    <joint axis="0 0 1" damping="1" armature="0.1"/>
    <geom type="capsule" size="0.02" fromto="0 0 0 0.5 0 0" contype="0"/>
    <motor gear="5" ctrlrange="-1 1"/>
  </default>
  <worldbody>
    <body><joint name="shoulder"/><geom/>
      <body pos="0.5 0 0"><joint name="elbow"/><geom/><site name="hand" pos="0.5 0 0"/></body>
    </body>
  </worldbody>
  <actuator><motor joint="shoulder"/><motor joint="elbow"/></actuator>
</mujoco>
"""


class Reach(gym.vector.VectorEnv):
    """Bring a two-joint arm's hand to a target within 50 steps. Each step earns 1, less the distance in metres."""

    max_episode_steps = 50

    def __init__(self, num_envs):
        self.num_envs, self.metadata = num_envs, {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, (6,), np.float64)
        self.single_action_space = gym.spaces.Box(-1, 1, (2,))
        self.batch = Batch(mujoco.MjModel.from_xml_string(ARM), num_envs)
        self.hands = self.batch.bind("site_xpos")[:, 0, :2]

    def observe(self):
        return np.hstack([self.batch.qpos, self.batch.qvel, self.targets - self.hands])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock, self.batch.qvel, self.batch.ctrl = 0, 0, 0
        self.batch.qpos = self.np_random.uniform([-1, 0.5], [0, 1.5], (self.num_envs, 2))
        self.targets = self.np_random.uniform([0.3, -0.5], [0.8, 0.5], (self.num_envs, 2))
        self.batch.forward()
        return self.observe(), {}

    def step(self, actions):
        self.clock, self.batch.ctrl = self.clock + 1, actions
        self.batch.step()
        distances, info = np.linalg.norm(self.targets - self.hands, axis=1), {}
        truncated = np.full(self.num_envs, self.clock == self.max_episode_steps)
        if truncated.all():
            info = {"final_obs": self.observe(), "is_success": distances < 0.05}
            self.reset()
        return self.observe(), 1 - distances, np.zeros_like(truncated), truncated, info


run = train(env=Reach(64), steps=150_000, settings={"replay_ratio": 0})  # New steps are cheaper than replayed ones.
print("within 5 cm:", run.success_rate)
print("return:", run.mean_return)
