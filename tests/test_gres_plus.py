"""The parts of gres-plus against plain calculations, and the whole on tasks that it must learn."""

import gymnasium as gym
import numpy as np
import pytest

from gres_gym import train
from gres_gym.algorithms.gres_plus.advantages import Advantages, discounted_sums, n_step_rows
from gres_gym.algorithms.gres_plus.critic import Critic, TDBatch
from gres_gym.algorithms.gres_plus.exploration import Exploration, harm_of_noise
from gres_gym.algorithms.gres_plus.method import GresPlus, GresPlusSettings
from gres_gym.algorithms.gres_plus.projection import MOST_WHITENED, Whitener, clipped_change, projected, with_ones
from gres_gym.algorithms.gres_plus.replay import NStepRows, ReplayBuffer
from gres_gym.rollout.trajectory import Transitions
from gres_gym.spaces.actions import ActionCodec

CPU = np.zeros(1)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("terms", [None, 1, 4])
def test_discounted_sums_match_a_loop(rng, terms):
    values, carries = rng.normal(size=(3, 11)), rng.random((3, 11))
    expected = [
        [sum(row[u] * np.prod(carry[t:u]) for u in range(t, min(t + (terms or 11), 11))) for t in range(11)]
        for row, carry in zip(values, carries, strict=True)
    ]
    np.testing.assert_allclose(discounted_sums(values, carries, terms), expected)


def test_n_step_rows_bootstraps_a_truncation_but_not_a_termination():
    # Step 1 terminates, step 3 is truncated and step 4 is not valid.
    index = np.arange(14)[None]
    states, stops = np.stack([index, index + 100])[..., None], np.isin(index, [1, 4])
    joined = n_step_rows(states, np.ones((1, 14)), stops, 1.0 - np.isin(index, [1, 3, 4]), index != 4, 0.5)
    (starts, ends), (returns, discounts, falls) = joined.states[..., 0], joined.outcomes
    assert starts.tolist() == [0, 1, 2, 3, *range(5, 14)]
    assert ends.tolist() == [101, 101, 103, 103, 112, *[113] * 8]
    lengths = np.array([2, 1, 2, 1, 8, 8, 7, 6, 5, 4, 3, 2, 1])
    assert returns.tolist() == (2 - 2 * 0.5**lengths).tolist()
    assert discounts.tolist() == [0, 0, *0.5 ** lengths[2:]]
    assert falls.tolist() == [0.5, 1, *[0] * 11]


def test_replay_keeps_the_latest_rows(rng):
    replay = ReplayBuffer(5, 3, CPU)
    for rows in np.arange(9.0).reshape(3, 3):
        replay.add(NStepRows(np.stack([with_ones(rows[:, None] * [1, 2])] * 2), np.stack([rows] * 3)))
    assert set(replay.sample(200, 5, rng).outcomes[0]) == {4, 5, 6, 7, 8}
    assert set(replay.sample(200, 2, rng).states[1, :, 0]) == {7, 8}
    np.testing.assert_allclose(
        replay.scaling()[:2], [[4, 8, 0], 1 / np.array([np.std(range(9))] * 3) ** [1, 1, 0] / [1, 2, 1]], rtol=1e-6
    )


def test_critic_gradient_matches_finite_differences(rng):
    critic, inputs, targets = Critic(3, 32, rng, CPU), rng.normal(size=(20, 3)), rng.normal(size=20)
    body, critic.head = critic.body.astype(float), rng.normal(size=critic.head.shape)
    direction = rng.normal(size=body.shape)

    def loss(distance):
        critic.body = body + distance * direction
        return np.sum((critic.values(inputs) - targets) ** 2) / 2

    slope = (loss(1e-7) - loss(-1e-7)) / 2e-7
    assert np.sum(critic.gradient(inputs, targets, critic.head) * direction) == pytest.approx(slope, rel=1e-4)


