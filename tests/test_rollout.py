from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from cuda_stand_in import any_gpu, cuda_stand_in
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from toys import Echo, weights

from gres_gym import GresError
from gres_gym.algorithms.base import Problem
from gres_gym.algorithms.gres import Gres
from gres_gym.algorithms.settings import validate
from gres_gym.envs.classic_control import BY_ENTRY_POINT
from gres_gym.envs.probe import Traits
from gres_gym.envs.task import Task
from gres_gym.envs.tracing.dynamics import Dynamics
from gres_gym.kernels.lanes import LaneEnv
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.normaliser import Scaling
from gres_gym.rollout.batched_lanes import BatchedCollector
from gres_gym.rollout.captured import CapturedCollector, tensor_collector
from gres_gym.rollout.compiled import CompiledCollector
from gres_gym.rollout.pooled import PooledCollector
from gres_gym.rollout.tensor_env import TensorSimulator
from gres_gym.rollout.vector_env import VectorEnvSimulator
from gres_gym.rollout.workers import OneProcess, Setup
from gres_gym.seeding import START_STATE, uniform

CLASSIC = ["CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0"]
NEEDS_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def dynamics_of(env_id, **kwargs):
    return Dynamics(BY_ENTRY_POINT[gym.spec(env_id).entry_point](**kwargs))


def state_of(env):
    state = np.array(env.unwrapped.state, float)
    if "Pendulum" in env.spec.id:
        state[0] = (state[0] + np.pi) % (2 * np.pi) - np.pi
    return state


@pytest.mark.parametrize(
    ("env_id", "kwargs"),
    [
        *((env_id, {}) for env_id in CLASSIC),
        ("Pendulum-v1", {"g": 3.0}),
        ("CartPole-v1", {"sutton_barto_reward": True}),
        ("MountainCar-v0", {"goal_velocity": 0.03}),
    ],
)
def test_compiled_equations_match_gymnasium_step_by_step(env_id, kwargs):
    env, dynamics, rows = gym.make(env_id, **kwargs), dynamics_of(env_id, **kwargs), []
    env.action_space.seed(0)
    observation = env.reset(seed=0)[0]
    for step in range(1500):
        # Pushing along the motion reaches the goals, walls and speed limits, which random play does not.
        low, high = (
            (env.action_space.low, env.action_space.high) if env.action_space.shape else (0, env.action_space.n - 1)
        )
        action = env.action_space.sample() if step % 5 == 0 else high if observation[-1] > 0 else low
        state = state_of(env)
        observation, reward, terminated, truncated, _ = env.step(action)
        rows.append((state, np.ravel(action), [*observation, reward, terminated]))
        if terminated or truncated:
            observation = env.reset()[0]
    (states, actions, expected), ones = map(np.array, zip(*rows, strict=True)), np.ones(len(rows), int)
    architecture = Architecture(env.observation_space, env.action_space)
    for compiled in (LaneEnv(dynamics, architecture), TensorSimulator(dynamics, 9, "cpu")):
        got = compiled.try_steps(states, ones, ones, actions)[:, -expected.shape[1] :]
        np.testing.assert_allclose(got, expected, rtol=2e-5, atol=2e-5)
    assert expected[:, -1].any() or env_id == "Pendulum-v1"


@pytest.mark.parametrize("env_id", CLASSIC)
def test_compiled_start_states_have_gymnasiums_distribution(env_id):
    env, dynamics, seeds = gym.make(env_id), dynamics_of(env_id), np.arange(2000)
    theirs, quantiles = [(env.reset(seed=seed), state_of(env))[1] for seed in range(2000)], [0, 0.25, 0.5, 0.75, 1]
    rows = TensorSimulator(dynamics, 9, "cpu").try_steps(np.zeros_like(theirs), seeds, 0 * seeds, np.zeros((2000, 1)))
    ours = rows[:, : dynamics.size]
    assert (
        np.abs(np.quantile(ours, quantiles, 0) - np.quantile(theirs, quantiles, 0)) <= 0.05 * np.ptp(theirs, 0)
    ).all()


class CompiledStarts(gym.Wrapper):
    """Gymnasium's CartPole, starting where the compiled one does for the same seed."""

    def reset(self, *, seed=None, options=None):
        self.env.reset(seed=seed)
        self.unwrapped.state = 0.1 * uniform(np.array([seed or 0]), START_STATE, range(4))[0] - 0.05
        return self.unwrapped.state.astype(np.float32), {}


def cart_pole(lane=0):
    return CompiledStarts(gym.make("CartPole-v1", max_episode_steps=25))


def collector(name, architecture):
    if name == "gymnasium":
        pool = OneProcess(Setup({"training": cart_pole}, architecture, None))
        return PooledCollector(pool, "training", 64, architecture, Task(cart_pole, {}, (), 25))
    if name == "numba":
        return CompiledCollector(dynamics_of("CartPole-v1"), 25, architecture, 1)
    if name in ("cpu", "cuda"):
        return tensor_collector(dynamics_of("CartPole-v1"), 25, architecture, name)
    env = SyncVectorEnv([cart_pole] * 8, autoreset_mode=name)
    return BatchedCollector(VectorEnvSimulator(env, None, architecture, Traits()), architecture, None)


