"""Replayed turns: the parts against plain calculations, and the whole on tasks that real turns alone do not learn."""

import threading
from concurrent.futures import Executor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium import spaces
from toys import AnySpaces, Masked

from gres_gym import resume
from gres_gym.algorithms.arithmetic import Adam
from gres_gym.algorithms.base import Problem
from gres_gym.algorithms.gres_plus.action_critic import ActionCritic, Sizes, value_slopes
from gres_gym.algorithms.gres_plus.action_layout import ActionLayout
from gres_gym.algorithms.gres_plus.batch import Batches
from gres_gym.algorithms.gres_plus.experience import MOST_BYTES, Experience, Rows, fitting_gamma, fitting_span, rows_of
from gres_gym.algorithms.gres_plus.forecast import Changes
from gres_gym.algorithms.gres_plus.handover import DROPPED, KEPT, ON_TRIAL, WARMING, Handover
from gres_gym.algorithms.gres_plus.method import GresPlus, GresPlusSettings
from gres_gym.algorithms.gres_plus.preconditioner import Preconditioner
from gres_gym.algorithms.gres_plus.projection import Whitener, with_ones
from gres_gym.algorithms.gres_plus.replayed_members import forward, member_slopes, outputs
from gres_gym.algorithms.gres_plus.replayed_turns import ReplayedTurns
from gres_gym.algorithms.gres_plus.scarcity import Scarcity
from gres_gym.algorithms.side_work import Assistant
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.normaliser import Scaling
from gres_gym.rollout.episodes import EpisodeTracker
from gres_gym.rollout.trajectory import Transitions
from gres_gym.rollout.workers import Processes
from gres_gym.spaces.actions import ActionCodec

CPU = np.zeros(1, np.float32)
MIXED = spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(0, 10, (1,)), spaces.Discrete(2)])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_actions_are_split_into_numbers_and_options():
    layout = ActionLayout(ActionCodec(MIXED))
    numbers, taken = layout.encode(np.array([[1, 7.5, 0]]))
    assert layout.joined(numbers, taken).tolist() == [[0, 0, 1, 0.5, 1, 0]]


def test_the_best_value_is_that_of_the_best_allowed_action(rng):
    layout, outputs = ActionLayout(ActionCodec(MIXED)), rng.standard_normal((20, 6), np.float32)
    forbidden = np.tile([False, True, False, False, False], (20, 1))
    allowed = np.array([[first, 0, last] for first in (-1, 1) for last in (0, 1)])
    values = outputs @ layout.readout(layout.encode(allowed)[1]).T
    np.testing.assert_allclose(layout.best_values(outputs, forbidden), values.max(axis=1), atol=1e-6)


def segment(is_masked):
    """Nine steps that each pay 1. Step 1 terminates, step 3 is truncated and step 4 is not valid."""
    architecture, index = Architecture(spaces.Box(0, 200, (1,)), spaces.Discrete(2)), np.arange(9)
    record = Transitions.blank(architecture, 1, 9)
    record.observations[0, :, 0], record.next_observations[0, :, 0], record.rewards[0] = index, index + 100, 1
    record.terminated[0, [1, 4]], record.truncated[0, 3], record.valid[0, 4] = True, True, False
    record.forbidden[0, 8, 1] = is_masked
    return rows_of(record, ActionLayout(architecture.actions), 3, 0.5)


def test_rows_bootstrap_a_truncation_but_not_a_termination():
    rows, lengths = segment(is_masked=False), np.array([2, 1, 2, 1, 3, 3, 2, 1])
    assert rows.starts[:, 0].tolist() == [0, 1, 2, 3, 5, 6, 7, 8]
    assert rows.ends[:, 0].tolist() == [101, 101, 103, 103, 107, 108, 108, 108]
    assert rows.returns.tolist() == (2 - 2 * 0.5**lengths).tolist()
    assert rows.discounts.tolist() == [0, 0, *0.5 ** lengths[2:]]


def test_rows_are_left_out_where_the_next_mask_is_unknown():
    rows = segment(is_masked=True)
    assert rows.starts[:, 0].tolist() == [0, 1, 5]
    assert rows.forbidden_at_end[-1].tolist() == [False, True]


