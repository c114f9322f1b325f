"""sb3-contrib's ARS with the RL Zoo's settings for Swimmer. Prints its mean return over 10 episodes.

Usage: ars_peer.py SEED STEPS
"""

import sys

import gymnasium as gym
import torch
from sb3_contrib import ARS
from stable_baselines3.common.evaluation import evaluate_policy

torch.set_num_threads(1)
model = ARS("LinearPolicy", "Swimmer-v5", n_delta=1, n_top=1, learning_rate=0.02, delta_std=0.01, seed=int(sys.argv[1]))
print(evaluate_policy(model.learn(int(sys.argv[2])), gym.make("Swimmer-v5"), 10, warn=False)[0])
