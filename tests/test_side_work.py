"""Who does the learning that runs beside play, and what of it counts as training time."""

import os
from contextlib import closing
from types import SimpleNamespace

import numba
import pytest

from gres_gym.algorithms import side_work
from gres_gym.algorithms.evolution import EvolutionLearner
from gres_gym.algorithms.side_work import SideWork
from gres_gym.rollout.workers import Processes


@pytest.mark.parametrize(
    ("workers", "env_seconds", "assisted"), [(1, 0.1, False), (2, 0.1, True), (2, 1, False), (4, 1, True)]
)
def test_learning_gets_an_assistant_once_it_has_far_outlasted_play(monkeypatch, workers, env_seconds, assisted):
    monkeypatch.setattr(side_work, "thread_time", iter(range(9)).__next__)  # The work takes a second.
    threads = []
    with closing(SideWork(SimpleNamespace(size=workers, give_way=lambda: None))) as side:
        for _ in range(2):
            with side.alongside(lambda assistant: threads.append(bool(assistant.thread)), env_seconds):
                pass
    assert threads == [False, assisted]


def test_compiling_is_noted_only_for_the_work_that_did_it():
    side, double, noted = SideWork(None), numba.njit(lambda x: 2 * x), []
    for _ in range(2):
        with side.alongside(lambda assistant: double(1), 0):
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
