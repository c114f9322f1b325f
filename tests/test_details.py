"""Parts that a run learns without, so that only a test of their own notices when they break."""

from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from toys import Echo, Masked, Recall, Uneven

import gres_gym
from gres_gym import GresError, export, load, optimiser, tune
from gres_gym.envs.task import Task
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.normaliser import Scaling
from gres_gym.rollout.pooled import PooledCollector
from gres_gym.rollout.workers import OneProcess, Setup


def test_reward_shift_reaches_fitness_for_each_step_and_no_score(train):
    told = []

    class Telling(gres_gym.Method):
        def update(self, population, fitness):
            told.extend(fitness)

    run = train(Telling, Uneven, steps=20_000, reward_shift=-3, eval_episodes=20)
    assert set(told[:96]) == {-2, -198}
    assert run.mean_return == run.mean_length


def test_the_learning_rate_falls_in_a_line_and_then_stays():
    search, steps = optimiser("es", np.zeros(1), population=10, learning_rate=0.2, decay=0.5, decay_steps=40), []
    for _ in range(7):
        before, members = search.parent[0], search.ask()
        search.ascend(np.ones(1))  # Adam turns a steady gradient into steps as long as the rate.
        steps.append(search.parent[0] - before)
        search.end_generation(len(members))
    assert steps == pytest.approx([0.2, 0.175, 0.15, 0.125, 0.1, 0.1, 0.1], rel=1e-4)


def test_gres_plus_hands_back_the_running_mean_of_its_parents(train):
    seen = []

    def note(now):
        seen.append((now.policy.__self__.method.parent.copy(), now.policy().parameters))

    train("gres-plus", "CartPole-v1", steps=3000, decay_steps=10**7, callbacks=[note])
    (_, before), (parent, after) = seen[-2:]
    assert abs(parent - before).max() > 0.01
    np.testing.assert_allclose(after, 0.7 * before + 0.3 * parent, atol=1e-5)


def test_a_run_holds_to_the_normaliser_of_the_policy_that_it_starts_from(train):
    first, seen = train("es", "CartPole-v1", steps=60_000), []
    train("es", "CartPole-v1", steps=300, population=2, init=first, callbacks=[lambda now: seen.append(now.policy())])
    np.testing.assert_allclose(seen[0].scaling.scale, load(first).scaling.scale, rtol=0.03)


def test_training_validation_confirming_and_scoring_draw_seeds_from_ranges_of_their_own(train):
    seeds = []

    class Noting(Echo):
        def reset(self, *, seed=None, options=None):
            seeds.append(seed)
            return super().reset(seed=seed)

    train("es", Noting, steps=5000, target=7.5, workers=1)
    assert {seed // 2**29 for seed in seeds} == {0, 1, 2, 3}


def test_an_open_episodes_return_and_length_add_up_over_generations(train):
    rows = []
    train(
        "gres-plus", lambda: gym.wrappers.TransformReward(Echo(150), lambda _: 2.0), steps=3000, callbacks=[rows.append]
    )
    assert (rows[-1].train_return, rows[-1].metrics["episode_length"]) == (pytest.approx(300), pytest.approx(150))


def test_the_record_holds_the_mask_that_each_action_obeyed():
    task = Task(Masked, {}, (), 99)
    architecture = Architecture(task.observation_space, task.action_space)
    collector = PooledCollector(OneProcess(Setup({"a": task.make}, architecture, None)), "a", 4, architecture, task)
    plan = replace(optimiser("gres", np.zeros(architecture.size), population=8, turn_length=3).plan(), rounds=2)
    record = collector.collect(plan, Scaling.identity(1), 24).transitions
    assert (record.forbidden.sum(-1) == 2).all()
    assert not np.take_along_axis(record.forbidden, record.actions.astype(int) + 2, axis=-1).any()


def test_tune_keeps_the_starting_settings_when_no_trial_beats_them():
    options = {"steps": 3000, "trials": 2, "seeds": 1, "confirm_seeds": 1, "cores": 1}
    tuned = tune("es", "Echo-v0", search={"credit": ["test_study:nothing"]}, **options)
    assert (tuned.settings, tuned.confirmed_score) == ({}, 8)
    assert "nothing" not in tuned.config.read_text()


def test_episode_start_clears_the_recurrent_state_of_those_rows_alone(train):
    policy, seen = load(train("es", Recall, policy="recurrent", steps=600)), np.ones((2, 1))
    state = policy.predict(seen)[1]
    following = policy.predict(seen, state, episode_start=np.array([True, False]))[1]
    assert (following[0] == state[0]).all(axis=1).tolist() == [True, False]


def test_a_stochastic_prediction_has_the_noise_that_was_trained_with(train):
    policy = load(train("es", "Pendulum-v1", steps=400, population=2, action_noise=0.1, learning_rate=1e-9))
    # The noise is in half ranges of the action, and Pendulum's is 2.
    assert policy.predict(np.zeros((4000, 3)), deterministic=False)[0].std() == pytest.approx(0.2, rel=0.1)


def test_an_export_that_disagrees_with_predict_is_not_written(train, monkeypatch):
    run, predict = train("es", "CartPole-v1", steps=500), gres_gym.Policy.predict
    monkeypatch.setattr(gres_gym.Policy, "predict", lambda *x, **y: (1 - predict(*x, **y)[0], None))
    with pytest.raises(GresError, match="disagree"):
        export(run)
    assert not Path(run.dir, "policy.onnx").exists()
