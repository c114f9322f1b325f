"""One run of gres-plus on one core and on two. They take turns by generations, as a machine's speed drifts."""

import multiprocessing
from typing import Any

from common import UNSCORED, on_cores, run

from gres_gym import Progress

_FIRST_STEP, _LAST_STEP = 25_000, 45_000


def _timed(env: str, cores: int, ours: Any, theirs: Any, rate: Any) -> None:
    marks: list[tuple[int, float]] = []

    def take_turns(now: Progress) -> None:
        if now.steps >= _FIRST_STEP:  # The critic has warmed up, and the policy learns too.
            marks.append((now.steps, now.train_seconds))
            theirs.release()
            ours.acquire()

    settings = UNSCORED | {"decay_steps": 1_000_000, "replay_start": 5000}
    with on_cores(cores):
        run("gres-plus", env, steps=_LAST_STEP, settings=settings, preset=False, workers=cores, callbacks=[take_turns])
    rate.value = (marks[-1][0] - marks[0][0]) / (marks[-1][1] - marks[0][1])
    theirs.release()


def replay_rates(env: str) -> list[float]:
    """Steps a second on one core, and on two."""
    context = multiprocessing.get_context("spawn")
    turns, rates = [context.Semaphore(0) for _ in range(2)], [context.Value("d") for _ in range(2)]
    processes = [context.Process(target=_timed, args=(env, n + 1, turns[n], turns[1 - n], rates[n])) for n in range(2)]
    processes[0].start()
    turns[1].acquire()  # It has come to its first turn, and waits for the other to come to its own.
    processes[1].start()
    for process in processes:
        process.join()
    return [rate.value for rate in rates]
