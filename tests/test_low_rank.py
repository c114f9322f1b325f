import shutil
import tracemalloc
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from cuda_stand_in import any_gpu
from gymnasium.vector import SyncVectorEnv
from hypothesis import example, given, settings
from hypothesis import strategies as st
from test_bank import DEVICES, examples, members_of, plain_forward, unbounded
from toys import Echo, Recall, weights

from gres_gym import GresError, Method, optimiser, resume
from gres_gym.algorithms.ars import ARS
from gres_gym.algorithms.base import Problem
from gres_gym.algorithms.settings import validate
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.normaliser import Scaling
from gres_gym.population.bank import make_bank
from gres_gym.runs.folder import RunFolder
from gres_gym.training.experiment import resolve
from gres_gym.training.request import Request

SHORT = {"env_kwargs": {"max_episode_steps": 20}, "eval_episodes": 1, "validation_episodes": 1}


def acted(architecture, population, observations, acting, device=None):
    bank = make_bank(architecture, device)
    bank.load(population, Scaling.identity(observations.shape[1]))
    return bank.act(observations, acting, np.zeros((len(acting), 0), np.float32))


@pytest.mark.parametrize("rank", [1, 3])
def test_noise_has_the_rank_unit_variance_and_a_sum_of_full_rank(rank):
    architecture = Architecture(unbounded(20), unbounded(10), "mlp", (30,))
    population = members_of(architecture, population=1200, group_size=2, noise_rank=rank)
    noise = population.noise()
    assert (noise.reshape(300, 2, 2, -1).sum(axis=1) == 0).all()
    shares = np.random.default_rng(0).standard_normal(1200)
    total = population.combine(shares)
    np.testing.assert_allclose(total, shares @ noise, atol=2e-3)
    np.testing.assert_allclose(population.to("cpu").combine(torch.tensor(shares)), total, atol=2e-3)
    for each, summed in zip(*map(architecture.network.matrices, (noise, total)), strict=True):
        assert (np.linalg.matrix_rank(each[:50, :-1], tol=1e-3) == rank).all()
        assert np.linalg.matrix_rank(each[0], tol=1e-3) == rank + 1  # The biases have noise of their own.
        assert np.linalg.matrix_rank(summed[:-1]) == min(summed[:-1].shape)
        assert (each[:, :-1].std(), each[:, -1].std()) == pytest.approx((1, 1), abs=0.04)
    # No two weights may share a number, or the estimate of the gradient would be biased.
    assert abs(np.corrcoef(noise.T) - np.eye(architecture.size)).max() < 0.3


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=examples(30))
@example(inputs=70, hidden=[100, 64, 20], outputs=90, kind="recurrent", activation="tanh", rank=2, lanes=110)
@given(
    inputs=st.integers(1, 40),
    hidden=st.lists(st.integers(1, 120), max_size=3),
    outputs=st.integers(1, 20),
    kind=st.sampled_from(["mlp", "recurrent"]),
    activation=st.sampled_from(["tanh", "relu"]),
    rank=st.integers(1, 5),
    lanes=st.integers(1, 60),
)
def test_the_bank_acts_as_the_members_whole_weights_would(
    device, inputs, hidden, outputs, kind, activation, rank, lanes
):
    architecture = Architecture(unbounded(inputs), unbounded(outputs), kind if hidden else "linear", hidden, activation)
    population, rng = members_of(architecture, population=12, group_size=3, noise_rank=rank), np.random.default_rng(1)
    scaling, network = Scaling(*rng.standard_normal((2, inputs), np.float32), 1.5), architecture.network
    observations, recurrent, bias, activations = (
        rng.standard_normal((lanes, size), np.float32)
        for size in (inputs, network.state_size, outputs, sum(network.widths))
    )
    bank, vectors = make_bank(architecture, device), population.vectors()
    bank.load(population, scaling)
    for acting in rng.integers(-1, 12, (2, lanes)):
        before = recurrent.astype(float)
        actions = bank.act(observations, acting, recurrent, bias, activations)
        for lane in np.flatnonzero(acting >= 0):
            x = np.clip((observations[lane] - scaling.mean) * scaling.scale, -1.5, 1.5)
            expected, state = plain_forward(architecture, vectors[acting[lane]].astype(float), x, before[lane])
            found = np.concatenate([actions[lane] - bias[lane], activations[lane, -outputs:], recurrent[lane]])
            np.testing.assert_allclose(found, np.concatenate([expected, expected, state]), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("hidden", [(256, 256), (131, 145, 90), (1024, 70)])
@pytest.mark.parametrize("parent", ["normal", "zero", "one sign", "an outlier"])
def test_wide_layers_in_fixed_point_are_close_and_never_overflow(hidden, parent):
    architecture = Architecture(unbounded(4), unbounded(3), "mlp", hidden)
    population = members_of(architecture, population=8, noise_rank=1, sigma=0.1)
    first, second, *_ = architecture.network.matrices(population.parent)
    if parent == "zero":
        second[:] = 0
    elif parent == "one sign":  # Every input is 1 and every weight the largest, and the bias takes their sum back.
        first[-1], second[:-1], second[-1] = 1000, 0.5, -0.5 * hidden[0]
    elif parent == "an outlier":
        second[5, 5] = 100
    observations = np.random.default_rng(0).standard_normal((8, 4), np.float32)
    expected = [plain_forward(architecture, *each, [])[0] for each in zip(population, observations, strict=True)]
    found = acted(architecture, population, observations, np.arange(8))
    np.testing.assert_allclose(found, expected, atol={"one sign": 1e-2, "an outlier": 3e-3}.get(parent, 7e-4))


@pytest.mark.parametrize("device", DEVICES)
def test_each_layer_may_have_its_own_sigma(device):
    architecture, rng = Architecture(unbounded(3), unbounded(2), "mlp", (40,)), np.random.default_rng(0)
    parent, options = rng.standard_normal(architecture.size, np.float32), {"noise_rank": 1, "population": 4}
    population = ARS(parent, validate(ARS.Settings, options), 0, Problem(architecture, 1)).ask()
    observations = rng.standard_normal((4, 3), np.float32)
    expected = [plain_forward(architecture, *each, [])[0] for each in zip(population, observations, strict=True)]
    np.testing.assert_allclose(acted(architecture, population, observations, np.arange(4), device), expected, atol=1e-5)


def test_a_lanes_action_does_not_depend_on_its_batch():
    architecture = Architecture(unbounded(5), unbounded(2), "mlp", (400, 400))
    population, everyone = members_of(architecture, population=200, noise_rank=1), np.arange(200)
    observations = np.random.default_rng(0).standard_normal((200, 5), np.float32)
    together = acted(architecture, population, observations, everyone)
    for some in ([7], [199, 3, 50, 51, 52, 53, 54]):
        assert (acted(architecture, population, observations[some], everyone[some]) == together[some]).all()


def test_no_members_weights_are_built():
    architecture = Architecture(unbounded(8), unbounded(2), "mlp", (512, 512))
    population, observations = members_of(architecture, population=512, noise_rank=1), np.ones((512, 8), np.float32)
    acted(architecture, population, observations, np.arange(512))  # Compiles, and fills the table.
    tracemalloc.start()
    acted(architecture, population, observations, np.arange(512))
    population.combine(np.ones(512))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * population.parent.nbytes
    with torch.profiler.profile(profile_memory=True) as profile:
        acted(architecture, population, observations, np.arange(512), "cpu")
        population.to("cpu").combine(torch.ones(512))
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) < 2 * population.parent.nbytes


