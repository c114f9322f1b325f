"""GroupTurnEnv in your own loop: pycma trains a linear CartPole policy, two candidates an episode."""

import cma
import gymnasium as gym
import numpy as np

from gres_gym import GroupTurnEnv

env = GroupTurnEnv(gym.make("CartPole-v1"), group_size=2, turn_length=10)


def fitness(group, seed):
    env.clear_scores()
    observation, info = env.reset(seed=seed)
    done = False
    while not done:
        action = int(group[info["member"]] @ observation > 0)
        observation, _, terminated, truncated, info = env.step(action)
        done = terminated or truncated
    return env.fitness()


search = cma.CMAEvolutionStrategy(np.zeros(4), 1.0, {"popsize": 24, "seed": 1, "verbose": -9})
for generation in range(25):
    candidates = search.ask()
    groups = np.reshape(candidates, (-1, env.group_size, 4))
    search.tell(candidates, [-value for group in groups for value in fitness(group, generation)])

fitness([search.mean] * env.group_size, seed=1000)
print("return:", env.scores.sum())
