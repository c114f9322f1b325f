"""Stable-Baselines3's algorithms behind our loop."""

import csv
import shutil
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from stable_baselines3 import DQN
from toys import AnySpaces, Counting, Echo, Masked, Spoiled, Spot

from gres_gym import GresError, compare, export, internals, load, resume
from gres_gym.algorithms.settings import validate
from gres_gym.baselines import algorithms, learner, replay
from gres_gym.training import registry
from gres_gym.training.presets import find_preset, preset_tasks

SMALL = {"hidden": 16, "learning_rate": 0.01}
QUICK = {
    "ppo": SMALL | {"n_steps": 64, "n_epochs": 4},
    "a2c": SMALL,
    "sac": SMALL | {"batch_size": 32, "train_freq": 2},
    "td3": SMALL | {"batch_size": 32, "train_freq": 2},
    "dqn": SMALL | {"batch_size": 32, "gradient_steps": 1},
}


class Aim(Echo):
    """Wants 3 or 7, by the sign shown, from a lopsided range. Returns 0 at best, and −8 for always 5."""

    action_space = spaces.Box(2, 10, (1,))

    def __init__(self):
        super().__init__(length=4)

    def step(self, action):
        assert self.action_space.contains(action)
        miss = abs(float(action[0]) - 3 - 4 * self.bit)
        observation, _, *rest = super().step(0)
        return observation, -miss, *rest


def env_for(algo):
    return Aim if algo in ("sac", "td3") else Echo


def watching(seen):
    """Callbacks that keep the learner, and stop nothing."""
    return [lambda now: seen.append(now.policy.__self__)]


@pytest.mark.parametrize("algo", ["sac", "td3"])
def test_it_learns_continuous_actions_and_repeats_from_its_seed(train, algo):
    assert train(algo, Aim, steps=700, gamma=0.3, **QUICK[algo]).mean_return > -3
    first, second = (load(train(algo, Aim, steps=120, **QUICK[algo])).parameters for _ in range(2))
    assert (first == second).all()


@pytest.mark.parametrize(
    ("algo", "env", "options"),
    [
        ("sac", "Pendulum-v1", {}),
        ("sac", "Pendulum-v1", {"use_sde": True, "normalise": False}),
        ("td3", "Pendulum-v1", {"noise_type": "ornstein-uhlenbeck", "n_envs": 2}),
        ("dqn", "Acrobot-v1", {}),
        ("dqn", Spot, {"buffer_size": 200}),
    ],
)
def test_a_saved_policy_acts_as_the_model_does(train, algo, env, options):
    learners = []
    run = train(algo, env, steps=120, eval_episodes=1, callbacks=watching(learners), **QUICK[algo], **options)
    model, policy = learners[-1]._model, load(run)
    space = policy.architecture.observations.space
    observations = (np.random.default_rng(0).normal(0, 40, (100, *space.shape)) % 256 - 128).astype(space.dtype)
    observations[:50] = observations[:50] / 100
    seen, normaliser = observations.reshape(100, -1), model.get_vec_normalize_env()
    theirs = model.predict(normaliser.normalize_obs(seen) if normaliser else seen, deterministic=True)[0]
    theirs = theirs if algo == "dqn" else 2 * theirs  # Pendulum's torque is within ±2.
    np.testing.assert_allclose(policy.predict(observations)[0], theirs, atol=1e-4)
    if options.get("use_sde"):
        assert np.abs(theirs).max() == pytest.approx(2 * np.tanh(2))
        exported = onnxruntime.InferenceSession(export(run)).run(None, {"observation": observations})[0]
        np.testing.assert_allclose(exported, theirs, atol=1e-4)


def test_each_preset_of_a_baseline_is_valid():
    for algo in filter(registry.is_baseline, registry.BUILT_IN):
        assert preset_tasks(algo)
        for env in preset_tasks(algo):
            assert env in gym.registry
            validate(registry.find(algo).Settings, find_preset(algo, env).settings)


@pytest.mark.parametrize("algo", ["sac", "td3", "dqn"])
@pytest.mark.parametrize("buffer_size", [47, 1000])
def test_a_resumed_learner_has_all_that_it_had(train, algo, buffer_size, monkeypatch):
    monkeypatch.setattr(replay, "LEAST_CHUNK_BYTES", 300)
    before, after = [], []
    options = {"buffer_size": buffer_size, "checkpoint_seconds": 0, **QUICK[algo]}
    run = train(algo, env_for(algo), steps=124, callbacks=watching(before), **options)
    monkeypatch.setattr(learner.BaselineLearner, "advance", lambda self, *_: after.append(self))
    resume(run, steps=200, env=env_for(algo))
    old, new = before[-1]._model, after[-1]._model
    assert (new.replay_buffer.pos, new.replay_buffer.size()) == (124 % buffer_size, min(124, buffer_size))
    for name in ("observations", "next_observations", "actions", "rewards", "dones"):
        assert (getattr(old.replay_buffer, name) == getattr(new.replay_buffer, name)).all()
    torch.testing.assert_close(old.get_parameters()["policy"], new.get_parameters()["policy"])
    for name in old.get_parameters().keys() - {"policy"}:
        torch.testing.assert_close(old.get_parameters()[name]["state"], new.get_parameters()[name]["state"])
    for name in ("log_ent_coef", "exploration_rate", "_n_calls"):
        assert getattr(old, name, None) == getattr(new, name, None)