@pytest.mark.parametrize(
    ("algo", "env", "options"),
    [
        ("es", Echo, {}),
        ("es", Echo, {"action_noise": 0.1}),
        ("es", Recall, {"policy": "recurrent", "steps": 12_000}),
        ("gres", SyncVectorEnv([Echo] * 8), {"turn_length": 2}),
        ("gres", Echo, {"turn_length": 2, "recombination": "elite"}),
        ("ars", Echo, {"hidden": 8}),
        ("fd", Echo, {"estimator": "forward"}),
    ],
)
def test_methods_learn(train, algo, env, options):
    run = train(algo, env, noise_rank=1, **{"steps": 5000, "workers": 1} | options)
    assert run.mean_return == (1 if env is Recall else 8)


def test_a_compiled_env_whose_episodes_end_early_is_learnt(train):
    run = train(
        "gres", "CartPole-v1", steps=150_000, noise_rank=2, population=64, env_kwargs={"max_episode_steps": 100}
    )
    assert (run.backend, run.mean_return) == ("compiled", 100)


@pytest.mark.parametrize("algo", ["es", "gres", "ars"])
def test_a_gpu_makes_the_cpus_updates_and_is_awaited_once_a_generation(train, algo):
    options, waits = {"steps": 1500, "population": 24, "turn_length": 5, "hidden": "8,8", **SHORT}, []
    options |= {"noise_rank": 2, "checkpoint_seconds": 1e6, "decay_steps": 10**8}
    on_cpu, dense = (weights(train(algo, "Pendulum-v1", **options | x)) for x in ({}, {"noise_rank": 0}))
    with any_gpu() as gpu:
        run = train(algo, "Pendulum-v1", device="cuda", callbacks=[lambda _: waits.append(gpu.syncs)], **options)
    np.testing.assert_allclose(weights(run), on_cpu, atol=5e-3)
    assert abs(dense - on_cpu).max() > 0.05
    assert set(np.diff(waits)) == {1}


