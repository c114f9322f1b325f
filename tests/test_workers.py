import itertools
import subprocess
import sys
import textwrap
import threading
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import psutil
import pytest
from toys import Echo, Failing, Spot, weights

from gres_gym import GresError, resume
from gres_gym.rollout import placement


def let_a_step_take(seconds, monkeypatch):
    ticks = itertools.count(step=seconds)
    monkeypatch.setattr("gres_gym.envs.probe.time", SimpleNamespace(perf_counter=lambda: next(ticks)))


def workers_alive():
    return [child for child in psutil.Process().children(recursive=True) if "popen_loky" in " ".join(child.cmdline())]


@pytest.mark.parametrize(
    ("algo", "env", "options"),
    [
        (
            "gres",
            lambda: gym.make("CartPole-v1"),
            {"steps": 8000, "population": 280, "episodes": 2, "action_noise": 0.2},
        ),
        ("gres-plus", "toys:Echo-v0", {"steps": 5000, "policy": "recurrent"}),
        (
            "gres-plus",
            lambda: gym.make("CartPole-v1"),
            {"steps": 5000, "population": 12, "group_size": 2, "turn_length": 3},
        ),
        ("es", "BipedalWalker-v3", {"steps": 900, "population": 6, "env_kwargs": {"max_episode_steps": 50}}),
        ("cem", Spot, {"steps": 600, "population": 24}),
        ("gres", "Acrobot-v1", {"steps": 200_000, "population": 512}),
    ],
)
def test_one_seed_gives_one_policy_with_any_number_of_workers(train, algo, env, options):
    workers = 2 if env is Spot else 3  # Each worker of a convolutional policy has to import torch.
    runs = [train(algo, env, workers=count, brief_replay=True, **options) for count in (1, workers)]
    assert [run.workers for run in runs] == [1, workers]
    assert (weights(runs[1]) == weights(runs[0])).all()
    assert (runs[1].steps, runs[1].mean_return) == (runs[0].steps, runs[0].mean_return)
    assert not workers_alive()


@pytest.mark.parametrize(
    ("step_seconds", "steps", "expected"), [(1e-6, 10**5, 1), (1e-3, 500, 1), (1e-3, 10**5, 3), (1e-7, 10**9, 1)]
)
def test_workers_are_started_only_where_they_repay_it(train, monkeypatch, step_seconds, steps, expected):
    monkeypatch.setattr(placement, "available_cores", lambda: 3)
    let_a_step_take(step_seconds, monkeypatch)
    assert train("es", Echo, steps=steps, callbacks=[lambda now: False]).workers == expected


@pytest.mark.parametrize(("target", "expected"), [(None, 2), (475, 1)])
def test_a_run_that_may_soon_meet_its_target_starts_no_workers(train, monkeypatch, target, expected):
    monkeypatch.setattr(placement, "available_cores", lambda: 2)
    let_a_step_take(8e-6, monkeypatch)
    run = train("gres-plus", "CartPole-v1", backend="gymnasium", target=target, callbacks=[lambda now: False])
    assert run.workers == expected


def test_an_env_that_cannot_be_sent_stays_in_one_process(train):
    lock = threading.Lock()

    def make():
        with lock:
            return Echo()

    assert train("es", make, steps=10**9, callbacks=[lambda now: False]).workers == 1
    with pytest.raises(GresError, match="cannot be sent to workers"):
        train("es", make, workers=2)


@pytest.mark.parametrize(
    ("how", "message"),
    [("raise", r"(?s)toys\.py.*the simulator fell over"), ("crash", "died with exit code 7"), ("hang", "hangs")],
)
def test_a_failing_worker_names_its_cause_and_leaves_a_good_checkpoint(train, how, message):
    fuse = Path("fuse").absolute()
    options = {
        "env_kwargs": {"how": how, "fuse": str(fuse)},
        "steps": 3000,
        "stall_seconds": 2,
        "checkpoint_seconds": 0,
    }
    with pytest.raises(GresError, match=message):
        train(
            "es",
            Failing,
            workers=2,
            out="run",
            callbacks=[lambda now: fuse.touch() if now.generation == 3 else None],
            **options,
        )
    assert not workers_alive()
    fuse.unlink()
    assert (weights(resume("run", env=Failing, workers=1)) == weights(train("es", Failing, **options))).all()


def test_a_script_needs_no_main_guard_and_may_register_its_own_env_and_method():
    Path("script.py").write_text(
        textwrap.dedent("""
        import gymnasium as gym, gres_gym, toys
        from gres_gym.algorithms.es import ES
        print("started")
        class Mine(toys.Echo): pass
        @gres_gym.register("mine")
        class Method(ES): pass
        gym.register("Mine-v0", "__main__:Mine")
        print(gres_gym.train("mine", "Mine-v0", steps=4000, workers=2).mean_return)
        print(gres_gym.compare("mine", "Mine-v0", steps=4000, seeds=2, cores=2).rows[0].returns)
        """)
    )
    assert subprocess.check_output([sys.executable, "script.py"], text=True).splitlines() == [
        "started",
        "8.0",
        "[8.0, 8.0]",
    ]
