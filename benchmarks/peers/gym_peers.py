"""EvoTorch's GymNE and sb3-contrib's ARS on a Gymnasium env, with a 32×32 policy. Prints steps/s.

Usage: gym_peers.py evotorch|ars ENV WORKERS SECONDS
"""

import os
import sys
import time
from functools import partial
from unittest.mock import patch

import torch

POPULATION = 64


def evotorch(env_id, workers):
    from evotorch.algorithms import PGPE
    from evotorch.neuroevolution import GymNE

    if workers > 1:
        os.environ.update(RAY_USAGE_STATS_ENABLED="0")
        import ray

        # On the loopback address, and without the API server, which calls cloud metadata addresses.
        with (
            patch("ray._private.node.Node.start_api_server"),
            patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        ):
            ray.init("local", include_dashboard=False)
    network = "Linear(obs_length, 32) >> Tanh() >> Linear(32, 32) >> Tanh() >> Linear(32, act_length)"
    problem = GymNE(env_id, network, observation_normalization=True, num_actors=workers if workers > 1 else None)
    searcher = PGPE(
        problem,
        popsize=POPULATION,
        center_learning_rate=0.03,
        stdev_learning_rate=0.1,
        stdev_init=0.09,
        optimizer="adam",
    )
    searcher.step()

    def generation():
        before = problem.interaction_count
        searcher.step()
        return problem.interaction_count - before

    return generation


def ars(env_id, workers):
    from sb3_contrib import ARS
    from sb3_contrib.common.vec_env import AsyncEval
    from stable_baselines3.common.env_util import make_vec_env

    network = {"net_arch": [32, 32], "activation_fn": torch.nn.Tanh}
    model = ARS("MlpPolicy", env_id, n_delta=POPULATION // 2, delta_std=0.09, zero_policy=False, policy_kwargs=network)
    parallel = AsyncEval([partial(make_vec_env, env_id)] * workers, model.policy) if workers > 1 else None
    _, callback = model._setup_learn(10**9)

    def generation():
        before = model.num_timesteps
        model._do_one_update(callback, parallel)
        return model.num_timesteps - before

    generation()
    return generation


if __name__ == "__main__":
    torch.set_num_threads(1)
    step = {"evotorch": evotorch, "ars": ars}[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
    steps, began = 0, time.perf_counter()
    while time.perf_counter() - began < float(sys.argv[4]):
        steps += step()
    print(steps / (time.perf_counter() - began))