def test_a_checkpoint_writes_only_the_new_part_of_the_replay_buffer(train, monkeypatch):
    monkeypatch.setattr(replay, "LEAST_CHUNK_BYTES", 1000)
    versions = {}

    def look(progress):
        for path in Path("run").glob("chunk-*"):
            versions.setdefault(path.name, set()).add((path.stat().st_ino, path.stat().st_mtime_ns))

    options = {"buffer_size": 200, "checkpoint_seconds": 0, "callbacks": [look], "out": "run"}
    run = train("dqn", "Echo-v0", steps=400, **options, **QUICK["dqn"])
    resume(run, steps=600, callbacks=[look])
    assert {len(seen) for seen in versions.values()} == {1}
    assert 5 <= len(list(run.dir.glob("chunk-*"))) < len(versions) / 2


def test_dqn_keeps_time_for_its_target_network_where_we_set_it():
    model = DQN("MlpPolicy", Echo(), target_update_interval=10, learning_starts=99, train_freq=1, buffer_size=9)
    model.num_timesteps = 9
    internals.restore_target_clock(model)
    next(model.q_net.parameters()).data.fill_(7)
    model.learn(1, reset_num_timesteps=False)
    assert (next(model.q_net_target.parameters()) == 7).all()


def test_schedules_run_over_the_whole_budget(train):
    rates = {}
    note = [lambda now: rates.update({now.steps: now.metrics["exploration_rate"]})]
    train("dqn", Echo, steps=192, exploration_fraction=0.5, exploration_final_eps=0.2, callbacks=note, **QUICK["dqn"])
    assert rates == pytest.approx({48: 0.6, 96: 0.2, 144: 0.2, 192: 0.2})


class MaskedByMethod(Masked):
    def info(self):
        super().info()
        return {}

    def action_masks(self):
        return self.mask.astype(bool)


def same_step(make, lanes=2):
    return SyncVectorEnv([make] * lanes, autoreset_mode="SameStep")


@pytest.mark.parametrize("env", [Masked, MaskedByMethod, lambda: same_step(Masked)])
def test_ppo_obeys_masks_and_learns_under_them(train, env):
    run = train("ppo", env, steps=512, eval_episodes=30, **QUICK["ppo"])
    assert run.mean_return > 7  # The best allowed action earns 12 on average, and a random one 0.
    with pytest.raises(GresError, match="trained with action masks"):
        load(run).predict(np.ones(1, np.float32))


class InUnits(gym.ObservationWrapper):
    def __init__(self, scale, offset=0.0):
        super().__init__(Echo())
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), np.float64)
        self.observation = lambda observation: offset + scale * observation.astype(float)


@pytest.mark.parametrize(("scale", "offset"), [(1, 500), (1e-9, 5e-9), (1, 1.7e9)])
def test_by_default_a_baseline_learns_in_any_units(train, scale, offset):
    assert train("ppo", lambda: InUnits(scale, offset), steps=512, **QUICK["ppo"]).mean_return == 8


def test_the_report_says_what_the_baselines_got():
    found = compare(["es", "a2c", "dqn"], "FrozenLake-v1", seeds=1, steps=100, cores=1, settings={"eval_episodes": 2})
    a2c, dqn = found.baseline_notes()
    assert a2c.endswith("had no preset, and ran with Stable-Baselines3's defaults but for normalise_reward=true.")
    assert "target_update_interval=250" in dqn
    assert "but for normalise_reward=true" in (found.dir / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("algo", "options", "steps"),
    [
        ("ppo", {"n_steps": 4096}, range(90, 101)),
        ("ppo", {"n_steps": 8, "batch_size": 8, "n_epochs": 300}, [8]),
        ("sac", {"learning_starts": 0, "gradient_steps": 100}, [2]),
    ],
)
def test_seconds_end_a_long_rollout_or_update(train, algo, options, steps, monkeypatch):
    """On a clock that moves a millisecond each time it is read."""
    clock = iter(np.arange(0, 0.5, 0.001))
    for module in ("baselines.learner", "training.loop"):
        monkeypatch.setattr(f"gres_gym.{module}.perf_counter", lambda: float(next(clock)))
    run = train(algo, env_for(algo), seconds=0.1, **QUICK[algo] | options)
    assert run.stopped_by == "seconds"
    assert run.steps in steps


