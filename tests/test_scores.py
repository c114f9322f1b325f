"""A score means what it says."""

import json
import random
import time
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from test_methods import EVOLUTION, OPTIMISERS
from toys import Echo, Gamble, weights

import gres_gym
from gres_gym import GroupTurnEnv, compare, evaluate, load, optimiser
from gres_gym.formatting import json_text
from gres_gym.policy.architecture import Architecture
from gres_gym.rollout.episodes import EpisodeTracker
from gres_gym.rollout.trajectory import Trajectory
from gres_gym.training import selection
from gres_gym.training.request import Request


class Shifted(Echo):
    observation_space = gym.spaces.Box(0, 200, (1,))

    def show(self):
        return super().show() + 100


def as_cleanrl_does():
    env = wrappers.NormalizeObservation(Shifted(offset=20))
    env = wrappers.TransformObservation(env, lambda x: np.clip(x, -10, 10), env.observation_space)
    return wrappers.TransformReward(wrappers.NormalizeReward(env), lambda reward: np.clip(reward, -10, 10))


def around_a_vector_env():
    env = SyncVectorEnv([lambda: Shifted(offset=20)] * 4)
    return wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(env))


@pytest.mark.parametrize(
    "make",
    [
        lambda: as_cleanrl_does,
        as_cleanrl_does,
        around_a_vector_env,
        lambda: SyncVectorEnv([as_cleanrl_does] * 4),
        lambda: AsyncVectorEnv([as_cleanrl_does] * 2),
    ],
    ids=["factory", "live", "outside", "inside", "async"],
)
def test_gymnasiums_normalisers_reach_neither_scores_nor_the_policy(train, make):
    env = make()
    stack = str(env)
    run = train("es", env, steps=3000)
    assert (run.mean_return, "NormalizeObservation and NormalizeReward left out" in run.notes[-1]) == (168, True)
    assert load(run).predict([[99.0], [101.0]])[0].tolist() == [0, 1]
    assert str(env) == stack


@pytest.mark.parametrize("env", ["Echo-v0", Echo(), SyncVectorEnv([Echo] * 4)], ids=["id", "live", "vector"])
def test_a_train_wrapper_shapes_training_and_nothing_else(train, env):
    kind = wrappers.vector if isinstance(env, SyncVectorEnv) else wrappers
    seen = []
    run = train("es", env, steps=3000, train_wrappers=[lambda x: kind.TransformReward(x, lambda r: 10 * r)],
                watch=True, callbacks=[seen.append])  # fmt: skip
    assert (run.mean_return, run.curve[-1].mean_return, seen[-1].train_return > 60) == (8, 8, True)
    with pytest.raises(gres_gym.GresError, match="ordinary wrapper"):
        train("es", "Echo-v0", train_wrappers=["FrameStackObservation(2)"])


def test_the_test_env_chooses_nothing_and_meets_no_target(train):
    options = {"steps": 3000, "target": 10}
    tested, plain = train("es", "Echo-v0", eval_env_kwargs={"offset": 1}, **options), train("es", "Echo-v0", **options)
    assert (tested.mean_return, tested.stopped_by, tested.threshold_steps) == (16, "steps", None)
    assert [point.mean_return for point in tested.curve] == [point.mean_return for point in plain.curve]
    assert (weights(tested) == weights(plain)).all()


class Scenarios(Echo):
    """Each instance walks through the same scenarios, whose number shows only after 20 steps."""

    def __init__(self):
        super().__init__(length=20)
        self.scenario = -1

    def reset(self, **options):
        self.scenario += 1
        return super().reset(seed=0)

    def step(self, action):
        observation, _, terminated, *rest = super().step(action)
        return observation, float(terminated * (self.scenario % 40)), terminated, *rest


class OwnGenerator(Echo):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.rng.random(), *rest


