"""From finished runs to the rows, odds and verdicts of a comparison."""

import math
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from gres_gym.formatting import number, spelled
from gres_gym.runs.summary import Run
from gres_gym.study import statistics
from gres_gym.study.statistics import Interval, clearly_better, interquartile_mean, interval
from gres_gym.training import registry


class Entry(NamedTuple):
    """One finished run, and the row that it belongs to."""

    name: str
    env: str
    run: Run
    manifest: dict[str, Any]


class Row(BaseModel):
    """One algorithm, with one choice of settings, on one task. Steps and times are medians over seeds."""

    name: str
    algo: str
    env: str
    backend: str
    device: str
    workers: int
    preset: bool
    seeds: int
    steps: int
    eval_steps: int
    train_seconds: float
    iqm_return: float
    interval: Interval | None
    returns: list[float]
    standard_error: float | None
    """Of one run's mean return, over its scoring episodes."""
    mean_length: float | None
    termination_rate: float | None
    success_rate: float | None
    dropped_episodes: int
    """In all its runs together."""
    threshold: float | None
    """None where the task has none, or the runs did not watch for it."""
    reached: int
    threshold_steps: float | None
    """None if the median run never got there."""
    threshold_seconds: float | None
    entries: list[Entry] = Field(exclude=True, repr=False)

    def scores(self, measure: str) -> np.ndarray:
        """One number a seed, higher being better. A run that never got there is worst, not dropped."""
        values = [getattr(entry.run, measure) for entry in self.entries]
        return np.array(values if measure == "mean_return" else [-math.inf if x is None else -x for x in values])


class Odds(NamedTuple):
    env: str | None
    """None for the average over all tasks."""
    name: str
    other: str
    probability: float
    interval: Interval | None


class Aggregate(NamedTuple):
    name: str
    iqm: float
    interval: Interval | None


def _row(entries: list[Entry]) -> Row:
    runs, first = [entry.run for entry in entries], entries[0]
    returns = [np.array([run.mean_return for run in runs])]
    watched = all(e.manifest["request"]["watch"] or e.manifest["request"]["target"] is not None for e in entries)

    def median(name: str) -> Any:
        middle = float(np.median([math.inf if getattr(run, name) is None else getattr(run, name) for run in runs]))
        return middle if math.isfinite(middle) else None

    def mean(name: str) -> Any:
        values = [getattr(run, name) for run in runs]
        return None if None in values else float(np.mean(values))

    return Row(
        **first.run.model_dump(include={"algo", "backend", "device", "workers", "preset"}),
        **{name: median(name) for name in ("train_seconds", "threshold_steps", "threshold_seconds")},
        **{name: mean(name) for name in ("standard_error", "mean_length", "termination_rate", "success_rate")},
        dropped_episodes=sum(run.dropped_episodes for run in runs),
        name=first.name,
        env=first.env,
        seeds=len(runs),
        steps=round(median("steps")),
        eval_steps=round(median("eval_steps")),
        iqm_return=float(interquartile_mean(returns)),
        interval=interval(interquartile_mean, returns),
        returns=returns[0].tolist(),
        threshold=first.run.threshold if watched else None,
        reached=sum(run.threshold_steps is not None for run in runs),
        entries=entries,
    )


def _winner(samples: dict[str, list[np.ndarray]]) -> str | None:
    """The one that is clearly better than every other, if any is."""
    for name, ours in samples.items():
        if all(clearly_better(ours, theirs) for other, theirs in samples.items() if other != name):
            return name
    return None


_MEASURES = {
    "mean_return": ("has the best final return", "final return"),
    "threshold_steps": ("reaches the threshold in the fewest steps", "steps to the threshold"),
    "threshold_seconds": ("reaches the threshold soonest", "seconds to the threshold"),
}


