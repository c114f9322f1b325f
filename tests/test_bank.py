import numpy as np
import pytest
import scipy.linalg
import scipy.stats
import torch
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

from gres_gym.algorithms.base import Problem
from gres_gym.algorithms.gres import Gres
from gres_gym.algorithms.settings import validate
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.normaliser import Normaliser, Scaling
from gres_gym.population import torch_bank
from gres_gym.population.bank import make_bank
from gres_gym.spaces.observations import ObservationCodec

DEVICES = [None, "cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def examples(count):
    """On a GPU, each example has to be compiled."""
    return 4 if torch.cuda.is_available() else count


def unbounded(size):
    return spaces.Box(-np.inf, np.inf, (size,))


def members_of(architecture, **options):
    parent = np.random.default_rng(0).standard_normal(architecture.size, np.float32)
    return Gres(parent, validate(Gres.Settings, options), 0, Problem(architecture, 1)).ask()


def plain_forward(architecture, vector, x, recurrent):
    """One member, one layer at a time, from the documented layout."""
    x, widths = np.concatenate([x, recurrent]), [*architecture.hidden, architecture.actions.outputs]
    for layer, width in enumerate(widths):
        rows = len(x)
        if architecture.kind == "toeplitz":
            diagonals, vector = np.split(vector, [rows + width - 1])
            matrix = scipy.linalg.toeplitz(diagonals[rows - 1 :: -1], diagonals[rows - 1 :])
        else:
            matrix, vector = vector[: rows * width].reshape(rows, width), vector[rows * width :]
        x, vector = (x @ matrix + vector[:width]) / np.sqrt(rows + 1), vector[width:]
        if layer < len(widths) - 1:
            x = np.tanh(x) if architecture.activation == "tanh" else np.maximum(x, 0)
        recurrent = x if layer == 0 and len(recurrent) else recurrent
    return x, recurrent


@pytest.mark.parametrize("device", DEVICES)
@settings(max_examples=examples(60))
@given(
    inputs=st.integers(1, 40),
    hidden=st.lists(st.integers(1, 120), max_size=4),
    outputs=st.integers(1, 20),
    kind=st.sampled_from(["mlp", "toeplitz", "recurrent"]),
    activation=st.sampled_from(["tanh", "relu"]),
    layering=st.booleans(),
)
def test_the_bank_matches_a_plain_forward_pass(device, inputs, hidden, outputs, kind, activation, layering):
    architecture = Architecture(unbounded(inputs), unbounded(outputs), kind if hidden else "linear", hidden, activation)
    population, rng = members_of(architecture, population=12, group_size=3, layering=layering), np.random.default_rng(1)
    scaling = Scaling(*rng.standard_normal((2, inputs), np.float32), 1.5)
    bank, acting = make_bank(architecture, device), np.array([11, 0, -1, 4, 4, 7])
    observations, recurrent = (
        rng.standard_normal((6, size), np.float32) for size in (inputs, architecture.network.state_size)
    )
    bank.load(population, scaling)
    before = recurrent.astype(float)
    actions = bank.act(observations, acting, recurrent)
    for lane in np.flatnonzero(acting >= 0):
        x = np.clip((observations[lane] - scaling.mean) * scaling.scale, -1.5, 1.5)
        expected = plain_forward(architecture, population.vectors()[acting[lane]].astype(float), x, before[lane])
        np.testing.assert_allclose(
            np.append(actions[lane], recurrent[lane]), np.append(*expected), atol=2e-5, rtol=2e-5
        )


@pytest.mark.parametrize("layering", [False, True])
def test_a_users_module_is_batched_with_each_members_own_weights(layering):
    module = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.LayerNorm(5), torch.nn.GELU(), torch.nn.Linear(5, 2))
    architecture = Architecture(unbounded(3), unbounded(2), module)
    population, bank = members_of(architecture, population=6, group_size=3, layering=layering), make_bank(architecture)
    observations = np.random.default_rng(0).standard_normal((6, 3), np.float32)
    bank.load(population, Scaling.identity(3))
    actions = bank.act(observations, np.arange(6), np.zeros((6, 0), np.float32))
    for lane, vector in enumerate(population):
        torch.nn.utils.vector_to_parameters(torch.tensor(vector * architecture.network.units()), module.parameters())
        np.testing.assert_allclose(actions[lane], module(torch.tensor(observations[lane])).detach(), atol=1e-5)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_layered_members_store_one_layer_each(device):
    architecture, stored = Architecture(unbounded(64), unbounded(64), "mlp", (64,) * 7), []
    for layering in (False, True):
        bank = make_bank(architecture, device)
        bank.load(members_of(architecture, population=64, group_size=8, layering=layering), Scaling.identity(64))
        stored.append(sum(block.numel() for block in bank.weights) if device else bank.members.pool.size)
    assert stored[0] >= 64 * architecture.size
    assert stored[1] <= 9 * architecture.size