@pytest.mark.parametrize("env", [Scenarios, OwnGenerator, lambda: SyncVectorEnv([OwnGenerator] * 4)])
def test_an_env_that_ignores_its_seed_is_scored_on_episodes_that_differ(train, env):
    score = evaluate(train("es", env, steps=700), env=env, episodes=40)
    assert score.distinct_episodes == len(set(score.returns)) == 40


def test_one_episode_repeated_is_called_that(train):
    class Fixed(Echo):
        def reset(self, **options):
            return super().reset(seed=0)

    run = train("es", Fixed, steps=3000)
    assert (run.distinct_episodes, "one and the same" in run.notes[-1]) == (1, True)


class Global(Echo):
    def __init__(self, source):
        super().__init__()
        self.source = source

    def show(self):
        draws = {"numpy": np.random.random, "python": random.random, "torch": lambda: torch.rand(1).item()}
        self.bit = int(draws[self.source]() < 0.5)
        return np.float32([2 * self.bit - 1])


def global_states():
    _, words, position, *_ = np.random.get_state()  # noqa: NPY002
    return words.tolist(), position, random.getstate(), torch.get_rng_state().tolist()


@pytest.mark.parametrize("source", ["numpy", "python", "torch"])
def test_an_env_on_a_global_generator_repeats_and_the_callers_is_left_alone(train, source):
    before = global_states()
    runs = [
        train("es", Global, env_kwargs={"source": source}, steps=1500, workers=1 + n * (source == "numpy"))
        for n in (0, 1)
    ]
    assert (weights(runs[0]) == weights(runs[1])).all()
    assert evaluate(runs[0], env=Global, episodes=20).distinct_episodes > 2
    train("a2c", Echo, steps=20)
    train("es", SyncVectorEnv([lambda: Global(source)] * 2), steps=300)
    assert global_states() == before


def test_an_env_that_never_passes_its_seed_on_is_seeded(train):
    class Forgetful(Echo):
        def reset(self):
            self.clock = 0
            return self.show(), None

    assert (weights(train("es", Forgetful, steps=1000)) == weights(train("es", Echo, steps=1000))).all()


@pytest.mark.parametrize("algo", ["es", "gres-plus"])
def test_instances_that_share_a_simulator_are_played_one_at_a_time(train, algo):
    class Client(Echo):
        server = Echo()

        def reset(self, **options):
            return self.server.reset(**options)

        def step(self, action):
            return self.server.step(action)

    run = train(algo, Client, steps=4000, turn_length=2)
    assert (run.mean_return, "one instance" in run.notes[-1]) == (8, True)
    with pytest.raises(gres_gym.GresError, match="lanes disturb each other"):
        train(algo, SyncVectorEnv([Client] * 2))


@pytest.mark.parametrize("algo", EVOLUTION)
def test_a_small_risk_of_minus_infinity_is_not_worth_a_higher_reward(algo):
    run = gres_gym.train(algo, Gamble, steps=6000, env_kwargs={"loss": -np.inf}, workers=1, seed=1)
    assert (run.mean_return, run.dropped_episodes) == (1, 0)


@pytest.mark.parametrize("algo", OPTIMISERS)
def test_ask_and_tell_stays_clear_of_minus_infinity_and_still_climbs(algo):
    search = optimiser(algo, np.zeros(2), sigma=0.2, decay_steps=6000)
    for _ in range(200):
        search.tell([-np.inf if x[0] > 1 else x[0] - (x[1] - 1) ** 2 for x in search.ask()])
    assert 0 < search.parent[0] < 1.01


def test_minus_infinity_is_reported_in_strict_json_and_credited_as_the_worst(train):
    run = train("es", Gamble, steps=64, env_kwargs={"loss": -np.inf, "safe": -np.inf, "chance": 1})
    assert run.mean_return == gres_gym.resume(run).mean_return == gres_gym.report(run).rows[0].iqm_return == -np.inf
    assert json.loads(json_text({"Infinity": run.mean_return}), parse_constant=pytest.fail) == {"Infinity": -np.inf}
    env = GroupTurnEnv(Gamble(-np.inf, chance=1), group_size=1)
    env.reset(seed=0), env.step(1)
    assert env.fitness().tolist() == [-np.inf]


