"""The envs of ../functional_envs.py in JAX, with the part of gymnax's interface that evosax_peer.py uses.

They are written for speed: float32 throughout, and Poisson demand by inversion, which beats `jax.random.poisson`.
"""

import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np


class Env:
    def observation_space(self, _):
        return SimpleNamespace(shape=(self.features,))

    def action_space(self, _):
        return SimpleNamespace(shape=(self.actions,))


class Inventory(Env):
    features, actions, max_steps_in_episode = 3, 1, 100
    below = jnp.asarray(np.cumsum([math.exp(-10) * 10**k / math.factorial(k) for k in range(32)]), jnp.float32)

    def reset_env(self, key, _):
        state = jnp.array([15.0, 10.0, 10.0])
        return state, state

    def step_env(self, key, state, action, _):
        stock = state[0] + state[1] - (self.below < jax.random.uniform(key)).sum()
        state = jnp.stack([stock, state[2], jnp.clip(15 + 15 * action[0], 0, 30)])
        return state, state, jnp.where(stock < 0, 9 * stock, -stock), jnp.array(False), {}


class Building(Env):
    features, actions, max_steps_in_episode = 27, 4, 168
    hours = np.arange(24 * 372)
    weather = jnp.asarray(10 - 8 * np.cos(2 * np.pi * hours / (24 * 365)) - 4 * np.cos(2 * np.pi * hours / 24))

    def observe(self, rooms, hour, front):
        angle = 2 * math.pi * (hour % 24) / 24
        return jnp.append(rooms, jnp.stack([self.weather[hour] + front, jnp.sin(angle), jnp.cos(angle)]))

    def reset_env(self, key, _):
        units = jax.random.uniform(key, (25,))
        state = 16 + 6 * units[:24], 24 * (364 * units[24]).astype(int), jnp.zeros(())
        return self.observe(*state), state

    def step_env(self, key, state, action, _):
        (rooms, hour, front), action = state, jnp.clip(0.5 + 0.5 * action, 0, 1)
        window, unit = jax.random.uniform(key, (2,), minval=1e-7)
        exchange = jnp.roll(rooms, 1) + jnp.roll(rooms, -1) - 2 * rooms
        loss = rooms - (self.weather[hour] + front)
        rooms += (
            0.1 * exchange - 0.05 * loss + 1.5 * jnp.repeat(action, 6) - (jnp.arange(24) == (24 * window).astype(int))
        )
        state = rooms, hour + 1, 0.9 * front + math.sqrt(2) * jax.lax.erf_inv(2 * unit - 1)
        is_day = (state[1] % 24 >= 7) & (state[1] % 24 < 22)
        reward = jnp.where(is_day, -jnp.mean((rooms - 21) ** 2) - 0.3 * action.sum(), -0.1 * action.sum())
        return self.observe(*state), state, reward, jnp.array(False), {}


ENVS = {"Inventory-v0": Inventory(), "Building-v0": Building()}
