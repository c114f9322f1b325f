import errno
import json
import os
import pickle
import signal
import subprocess
import sys
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium.vector import SyncVectorEnv
from test_methods import EVOLUTION
from toys import Echo, Masked, Spoiled, weights

from gres_gym import GresError, evaluate, load, report, resume
from gres_gym.runs.storage import read_json, write_json
from gres_gym.training.selection import Selector


class PowerCut(Exception):
    pass


def cut_at(share):
    def cut(now):
        if now.fraction > share:
            raise PowerCut

    return cut


def assert_same_run(run, unbroken):
    assert (weights(run) == weights(unbroken)).all()
    assert (load(run.dir).scaling.mean == load(unbroken.dir).scaling.mean).all()
    assert (run.steps, run.mean_return, run.policy_steps) == (
        unbroken.steps,
        unbroken.mean_return,
        unbroken.policy_steps,
    )


@pytest.mark.parametrize(
    ("algo", "env", "options"),
    [
        *((algo, "CartPole-v1", {}) for algo in EVOLUTION),
        ("cma-es", "CartPole-v1", {"covariance": "diagonal"}),
        ("cem", "CartPole-v1", {"covariance": "full", "hidden": 4}),
        ("gres", "CartPole-v1", {"backend": "gymnasium", "layering": True, "action_noise": 0.1}),
        ("gres-plus", "Pendulum-v1", {"backend": "gymnasium", "policy": "recurrent"}),
        ("gres-plus", "Pendulum-v1", {"bank": "torch", "policy": "recurrent", "population": 256}),
        ("gres-plus", Masked, {"env_kwargs": {"length": 13}}),
        ("gres-plus", gym.make("Pendulum-v1"), {}),
        ("gres-plus", SyncVectorEnv([Echo] * 4), {}),
    ],
)
def test_a_resumed_run_ends_on_the_policy_of_an_unbroken_one(train, algo, env, options):
    steps = 6000 if algo == "gres-plus" else 20_000
    options = {"steps": steps, "checkpoint_seconds": 0, "validation_episodes": 1, "brief_replay": True, **options}
    with pytest.raises(PowerCut):
        train(algo, env, out="broken", callbacks=[cut_at(0.5)], **options)
    generations = []
    resumed = resume("broken", env=env, callbacks=[lambda now: generations.append(now.generation)])
    assert generations[0] > 1
    assert_same_run(resumed, train(algo, env, **options))


@pytest.mark.parametrize(
    ("algo", "backend"), [("es", "auto"), ("gres", "gymnasium"), ("gres-plus", "auto"), ("gres-plus", "gymnasium")]
)
def test_extending_a_finished_run_gives_the_longer_run(train, monkeypatch, algo, backend):
    choose = Selector.choose  # The finished run's policy would stay if it scored better, and hide the longer run's.
    monkeypatch.setattr(Selector, "choose", lambda selector, last, start: choose(selector, last, None))
    options = {"decay_steps": 30_000, "backend": backend, "validation_episodes": 1, "brief_replay": True}
    short = train(algo, "CartPole-v1", steps=14_000, **options)
    assert resume(short.dir) == short
    with pytest.raises(GresError, match="already taken"):
        resume(short.dir, steps=1000)
    assert_same_run(resume(short.dir, steps="40k"), train(algo, "CartPole-v1", steps=40_000, **options))


@pytest.mark.parametrize("algo", ["ppo", "a2c"])
def test_a_baseline_resumes_with_what_it_had_learnt(train, algo):
    first = train(algo, "Echo-v0", steps=1024, n_steps=16, normalise=True, learning_rate=0.003)
    longer = resume(first.dir, steps=1040)
    assert (first.mean_return, longer.mean_return, longer.steps, longer.generations) == (8, 8, 1040, 65)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def launch(line):
    return subprocess.Popen(
        [sys.executable, "-m", "gres_gym_cli", *line.split()],
        stderr=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        text=True,
    )


def interrupt(process, number):
    """Signal a command, and check that nothing it started outlives it."""
    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(number)
    message = process.communicate(timeout=60)[1]
    wait_for(lambda: not any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in family))
    return message


