"""Envs as people write them, policies as people deploy them, and machines other than ours."""

import os
import shutil
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from test_environments import Own
from toys import AnySpaces, Echo, Masked, weights

import gres_gym
from gres_gym import GresError, export, load, memory
from gres_gym.rollout.workers import Processes
from gres_gym.study import statistics


def habit(reset=lambda o, i: (o, i), step=lambda *values: values, **attributes):
    """Echo, with its returns changed."""

    class Habit(Echo):
        def reset(self, **options):
            return reset(*super().reset(**options))

        def step(self, action):
            return step(*super().step(action))

    return type("Habit", (Habit,), attributes)


HARMLESS = {
    "lists": habit(lambda o, i: (o.tolist(), i), lambda o, *rest: [o.tolist(), *rest]),
    "scalars": habit(lambda o, i: (float(o[0]), None), lambda o, r, t, u, i: (float(o[0]), int(r), int(t), 0, None)),
    "columns": habit(
        step=lambda o, r, t, u, i: (o.astype(float)[:, None], np.array([r]) if r else 0, np.array([t]), u, i)
    ),
    "tensors": habit(step=lambda o, r, *rest: (o, torch.tensor(r), *rest)),
}


@pytest.mark.parametrize("name", HARMLESS)
@pytest.mark.parametrize("how", ["class", "registered", "made"])
def test_a_harmless_habit_trains_as_the_clean_env_does(train, name, how):
    gym.registry["Habit-v0"] = gym.envs.registration.EnvSpec("Habit-v0", HARMLESS[name], max_episode_steps=9)
    env = {"class": HARMLESS[name], "registered": "Habit-v0", "made": lambda: gym.make("Habit-v0")}[how]
    assert (weights(train("es", env, steps=600)) == weights(train("es", Echo, steps=600))).all()


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (habit(reset=lambda o, i: o), r"reset must return \(observation, info\).*shimmy"),
        (habit(step=lambda o, r, t, u, i: (o, r, t, i)), "step must return .* 4 values.*shimmy"),
        (habit(step=lambda o, *rest: (np.tile(o, 2), *rest)), r"shape \(2,\), but its space says \(1,\)"),
        (habit(step=lambda o, r, *rest: (o, [r, r], *rest)), "return one number"),
        (habit(step=lambda o, *rest: (o / 2, *rest), observation_space=spaces.Box(-1, 1, (1,), int)), "dtype int64"),
        (habit(lambda o, i: (5, i), observation_space=spaces.Discrete(5)), r"5, which is not in Discrete\(5\)"),
        (
            habit(lambda o, i: ({"a": o}, i), observation_space=spaces.Dict(b=Echo.observation_space)),
            r"\['b'\] is miss",
        ),
        (habit(observation_space=spaces.Dict(mission=spaces.Text(9))), r"\['mission'\] is a Text.*FilterObservation"),
        (habit(action_space=None), "no action_space"),
    ],
)
@pytest.mark.parametrize("wrappers", [[], ["TimeLimit(5)"]])
def test_a_broken_contract_is_named_with_its_remedy_before_any_work(train, env, message, wrappers):
    with pytest.raises(GresError, match=message):
        train("es", env, wrappers=wrappers, out="run")
    assert not Path("run").exists()


class MaskMethod(Masked):
    def info(self):
        super().info()
        return {}

    def action_masks(self):
        return self.mask.astype(bool)


@pytest.mark.parametrize(
    "env",
    [lambda: gym.wrappers.TimeLimit(MaskMethod(), 99), MaskMethod(), SyncVectorEnv([MaskMethod] * 4)],
    ids=["wrapped", "live", "vector"],
)
def test_a_mask_method_is_obeyed_and_the_policy_then_insists_on_masks(train, env):
    run = train("gres-plus", env, steps=4000, turn_length=2)
    assert run.mean_return > 8
    with pytest.raises(GresError, match="action_mask="):
        load(run).predict([1.0])


class InUnits(Echo):
    """The sign in other units, beside an ordinary feature that tells nothing."""

    def __init__(self, origin, unit, dtype, declared):
        super().__init__()
        self.origin, self.unit, self.dtype = origin, unit, dtype
        self.observation_space = spaces.Dict(noise=spaces.Box(0, 1), sign=spaces.Box(-(2**62), 2**62, (1,), declared))

    def show(self):
        sign = self.origin + self.unit * int(super().show()[0])
        return {"noise": self.np_random.random(1, np.float32), "sign": np.array([sign], self.dtype)}


@pytest.mark.parametrize(
    "units",
    [
        (1_700_000_000, 1, np.int64, np.int64),
        (1.7e9, 0.5, np.float64, np.float32),
        (1.0, 1e-9, np.float64, np.float64),
        (0.0, 1e-11, np.float32, np.float32),
        (0.0, 1e18, np.float64, np.float64),
    ],
)
@pytest.mark.parametrize("algo", ["es", "gres-plus"])
def test_observations_work_in_any_units(train, algo, units):
    run = train(algo, lambda: InUnits(*units), steps=5000, turn_length=2, eval_episodes=20)
    assert run.mean_return == 8
    if algo == "es" and units[2] is np.int64:
        inputs = {
            "observation.noise": np.zeros((2, 1), np.float32),
            "observation.sign": units[0] + np.array([[-1], [1]]),
        }
        assert onnxruntime.InferenceSession(export(run)).run(None, inputs)[0].tolist() == [0, 1]