@pytest.mark.parametrize(("period", "span", "gamma"), [(8, 3, 0.99), (35, 5, 0.99535), (350, 8, 0.997)])
def test_a_slower_env_gets_longer_rows_and_looks_further_ahead(period, span, gamma):
    """A sine moves by its own deviation in period/2π steps. Features that stand still, and units, play no part."""
    record = Transitions.blank(Architecture(spaces.Box(-1, 1, (7,)), MIXED), 2, 700)
    wave = np.sin(2 * np.pi / period * np.arange(701))[:, None] * [1e-25, 1, 1e25]
    record.observations[1, :, 3:] = record.next_observations[1, :, 3:] = 9
    record.observations[..., :3], record.next_observations[..., :3] = wave[:-1], wave[1:]
    assert (fitting_span(record, 1000), fitting_gamma(span, True)) == (span, pytest.approx(gamma, abs=1e-5))
    assert fitting_gamma(span, False) == 0.99
    assert [fitting_span(record, horizon) for horizon in (50, 400)] == [3, min(span, 4)]


def test_experience_keeps_the_latest_rows(rng):
    layout = ActionLayout(ActionCodec(spaces.Discrete(2)))
    experience, rows = Experience(5, 1, layout), segment(is_masked=False)
    for first in (0, 4):
        experience.add(Rows._make(column[first : first + 4] for column in rows))
    assert set(experience.columns.starts[experience.draw((200,), 99, rng), 0]) == {3, 5, 6, 7, 8}
    assert set(experience.columns.starts[experience.draw((200,), 2, rng), 0]) == {7, 8}


def test_experience_stays_within_its_cap():
    architecture = Architecture(spaces.Box(0, 1, (500,)), MIXED, hidden=(8,))
    parent, settings = np.zeros(architecture.size, np.float32), GresPlusSettings(decay_steps=10**9)
    experience = GresPlus(parent, settings, 0, Problem(architecture, 100)).replay.experience
    experience.count = 10**9
    assert 0.99 * MOST_BYTES < sum(array.nbytes for array in experience.state().values() if array.ndim) <= MOST_BYTES


def test_a_preconditioned_step_points_at_the_least_squares_fit(rng):
    inputs, slopes = np.float32(rng.normal(size=(50, 4)) * [1, 2, 3, 4]), rng.standard_normal((50, 3), np.float32)
    preconditioner = Preconditioner(weights := np.zeros((4, 3), np.float32), damping=0)
    preconditioner.observe(inputs, is_first=True)
    preconditioner.move(weights, inputs, slopes, 0.1)
    fit = np.linalg.lstsq(inputs, slopes)[0]
    np.testing.assert_allclose(weights, 0.1 * fit / np.sqrt(np.mean((inputs @ fit) ** 2)), atol=1e-6)


def plain_values(weights, inputs, readout):
    """The critic's values in torch, which can differentiate them."""
    upper = (torch.relu(inputs @ weights[0]) @ weights[1]).relu()
    return (torch.nn.functional.normalize(upper, dim=-1) @ weights[2] * readout).sum(-1)


@pytest.mark.parametrize(("width", "outputs"), [(16, 1), (37, 3)])
def test_the_critics_values_and_gradients_match_autograd(rng, width, outputs):
    critic = ActionCritic(Sizes(4, width, outputs, 2), rng)
    inputs, readout, targets = (rng.standard_normal(shape, np.float32) for shape in ((18, 4), (18, outputs), 18))
    critic.target[2][:] = critic.weights[2][:] = rng.normal(size=(2, width, outputs))
    *weights, given = (torch.tensor(x, requires_grad=True) for x in (*critic.weights[:3], inputs))
    values = plain_values(weights, given, torch.tensor(readout))
    np.testing.assert_allclose(np.vecdot(critic.outputs(inputs), readout), values.detach(), atol=1e-4)
    (expected,) = torch.autograd.grad(values[1].sum(), given, retain_graph=True)
    np.testing.assert_allclose(
        value_slopes(critic.snapshot(1), inputs, readout, slice(1, 3)), expected[:, 1:3], 0, 1e-3
    )

    errors = torch.tensor(targets).reshape(2, 9) - torch.stack([values[0, :9], values[1, 9:]])
    descents = torch.autograd.grad(-9 / 2 * errors.var(1, correction=0).sum(), weights[:2])
    critic.observe(inputs, is_first=True)
    critic.fit(inputs, readout, targets, pace=0)
    for preconditioner, expected in zip(critic.preconditioners, descents, strict=False):
        np.testing.assert_allclose(preconditioner.momentum * critic.unit**2, expected, atol=2e-3)