class Cliff(Echo):
    """Each step costs 1, and the wrong answer ends the episode in ruin."""

    def step(self, action):
        observation, reward, terminated, *rest = super().step(action)
        return observation, -1.0 if reward else -np.inf, terminated or not reward, *rest


@pytest.mark.parametrize("algo", ["ppo", "dqn"])
def test_minus_infinity_is_the_worst_outcome_and_no_fault(train, algo):
    run = train(algo, Cliff, steps=640, **QUICK[algo])
    assert (run.mean_return, run.dropped_episodes) == (-8, 0)


def test_a_nan_in_a_vector_env_costs_its_own_episode_only(train):
    run = train("a2c", same_step(lambda: Spoiled(0.01), 4), steps=1000, eval_episodes=8, **QUICK["a2c"])
    assert run.mean_return == 8
    assert 3 <= run.dropped_episodes <= 20


class Reporting(Echo):
    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"clock": self.clock, "is_success": np.True_, "name": "text"}


@pytest.mark.parametrize(
    ("algo", "env"), [("dqn", Reporting), ("a2c", lambda: same_step(Reporting)), ("gres-plus", Reporting)]
)
def test_numbers_in_the_last_info_reach_callbacks_and_the_csv(train, algo, env):
    seen = []
    steps, note = 200 if algo in QUICK else 4000, [lambda now: seen.append(now.metrics)]
    run = train(algo, env, steps=steps, callbacks=note, **QUICK.get(algo, {}))
    assert all(metrics["steps"] for metrics in seen)
    assert {key: x for key, x in seen[-1].items() if "/" in key} == {"info/clock": 8, "info/is_success": 1}
    *_, last = csv.DictReader((run.dir / "metrics.csv").read_text().splitlines())
    assert float(last["info/clock"]) == 8


def test_steps_on_a_vector_env_are_those_really_taken(train):
    Counting.steps = 0
    run = train("dqn", same_step(lambda: Counting(Echo()), 3), steps=131, **QUICK["dqn"])
    assert (run.steps, run.eval_steps) == (120, Counting.steps - 120)


def test_a_live_env_refuses_the_users_n_envs_and_keeps_a_presets_rollout(train):
    with pytest.raises(GresError, match="n_envs=4, but there can only be 1"):
        train("ppo", Echo(), n_envs=4)
    run = train("ppo", gym.make("CartPole-v1"), preset=True, steps=256, n_epochs=1)
    assert (run.steps, run.generations) == (256, 1)  # The preset has 8 envs of 32 steps.


@pytest.mark.parametrize(
    ("algo", "env", "options", "message"),
    [
        ("sac", Echo, {}, "discrete actions .*use dqn or ppo"),
        ("td3", lambda: AnySpaces(spaces.Discrete(2), spaces.Box(0, np.inf)), {}, "unbounded actions"),
        ("dqn", Aim, {}, "use sac or ppo"),
        ("dqn", Masked, {}, "action masks; use ppo"),
        ("ppo", lambda: SyncVectorEnv([Echo] * 2), {}, "autoreset_mode='SameStep'"),
        ("sac", Aim, {"buffer_size": 10**13}, "GiB.*buffer_size"),
        ("sac", Aim, {"batch_size": 10**11}, "GiB.*batch_size"),
        ("sac", Aim, {"n_envs": 10**10}, "GiB.*n_envs"),
        ("a2c", Echo, {"n_steps": 10**12}, "GiB.*n_steps"),
    ],
)
def test_what_cannot_run_is_refused_with_a_remedy(train, algo, env, options, message):
    with pytest.raises(GresError, match=message):
        train(algo, env, out="run", **options)
    assert not Path("run").exists()


def test_networks_are_counted_on_the_gpu_and_the_replay_buffer_on_the_host(train, monkeypatch):
    monkeypatch.setattr(algorithms, "choose_device", lambda *_: "cuda")
    for small, message in (("cuda", "on cuda, mostly for a minibatch"), (None, "of memory, mostly for the replay")):
        monkeypatch.setattr("gres_gym.memory.free_bytes", lambda device, small=small: 2e6 if device == small else 1e12)
        with pytest.raises(GresError, match=message):
            train("sac", Aim)


def test_a_ppo_run_of_format_1_resumes_without_todays_defaults():
    shutil.copytree(Path(__file__).parent / "fixtures/format-1/ppo", "old")
    learners = []
    run = resume("old", steps=30_300, callbacks=watching(learners))
    assert run.steps == 30_208
    assert learners[-1]._model.get_vec_normalize_env() is None