def test_no_run_is_lost_to_a_signal_at_a_random_moment(train):
    rng, checkpoint = np.random.default_rng(0), Path("run/checkpoint.safetensors")
    line = "train --env Pendulum-v1 --backend gymnasium --no-preset --steps 60k --workers 2 --out run"
    line += " --set checkpoint_seconds=0 --set eval_episodes=5 --set validation_episodes=3"
    line += " --set replay_start=4000 --set replay_ratio=1"
    for number in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM):
        before = checkpoint.exists() and checkpoint.stat().st_mtime_ns
        process, line = launch(line), "resume run"
        wait_for(lambda before=before: checkpoint.exists() and checkpoint.stat().st_mtime_ns != before)
        with pytest.raises(GresError, match="another process is writing"):
            resume("run")
        time.sleep(rng.uniform(0, 0.2))
        message = interrupt(process, number)
        if number != signal.SIGKILL:
            assert (process.returncode, "gres-gym resume run" in message, "Traceback" in message) == (
                128 + number,
                True,
                False,
            )
        load("run")
    resumed = resume("run", workers=1, settings={"checkpoint_seconds": 60})
    options = {"steps": 60_000, "backend": "gymnasium", "workers": 1, "replay_start": 4000, "replay_ratio": 1}
    assert_same_run(resumed, train("gres-plus", "Pendulum-v1", **options))


def test_an_interrupted_comparison_keeps_its_finished_runs(cli):
    process = launch("compare --algos es,gres --env toys:Echo-v0 --seeds 3 --steps 15k --cores 2 --out study")
    wait_for(lambda: list(Path("study").glob("runs/*/summary.json")))
    interrupt(process, signal.SIGKILL)
    finished = {path: path.read_bytes() for path in Path("study").glob("runs/*/summary.json")}
    assert len(finished) < 6
    assert "--env toys:Echo-v0" in cli("resume study", code=2).stderr
    assert [row["returns"] for row in json.loads(cli("resume study --env toys:Echo-v0 --json").stdout)] == [
        [8, 8, 8]
    ] * 2
    assert all(path.read_bytes() == content for path, content in finished.items())


def test_a_full_disk_leaves_the_last_checkpoint_whole(train, monkeypatch):
    def no_space(descriptor):
        os.ftruncate(descriptor, 10)
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    options = {"steps": 30_000, "checkpoint_seconds": 0}
    with monkeypatch.context() as patch, pytest.raises(GresError, match="No space left"):
        train(
            "gres",
            "CartPole-v1",
            out="run",
            callbacks=[lambda now: patch.setattr(os, "fsync", no_space) if now.generation == 5 else None],
            **options,
        )
    assert not list(Path("run").glob("*.partial"))
    assert_same_run(resume("run"), train("gres", "CartPole-v1", **options))


def test_nothing_is_ever_overwritten(train):
    run = train("es", "CartPole-v1", steps=500)
    Path("thesis").mkdir()
    Path("thesis/chapter.tex").write_text("years of work")
    for folder in (run.dir, Path("thesis")):
        before = {path: path.read_bytes() for path in folder.iterdir()}
        with pytest.raises(GresError, match="is not empty"):
            train("gres", "CartPole-v1", out=folder)
        assert before == {path: path.read_bytes() for path in folder.iterdir()}
    assert len({train("es", "CartPole-v1", steps=100, out=None).dir for _ in range(3)}) == 3


@pytest.mark.parametrize("algo", ["gres", "gres-plus", "a2c"])
@pytest.mark.parametrize(("what", "value"), [("reward", np.nan), ("observation", np.nan), ("observation", -np.inf)])
def test_a_rare_bad_value_drops_its_episode_and_frequent_ones_stop_the_run(train, algo, what, value):
    options = {"steps": 1500, "normalise": True} if algo == "a2c" else {"steps": 8000, "turn_length": 2}
    run = train(algo, lambda: Spoiled(0.005, what, value), eval_episodes=100, brief_replay=True, **options)
    policy = load(run.dir)
    assert run.dropped_episodes > 0
    assert run.mean_return == 8
    assert np.isfinite([*policy.parameters, *policy.scaling.mean, *policy.scaling.scale]).all()
    with pytest.raises(GresError, match="NaN reward"):
        train(algo, lambda: Spoiled(0.5, what, value), **options)


@pytest.mark.parametrize("algo", ["gres", "gres-plus"])
@pytest.mark.parametrize("what", ["reward", "observation"])
def test_a_vector_env_drops_bad_episodes_too(train, algo, what):
    run = train(algo, SyncVectorEnv([lambda: Spoiled(0.004, what)] * 4), steps=8000, turn_length=2, episode_cap=50)
    assert (run.dropped_episodes > 0, run.mean_return) == (True, 8)