@pytest.mark.parametrize("features", [2, 129])
def test_a_batch_holds_the_critics_inputs_for_the_rows_asked_for(rng, features):
    replay, _ = remembering(rng, features=features)
    places, scaling = np.array([[5, 3, 5], [0, 9, 1]]), Scaling(np.full(features, 0.1), np.full(features, 3.0), 2.0)
    batch = Batches(replay.experience, replay._layout, scaling, lambda seen: seen[..., :1] / 2).at(places, 0.25)[1]
    rows, ones = Rows._make(column[places[1]] for column in replay.experience.columns), np.ones((3, 1))
    starts, ends = (np.clip(3 * (side - 0.1), -2, 2) for side in rows[:2])
    usual, at_end = starts[:, :1] / 2, np.minimum(ends[:, :1] / 2 + 0.25, 1)

    def inputs(seen, usual, numbers):
        return np.hstack([seen, *([2 * numbers] if features > 128 else [2 * usual, 5 * (numbers - usual)]), ones])

    np.testing.assert_allclose(batch.inputs, inputs(starts, usual, rows.numbers), atol=1e-5)
    np.testing.assert_allclose(batch.inputs_with(0.3 * ones), inputs(starts, usual, 0.3 * ones), atol=1e-5)
    np.testing.assert_allclose(batch.inputs_at_end, inputs(ends, at_end, at_end), atol=1e-5)
    np.testing.assert_equal((batch.returns, batch.discounts), (rows.returns, rows.discounts))


def test_a_mask_that_allows_nothing_gives_a_finite_value():
    layout, outputs = ActionLayout(ActionCodec(spaces.Discrete(2))), np.float32([[7, 1, -1]])
    assert layout.best_values(outputs, np.ones((1, 2), bool)).tolist() == [7]


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-12, 0), (1e20, 0), (1, 1000)])
def test_the_critic_fits_a_curve_in_any_units(rng, scale, offset):
    critic, readout = ActionCritic(Sizes(3, 32, 1, 2), rng), np.ones((256, 1), np.float32)
    for update in range(200):
        inputs = with_ones(rng.normal(size=(256, 2)).astype(np.float32))
        curve = np.sin(2 * inputs[:, 0]) * inputs[:, 1]
        if update % 16 == 0:
            critic.observe(inputs, is_first=not update)
        critic.fit(inputs, readout, scale * curve + offset, pace=1)
    assert np.mean(((critic.outputs(inputs)[..., 0] - offset) / scale - curve) ** 2) < 0.1 * curve.var()


def test_a_forecast_teaches_the_hidden_layers_what_the_values_do_not(rng):
    critic, readout = ActionCritic(Sizes(21, 16, 1, 1, forecasts=1), rng), np.ones((256, 1), np.float32)
    for update in range(300):
        inputs = with_ones(rng.normal(size=(256, 20)).astype(np.float32))
        outcomes = inputs[:, 1:2] * inputs[:, 2:3]
        if update % 16 == 0:
            critic.observe(inputs, is_first=not update)
        critic.fit(inputs, readout, inputs[:, 0], 1, outcomes)
    critic.target[2] = critic.forecast
    assert np.corrcoef(critic.outputs(inputs).ravel(), outcomes.ravel())[0, 1] > 0.8


def test_changes_count_alike_in_any_size_unless_they_come_in_spikes(rng):
    starts, moves = rng.normal(size=(2, 2000, 3)).astype(np.float32)
    starts[:, 2] *= 10 * (rng.random(2000) < 0.01)
    moves *= np.float32([3, 0.5, 1])
    changes = Changes(3, rng)
    changes.observe(starts, starts + moves, is_first=True)
    forces = [changes.between(starts, starts + moves * only).std() for only in np.eye(3, dtype=np.float32)]
    assert forces == pytest.approx([0.5**0.5, 0.5**0.5, 0], abs=0.15)


