"""`tune`: search an algorithm's settings with Optuna, and confirm the winner on new seeds."""

import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import tomli_w

from gres_gym.arenas.task import EnvSource
from gres_gym.errors import FolderError, UsageError, unknown
from gres_gym.imports import import_extra
from gres_gym.methods.settings import validate
from gres_gym.storage import read_json, write_atomically, write_json
from gres_gym.study.pool import Runner, Work, runner, runs_at_once
from gres_gym.study.search_space import middle, search_space, suggest
from gres_gym.training.folder import RunFolder, claim, fresh_folder
from gres_gym.training.job import prepare
from gres_gym.training.record import Run
from gres_gym.training.request import Request, label

# Far from the seeds that people train and compare on.
TRIAL_SEEDS, CONFIRMING_SEEDS = 10_000, 20_000
_FINALISTS = 3
_INDEX = "tune.json"


class Tuned(NamedTuple):
    config: Path
    """The TOML file, for `train(config=...)` and `compare(configs=[...])`."""
    settings: dict[str, Any]
    """What the winner changes. Empty if the starting settings held their own."""
    search_score: float
    confirmed_score: float
    starting_score: float
    """Of the starting settings, on the same new seeds."""


def _score(run: Run, objective: str, budget: int) -> float:
    """Higher is better. For steps it is −log₁₀, and a miss counts as twice the budget or worse."""
    if objective == "return" or run.threshold is None:
        return run.mean_return
    if run.threshold_steps is not None:
        return -math.log10(run.threshold_steps)
    return -math.log10(2 * budget) - math.log10(1 + max(run.threshold - run.mean_return, 0) / (abs(run.threshold) or 1))


def _resolved(base: Request, settings: Mapping[str, Any]) -> Request:
    with prepare(base.on_one_node().model_copy(update={"settings": base.settings | dict(settings)})) as job:
        return job.request.model_copy(update={"backend": base.backend})


def _mean_scores(run_all: Runner, requests: Sequence[Request], seeds: range, objective: str) -> list[float]:
    with tempfile.TemporaryDirectory() as scratch:
        works = [
            [Work(request.model_copy(update={"seed": seed}), Path(scratch, f"{number}-{seed}")) for seed in seeds]
            for number, request in enumerate(requests)
        ]
        list(run_all([work for row in works for work in row]))
        runs = [[RunFolder(work.folder).summary() for work in row] for row in works]
    return [
        float(np.mean([_score(run, objective, request.steps or run.steps) for run in row]))
        for row, request in zip(runs, requests, strict=True)
    ]