def test_a_step_compiles_as_one_graph_for_all_generations(monkeypatch):
    graphs = []
    monkeypatch.setattr(
        "gres_gym.population.torch_bank.fuse",
        lambda f, _: torch.compile(f, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph),
    )
    architecture, observations = Architecture(unbounded(3), unbounded(2)), np.ones((4, 3), np.float32)
    bank = make_bank(architecture, "cpu")
    for sigma in (0.1, 0.2):
        population = members_of(architecture, population=8, noise_rank=1, sigma=sigma)
        bank.load(population, Scaling.identity(3))
        actions = bank.act(observations, np.arange(4), np.zeros((4, 0), np.float32))
        np.testing.assert_allclose(actions, acted(architecture, population, observations, np.arange(4)), atol=1e-5)
    assert len(graphs) == 1


@pytest.mark.parametrize("backend", ["gymnasium", "compiled"])
def test_one_seed_gives_one_policy_with_more_workers_and_after_a_resume(train, backend, monkeypatch):
    monkeypatch.setattr("gres_gym.rollout.host_env._WORK_OF_A_STEP_IN_PYTHON", 1)
    options = {"backend": backend, "noise_rank": 1, "population": 70, "hidden": (130, 70), "decay_steps": 5600, **SHORT}
    whole = train("es", "Pendulum-v1", steps=5600, workers=2, **options)
    resumed = resume(train("es", "Pendulum-v1", steps=2800, workers=1, **options).dir, steps=5600)
    checkpoints = [RunFolder(run.dir).checkpoint()[1]["learner.method.parent"] for run in (whole, resumed)]
    assert (checkpoints[0] == checkpoints[1]).all()


def test_gres_at_group_size_one_is_es(train):
    es, gres = (train(x, "Pendulum-v1", steps=2000, noise_rank=1, group_size=1, **SHORT) for x in ("es", "gres"))
    assert (weights(es) == weights(gres)).all()


@pytest.mark.parametrize(
    ("algo", "options", "rank"),
    [
        ("es", {}, 1),
        ("gres", {}, 1),
        ("es", {"noise_rank": 0}, 0),
        ("es", {"noise_rank": 4, "hidden": 8}, 4),
        ("es", {"population": 32}, 0),
        ("es", {"hidden": 20_000}, 0),
        ("gres", {"hidden": (64, 64), "population": 2**14}, 0),
        ("gres", {"layering": True, "population": 600}, 0),
        ("gres", {"recombination": "elite"}, 0),
        ("es", {"orthogonal": True}, 0),
        ("fd", {}, 0),
    ],
)
def test_it_is_the_default_only_for_es_and_gres_on_large_policies(algo, options, rank):
    options = {"hidden": (256, 256), "population": 512} | options
    with resolve(Request(algo, Echo, settings=options, device="cpu", workers=1)) as experiment:
        assert experiment.config.settings["noise_rank"] == rank


def test_a_format_1_run_keeps_dense_noise(monkeypatch):
    monkeypatch.setattr("gres_gym.algorithms.es.pays", lambda *_: True)
    monkeypatch.setattr("gres_gym.algorithms.base.LowRank", None)
    shutil.copytree(Path(__file__).parent / "fixtures" / "format-1" / "gres", "old")
    before = resume("old")
    assert resume("old", steps=before.steps + 10_000).generations > before.generations


class OwnDirections(Method):
    def sample(self, rng):
        return self.along(self.normal_rows(rng))


class OwnSigmas(Method):
    def sample(self, rng):
        return self.gaussian(rng, np.linspace(0.1, 1, len(self.parent)))


@pytest.mark.parametrize(
    ("algo", "options", "reason"),
    [
        *(
            (algo, {}, "use es, gres")
            for algo in ("cem", "cma-es", "pgpe", "guided-es", "trust-region-es", "gres-plus")
        ),
        ("orthogonal-es", {}, "orthogonal=true"),
        ("gres", {"layering": True}, "layering=true"),
        ("es", {"policy": "toeplitz"}, "use policy=mlp"),
        ("es", {"policy": torch.nn.Linear(1, 2)}, "use policy=mlp"),
        (OwnDirections, {}, "its own directions"),
        (OwnSigmas, {}, "varies within a layer"),
    ],
)
def test_what_needs_dense_noise_says_so(train, algo, options, reason):
    with pytest.raises(GresError, match=f"noise_rank=2, but .*{reason}"):
        train(algo, Echo, steps=1000, noise_rank=2, **options)


def test_a_plain_function_has_no_matrices():
    with pytest.raises(GresError, match="noise_rank=1, but only an MLP"):
        optimiser("es", np.zeros(4), noise_rank=1).ask()


def test_the_memory_check_knows_of_it(train, monkeypatch):
    monkeypatch.setattr("gres_gym.memory.free_bytes", lambda device=None: 50e6)
    env, options = gym.make_vec("CartPole-v1", 256, max_episode_steps=3), {"hidden": (256, 256), "steps": 800}
    train("es", env, noise_rank=1, **options)
    with pytest.raises(GresError, match="members' weights"):
        train("es", env, noise_rank=0, **options)
    with pytest.raises(GresError, match="the factors"):
        train("es", env, noise_rank=100, **options)
