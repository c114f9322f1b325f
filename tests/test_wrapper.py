import copy
import doctest
import subprocess
import sys

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import DummyVecEnv

from gres_gym import GresError, GroupTurnEnv
from gres_gym.turns import wrapper
from gres_gym.turns.order import turn_table


def make(**options):
    return GroupTurnEnv(gym.make("Pendulum-v1"), **options)


def play(env, steps, seed=0):
    """The member who acted and the reward, for each step."""
    info, members, rewards = env.reset(seed=seed)[1], [], []
    for _ in range(steps):
        members.append(info["member"])
        _, reward, _, _, info = env.step(np.ones(1, np.float32))
        rewards.append(reward)
    return np.array(members), np.array(rewards)


@given(st.integers(1, 6), st.integers(1, 5), st.integers(0, 2**70))
def test_every_round_gives_each_member_one_whole_turn(size, length, seed):
    turns = play(make(group_size=size, turn_length=length), size * length * 3, seed)[0].reshape(3, size, length)
    assert (turns == turns[..., :1]).all()
    assert (np.sort(turns[..., 0]) == np.arange(size)).all()


def test_all_orders_are_equally_likely_and_rounds_are_independent():
    table = turn_table(np.arange(36_000), 3, 2)
    counts = np.unique(table, axis=0, return_counts=True)[1]
    assert len(counts) == 36
    assert np.abs(counts - 1000).max() < 130


def test_the_wrapper_follows_the_table_that_batched_collectors_use():
    assert (play(make(group_size=2, turn_length=1), 200, seed=9)[0] == turn_table(np.array([9]), 2, 100)[0]).all()


@pytest.mark.parametrize(
    ("credit", "expected"),
    [
        ("paper", lambda s: [(4 * s[i] + sum(s[j] for j in range(4) if j != i)) / 7 for i in range(4)]),
        ("own", lambda s: s),
        ("team", lambda s: [sum(s)] * 4),
        (lambda scores: scores - scores.max(), lambda s: s - max(s)),
    ],
)
def test_rewards_go_to_who_acted_and_credit_follows_its_formula(credit, expected):
    env = make(credit=credit)
    members, rewards = np.concatenate([play(env, 55), play(env, 40, seed=1)], axis=1)
    scores = np.bincount(members.astype(int), rewards)
    assert env.scores == pytest.approx(scores)
    assert env.fitness() == pytest.approx(expected(scores))
    env.clear_scores()
    assert not env.scores.any()
    assert not env.played.any()


@pytest.mark.parametrize("credit", ["paper", "own", "team"])
def test_a_member_without_a_turn_is_marked_and_does_not_win(credit):
    env = make(credit=credit)
    members, _ = play(env, 15)
    assert set(np.flatnonzero(env.played)) == set(members)
    assert env.fitness()[~env.played].max() < env.fitness()[env.played].min()


def test_the_wrapped_env_is_untouched():
    plain, wrapped = gym.make("Pendulum-v1"), make()
    for seed in (3, None, None):
        assert (plain.reset(seed=seed)[0] == wrapped.reset(seed=seed)[0]).all()
        for _ in range(50):
            np.testing.assert_equal(plain.step([0.5])[:4], wrapped.step([0.5])[:4])
    assert plain.np_random.random() == wrapped.np_random.random()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_it_passes_check_env_and_rebuilds_from_its_spec():
    env = make(group_size=3, turn_length=7, credit="own")
    check_env(env, skip_render_check=True)
    for twin in (gym.make(env.spec), copy.deepcopy(env)):
        assert (twin.group_size, twin.turn_length, twin.credit) == (3, 7, "own")
        assert (play(twin, 50)[0] == play(env, 50)[0]).all()


def test_it_works_inside_vector_envs():
    alone, actions = play(make(), 61)[0], np.ones((2, 1), np.float32)
    ours, theirs = gym.vector.SyncVectorEnv([make, make]), DummyVecEnv([make, make])
    ours.reset(seed=0)
    theirs.seed(0)
    theirs.reset()
    for step in range(1, 61):
        assert ours.step(actions)[4]["member"][0] == theirs.step(actions)[3][0]["member"] == alone[step]
    assert (ours.call("fitness")[0] == theirs.env_method("fitness")[0]).all()


def test_a_script_holds_across_resets():
    env = make(turn_length=2)
    env.follow([2, 0, 1])
    assert [*play(env, 3)[0], *play(env, 3)[0]] == [2, 2, 0, 0, 1, 1]


@pytest.mark.parametrize("options", [{"group_size": 0}, {"turn_length": 2.5}, {"credit": "papr"}])
def test_bad_arguments_are_named(options):
    with pytest.raises(GresError, match=str(*options.values())):
        make(**options)


def test_importing_it_loads_neither_torch_nor_numba():
    code = "import sys; from gres_gym import GroupTurnEnv; print({'torch', 'numba'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_its_docstring_example():
    assert doctest.testmod(wrapper) == (0, 4)