def plan_for(policy, **options):
    env = cart_pole()
    architecture = Architecture(env.observation_space, env.action_space, policy, (8,))
    parent = np.random.default_rng(0).standard_normal(architecture.size, np.float32)
    settings = validate(Gres.Settings, {"group_size": 3, "turn_length": 4, **options})
    return architecture, Gres(parent, settings, problem=Problem(architecture, 25)).plan()


SCALING = Scaling(np.zeros(4, np.float32), np.full(4, 10, np.float32), 8.0)


@pytest.mark.parametrize("name", ["numba", "cpu", pytest.param("cuda", marks=NEEDS_GPU), *AutoresetMode])
@pytest.mark.parametrize(("policy", "noise"), [("mlp", 0), ("recurrent", 0.5)])
def test_every_collector_plays_the_same_episodes_as_group_turn_env(name, policy, noise):
    architecture, plan = plan_for(policy, population=60, episodes=2, action_noise=noise)
    ours, expected = (collector(x, architecture).collect(plan, SCALING, 25).to(None) for x in (name, "gymnasium"))
    assert len(np.unique(expected.steps.sum(-1))) > 2
    for field, values in expected.arrays().items():
        if field == "recurrent":  # It means nothing once the episode is over.
            continue
        np.testing.assert_allclose(getattr(ours, field), values, atol=1e-3, rtol=1e-4, err_msg=field)


@pytest.mark.parametrize(
    ("policy", "options", "reads_table"),
    [("mlp", {}, False), ("recurrent", {}, True), ("mlp", {"layering": True}, True)],
)
def test_a_cuda_graph_plays_each_generations_own_members_and_seeds(monkeypatch, caplog, policy, options, reads_table):
    monkeypatch.setattr("gres_gym.population.torch_bank.can_compile", lambda device: reads_table)
    if not torch.cuda.is_available():
        for module in ("population.torch_bank", "rollout.tensor_env", "rollout.captured"):
            monkeypatch.setattr(f"gres_gym.{module}.fuse", lambda function, _: function)
    architecture, first = plan_for(policy, population=24, episodes=2, **options)
    parent = first.population.parent
    second = replace(first, population=replace(first.population, parent=-parent, sigma=2.0), seeds=first.seeds + 1)
    uneven = replace(first, population=replace(first.population, sigma=abs(parent)))
    with any_gpu():
        ours, plain = collector("cuda", architecture), collector("numba", architecture)
        for plan, scaling in ((first, SCALING), (second, SCALING._replace(scale=SCALING.scale / 2)), (uneven, SCALING)):
            got, expected = (x.collect(plan, scaling, 25).to(None) for x in (ours, plain))
            assert len(np.unique(expected.steps.sum(-1))) > 2
            for field in ("scores", "steps", "moments", "terminated", "truncated"):
                np.testing.assert_allclose(getattr(got, field), getattr(expected, field), atol=1e-3, err_msg=field)
    assert not caplog.text


def test_a_gpu_that_cannot_capture_plays_the_same_episodes(caplog):
    def refused(*arguments, **options):
        raise RuntimeError("not permitted")

    architecture, plan = plan_for("mlp", population=24)
    with cuda_stand_in(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "graph", refused)
        got = collector("cuda", architecture).collect(plan, SCALING, 25).to(None)
    np.testing.assert_allclose(got.scores, collector("numba", architecture).collect(plan, SCALING, 25).scores)
    assert caplog.text.count("CUDA graph failed (not permitted)") == 1


@pytest.mark.parametrize("name", ["numba", "cpu", pytest.param("cuda", marks=NEEDS_GPU)])
def test_every_collector_streams_the_same_steps(name):
    architecture, plan = plan_for("recurrent", population=60, sigma=2)
    plan = replace(plan, rounds=2)
    collectors, truncations = [collector(x, architecture) for x in (name, "gymnasium")], 0
    for generation in range(4):
        ours, expected = (
            x.collect(replace(plan, seeds=plan.seeds + 100 * generation), SCALING, 24).to(None) for x in collectors
        )
        np.testing.assert_allclose(ours.scores, expected.scores)
        for field, values in expected.transitions.arrays().items():
            np.testing.assert_allclose(getattr(ours.transitions, field), values, atol=1e-3, err_msg=field)
        truncations += expected.transitions.truncated.sum()
    assert truncations


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_streams_true_final_observations_and_marks_reset_steps(mode):
    architecture, plan = plan_for("mlp", population=24)
    record = collector(mode, architecture).collect(replace(plan, rounds=5), SCALING, 60).transitions
    fell = record.terminated & record.valid
    assert fell.any()
    assert (np.abs(record.next_observations[fell][:, 2]) > 0.2).all()
    moved = record.observations[..., 0] + 0.02 * record.observations[..., 1]
    np.testing.assert_allclose(record.next_observations[..., 0][record.valid], moved[record.valid], atol=1e-6)
    assert record.valid.all() == (mode != AutoresetMode.NEXT_STEP)


