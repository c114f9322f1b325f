"""Batched simulators as they really come, and the resets of Atari and BipedalWalker."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from toys import Counting, Echo, Masked, Spoiled, weights

from gres_gym import evaluate, load, resume
from gres_gym.envs.probe import Traits
from gres_gym.envs.task import Task
from gres_gym.policy.architecture import Architecture
from gres_gym.rollout.pooled import PooledCollector
from gres_gym.rollout.vector_env import VectorEnvSimulator


@pytest.mark.filterwarnings("error:.*seed.*ignored")
@pytest.mark.parametrize("algo", ["gres-plus", "es"])
def test_envpool_learns_with_its_own_time_limit_and_resumes(train, algo):
    def make():
        return pytest.importorskip("envpool").make("CartPole-v1", "gymnasium", num_envs=32, max_episode_steps=150)

    # Brief replay learns little, so real turns have to.
    settings = {"replay_start": 18_000} if algo == "gres-plus" else {}
    run = train(algo, make(), steps=60_000, eval_episodes=32, brief_replay=True, **settings)
    assert (run.mean_return > 140, run.episode_cap, run.distinct_episodes) == (True, None, 32)
    assert resume(run, env=make(), steps=70_000).steps > run.steps


def test_gymnasiums_jax_cart_pole_is_played_without_torch(train):
    pytest.importorskip("flax")
    env = gym.make_vec("phys2d/CartPole-v1", 4, max_episode_steps=6)
    run = train("gres-plus", env, steps=100, turn_length=3, group_size=2, population=8, eval_episodes=4)
    assert (run.backend, run.mean_return, run.episode_cap) == ("vector", 6, None)
    assert weights(run)[-130:].any()


def test_ales_vector_env_is_scored_in_the_games_own_points(train):
    pytest.importorskip("ale_py")
    env = gym.make_vec("ALE/Asterix-v5", 2, img_height=12, img_width=12, stack_num=1)
    run = train("es", env, steps=8, population=2, eval_episodes=2, episode_cap=150)
    assert run.mean_return >= 50  # Each prize is 50 points, which the env's default clips to 1.


class Points:
    """As Isaac Lab's envs are: tensors, no base class, and a reset within the step. The position counts the steps."""

    num_envs, max_episode_length = 3, 4
    single_observation_space, single_action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Box(-1, 1, (1,))

    def __init__(self, final_key=None):
        self.final_key, self.position = final_key, torch.zeros(3, 1)

    def reset(self, *, seed=None, options=None):
        return self.position.zero_(), {}

    def step(self, actions):
        self.position += 1
        done, info = self.position[:, 0] == 4, {}
        if done.any():
            info = {self.final_key: self.position.clone()} if self.final_key else {}
            self.position.zero_()
        return self.position, -((actions[:, 0] - 0.5) ** 2), torch.zeros_like(done), done, info

    def close(self):
        raise AssertionError("it is the user's to close")


@pytest.mark.parametrize(("final_key", "last"), [("final_observation", 4), ("final_obs", 4), (None, 3)])
def test_an_episodes_last_observation_is_never_the_next_ones_first(train, final_key, last):
    task = Task(Points(final_key), {}, (), 100)
    simulator = VectorEnvSimulator(
        task.vector, "cpu", Architecture(task.observation_space, task.action_space), Traits()
    )
    simulator.begin(np.arange(3), np.ones(3, bool), 0)
    outcomes = [simulator.step(torch.zeros(3, 1)) for _ in range(5)]
    assert [outcome.next_observations[0].item() for outcome in outcomes] == [1, 2, 3, last, 1]
    assert all(outcome.acted.all() for outcome in outcomes)
    options = {"steps": 4000, "turn_length": 2, "population": 48, "sigma": 0.3, "replay_ratio": 24}
    assert train("gres-plus", Points(final_key), **options).mean_return > -0.2


class Opaque(gym.vector.VectorWrapper):
    """Cannot be built again, and counts its resets."""

    resets = 0

    def reset(self, **options):
        self.resets += 1
        return self.env.reset(**options)


def test_evaluation_leaves_the_training_lanes_alone(train):
    def make():
        return SyncVectorEnv([lambda: Echo(length=50)] * 4)

    seen = {}
    for name, env, options in [
        ("plain", make(), {}),
        ("watched", make(), {"watch": True}),
        ("factory", make, {"watch": True}),
    ]:
        train(
            "gres-plus",
            env,
            steps=8000,
            brief_replay=True,
            callbacks=[lambda now, name=name: seen.update({name: now.policy()})],
            **options,
        )
    assert seen["plain"].acts_like(seen["watched"]) and seen["plain"].acts_like(seen["factory"])
    env, resets = Opaque(make()), []
    options = {"steps": 20_000, "episode_cap": 50, "brief_replay": True}
    run = train("gres-plus", env, callbacks=[lambda now: resets.append(env.resets)], **options)
    assert (len(set(resets)), run.mean_return) == (1, 50)