def test_members_find_the_gradient_without_a_backward_pass(rng):
    *layers, slopes, inputs = (
        rng.standard_normal(shape, np.float32) / 2 for shape in ((4, 5), (6, 2), (16, 2), (16, 3))
    )
    hidden = np.tanh(with_ones(inputs) @ layers[0])
    noise = 0.01 * rng.standard_normal((20_000, 16, 5), np.float32)
    (estimate,) = member_slopes(layers, forward(layers, inputs, False), slopes, [noise], False)
    # A unit's own change stands for its noise, which brings in the activation's slope a second time.
    expected = slopes @ layers[1][:-1].T * (1 - hidden**2) ** 2
    np.testing.assert_allclose(estimate / (20_000 * 0.01**2), expected, atol=0.05)


@pytest.mark.parametrize("relu", [False, True])
def test_the_policy_on_remembered_states_matches_a_plain_forward_pass(rng, relu):
    layers = [rng.standard_normal(shape, np.float32) for shape in ((4, 5), (6, 3), (4, 2))]
    values = [rng.standard_normal((32, 3), np.float32)]
    for layer in layers:
        sums = with_ones(values[-1]).astype(float) @ layer
        values.append(np.maximum(sums, 0) if relu else np.tanh(sums))
    seen = forward(layers, values[0], relu)
    for ours, expected in zip(
        [*seen.values, outputs(layers, values[0], relu)], [*values[:-1], sums, sums], strict=True
    ):
        np.testing.assert_allclose(ours, expected, atol=1e-5)
    np.testing.assert_allclose(seen.sums[0], values[0] @ layers[0][:-1], atol=1e-5)


def remembering(rng, terminates=False, features=8):
    """Replay with 4,096 steps of a task whose reward is the number played, and a parent for it."""
    architecture = Architecture(spaces.Box(-1, 1, (features,)), spaces.Box(-1, 1, (1,)), hidden=(8,))
    record, parent = Transitions.blank(architecture, 8, 512), architecture.network.initial(rng)
    for values in (record.observations, record.next_observations, record.actions):
        values[:] = rng.uniform(-1, 1, values.shape)
    record.rewards[:], record.terminated[0, 0] = record.actions[..., 0], terminates
    settings = GresPlusSettings(decay_steps=10**6, replay_start=1, replay_ratio=8, critic_width=16)
    replay = ReplayedTurns(settings, Problem(architecture, 100), 0, parent)
    replay.handover.stage = KEPT
    replay.remember(record, 4096)
    return replay, parent


@pytest.mark.parametrize(("steps", "share"), [(1000, 0.3), (400_000, 500 / 6000)])
def test_the_mean_policy_looks_further_back_as_replay_goes_on(rng, steps, share):
    replay, first = remembering(rng)
    replay.paid_steps = steps - 500
    parent, mean = replay.improve(first, first, Scaling.identity(8), steps, rng, Assistant())
    assert abs(parent - first).max() > 0.05
    np.testing.assert_allclose(mean - first, share * (parent - first), atol=1e-4)


@pytest.mark.parametrize("features", [8, 129])
def test_the_parent_climbs_while_the_mean_policy_stays_behind(rng, features):
    """The mean does not move within a call, so its numbers cannot show the way."""
    replay, first = remembering(rng, features=features)
    parent, _ = replay.improve(first, first, Scaling.identity(features), 6000, rng, Assistant())
    states = rng.uniform(-1, 1, (100, features)).astype(np.float32)
    assert replay._network.activations(parent, states, states[:, :0])[-1].mean() > 0.5


class Reluctant(Executor):
    """A thread that does a job only once its result, or a later job's, is asked for."""

    def __init__(self):
        self.jobs, self.results = [], []

    def submit(self, job, *arguments):
        self.jobs.append(partial(job, *arguments))
        return SimpleNamespace(result=partial(self.finish, len(self.jobs)))

    def finish(self, count):
        self.results += [job() for job in self.jobs[len(self.results) : count]]
        return self.results[count - 1]