@pytest.mark.parametrize("layering", [False, True])
def test_noise_is_standard_normal_mirrored_and_rebuilt_from_the_seed(layering):
    architecture = Architecture(unbounded(30), unbounded(30))
    population = members_of(architecture, population=60, group_size=3, layering=layering)
    noise = population.noise().reshape(10, 2, 3, -1)
    assert (noise[:, 0] == -noise[:, 1]).all()
    assert noise[noise != 0].std() == pytest.approx(1, abs=0.02)
    assert (
        members_of(architecture, population=60, group_size=3, layering=layering).noise() == population.noise()
    ).all()
    weights = np.random.default_rng(0).random(60)
    np.testing.assert_allclose(population.combine(weights), weights @ population.noise(), atol=1e-4)


def test_the_tenth_function_is_compiled_as_the_first_was(monkeypatch):
    graphs, compile_with = [], torch.compile

    def backend(graph, examples):
        graphs.append(examples)
        return graph

    monkeypatch.setattr(torch_bank, "can_compile", lambda device: True)
    monkeypatch.setattr(torch, "compile", lambda function: compile_with(function, backend=backend))
    for size in range(2, 12):
        assert torch_bank.fuse(lambda x: x + 1, "cpu")(torch.zeros(size)).sum() == size
    assert [[x.shape for x in examples] for examples in graphs] == [[(size,)] for size in range(2, 12)]


def test_a_gpu_whose_compiler_fails_runs_uncompiled(monkeypatch, caplog):
    def broken(*arguments):
        raise RuntimeError("no C compiler")

    monkeypatch.setattr(torch_bank, "can_compile", lambda device: True)
    monkeypatch.setattr(torch, "compile", lambda function: broken)
    fused = torch_bank.fuse(lambda x: x + 1, "cuda")
    assert (fused(1), fused(2)) == (2, 3)
    assert caplog.text.count("no C compiler") == 1


def test_the_normaliser_matches_numpy():
    data = np.random.default_rng(0).normal([100, 0, -3], [1, 1e-3, 50], (900, 3))
    normaliser = Normaliser(ObservationCodec(unbounded(3)), data)
    for part in np.split(data, [10, 500]):
        normaliser.add(len(part), np.stack([part.sum(0), (part**2).sum(0)]))
    np.testing.assert_allclose(normaliser.scaling().apply(data), (data - data.mean(0)) / data.std(0), atol=1e-4)


def test_action_noise_samples_a_softmax_and_a_gaussian():
    actions = Architecture(unbounded(1), spaces.Tuple([spaces.Discrete(3), unbounded(1)])).actions
    noise = actions.noise(np.arange(200), np.arange(100)).reshape(-1, 4)
    chosen = actions.decide(np.log([0.2, 0.3, 0.5, 1]) + noise, actions.slots)
    assert np.bincount(chosen[:, 0].astype(int)) / len(chosen) == pytest.approx([0.2, 0.3, 0.5], abs=0.015)
    assert scipy.stats.kstest(chosen[:, 1], "norm").pvalue > 0.01
