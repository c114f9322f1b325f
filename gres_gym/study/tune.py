"""`tune`: search an algorithm's settings with Optuna, and confirm the winner on new seeds."""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import tomli_w

from gres_gym.envs.identity import differences
from gres_gym.envs.naming import EnvSource
from gres_gym.errors import FolderError, UsageError, unknown
from gres_gym.formatting import settings_text
from gres_gym.imports import fits_a_command, import_extra
from gres_gym.runs.folder import RunFolder, claim, fresh_folder
from gres_gym.runs.hints import env_reference
from gres_gym.runs.storage import read_json, write_atomically, write_json
from gres_gym.runs.summary import Run
from gres_gym.runs.values import encoded
from gres_gym.study.journal import open_study
from gres_gym.study.pool import Runner, Work, pinned, runner, runs_at_once
from gres_gym.study.search_space import Range, middle, search_space, suggest
from gres_gym.training.display import open_display
from gres_gym.training.experiment import on_one_node, resolve
from gres_gym.training.presets import KWARG_TABLES, WRAPPER_LISTS
from gres_gym.training.request import Request, RunConfig, checked, label
from gres_gym.training.stored import stored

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


def _resolved(base: Request, settings: Mapping[str, Any]) -> RunConfig:
    with resolve(on_one_node(replace(base, settings={**base.settings, **settings}))) as experiment:
        return pinned(experiment, base.backend)


def _mean_scores(run_all: Runner, requests: Sequence[RunConfig], seeds: range, objective: str) -> list[float]:
    with tempfile.TemporaryDirectory() as scratch:
        works = [
            [Work(replace(request, seed=seed), Path(scratch, f"{number}-{seed}")) for seed in seeds]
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
    progress: bool | None = None,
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
    base = checked(Request, options | {"algo": algo, "env": env, "workers": options.get("workers") or 1})
    start = _resolved(base, {})
    if objective == "steps":
        if start.threshold is None:
            raise UsageError("this env has no threshold to count steps to; give one with --threshold")
        base, start = replace(base, target=start.threshold), replace(start, target=start.threshold)
    space = search_space(start.settings, base.settings, search or {})
    folder = Path(out or fresh_folder("tune", label(start.algo), label(start.env)))
    ranges = encoded({name: x._asdict() if isinstance(x, Range) else x for name, x in space.items()})
    question = {"request": stored(start), "space": ranges, "seeds": seeds, "objective": objective}
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    at_once = runs_at_once([start], cores)
    with (
        claim(folder, must_be_empty=not (folder / _INDEX).is_file()),
        runner(at_once, base.backend, base.address) as run_all,
        open_display(progress) as display,
    ):
        if not (folder / _INDEX).is_file():
            write_json(folder / _INDEX, question)
        elif change := _change(read_json(folder / _INDEX, "search"), question):
            raise FolderError(
                f"{folder} holds a search with other options ({change}); repeat those, or give a new folder"
            )
        study = open_study(optuna, folder / "trials.log", label(start.algo), max(4, trials // 4))
        for done, value, settings in _search(
            optuna, study, space, trials, -(-at_once // seeds), lambda x: _try(run_all, base, x, seeds, objective)
        ):
            display.log(f"trial {done}: score {value:.4g} with {settings_text(settings)}")
            display.stage(f"{done} of {trials} trials", done / (trials + 1))
            if on_trial:
                on_trial(done, value, settings)
        display.stage("the finalists compete on new seeds", trials / (trials + 1))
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


def _change(earlier: dict[str, Any], now: dict[str, Any]) -> str:
    """The first thing in which two searches differ. Where they run does not count."""
    requests = [search["request"] for search in (earlier, now)]
    if requests[0]["env_identity"] and (change := differences(*(request["env_identity"] for request in requests))):
        return change
    skipped = {"device", "workers", "env_module", "env_identity", "test_env_identity", "settings"}
    sides = [search | search["request"] | search["request"]["settings"] for search in (earlier, now)]
    # A setting that is unset today leaves the run to choose, so it fits whatever an older release stored.
    names = [name for name in sides[1] if name not in {*skipped, "request"} and name in sides[0]]
    unset = {
        name for name, value in requests[1]["settings"].items() if value is None and not requests[0]["env_identity"]
    }
    return next((name for name in names if name not in unset and sides[0][name] != sides[1][name]), "")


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
    study: Any,
    space: dict[str, Any],
    trials: int,
    batch_size: int,
    score: Callable[[list[dict[str, Any]]], list[float | None]],
) -> Iterator[tuple[int, float, dict[str, Any]]]:
    """Yields each finished trial: how many are done, its score and its settings."""
    states = optuna.trial.TrialState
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
            if value is not None:
                yield done, value, trial.params


def _write_config(path: Path, winner: RunConfig, base: Request) -> None:
    request = stored(winner)
    env = env_reference(request)
    values = {"algo": request["algo"], "env": env if fits_a_command(env) else None, "steps": winner.steps}
    # Left out, the schedule follows whatever budget the file is later used with.
    follows_budget = "decay_steps" not in base.settings and request["settings"]["decay_steps"] == winner.steps
    values |= request["settings"] | ({"decay_steps": None} if follows_budget else {})
    values |= {name: request[name] or None for name in WRAPPER_LISTS}
    for name in KWARG_TABLES:
        values[name] = {key: encoded(x, has_null=False) for key, x in getattr(winner, name).items()} or None
    write_atomically(path, tomli_w.dumps({name: x for name, x in values.items() if x is not None}).encode())