@pytest.mark.parametrize("terminates", [False, True])
def test_an_assistant_that_lags_behind_the_critic_changes_nothing(terminates):
    results = []
    for thread in (None, Reluctant()):
        replay, first = remembering(rng := np.random.default_rng(0), terminates, features=40)
        parent, _ = replay.improve(first, first, Scaling.identity(40), 1500, rng, Assistant(thread))
        results.append(replay.state() | {"parent": parent})
    assert len(thread.results) == len(thread.jobs) > 20
    np.testing.assert_equal(*results)


def test_a_second_opinion_is_of_the_same_row(rng):
    critic, inputs = ActionCritic(Sizes(4, 16, 3, 2), rng), rng.standard_normal((6, 4), np.float32)
    critic.target[2][:] = rng.normal(size=(2, 16, 3))
    expected = critic.outputs(inputs)[[1, 1, 1, 0, 0, 0], range(6)]
    np.testing.assert_allclose(critic.second_opinions(inputs), expected, atol=1e-5)


@pytest.mark.parametrize("backend", ["compiled", "gymnasium"])
@pytest.mark.parametrize(("ratio", "at_once"), [(0, 8), (0.1, 1)])
def test_replay_spreads_the_starts_of_episodes_that_are_all_one_length(train, monkeypatch, backend, ratio, at_once):
    add, ended = EpisodeTracker.add, []

    def noted(tracker, trajectory):
        ended.append((result := add(tracker, trajectory))[1].lengths)
        return result

    monkeypatch.setattr(EpisodeTracker, "add", noted)
    options = {"steps": 6400, "decay_steps": 3200, "replay_start": 1, "turn_length": 1, "workers": 1}
    monkeypatch.setattr(Handover, "_has_failed", lambda handover: False)
    train("gres-plus", "Pendulum-v1", backend=backend, replay_ratio=ratio, critic_width=8, **options)
    assert {len(lengths) for lengths in ended[-25:]} == {0, at_once}
    assert set(np.concatenate(ended)) == {200}  # An episode that was given up is not counted.


@pytest.mark.parametrize(
    ("span", "terminates", "first"), [(3, False, 0.2), (5, False, 0.4303), (8, False, 0.6), (8, True, 0.2)]
)
def test_a_slow_body_that_cannot_fall_starts_with_more_noise_in_its_numbers(span, terminates, first):
    actions = spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.Discrete(2)])
    architecture, settings = (
        Architecture(spaces.Box(-1, 1, (3,)), actions, hidden=(8,)),
        GresPlusSettings(decay_steps=1000),
    )
    replay = ReplayedTurns(settings, Problem(architecture, 1000), 0, np.zeros(architecture.size, np.float32))
    record, replay.span = Transitions.blank(architecture, 1, 4), span
    record.rewards[:], record.terminated[:] = 1, terminates
    replay.remember(record, 4)
    for steps, expected in ((0, [first, first, 0.25, 0.25]), (1000, [0.06, 0.06, 0.075, 0.075])):
        hidden, last = architecture.network.matrices(replay.sigma(steps))
        assert not hidden.any()
        np.testing.assert_allclose(last, [expected] * len(last), rtol=1e-3)


def test_members_in_the_env_surround_the_mean_policy():
    architecture = Architecture(spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (1,)), hidden=(8,))
    settings = GresPlusSettings(decay_steps=1000)
    method = GresPlus(np.zeros(architecture.size, np.float32), settings, 0, Problem(architecture, 100))
    method.replay.handover.stage, method.average = KEPT, method.parent + 5
    np.testing.assert_allclose(np.asarray(method.ask()).mean(axis=0), 5, atol=0.5)  # 4 standard errors of the noise.