def test_critic_finds_the_values_of_a_markov_chain(rng):
    following, rewards = np.array([1, 2, 3, 0]), np.array([101.0, 100, 98, 103])
    states, visits = with_ones(np.eye(4, dtype=np.float32)), np.arange(400) % 4
    critic = Critic(5, 32, rng, CPU)
    for _ in range(10):
        critic.solve_head(TDBatch(states[[visits, following[visits]]], rewards[visits], np.full(400, 0.9)))
    expected = np.linalg.solve(np.eye(4) - 0.9 * np.eye(4)[following], rewards)
    np.testing.assert_allclose(critic.values(states), expected, atol=0.02)


def test_critic_stays_bounded_where_td_diverges(rng):
    # Every step leads outward, to states that no step starts from.
    critic = Critic(2, 32, rng, CPU)
    for _ in range(300):
        starts = rng.normal(size=(256, 1)).astype(np.float32)
        states = with_ones(np.stack([starts, 1.02 * starts]))
        batch = TDBatch(states, rng.normal(size=256) + starts[:, 0], np.full(256, 0.999))
        critic.solve_head(batch)
        assert critic.errors(batch).std() < 11 * batch.rewards.std()


def steps_of(seen, following, recurrent, rewards, terminated, truncated, valid):
    return Transitions(seen, recurrent, None, None, None, following, rewards, terminated, truncated, valid)


def advantages(reward_scale=1.0, reward_offset=0.0, observation_offset=0.0, features=3):
    """The third round's advantages on a random walk that never terminates."""
    rng, settings = np.random.default_rng(1), GresPlusSettings(population=16, group_size=4)
    scorer, never = Advantages(settings, features, 0, CPU), np.zeros((4, 32), bool)
    for _ in range(3):
        walk = rng.normal(size=(4, 33, features)).cumsum(axis=1).astype(np.float32)
        seen, rewards = walk + observation_offset, reward_scale * walk[:, 1:, 0] + reward_offset
        record = steps_of(seen[:, :-1], seen[:, 1:], walk[:, 1:, :0], rewards, never, never, ~never)
        scores = scorer.score(record, 3.0, 0.0, 0.0, rng)
    return scores


@pytest.mark.parametrize("units", [{"reward_scale": 1000}, {"reward_offset": 10}, {"observation_offset": 100}])
def test_advantages_ignore_units(units):
    # Advantages have unit variance. Rounding alone, which varies with the BLAS build, moves them by up to 0.03.
    np.testing.assert_allclose(advantages(**units), advantages(), atol=0.1)


def test_remembered_terminations_get_the_present_refund():
    # Every other step terminates, and a refund of 0.5 · 1 / (1 − 0.9) makes the two states worth 6.4 and 6.
    rng, settings = np.random.default_rng(0), GresPlusSettings(population=16, group_size=4, gamma=0.9)
    scorer, ends = Advantages(settings, 1, 0, CPU), np.tile([False, True], (4, 16))
    seen, never = ends[..., None].astype(np.float32), np.zeros_like(ends)
    record = steps_of(seen, 1 - seen, seen[..., :0], np.ones(ends.shape), ends, never, ~never)
    for boldness in [1.0] * 10 + [0.5] * 5:
        scorer.score(record, 3.0, boldness, 0.0, rng)
    standardised = np.float32([[-1, 0, 1], [1, 0, 1]])
    np.testing.assert_allclose(scorer.critic.values(standardised), [6.4, 6], atol=0.05)


@pytest.mark.parametrize(("foresight_steps", "horizon"), [(1, 1000), (128, 1000), (256, 100), (10**9, 10)])
def test_the_horizon_grows_geometrically_from_ten_steps(rng, foresight_steps, horizon):
    # With a reward of 1 for ever, the value is the horizon. One round is 128 steps.
    settings = GresPlusSettings(population=16, group_size=4, gamma=0.999, foresight_steps=foresight_steps)
    scorer, seen, never = Advantages(settings, 1, 0, CPU), np.zeros((4, 32, 1), np.float32), np.zeros((4, 32), bool)
    scorer.score(steps_of(seen, seen, seen[..., :0], np.ones((4, 32)), never, never, ~never), 3.0, 0.0, 0.0, rng)
    assert scorer.critic.values(np.float32([[0, 0, 1]])) == pytest.approx(horizon, rel=1e-3)


