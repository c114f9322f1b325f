"""Who does the learning that runs beside play, and what of it counts as training time."""

import os
import threading
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numba
import pytest

from gres_gym.algorithms import side_work
from gres_gym.algorithms.evolution import EvolutionLearner
from gres_gym.algorithms.side_work import SideWork
from gres_gym.rollout.workers import Processes


def test_learning_has_help_from_when_it_far_outlasts_play_until_play_outlasts_it(monkeypatch):
    clock, helped = threading.local(), []
    monkeypatch.setattr(side_work, "perf_counter", lambda: getattr(clock, "now", 0))

    def take(seconds):
        clock.now = getattr(clock, "now", 0) + seconds

    def learn(seconds, assistant):
        helped.append(bool(assistant.thread))
        take(seconds)

    with closing(SideWork(SimpleNamespace(size=2, give_way=lambda: None))) as side:
        for seconds in (1.2, 2, 1, 0.5, 1):
            with side.alongside(partial(learn, seconds)):
                take(1)
    assert helped == [False, False, True, True, False]


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity") or len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_a_helper_and_the_learner_share_out_the_cores_and_leave_the_caller_all():
    allowed, seen = os.sched_getaffinity(0), []
    with closing(SideWork(SimpleNamespace(size=2, give_way=lambda: None))) as side:
        for side._has_help in (True, False):
            with side.alongside(lambda x: seen.append((os.sched_getaffinity(0), x.start(os.sched_getaffinity, 0)()))):
                pass
    assert seen[0][0] and seen[0][1] == allowed - seen[0][0] != set()
    assert seen[1][0] == os.sched_getaffinity(0) == allowed


def test_compiling_is_noted_only_for_the_work_that_did_it():
    side, double, noted = SideWork(None), numba.njit(lambda x: 2 * x), []
    for _ in range(2):
        with side.alongside(lambda assistant: double(1)):
            pass
        noted.append(side.compile_seconds > 0)
    assert noted == [True, False]


def test_compiling_does_not_count_as_training(train, monkeypatch):
    advance, clock = EvolutionLearner.advance, [0]

    def slow(*arguments):
        clock[0] += 1000
        return (episodes := advance(*arguments)) and episodes._replace(compile_seconds=999)

    monkeypatch.setattr("gres_gym.training.loop.perf_counter", lambda: clock[0])
    monkeypatch.setattr(EvolutionLearner, "advance", slow)
    run = train("gres-plus", "Pendulum-v1", steps=1024, replay_ratio=0)
    assert run.train_seconds == run.generations == 2


@pytest.mark.skipif(not hasattr(os, "getpriority"), reason="Windows has no niceness")
def test_workers_give_way_only_once_there_is_learning_to_do_beside_them(train, monkeypatch):
    run, niceness = Processes.run, []

    def noted(pool, *arguments):
        niceness.append({os.getpriority(os.PRIO_PROCESS, process.pid) for process, _ in pool._workers})
        return run(pool, *arguments)

    monkeypatch.setattr(Processes, "run", noted)
    train("gres-plus", "Pendulum-v1", brief_replay=True, steps=2000, replay_start=1000, backend="gymnasium", workers=2)
    assert (niceness[2], niceness[-1]) == ({os.nice(0)}, {min(os.nice(0) + 7, 19)})