@pytest.mark.parametrize(("terminates", "values"), [(False, [0, 200]), (True, [65, 65])])
def test_each_critic_learns_from_the_other_or_where_episodes_terminate_leans_to_the_lower(
    rng, monkeypatch, terminates, values
):
    (replay, parent), fitted = remembering(rng, terminates), []
    replay.critic.target[3][0] = 200
    monkeypatch.setattr(replay.critic, "fit", lambda inputs, readout, targets, *_: fitted.append(targets))
    replay.improve(parent, parent, Scaling.identity(8), 64, rng, Assistant())
    of_each_critic = np.median(np.reshape(fitted, (len(fitted), 2, -1)), axis=(0, 2))
    np.testing.assert_allclose(of_each_critic, 0.99**3 * np.array(values), atol=0.5)


@pytest.mark.parametrize(("terminates", "noise"), [(False, 0), (True, 0.1)])
def test_targets_are_smoothed_only_where_episodes_terminate(rng, monkeypatch, terminates, noise):
    (replay, parent), valued = remembering(rng, terminates), []
    monkeypatch.setattr(replay, "_fit_critic", lambda batch, pace: valued.append(batch.inputs_at_end[:, 8] / 2))
    replay.improve(parent, parent, Scaling.identity(8), 64, rng, Assistant())  # The first policy's outputs are all 0.
    assert np.std(valued) == pytest.approx(noise, abs=0.01)


@pytest.mark.parametrize(
    ("first", "real", "replayed", "verdict"),
    [(0, 10, 11, KEPT), (0, 10, 9.9, DROPPED), (10, 10, 9.9, KEPT), (10, 10, 5, DROPPED), (0, 10, None, KEPT)],
)
def test_replay_stays_only_if_it_passes_its_trial(first, real, replayed, verdict):
    handover = Handover(None, 1000, 4)
    for steps in range(10, 600, 10):
        level = first if steps <= 300 else real if steps <= 350 else replayed
        handover.note(steps, [] if level is None else [level - 1, level + 1])
    assert handover.stage == verdict


@pytest.mark.parametrize(
    ("budget", "size", "start"),
    [
        (10_000, 4, 3000),
        (10_000, 320, 3000),
        (50_000, 4, 5000),
        (250_000, 4, 37_500),
        (250_000, 64, 18_750),
        (500_000, 4, 150_000),
        (10**7, 4, 150_000),
        (10**7, 320, 15_000),
        (10**7, 10**5, 5000),
    ],
)
def test_replay_starts_sooner_on_a_small_budget_or_a_large_task(budget, size, start):
    assert Handover(None, budget, size).start == start
    assert Handover(77, budget, size).start == 77


@pytest.mark.parametrize(
    ("usual", "at_the_end", "given", "start"),
    [
        (-0.1, -100, None, 300_000),
        (-0.1, -100, 20_000, 20_000),
        (1.0, -100, None, 15_000),
        (-1.0, -1, None, 15_000),
        (-1.0, 20, None, 15_000),
        (0.0, -1, None, 15_000),
    ],
)
def test_replay_waits_its_full_share_where_the_policy_only_dodges_a_penalty(usual, at_the_end, given, start):
    architecture = Architecture(spaces.Box(-1, 1, (40,)), spaces.Box(-1, 1, (8,)))
    settings, parent = GresPlusSettings(decay_steps=10**6, replay_start=given), np.ones(architecture.size, np.float32)
    replay = ReplayedTurns(settings, Problem(architecture, 1000), 0, parent)
    record = Transitions.blank(architecture, 1, 5000)
    record.terminated[0, 7] = True
    record.rewards[:] = np.where(record.terminated, at_the_end, usual)
    for steps in range(5000, start + 1, 5000):
        assert not replay.handover.is_replaying
        if steps <= 20_000:
            replay.remember(record, steps)
        replay.handover.note(steps, [])
    assert replay.handover.is_replaying


@pytest.mark.parametrize("size", [4, 960])
def test_an_earlier_start_makes_a_longer_trial(size):
    handover = Handover(None, 10**6, size)
    for steps in range(1000, 266_000, 1000):
        handover.note(steps, [])
    assert handover.stage == ON_TRIAL
    handover.note(266_000, [])
    assert handover.stage == KEPT