def test_flat_rewards_earn_no_credit():
    assert abs(advantages(reward_scale=0, reward_offset=-1)).max() < 0.01


@pytest.mark.parametrize("features", [3, 3000])
def test_advantages_follow_the_luck_and_not_what_the_state_foretold(rng, features):
    """A state's first features foretell most of its reward. Only the rest is the step's own doing."""
    settings = GresPlusSettings(population=64, group_size=4, gamma=0.0)
    scorer, never, mix = (
        Advantages(settings, features, 0, CPU),
        np.zeros((16, 32), bool),
        rng.normal(size=(3, features)),
    )
    for _ in range(12):
        causes, luck = rng.normal(size=(16, 33, 3)), rng.normal(size=(16, 32))
        seen, rewards = (causes @ mix).astype(np.float32), 5 * causes[:, :-1, 0] + luck
        record = steps_of(seen[:, :-1], seen[:, 1:], seen[:, 1:, :0], rewards, never, never, ~never)
        scores = scorer.score(record, 8.0, 0.0, 0.0, rng)
    assert np.corrcoef(scores.ravel(), luck.ravel())[0, 1] > 0.8
    assert scores.std() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(("gamma", "value"), [(None, 1.0), (0.5, 0.5**7)])
def test_a_discount_that_is_given_holds_also_where_all_reward_comes_last(rng, gamma, value):
    scorer = Advantages(GresPlusSettings(population=16, group_size=4, gamma=gamma), 1, 0, CPU)
    clock = np.tile(np.arange(8, dtype=np.float32), (4, 4))[..., None]
    ends = clock[..., 0] == 7
    for _ in range(40):
        scorer.score(
            steps_of(clock, clock + 1, clock[..., :0], 1.0 * ends, ends, ends & False, ends | True), 3, 0, 0, rng
        )
    assert scorer.critic.values(scorer.replay.scaling().apply(np.float32([[0, 0, 1]]))) == pytest.approx(
        value, abs=0.05
    )


def test_projection_keeps_the_part_of_the_noise_along_each_input(rng):
    inputs, noise, credit = rng.normal(size=(6, 5)), rng.normal(size=(5, 2)), rng.normal(size=6)
    expected = sum(c * np.linalg.pinv(x[None]) @ x[None] @ noise for x, c in zip(inputs, credit, strict=True))
    np.testing.assert_allclose(projected(inputs, inputs @ noise, credit), expected)


def test_harm_of_noise_sees_curvature_and_not_slope(rng):
    # For standard normal x, weighting by x² moves the mean of −x² from −1 to −3.
    changes = rng.normal(size=(200_000, 1))
    assert harm_of_noise(changes, 5 - changes[:, 0] ** 2) == pytest.approx(2, abs=0.05)
    assert harm_of_noise(changes, 5 + changes[:, 0]) == pytest.approx(0, abs=0.03)


@pytest.mark.parametrize(("curvature", "factor"), [(1, 0.1), (0, 1.5)])
def test_noise_adapts_to_its_harm_within_bounds(rng, curvature, factor):
    exploration = Exploration(GresPlusSettings(), 0, np.zeros(3, np.float32))
    for _ in range(1000):
        changes = rng.normal(size=(512, 1))
        exploration.adapt(changes, changes[:, 0] - curvature * changes[:, 0] ** 2)
        exploration.move_on(512, 1, rng)
    assert exploration.sigma(progress=0) == pytest.approx(factor, rel=0.02)


def test_the_blind_search_ends_at_the_first_positive_reward():
    exploration = Exploration(GresPlusSettings(), 0, np.zeros(3, np.float32))
    sigmas = []
    for rewards in ([-1.0, 0.0], [-1.0, 0.1], [-1.0, -1.0]):
        exploration.note_rewards(np.array(rewards))
        sigmas.append((exploration.sigma(progress=0), exploration.searching))
    assert sigmas == [(2, 1), (1, 0), (1, 0)]


