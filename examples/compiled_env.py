"""An env of your own in plain Python, which trains at compiled speed."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from gres_gym import FunctionalEnv, train


class Inventory(FunctionalEnv):
    """Order stock that arrives two days later. A unit costs 1 a day on the shelf, and 9 a day while it is owed.

    The best policy orders up to 37 units in stock and on the way, for a return of about −1,010.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Box(0, 30, (1,))
    mean_demand = 10.0  # gym.make("Inventory-v0", mean_demand=12) changes it, as does --env-kwarg.

    def initial(self, rng):
        return 15.0, 10.0, 10.0

    def transition(self, state, action, rng):
        stock, arriving, ordered = state
        return stock + arriving - rng.poisson(self.mean_demand), ordered, action[0]

    def reward(self, state, action, next_state, rng):
        stock = next_state[0]
        if stock < 0:
            return 9 * stock
        return -stock


gym.register("Inventory-v0", Inventory, max_episode_steps=100)

if __name__ == "__main__":  # So that `gres-gym train --env compiled_env:Inventory-v0` can import this file.
    run = train("es", "Inventory-v0", steps=10_000_000, settings={"population": 256, "sigma": 0.3})
    print(f"{run.steps / run.train_seconds:,.0f} steps a second on the {run.backend} back end")
    print("return:", run.mean_return)