@dataclass
class Comparison:
    rows: list[Row]
    dir: Path
    """Holds report.html, the plots, rows.csv and rows.json."""
    command: str | None = None
    repeats: int = 0
    """Runs that have the seed and the very result of another in their row, and so count once."""

    @classmethod
    def of(cls, entries: list[Entry], folder: Path, command: str | None) -> "Comparison":
        groups: dict[str, dict[str, dict[Any, Entry]]] = {}
        for entry in entries:
            # One seed that gave one result twice is a copy or a repeat, and no further evidence.
            outcome = entry.run.seed, entry.run.steps, entry.run.mean_return, entry.run.std_return
            groups.setdefault(entry.env, {}).setdefault(entry.name, {}).setdefault(outcome, entry)
        rows = [_row([runs[key] for key in sorted(runs)]) for names in groups.values() for runs in names.values()]
        repeats = len({entry.run.dir.resolve() for entry in entries}) - sum(row.seeds for row in rows)
        return cls(rows, folder, command, repeats)

    @property
    def tasks(self) -> dict[str, list[Row]]:
        return {env: [row for row in self.rows if row.env == env] for env in dict.fromkeys(r.env for r in self.rows)}

    def _over_tasks(self) -> dict[str, list[np.ndarray]]:
        """Returns of those who ran every task, each task scaled from its worst run (0) to its best (1)."""
        samples: dict[str, list[np.ndarray]] = {}
        for rows in self.tasks.values():
            everyone = np.concatenate([row.returns for row in rows])
            finite = everyone[np.isfinite(everyone)] if np.isfinite(everyone).any() else np.zeros(1)
            for row in rows:
                scaled = 1 - (finite.max() - np.array(row.returns)) / (np.ptp(finite) or 1)
                samples.setdefault(row.name, []).append(scaled.clip(0, 1))
        return {name: sample for name, sample in samples.items() if len(sample) == len(self.tasks) > 1}

    def aggregate(self) -> list[Aggregate]:
        return [
            Aggregate(name, float(interquartile_mean(x)), interval(interquartile_mean, x))
            for name, x in self._over_tasks().items()
        ]

    def odds(self) -> list[Odds]:
        """The probability that one row's final return beats another's."""
        chance = statistics.probability_of_improvement
        tables: dict[str | None, dict[str, list[np.ndarray]]] = {None: self._over_tasks()}
        for env, rows in self.tasks.items():
            tables[env] = {row.name: [row.scores("mean_return")] for row in rows}
        return [
            Odds(
                env,
                name,
                other,
                float(chance(samples[name], samples[other])),
                interval(chance, samples[name], samples[other]),
            )
            for env, samples in tables.items()
            for name, other in permutations(samples, 2)
        ]

    def verdicts(self) -> list[str]:
        lines = []
        if len(samples := self._over_tasks()) > 1:
            winner = _winner(samples)
            lines.append(
                f"Over all tasks: {f'{winner} has the best' if winner else 'no clear winner on'} final return."
            )
        for env, rows in self.tasks.items():
            lines.append(f"{env}: {_verdict(rows)}{_early_ends(rows)}.")
        if self.repeats:
            lines.append(f"{self.repeats} more runs repeat the seed and the result of another, and count once.")
        return lines

    def baseline_notes(self) -> list[str]:
        """What each baseline was given, so that a reader can judge whether the comparison is fair."""
        return [f"{row.name} on {row.env} {_given(row)}." for row in self.rows if registry.is_baseline(row.algo)]

    def _repr_html_(self) -> str:
        from gres_gym.study.notebook import comparison_html

        return comparison_html(self)


_ABOUT_THE_RUN = {"decay_steps", "eval_episodes", "validation_episodes", "episode_cap"}
_ABOUT_THE_RUN |= {"checkpoint_seconds", "stall_seconds"}


def _given(row: Row) -> str:
    fields, settings = registry.find(row.algo).Settings.model_fields, row.entries[0].manifest["request"]["settings"]
    usual = {name: spelled(field.default) for name, field in fields.items() if name not in _ABOUT_THE_RUN}
    changes = [f"{name}={spelled(x)}" for name, x in settings.items() if spelled(x) != usual.get(name, spelled(x))]
    source = "started from the RL Zoo's preset" if row.preset else "had no preset"
    return f"{source}, and ran with Stable-Baselines3's defaults" + (
        f" but for {', '.join(changes)}" if changes else ""
    )


def _early_ends(rows: list[Row]) -> str:
    """Where every step costs, the best return may belong to a policy that only ends its episodes."""
    best, longest = max(rows, key=lambda row: row.iqm_return), max(row.mean_length or 0 for row in rows)
    is_early = (best.termination_rate or 0) > 0.5 and (best.mean_length or math.inf) < longest / 5
    if not (is_early and best.iqm_return < 0 and not best.success_rate):
        return ""
    return (
        f"; {best.name}'s episodes terminate after {number(best.mean_length or 0)} steps against {number(longest)}, "
        "so check that ending early is the aim"
    )


def _verdict(rows: list[Row]) -> str:
    if len(rows) == 1:
        return f"only {rows[0].name} ran, so there is nothing to compare"
    timed = len({row.threshold for row in rows}) == 1 and rows[0].threshold is not None
    measures = list(_MEASURES) if timed and any(row.reached for row in rows) else ["mean_return"]
    winners = {measure: _winner({row.name: [row.scores(measure)] for row in rows}) for measure in measures}
    parts = [f"{winner} {_MEASURES[measure][0]}" for measure, winner in winners.items() if winner]
    if open_questions := [_MEASURES[measure][1] for measure, winner in winners.items() if not winner]:
        too_few = " (that takes 4 seeds or more)" if max(row.seeds for row in rows) < 4 else ""
        parts.append(f"no clear winner on {', nor on '.join(open_questions)}{too_few}")
    if timed and len(measures) == 1:
        parts.append("no run reached the threshold")
    return "; ".join(parts)