def tune(
    algo: Any = None,
    env: EnvSource | None = None,
    *,
    trials: int = 30,
    seeds: int = 3,
    confirm_seeds: int = 5,
    objective: Literal["return", "steps"] | str = "return",
    search: Mapping[str, Any] | None = None,
    cores: int | None = None,
    out: Path | str | None = None,
    on_trial: Callable[[int, float, dict[str, Any]], None] | None = None,
    **options: Any,
) -> Tuned:
    """Search settings, then let the best few and the starting ones compete on new seeds.

    Calling it again with the same `out` keeps the finished trials, and goes on up to `trials`.

    Args:
        seeds: Runs that each trial averages.
        objective: The final "return", or the "steps" to the threshold.
        search: Ranges to add or replace: "low:high", or a list of values. What `settings` fixes is not searched.
        options: Those of `train`.
    """
    optuna = import_extra("optuna", "tune", "tune")
    if objective not in ("return", "steps"):
        raise unknown("objective", objective, ("return", "steps"))
    if min(trials, seeds, confirm_seeds) < 1:
        raise UsageError(f"trials={trials}, seeds={seeds}, confirm_seeds={confirm_seeds}; give 1 or more of each")
    base = validate(
        Request,
        {"workers": 1} | {name: x for name, x in (options | {"algo": algo, "env": env}).items() if x is not None},
    )
    start = _resolved(base, {})
    if objective == "steps":
        if start.threshold is None:
            raise UsageError("this env has no threshold to count steps to; give one with --threshold")
        base, start = (request.model_copy(update={"target": start.threshold}) for request in (base, start))
    space = search_space(start.settings, base.settings, search or {})
    folder = Path(out or fresh_folder("tune", label(start.algo), label(start.env)))
    question = {"request": start.stored(), "space": repr(space), "seeds": seeds, "objective": objective}
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    at_once = runs_at_once([start], cores)
    with (
        claim(folder, must_be_empty=not (folder / _INDEX).is_file()),
        runner(at_once, base.backend, base.address) as run_all,
    ):
        if not (folder / _INDEX).is_file():
            write_json(folder / _INDEX, question)
        elif read_json(folder / _INDEX) != question:
            raise FolderError(f"{folder} holds a search with other options; repeat those, or give a new folder")
        study = _search(
            optuna,
            folder,
            space,
            trials,
            -(-at_once // seeds),
            on_trial,
            lambda batch: _try(run_all, base, batch, seeds, objective),
        )
        ranked = sorted(study.get_trials(states=[optuna.trial.TrialState.COMPLETE]), key=lambda trial: -trial.value)
        entrants = [(trial.params, trial.value) for trial in ranked[:_FINALISTS]]
        # The best of many noisy trials is mostly lucky, and the middle of the better ones is often better still.
        if len(better := ranked[: len(ranked) // 4]) >= _FINALISTS:
            typical = middle([trial.params for trial in better], space)
            with suppress(UsageError):  # Values from different trials may contradict each other.
                _resolved(base, typical)
                entrants.append((typical, float(np.mean([trial.value for trial in better]))))
        finalists: list[dict[str, Any]] = [{}, *(settings for settings, _ in entrants)]
        requests = [_resolved(base, settings) for settings in finalists]
        confirmed = _mean_scores(
            run_all, requests, range(CONFIRMING_SEEDS, CONFIRMING_SEEDS + confirm_seeds), objective
        )
        winner = int(np.argmax(confirmed))
        _write_config(folder / "best.toml", requests[winner], base)
    searched = entrants[winner - 1][1] if winner else confirmed[0]
    return Tuned(folder / "best.toml", finalists[winner], searched, confirmed[winner], confirmed[0])


def _try(run_all: Runner, base: Request, batch: list[dict[str, Any]], seeds: int, objective: str) -> list[float | None]:
    """A score for each choice of settings; None for one that contradicts itself."""
    requests = {}
    for index, settings in enumerate(batch):
        try:
            requests[index] = _resolved(base, settings)
        except UsageError:
            continue
    scores = dict(
        zip(
            requests,
            _mean_scores(run_all, list(requests.values()), range(TRIAL_SEEDS, TRIAL_SEEDS + seeds), objective),
            strict=True,
        )
    )
    return [scores.get(index) for index in range(len(batch))]


def _search(
    optuna: Any,
    folder: Path,
    space: dict[str, Any],
    trials: int,
    batch_size: int,
    on_trial: Any,
    score: Callable[[list[dict[str, Any]]], list[float | None]],
) -> Any:
    states, journal = optuna.trial.TrialState, optuna.storages.journal
    (folder / "trials.log.lock").unlink(missing_ok=True)  # The folder is ours, so any such lock is a dead process's.
    storage = optuna.storages.JournalStorage(journal.JournalFileBackend(str(folder / "trials.log")))
    study = optuna.create_study(study_name="tune", storage=storage, direction="maximize", load_if_exists=True)
    study.sampler = optuna.samplers.TPESampler(seed=len(study.trials), n_startup_trials=max(4, trials // 4))
    for trial in study.get_trials(states=[states.RUNNING]):
        study.tell(trial.number, state=states.FAIL)
    refused = 0
    while (done := len(study.get_trials(states=[states.COMPLETE]))) < trials:
        batch = [study.ask() for _ in range(min(batch_size, trials - done))]
        for trial, value in zip(batch, score([suggest(trial, space) for trial in batch]), strict=True):
            study.tell(trial, value, states.PRUNED if value is None else states.COMPLETE)
            refused, done = (refused + 1, done) if value is None else (0, done + 1)
            if refused > 50:
                raise UsageError(
                    f"the searched settings keep contradicting each other, as in {trial.params}; narrow them"
                )
            if value is not None and on_trial:
                on_trial(done, value, trial.params)
    return study


def _write_config(path: Path, winner: Request, base: Request) -> None:
    stored = winner.stored()
    values = {
        "algo": stored["algo"],
        "env": stored["env"] if isinstance(winner.env, str) else None,
        "steps": winner.steps,
    }
    # Left out, the schedule follows whatever budget the file is later used with.
    follows_budget = "decay_steps" not in base.settings and stored["settings"]["decay_steps"] == winner.steps
    values |= stored["settings"] | ({"decay_steps": None} if follows_budget else {})
    write_atomically(path, tomli_w.dumps({name: x for name, x in values.items() if x is not None}).encode())