def test_members_that_cannot_tell_states_apart_still_vary_their_choices(train):
    """Otherwise a group would repeat its members' favourites in one cycle, and miss a reward that chance finds."""
    seen, env = [], AnySpaces(spaces.Discrete(1), spaces.Discrete(7))
    options = {"steps": 1100, "decay_steps": 10**5, "replay_start": 1, "brief_replay": True, "workers": 1}
    train("gres-plus", env, callbacks=[lambda now: seen.append(now.policy.__self__.method.replay)], **options)
    choices = seen[-1].experience.state()["taken"][-512:].argmax(axis=1).reshape(8, 8, 8)
    assert np.mean(choices[:, 1:] != choices[:, :-1]) > 0.3


@pytest.mark.parametrize(("first", "stage"), [(20, DROPPED), (500, WARMING)])
def test_replay_gets_no_trial_where_real_turns_have_reached_a_ceiling(first, stage):
    handover = Handover(300, 1000, 4)
    handover.note(300, [first] * 16)
    handover.note(310, [500] * 7)
    assert handover.stage == WARMING
    handover.note(320, [500])
    assert handover.stage == stage


def test_a_solved_task_spends_few_steps_on_replay(train):
    replaying = []
    run = train("gres-plus", "CartPole-v1", callbacks=[lambda now: replaying.append(now.metrics["replaying"])])
    assert run.mean_return == 500
    assert 0 < 512 * sum(replaying) < 0.04 * run.steps


def test_replay_learns_while_workers_play(train, monkeypatch):
    """The members' first call can return only once the learning has begun."""
    improve, run, has_begun, waits = ReplayedTurns.improve, Processes.run, threading.Event(), []

    def noted(*arguments):
        has_begun.set()
        return improve(*arguments)

    def waiting(pool, calls, catch_up):
        if len(generations) == 2 and not waits and calls[0].role == "training":
            waits.append(has_begun.wait(30))
        return run(pool, calls, catch_up)

    monkeypatch.setattr(ReplayedTurns, "improve", noted)
    monkeypatch.setattr(Processes, "run", waiting)
    generations, options = [], {"steps": 2000, "replay_start": 1000, "backend": "gymnasium", "workers": 2}
    train("gres-plus", "Pendulum-v1", brief_replay=True, callbacks=[generations.append], **options)
    assert waits == [True]


def test_real_turns_go_on_from_their_own_policy_after_a_failed_trial(train):
    # So little replay cannot keep up what real turns have learnt.
    seen = []

    def note(now):
        seen.append((now.metrics["replaying"], now.policy().parameters))

    run = train("gres-plus", "CartPole-v1", steps=60_000, replay_start=18_000, replay_ratio=2, callbacks=[note])
    began, ended = np.flatnonzero(np.diff([replaying for replaying, _ in seen])) + 1
    assert not np.allclose(seen[ended - 1][1], seen[began][1], atol=0.1)
    np.testing.assert_array_equal(seen[ended][1], seen[began][1])
    assert run.mean_return > 475


def test_learns_pendulum_in_a_few_thousand_steps(train):
    assert train("gres-plus", "Pendulum-v1", steps=6000, seed=1000, eval_episodes=20).mean_return > -300


def test_learns_to_walk_round_a_cliff(train):
    options = {"replay_ratio": 32, "critic_width": 64, "episode_cap": 200, "workers": 1}
    assert train("gres-plus", "CliffWalking-v1", steps=30_000, seed=1000, **options).mean_return >= -17


def test_learns_under_masks(train):
    # The best allowed action earns 1.5 a step. A policy that always prefers the middle ones earns about 0.
    assert train("gres-plus", Masked, steps=3000, replay_start=1, eval_episodes=50, workers=1).mean_return > 10.5


@pytest.mark.parametrize("settings", [{}, {"hidden": ()}, {"hidden": (8, 8), "activation": "relu"}], ids=str)
def test_learns_numbers_and_choices_together(train, settings):
    env = AnySpaces(spaces.Discrete(2), spaces.Tuple([spaces.Box(-1, 1, (2,)), spaces.MultiBinary(2)]))
    run = train("gres-plus", env, steps=6000, replay_start=1, replay_ratio=32, critic_width=32, **settings)
    assert run.mean_return > 0.95 * 12 * np.tanh(1)