def test_failed_episodes_count_as_the_worst_in_a_score_and_in_training(train):
    class Brittle(Echo):
        def step(self, action):
            observation, _, terminated, *rest = super().step(action)
            return observation, np.nan if terminated and self.np_random.random() < 0.2 else self.bit, terminated, *rest

    score = evaluate(train("es", Brittle, steps=300), env=Brittle, episodes=200)
    assert 20 < score.dropped_episodes <= score.returns.count(min(score.returns))
    assert score.mean_return == pytest.approx(np.mean(score.returns))
    search = optimiser("es", np.zeros(3), population=4)
    played = Trajectory.blank(Architecture(Echo.observation_space, Echo.action_space), search.plan())
    played.scores[:, 0, 0], played.steps[:] = [3, np.nan, 1, 2], 1
    cleaned, episodes = EpisodeTracker(None, 4).add(played)
    assert (cleaned.scores.ravel().tolist(), episodes.returns.tolist(), episodes.failed) == ([3, 1, 1, 2], [3, 1, 2], 1)


@pytest.mark.parametrize(("chance", "stops"), [(0.15, False), (0.4, True)])
@pytest.mark.parametrize("algo", ["es", "gres-plus"])
def test_the_true_rate_of_failures_decides_the_stop(train, algo, chance, stops):
    class Glitching(Gamble):
        def step(self, action):
            return super().step(1)

    options = {"steps": 4000, "env_kwargs": {"loss": np.nan, "chance": chance}}
    if stops:
        with pytest.raises(gres_gym.GresError, match=r"in [34]\d% of recent episodes"):
            train(algo, Glitching, **options)
    else:
        run = train(algo, Glitching, **options)
        assert run.dropped_episodes / run.steps == pytest.approx(chance, abs=0.03)


@pytest.mark.parametrize(
    ("algo", "options"),
    [
        *((x, {}) for x in OPTIMISERS if x != "trust-region-es"),
        ("ars", {"top_directions": 3}),
        ("gres", {"recombination": "elite"}),
        ("cma-es", {"covariance": "diagonal"}),
    ],
)
def test_tied_members_weigh_alike(algo, options):
    """With more parameters than members, the step can be taken apart into each direction's weight."""
    search = optimiser(algo, np.zeros(60), population=16, group_size=1, **options)
    members = np.asarray(search.ask())
    directions = members[::2] if search.settings.mirrored else members
    fitness = np.array([2.0, 0, *[1.0, 0] * 7] if search.settings.mirrored else [2.0, *[1.0] * 15])
    search.tell(fitness)
    step = search.adam.mean if hasattr(search, "adam") and not options else search.parent  # Before Adam rescales it.
    shares = np.linalg.lstsq(directions.T, step)[0]
    assert shares[0] > shares[1] > 0
    assert np.ptp(shares[1:]) < 1e-3 * shares[0]


def test_a_target_just_out_of_reach_is_rarely_confirmed_however_often_it_is_tried():
    def stops(mean, seed):
        rng, policy = (
            np.random.default_rng(seed),
            SimpleNamespace(parameters=0, scaling=SimpleNamespace(mean=0, scale=0)),
        )
        selector = selection.Selector(Request(target=0.0, threshold=0.0), gres_gym.EpisodeSettings(), None, policy)
        selector._returns = lambda policy, seeds: rng.normal(mean, 1, len(seeds))
        for steps in range(40):
            selector.confirm(policy, steps, 0.0, np.inf)
        return selector.target_met

    assert np.mean([stops(-0.001, seed) for seed in range(300)]) <= 0.05
    assert np.mean([stops(0.2, seed) for seed in range(50)]) > 0.95