def test_weights_that_overflow_are_never_saved(train):
    with np.errstate(all="ignore"), pytest.raises(GresError, match="no longer finite"):
        train("fd", "Pendulum-v1", optimiser="sgd", learning_rate=1e38, out="run", checkpoint_seconds=0)
    assert not Path("run/policy.safetensors").exists() or np.isfinite(load("run").parameters).all()


def test_an_env_that_raises_shows_its_own_traceback(cli):
    Path("fuse").touch()
    message = cli("train --env toys:Failing-v0 --env-kwarg how=raise --env-kwarg fuse=fuse", code=1).stderr
    assert "toys.py" in message
    assert "RuntimeError: the simulator fell over" in message


@pytest.mark.parametrize(
    ("algo", "options", "message"),
    [
        ("gres", {"population": 30}, "population=30 does not fit.*use population=32"),
        ("ars", {"population": 8, "top_directions": 5}, "top_directions=5"),
        ("es", {"policy": "cnn"}, "policy=cnn needs"),
        ("es", {"policy": "recurrent", "hidden": ""}, "needs a hidden layer"),
        ("es", {"sigma": float("nan")}, "sigma=nan"),
        ("es", {"steps": 5}, "steps=5 is less than one generation"),
        ("es", {"hidden": "1000000,1000000"}, r"about [\d,.]+ GiB.*hidden"),
        ("es", {"population": 10**10, "steps": 10**13}, r"about [\d,.]+ GiB.*population"),
        ("cem", {"covariance": "full", "hidden": "512,512"}, r"about [\d,.]+ GiB"),
        ("ppo", {"policy": "recurrent"}, "cannot use policy=recurrent"),
        ("ppo", {"use_sde": True}, "cannot use use_sde"),
    ],
)
def test_impossible_settings_are_refused_before_any_work(train, algo, options, message):
    with pytest.raises(GresError, match=message):
        train(algo, "CartPole-v1", out="run", **options)
    assert not Path("run").exists()


def halve(data):
    return data[: len(data) // 2]


def alter(data):
    return data.replace(b'"seed": 0', b'"seed": 1') if data.startswith(b"{") else data[:-1] + bytes([data[-1] ^ 1])


def renumber(data):
    return data.replace(b'format": 2', b'format": 3').replace(b'format\\": 2', b'format\\": 3')


@pytest.mark.parametrize(
    ("damage", "message"), [(halve, "cut off"), (alter, "was altered"), (renumber, "has format 3.*upgrade")]
)
@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("run.json", load),
        ("policy.safetensors", load),
        ("summary.json", report),
        ("checkpoint.safetensors", lambda run: resume(run, steps=9000)),
    ],
)
def test_a_damaged_folder_gets_a_clear_error(train, damage, message, name, use):
    path = train("es", "CartPole-v1", steps=500).dir / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(GresError, match=f"{name}.*{message}"):
        use(path.parent)
    assert (path.parent / "summary.json").exists()


@pytest.mark.parametrize(
    "change",
    [
        {"env": "trap:Trap-v0"},
        {"algo": "trap:Method"},
        {"wrappers": ["trap:Wrapper"]},
        {"settings": {"credit": "trap:credit"}},
        {"settings": {"policy": "trap:Policy"}},
    ],
)
def test_nothing_named_in_a_run_folder_is_imported(train, change):
    Path("trap.py").write_text("open('sprung', 'w')")
    folder = train("gres", "CartPole-v1", steps=500).dir
    manifest = read_json(folder / "run.json", "manifest")
    request = manifest["request"]
    manifest["request"] = request | change | {"settings": request["settings"] | change.get("settings", {})}
    write_json(folder / "run.json", manifest)
    load(folder)
    with pytest.raises(GresError, match=r"name it again with --.*trap:"):
        resume(folder, steps=5000)
    if change.keys() & {"env", "wrappers"}:
        with pytest.raises(GresError, match="name it again"):
            evaluate(folder)
    assert not Path("sprung").exists()


@pytest.mark.parametrize("algo", ["gres-plus", "ppo", "cma-es"])
def test_a_run_is_saved_and_opened_without_pickle(train, algo, monkeypatch):
    run = train(algo, "CartPole-v1", steps=2048)
    names = {path.name for path in run.dir.iterdir()} - {".lock"}
    assert names == {"run.json", "summary.json", "metrics.csv", "policy.safetensors", "checkpoint.safetensors"}
    monkeypatch.setattr(pickle, "load", None)
    assert resume(run.dir, steps=4096).steps > run.steps