def test_a_run_that_replays_repeats_after_a_resume_and_on_two_workers(train):
    options, seen = {"steps": 4000, "replay_ratio": 16, "backend": "gymnasium"}, []

    def note(now):
        seen.append(now.policy().parameters)

    train("gres-plus", "Pendulum-v1", workers=2, callbacks=[note], **options)
    whole = seen.pop()
    part = train("gres-plus", "Pendulum-v1", workers=1, callbacks=[lambda now: now.steps < 1800], **options)
    resume(part.dir, callbacks=[note])
    np.testing.assert_array_equal(seen[-1], whole)


def _subnormal_keys(state):
    floats = {key: value for key, value in state.items() if value.dtype.kind == "f"}
    return [key for key, value in floats.items() if (abs(value[value != 0]) < np.finfo(value.dtype).tiny).any()]


@pytest.mark.parametrize("kind", ["preconditioner", "whitener", "changes", "adam"])
def test_a_unit_that_dies_leaves_no_subnormal_numbers_in_a_running_mean(rng, kind):
    rows, weights = rng.standard_normal((8, 3), np.float32), np.zeros((3, 3), np.float32)
    part, feed = {
        "preconditioner": (Preconditioner(weights), lambda x: (part.observe(x, False), part.move(weights, x, x, 1.0))),
        "whitener": (Whitener(3, 0.2, CPU), lambda x: part.step(x.T @ x, x)),
        "changes": (Changes(3, rng), lambda x: part.observe(x, 2 * x, False)),
        "adam": (Adam(rows, 0.8, square_decay=0.9), lambda x: part.direction(x, 1.0)),
    }[kind]
    feed(rows)
    rows[:, 0] = 0
    for _ in range(1000):
        feed(rows)
        assert not _subnormal_keys(part.state())


def test_a_batch_with_a_rare_reward_outweighs_one_without(rng):
    critic, readout = ActionCritic(Sizes(3, 16, 1, 1), rng), np.ones((256, 1), np.float32)
    inputs = with_ones(rng.normal(size=(256, 2)).astype(np.float32))
    critic.weights[2][:] = 0.01 * rng.normal(size=(16, 1))
    critic.observe(inputs, is_first=True)
    pulls = []
    for targets in (np.float32(inputs[:, 0] > 2), np.zeros(256, np.float32)):
        critic.preconditioners[0].momentum[:] = 0
        critic.fit(inputs, readout, targets, pace=0)
        pulls.append(np.linalg.norm(critic.preconditioners[0].momentum))
    assert pulls[0] > 3 * pulls[1]


@pytest.mark.parametrize(
    ("usual", "rare", "places", "noise"),
    [
        (0, 0, [], 1.0),
        (0, 1, [3, 9], 0.5),
        (-1, 0, [3, 9], 0.5),
        (0, 1, [1, 2, 3, 4], 0.2),
        (0, -10, [3], 0.2),  # A rare penalty.
        (1, 1, [], 0.2),  # A bonus for every step.
        (0, 7, [19], 0.2),  # The whole return at the time limit.
    ],
)
def test_numbers_get_more_noise_the_fewer_steps_pay(usual, rare, places, noise):
    architecture = Architecture(spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,)), hidden=(8,))
    parent, record = np.zeros(architecture.size, np.float32), Transitions.blank(architecture, 1, 20)
    replay = ReplayedTurns(GresPlusSettings(decay_steps=1000), Problem(architecture, 20), 0, parent)
    record.truncated[:, -1], record.rewards[:] = True, usual
    record.rewards[:, places] = rare
    replay.remember(record, 20)
    assert [replay.sigma(steps).max() for steps in (0, 1000)] == pytest.approx([noise, 0.06], rel=1e-3)


def test_scarcity_ends_once_steps_pay():
    architecture, scarcity = Architecture(spaces.Box(-1, 1, (3,)), spaces.Box(-1, 1, (2,))), Scarcity()
    record = Transitions.blank(architecture, 1, 500)
    for _ in range(200):
        scarcity.note(record)
    assert scarcity.level == 1
    record.rewards[:] = 1
    for _ in range(3):
        scarcity.note(record)
    assert scarcity.level == 0