def test_noise_that_the_clip_swallows_counts_for_nothing():
    space = gym.spaces.Tuple([gym.spaces.Box(0, 500, (2,)), gym.spaces.Discrete(2)])
    parent = np.array([[3.0, 0.75, 3, 0]])
    assert clipped_change(parent, parent + 0.5, ActionCodec(space).output_limits()).tolist() == [[0, 0.75, 1, 1]]


@pytest.mark.parametrize("fan_in", [4, MOST_WHITENED + 1])
def test_a_whitened_step_moves_the_outputs_by_one(rng, fan_in):
    inputs, gradient = rng.normal(size=(50, fan_in)) * np.arange(1, fan_in + 1), rng.normal(size=(fan_in, 3))
    step = Whitener(fan_in, 1e-9, CPU).step(gradient, inputs)
    assert np.mean((inputs @ step / fan_in**0.5) ** 2) == pytest.approx(1)
    ratios = (inputs.T @ inputs @ step if fan_in <= MOST_WHITENED else step) / gradient
    np.testing.assert_allclose(ratios, abs(ratios[0, 0]), rtol=1e-4)


def mean_return(folder, env, steps, preset=False, wrappers=(), **settings):
    settings |= {"eval_episodes": 10, "validation_episodes": 2, "replay_ratio": 0}
    return train(
        "gres-plus", env, steps=steps, seed=1000, preset=preset, settings=settings, wrappers=wrappers, workers=1,
        out=folder,
    ).mean_return  # fmt: skip


@pytest.mark.parametrize(
    ("env", "least"), [("CartPole-v1", 475), ("Pendulum-v1", -300), ("MountainCarContinuous-v0", 90)]
)
def test_presets_learn(tmp_path, env, least):
    assert mean_return(tmp_path, env, None, preset=True) > least


@pytest.mark.parametrize(
    "settings",
    [
        {"projection": False, "hidden": ()},
        {"whitening": False},
        {"hidden": ()},
        {"policy": "recurrent", "hidden": 16},
        {"population": 32, "group_size": 32},
        {"bank": "torch", "hidden": 16},
    ],
    ids=str,
)
def test_variants_learn(tmp_path, settings):
    assert mean_return(tmp_path, "CartPole-v1", 20_000, **settings) > 100


def generation_lengths(train, **options):
    seen = [0]
    options |= {"replay_ratio": 0}
    run = train("gres-plus", "CartPole-v1", steps=200_000, callbacks=[lambda now: seen.append(now.steps)], **options)
    return run, np.diff(seen)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"projection": False, "hidden": ()},
    ],
    ids=str,
)
def test_generations_grow_as_the_rate_falls_and_the_policy_stays_good(train, settings):
    run, lengths = generation_lengths(train, **settings)
    assert (lengths[0], lengths[-1]) == (512, 2560)
    assert (np.diff(lengths) >= 0).all()
    assert 0.975 * 200_000 < run.steps <= 200_000
    assert run.mean_return > 475


def test_generations_grow_on_tensors_too(train):
    seen, options = [0], {"bank": "torch", "population": 32, "turn_length": 1, "replay_ratio": 0}
    train("gres-plus", "CartPole-v1", steps=4000, callbacks=[lambda now: seen.append(now.steps)], **options)
    lengths = np.diff(seen)
    assert (lengths[0], lengths[-1]) == (32, 96)


def test_generations_keep_to_one_round_at_a_steady_rate(train):
    assert set(generation_lengths(train, decay=0)[1]) == {512}


class RewardAtEnd(gym.Wrapper):
    def reset(self, **options):
        self.owed = 0.0
        return self.env.reset(**options)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.owed += reward
        return observation, self.owed * (terminated or truncated), terminated, truncated, info


def test_learns_from_reward_at_the_end(tmp_path):
    assert mean_return(tmp_path, "CartPole-v1", 40_000, wrappers=[RewardAtEnd]) > 200


