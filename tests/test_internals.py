"""Each use of another library's private names still does what it is there for. Ray's is used in test_ray.py too."""

import gc
import inspect
import os

import cmaes
import gymnasium as gym
import numba
import numpy as np
import pytest
from stable_baselines3 import A2C
from toys import Echo

from gres_gym import internals


def test_numba_can_go_without_reference_counts():
    with pytest.raises(Exception, match="NRT"):
        numba.njit(**internals.WITHOUT_REFERENCE_COUNTS)(lambda: [1.0])()


def test_numba_compiles_a_function_once_for_all_constants():
    double = internals.quick_to_compile(numba.njit(lambda x: 2 * x))
    assert numba.njit(lambda: double(1) + double(2))() == 6
    assert len(double.signatures) == 1 and gc.isenabled()


def test_numba_links_in_a_function_that_has_no_machine_code_of_its_own():
    double = internals.only_inlined(lambda x: 2 * x)
    assert numba.njit(lambda x: double(1) + double(x))(0.25) == 2.5


def test_a_time_limit_without_a_spec_tells_its_length():
    assert internals.step_limit(gym.wrappers.TimeLimit(Echo(), 7)) == 7


def test_stable_baselines3_resets_its_envs_when_told():
    env = Echo(length=100)
    model = A2C("MlpPolicy", env, n_steps=5).learn(5)
    model.learn(5, reset_num_timesteps=False)
    assert env.clock == 10
    internals.reset_envs_on_next_learn(model)
    model.learn(5, reset_num_timesteps=False)
    assert env.clock == 5


@pytest.mark.parametrize("kind", [cmaes.CMA, cmaes.SepCMA])
def test_a_cma_search_goes_on_from_its_saved_state(kind):
    def advance(search, seed):
        search.reseed_rng(seed)
        search.tell([(x, x @ x) for x in [search.ask() for _ in range(8)]])
        return search.ask()

    first, second = (kind(np.ones(4), 0.5, population_size=8) for _ in range(2))
    for seed in range(5):
        advance(first, seed)
    internals.restore_cma(second, internals.cma_state(first))
    assert (advance(first, 9) == advance(second, 9)).all()
    assert internals.cma_sigma(first) == internals.cma_sigma(second) != 0.5


def test_ray_starts_without_its_api_server_and_is_left_as_it_was():
    from ray._private import node, ray_constants, services

    before = node.Node.start_api_server, dict(os.environ)
    with internals.ray_on_loopback():
        assert node.Node.start_api_server(None, include_dashboard=False) is None
        assert not ray_constants.ENABLE_RAY_CLUSTER
    assert "ray_constants.ENABLE_RAY_CLUSTER" in inspect.getsource(services.get_node_ip_address)
    assert (node.Node.start_api_server, dict(os.environ)) == before