class Motor(Echo):
    """Every step costs 1, and action 1 trips the motor at step 10."""

    def step(self, action):
        self.clock += 1
        is_tripped = self.clock == 10 and action == 1
        return (
            np.ones(1, np.float32),
            -1.0,
            is_tripped,
            False,
            {"is_success": not is_tripped, "heat": self.clock, "name": "x"},
        )


gym.register("Motor-v0", Motor, max_episode_steps=200)


def test_a_policy_that_only_ends_its_episodes_does_not_just_look_best(train):
    rows = []
    run = train("es", "Motor-v0", steps=30_000, callbacks=[lambda now: rows.append(now.metrics)])
    assert (run.mean_return, run.mean_length, run.termination_rate, run.success_rate) == (-10, 10, 1, 0)
    assert any("terminate after 10.0 of 200 steps" in note for note in run.notes)
    assert (10 <= rows[-1]["info/heat"] < rows[0]["info/heat"], "info/name" in rows[0]) == (True, False)
    assert "info/is_success" in (run.dir / "metrics.csv").read_text()
    found = compare("es", "Motor-v0", steps=20_000, seeds=1, cores=1, vary={"credit": ["own", lambda x: -x]})
    assert [(row.mean_length, row.success_rate) for row in found.rows] == [(10, 0), (200, 1)]
    assert "terminate after 10.0 steps against 200.0" in found.verdicts()[0]


def test_cheap_noisy_episodes_are_repeated_until_they_can_rank():
    run = gres_gym.train("es", Gamble, steps=20_000, env_kwargs={"loss": -1.0, "chance": 0.3})
    assert (run.episodes, run.standard_error < 0.05, run.validation_steps > 500) == (1000, True, True)
    assert run.standard_error == pytest.approx(run.std_return / 999**0.5)


def test_a_long_run_of_cheap_steps_does_not_buy_more_evaluation():
    run = gres_gym.train("gres", "Pendulum-v1")
    assert (run.steps > 5_000_000, run.eval_steps < 50_000) == (True, True)


class Slow(Echo):
    def step(self, action):
        time.sleep(0.001)
        return super().step(action)


def test_default_scoring_stays_in_proportion(monkeypatch):
    endless = gres_gym.train("gres-plus", Echo, steps=2000, env_kwargs={"length": -1})
    assert (endless.eval_steps < 11_000, endless.capped_episodes, "only 1 scored" in str(endless.notes)) == (
        True,
        1,
        True,
    )
    monkeypatch.setattr("gres_gym.training.loop._SCORING_SECONDS", 0.1)
    slow = gres_gym.train("es", Slow, steps=200, env_kwargs={"length": 50}, settings={"population": 2}, workers=1)
    assert slow.episodes < 25


@pytest.mark.parametrize(
    ("algo", "env", "options"),
    [
        ("es", Slow, {"env_kwargs": {"length": 200}, "workers": 1}),
        ("gres-plus", Slow, {"turn_length": 500, "workers": 1}),
        ("gres", SyncVectorEnv([lambda: Slow(100)] * 8), {"episode_cap": 100}),
        ("es", "Pendulum-v1", {"population": 20_000, "hidden": "128,128"}),
    ],
)
def test_seconds_cuts_a_generation_short(train, algo, env, options):
    run = train(algo, env, seconds=0.05, eval_episodes=1, **options)
    assert (run.stopped_by, run.generations, weights(run)[-3:].any()) == ("seconds", 1, False)
    assert 0 < run.steps < (2_000_000 if env == "Pendulum-v1" else 500)


def test_a_run_that_had_nothing_to_learn_from_or_learnt_nothing_says_so(train):
    assert "never varied" in train("es", Gamble, steps=300, env_kwargs={"loss": 1.0, "win": 1.0}).notes[0]
    stuck = train("es", Echo, steps=1000, credit=lambda scores: 0 * scores, eval_episodes=20)
    assert "no better than it began" in stuck.notes[0]
    assert train("es", Echo, steps=3000, eval_episodes=20).notes == []