@pytest.mark.slow
def test_learns_a_task_that_the_first_noise_is_too_large_for(tmp_path):
    assert mean_return(tmp_path, "InvertedDoublePendulum-v5", 80_000) > 5000


class Bandit(gym.Env):
    observation_space, action_space = gym.spaces.Discrete(1), gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, -abs(float(action[0]) - 0.5), True, False, {}


@pytest.mark.parametrize("credit", ["advantage", "own", "paper"])
def test_learns_one_step_episodes(tmp_path, credit):
    assert mean_return(tmp_path, Bandit, 15_000, credit=credit, sigma=0.3) > -0.1


@pytest.mark.parametrize(
    ("features", "actions", "defaults"),
    [
        (3, gym.spaces.Box(-1, 1, (1,)), {"learning_rate": 0.2}),
        (8, gym.spaces.Box(-1, 1, (2,)), {"learning_rate": 0.16}),
        (8, gym.spaces.Discrete(2), {}),
        (17, gym.spaces.Box(-1, 1, (6,)), {"hidden": (128,)}),
        (105, gym.spaces.Box(-1, 1, (8,)), {"hidden": (128, 128), "activation": "relu"}),
        (105, gym.spaces.Discrete(8), {"hidden": (128,)}),
        (2000, gym.spaces.Box(-1, 1, (8,)), {"hidden": (128,)}),
    ],
)
def test_defaults_follow_the_size_of_the_task(features, actions, defaults):
    assert GresPlus.defaults_for(gym.spaces.Box(-1, 1, (features,)), actions, {}, None) == defaults


@pytest.mark.parametrize(
    ("given", "lanes", "is_deep"),
    [
        ({"replay_ratio": 60}, 64, True),
        ({}, 65, False),
        ({"replay_ratio": 0}, None, False),
        ({"policy": "recurrent"}, None, False),
        ({"hidden": (32,)}, None, False),
    ],
)
def test_a_robot_gets_the_deep_policy_only_for_replay_and_if_none_is_asked_for(given, lanes, is_deep):
    defaults = GresPlus.defaults_for(gym.spaces.Box(-1, 1, (105,)), gym.spaces.Box(-1, 1, (8,)), given, lanes)
    assert ("activation" in defaults) == is_deep


class Hoard(gym.Env):
    """Stock piles up and costs rent, and a short episode is cut off before the policy pays for that."""

    observation_space, action_space = gym.spaces.Box(0, 300, (1,)), gym.spaces.Discrete(11)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stock = self.day = 0
        return np.zeros(1, np.float32), {}

    def step(self, order):
        sold = min(self.stock + order, self.np_random.poisson(3))
        self.stock, self.day = self.stock + order - sold, self.day + 1
        return np.float32([self.stock]), 3.0 * sold - order - 0.3 * self.stock, False, self.day == 30, {}


@pytest.mark.parametrize("seed", range(3))
def test_short_truncated_episodes_do_not_mislead_the_critic(train, seed):
    # Selling all demand with no stock left over would earn 180; ordering nothing earns 0.
    assert train("gres-plus", Hoard, steps=30_000, seed=seed, eval_episodes=20, replay_ratio=0).mean_return > 110


class Buried(gym.Env):
    """Pays a sum that its first feature foretells. The second is noise, in far larger units."""

    observation_space, action_space = gym.spaces.Box(-np.inf, np.inf, (130,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = self.np_random.normal(size=130).astype(np.float32)
        self.seen[1] *= 1e6
        self.seen[2:] = 0
        return self.seen, {}

    def step(self, action):
        return self.seen, float(self.seen[0]), True, False, {}


def test_the_critic_sees_wide_observations_in_mixed_units(train):
    errors = []
    options = {"callbacks": [lambda now: errors.append(now.metrics["td_error"])], "replay_ratio": 0, "workers": 1}
    train("gres-plus", Buried, steps=8000, **options)
    assert errors[-1] < 0.4