class SpeakingTorch(gym.vector.VectorWrapper):
    """As GPU simulators do: tensors in and out, with the final observations as one batch."""

    def reset(self, *, seed=None, options=None):
        options = options and {"reset_mask": options["reset_mask"].numpy()}
        return torch.from_numpy(self.env.reset(seed=seed, options=options)[0]), {}

    def step(self, actions):
        *outcome, info = self.env.step(actions.numpy())
        finals = [
            now if last is None else last for now, last in zip(outcome[0], info.get("final_obs", ()), strict=False)
        ]
        return *map(torch.from_numpy, outcome), {"final_obs": torch.from_numpy(np.stack(finals))} if finals else {}


@pytest.mark.parametrize("algo", ["gres", "gres-plus", "cem"])
@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("wrappers", [[], [SpeakingTorch]], ids=["numpy", "torch"])
def test_a_vector_env_learns(train, algo, mode, wrappers):
    env = SyncVectorEnv([Echo] * 6, autoreset_mode=mode)
    run = train(algo, env, wrappers=wrappers, steps=4000, turn_length=2, brief_replay=True)
    assert (run.backend, run.mean_return) == ("vector", 8)


def test_the_record_holds_what_each_member_computed_and_did():
    architecture, plan = plan_for("mlp", population=12, sigma=2)
    record = collector("gymnasium", architecture).collect(replace(plan, rounds=2), SCALING, 24).transitions
    acting = plan.population.vectors().reshape(4, 3, -1)[:, np.arange(24) // 4 % 3]
    layers = architecture.network.activations(acting, SCALING.apply(record.observations)[:, :, None], None)[1:]
    np.testing.assert_allclose(record.activations, np.concatenate(layers, axis=-1)[:, :, 0], atol=1e-5)
    assert (record.actions[..., 0] == layers[-1][:, :, 0].argmax(-1)).all()


def test_a_step_of_the_gpu_path_compiles_as_whole_graphs(monkeypatch):
    for module in ("population.torch_bank", "rollout.tensor_env"):
        monkeypatch.setattr(f"gres_gym.{module}.fuse", lambda f, _: torch.compile(f, fullgraph=True, backend="eager"))
    architecture, plan = plan_for("recurrent", population=12, action_noise=0.1)
    compiled, plain = (collector(x, architecture).collect(plan, SCALING, 25).to(None) for x in ("cpu", "numba"))
    np.testing.assert_allclose(compiled.scores, plain.scores)


def test_a_captured_step_compiles_once_as_one_graph(monkeypatch):
    graphs = []
    compiled = partial(torch.compile, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    monkeypatch.setattr("gres_gym.population.torch_bank.can_compile", lambda device: True)
    monkeypatch.setattr("gres_gym.rollout.captured.fuse", lambda function, _: compiled(function))
    monkeypatch.setattr("gres_gym.rollout.captured._captured", torch.no_grad())
    architecture, plan = plan_for("mlp", population=12)
    ours = CapturedCollector(TensorSimulator(dynamics_of("CartPole-v1"), 25, "cpu"), architecture, "cpu")
    ours.collect(replace(plan, population=replace(plan.population, sigma=0.1)), SCALING, 0)
    expected = collector("numba", architecture).collect(plan, SCALING, 25)
    np.testing.assert_allclose(ours.collect(plan, SCALING, 25).scores, expected.scores)
    assert len(graphs) == 1


@pytest.mark.parametrize("device", [{"bank": "torch"}, pytest.param({"device": "cuda"}, marks=NEEDS_GPU)])
@pytest.mark.parametrize(
    ("algo", "options"),
    [
        ("es", {}),
        ("gres", {"layering": True}),
        ("gres", {"recombination": "elite"}),
        ("ars", {}),
        ("pgpe", {}),
        ("trust-region-es", {}),
        ("orthogonal-es", {}),
        ("cem", {}),
    ],
)
def test_torch_and_numba_make_the_same_updates(train, algo, options, device):
    shared = {"steps": 2000, "env_kwargs": {"max_episode_steps": 20}, "population": 24, **options}
    on_numba, on_torch = (weights(train(algo, "Pendulum-v1", **shared, **x)) for x in ({}, device))
    np.testing.assert_allclose(on_torch, on_numba, atol=5e-3)


@pytest.mark.parametrize(
    ("env", "options", "backend"),
    [
        ("Pendulum-v1", {}, "compiled"),
        ("Pendulum-v1", {"env_kwargs": {"max_episode_steps": 30}}, "compiled"),
        ("Pendulum-v1", {"env_kwargs": {"g": 3.0}}, "compiled"),
        ("Pendulum-v1", {"wrappers": ["ClipReward(-1, 0)"]}, "gymnasium"),
        (lambda: gym.make("Pendulum-v1"), {}, "gymnasium"),
    ],
)
def test_auto_compiles_only_the_very_env_that_was_asked_for(train, env, options, backend):
    run = train("es", env, steps=1200, population=2, **options)
    assert run.backend == backend
    assert run.generations == (20 if "max_episode_steps" in str(options) else 3)
    if backend == "gymnasium":
        with pytest.raises(GresError, match="no compiled version"):
            train("es", env, backend="compiled", **options)
