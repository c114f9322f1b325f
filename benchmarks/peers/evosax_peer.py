"""OpenAI-ES in evosax on an env in JAX, whole generations inside one jitted scan. Prints steps/s.

Usage: evosax_peer.py ENV WIDTH POPULATION SECONDS

It steps with `step_env`, which skips gymnax's automatic reset, and is credited with every step
that it simulates, also those after an episode's end. Both choices favour the peer.
"""

import sys
import time
from itertools import pairwise

import gymnax
import jax
import jax.numpy as jnp
import optax
from evosax.algorithms import Open_ES
from functional_envs_jax import ENVS

env_id, width, population, seconds = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])
env, env_params = (ENVS[env_id],) * 2 if env_id in ENVS else gymnax.make(env_id)
actions = env.action_space(env_params)
discrete = hasattr(actions, "n")
sizes = [env.observation_space(env_params).shape[0], width, width, actions.n if discrete else actions.shape[0]]
horizon = int(env_params.max_steps_in_episode)
solution = [(jnp.zeros((rows, columns)), jnp.zeros(columns)) for rows, columns in pairwise(sizes)]
strategy = Open_ES(population, solution, optimizer=optax.adam(0.03), std_schedule=optax.constant_schedule(0.1))
settings = strategy.default_params
generations = max(1, 2048 // population)


def episode_return(layers, key):
    def step(carry, own_key):
        x, state, alive, total = carry
        for weights, bias in layers[:-1]:
            x = jnp.tanh(x @ weights + bias)
        x = x @ layers[-1][0] + layers[-1][1]
        action, step_key = x.argmax() if discrete else x, key if own_key is None else own_key
        observation, state, reward, done, _ = env.step_env(step_key, state, action, env_params)
        return (observation, state, alive & ~done, total + alive * reward.sum()), None

    start = (*env.reset_env(key, env_params), jnp.array(True), jnp.zeros(()))
    keys = jax.random.split(key, horizon) if env_id in ENVS else None  # gymnax's classic control draws nothing.
    return jax.lax.scan(step, start, keys, length=horizon)[0][3]


def generation(state, key):
    ask_key, play_key, tell_key = jax.random.split(key, 3)
    members, state = strategy.ask(ask_key, state, settings)
    returns = jax.vmap(episode_return)(members, jax.random.split(play_key, population))
    return strategy.tell(tell_key, members, -returns, state, settings)[0], None


@jax.jit
def run(state, key):
    return jax.lax.scan(generation, state, jax.random.split(key, generations))[0]


key = jax.random.key(0)
state = strategy.init(key, solution, settings)
for _ in range(2):
    state = jax.block_until_ready(run(state, key))
calls, began = 0, time.perf_counter()
while time.perf_counter() - began < seconds:
    state = jax.block_until_ready(run(state, key))
    calls += 1
print(calls * generations * population * horizon / (time.perf_counter() - began))