def test_a_vector_env_that_was_changed_after_it_was_built_is_scored_as_it_is(train):
    env = SyncVectorEnv([Echo] * 4)
    env.set_attr("length", 3)
    assert train("es", env, steps=2000).mean_length == 3


@pytest.mark.parametrize(("lanes", "least"), [(1, 300), (4096, 400)])
@pytest.mark.slow
def test_the_default_learns_with_one_lane_or_thousands(train, lanes, least):
    options = {"steps": 12_000} if lanes == 1 else {}
    assert train(None, gym.make_vec("CartPole-v1", lanes), **options).mean_return > least


@pytest.mark.parametrize("mode", ["vector_entry_point", "sync"])
def test_a_vector_env_keeps_its_own_time_limit(train, mode):
    env = gym.make_vec("CartPole-v1", 8, mode, max_episode_steps=700)
    assert Task(env, {}, (), 10_000).horizon == 700


class SomeLanesMasked(Masked):
    def __init__(self, masks):
        super().__init__()
        self.masks = masks

    def info(self):
        info = super().info()
        self.mask = self.mask if self.masks else np.ones(5)
        return info if self.masks else {}


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_lane_that_gives_no_mask_may_take_any_action(train, mode):
    env = SyncVectorEnv([lambda: SomeLanesMasked(True), lambda: SomeLanesMasked(False)], autoreset_mode=mode)
    run = train("gres-plus", env, steps=4000, turn_length=2)
    assert evaluate(run, env=env, episodes=6).returns[1::2] == [16] * 3


def test_a_nan_in_one_lane_disturbs_no_other(train):
    class Interrupted(Counting):
        cuts = 0

        def reset(self, **options):
            Interrupted.cuts += getattr(self.unwrapped, "clock", 0) not in (0, 8)
            return self.env.reset(**options)

    env, cuts = Opaque(SyncVectorEnv([lambda: Spoiled(0.05, "observation")] + [lambda: Interrupted(Echo())] * 5)), []
    run = train("gres-plus", env, steps=6000, turn_length=3, callbacks=[lambda now: cuts.append(Interrupted.cuts)])
    assert (run.dropped_episodes > 10, len(set(cuts)), run.mean_return) == (True, 1, 8)


def test_a_numpy_vector_env_trains_with_the_torch_bank(train):
    run = train("gres-plus", SyncVectorEnv([Echo] * 8), steps=3000, turn_length=2, bank="torch")
    assert (run.device, run.mean_return, load(run).predict([1.0])[0]) == ("cpu", 8, 1)


def frames(env, seed):
    env.reset(seed=seed)
    return [env.step([0, 1, 2, 3, 3, 2][step % 6])[0].tobytes() for step in range(60)]


def test_an_atari_episode_follows_its_seed_without_reloading_the_rom(monkeypatch):
    env, other = (Task("ALE/Breakout-v5", {"obs_type": "ram"}, (), 100).make() for _ in range(2))
    first, expected = frames(env, 1), frames(other, 2)
    monkeypatch.setattr(type(env.unwrapped), "load_game", None)
    assert frames(env, 2) == expected != first
    assert frames(env, 1) == first


def test_a_used_walker_repeats_the_episode_of_a_new_one():
    def episode(env, seed):
        env.reset(seed=seed)
        return [env.step(np.float32(np.sin(np.arange(4) + step / 5)))[1] for step in range(150)]

    used = Task("BipedalWalker-v3", {}, (), 100).make()
    for seed in range(4):
        assert episode(used, seed) == episode(gym.make("BipedalWalker-v3"), seed)


def test_unequal_episodes_go_to_whichever_worker_is_free_with_the_same_result(train, monkeypatch):
    balanced, calls = PooledCollector._balanced, []
    monkeypatch.setattr("gres_gym.rollout.pooled._LEAST_STEP_TO_BALANCE", 0)
    monkeypatch.setattr(PooledCollector, "_balanced", lambda *given: calls.append(1) or balanced(*given))
    runs = [train("es", "CartPole-v1", backend="gymnasium", steps=10_000, workers=count) for count in (1, 3)]
    assert calls
    assert (weights(runs[0]) == weights(runs[1])).all()