def test_a_timestamp_works_in_a_vector_env_too(train):
    env = SyncVectorEnv([lambda: InUnits(1.7e9, 0.5, np.float64, np.float64)] * 4)
    assert train("es", env, steps=5000, eval_episodes=20).mean_return == 8


@pytest.mark.parametrize("module", [None, Own])
def test_predict_is_thread_safe(train, module):
    options = {"policy": module} if module else {"hidden": "64,64"}
    policy = load(train("es", "Pendulum-v1", steps=800, population=4, **options), module)
    batches = list(np.random.default_rng(0).normal(size=(400, 128, 3)))
    alone = [policy.predict(batch)[0] for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(alone, list(pool.map(lambda batch: policy.predict(batch)[0], batches)))


def test_predict_refuses_what_is_no_observation_and_returns_the_spaces_dtype(train):
    seen = spaces.Tuple([spaces.Box(0, 1), spaces.Discrete(3)])
    policy = load(train("es", lambda: AnySpaces(seen, spaces.Discrete(3, dtype=np.int16)), steps=100))
    assert policy.predict(([0.5], 1))[0].dtype == policy.predict(([[0.5]], [1]))[0].dtype == np.int16
    for observation, message in [(([np.nan], 1), "NaN"), (([None], 1), "not numbers"), (([0.5], 3), "not in Discrete")]:
        with pytest.raises(GresError, match=message):
            policy.predict(observation)


@pytest.mark.parametrize("hidden", ["1,024", "2,048,64", "4,096", "024"])
def test_a_width_with_a_thousands_comma_is_not_read_as_layers(train, hidden):
    with pytest.raises(GresError, match="write one layer as 1024"):
        train("es", "Echo-v0", hidden=hidden)
    assert gres_gym.EpisodeSettings(hidden="64,128").hidden == (64, 128)


@pytest.mark.parametrize(
    ("algo", "setting"),
    [("gres-plus", x) for x in ("critic_width", "turn_length", "eval_episodes", "validation_episodes")]
    + [("es", "episodes"), ("guided-es", "subspace")],
)
def test_every_size_setting_counts_in_the_memory_check(train, algo, setting):
    with pytest.raises(GresError, match="GiB"):
        train(algo, "CartPole-v1", steps=10**15, **{setting: 10**10})


@pytest.mark.parametrize(
    "names",
    [("pod/memory.max", "pod/memory.current"), ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes")],
)
def test_a_containers_memory_limit_counts(train, monkeypatch, tmp_path, names):
    for name, text in zip([*names, "own", "pod/me/memory.max"], [3 * 10**8, 10**8, "0::/pod/me", "max"], strict=True):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    monkeypatch.setattr(memory, "OWN_CGROUPS", tmp_path / "own")
    with pytest.raises(GresError, match=r"and 0\.2 GiB are free"):
        train("cem", "CartPole-v1", hidden="2000,2000")


def test_the_statistics_of_300_seeds_take_little_memory():
    ours, theirs = ([scores] for scores in np.random.default_rng(0).normal([[0.5], [0]], 1, (2, 300)))
    tracemalloc.start()
    low, high = statistics.interval(statistics.probability_of_improvement, ours, theirs)
    assert statistics.clearly_better(ours, theirs)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (low < np.mean(ours[0][:, None] > theirs[0]) < high, peak < 10**8) == (True, True)


def cache_folder_of(package, **variables):
    code = "from gres_gym.kernels import cache, mlp; print(mlp.padded(1), cache.cache_folder())"
    environment = {name: x for name, x in os.environ.items() if name not in ("NUMBA_CACHE_DIR", "XDG_CACHE_HOME")}
    command = [sys.executable, "-c", code]
    return subprocess.check_output(
        command, env=environment | {"PYTHONPATH": str(package), **variables}, text=True
    ).split()


def test_compiled_code_stays_out_of_the_package_follows_an_upgrade_and_needs_no_home(tmp_path):
    package = shutil.copytree(
        Path(gres_gym.__file__).parent, tmp_path / "site/gres_gym", ignore=shutil.ignore_patterns("__pycache__")
    )
    home = {"HOME": str(tmp_path), "XDG_CACHE_HOME": str(tmp_path)}
    width, folder = cache_folder_of(package.parent, **home)
    assert (width, any(Path(folder).rglob("*.nbi")), any(package.rglob("*.nbi"))) == ("16", True, False)
    simd = package / "kernels/simd.py"  # Not the kernel's own file, which is all that Numba would look at.
    simd.write_text(simd.read_text(encoding="utf-8").replace("WIDTH = 16", "WIDTH = 32"), encoding="utf-8")
    assert cache_folder_of(package.parent, **home)[0] == "32"
    assert cache_folder_of(package.parent, HOME=str(simd), XDG_CACHE_HOME=str(simd)) == ["32", "None"]


def test_output_piped_in_cp1252_does_not_crash(cli, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    assert "gae_lambda" in cli("list gres-plus").stdout


def test_a_dead_workers_pipe_is_named_also_where_polling_it_fails(train, monkeypatch):
    receive = Processes._receive

    def as_on_windows(pool, number):
        process, connection = pool._workers[number]
        process.terminate()
        monkeypatch.setattr(connection, "poll", lambda seconds: os.read(-1, 1))
        return receive(pool, number)

    monkeypatch.setattr(Processes, "_receive", as_on_windows)
    with pytest.raises(GresError, match="worker 0 died"):
        train("es", Echo, workers=2)
