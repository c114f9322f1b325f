"""What the commands print. Results go to stdout and progress to stderr; a pipe gets plain lines."""

import os
import shlex
import sys
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from gres_gym.formatting import count, json_text, number, settings_text


def _console(file: Any) -> Console:
    # Markup is off so that users' names stay text, and a pipe's lines are never folded.
    return Console(file=file, markup=False, highlight=False, emoji=False, width=None if file.isatty() else 400)


class Output:
    def __init__(self, as_json: bool) -> None:
        self._json = None
        if as_json:  # Envs print too, also from C, so everything but the result is sent to stderr.
            self._json = os.fdopen(os.dup(1), "w")
            os.dup2(2, 1)
        self._console = _console(sys.stdout)

    def _printed_as_json(self, value: Any) -> bool:
        if self._json:
            print(json_text(value), file=self._json, flush=True)
        return self._json is not None

    def _say(self, text: str, style: str | None = None) -> None:
        self._console.print(text, style=style, soft_wrap=True)

    def _table(self, headings: list[str], lines: list[list[str]], justify: Literal["left", "right"] = "left") -> None:
        grid = Table(box=box.SIMPLE_HEAD if self._console.is_terminal else None, pad_edge=False, show_edge=False)
        for index, heading in enumerate(headings):
            grid.add_column(Text(heading), justify=justify if index else "left", overflow="fold", no_wrap=not index)
        for line in lines:
            grid.add_row(*map(Text, line))
        self._console.print(grid)

    def _figures(self, headings: list[str], lines: list[list[str]]) -> None:
        """A table of numbers. What is too wide for the terminal goes into another below, so that no number is split."""
        widths = [max(map(len, column)) for column in zip(headings, *lines, strict=True)]
        fitting = max(2, sum(width - 3 <= self._console.width for width in accumulate(x + 3 for x in widths)))
        self._table(headings[:fitting], [line[:fitting] for line in lines], "right")
        if headings[fitting:]:
            self._say("")
            self._figures([headings[0], *headings[fitting:]], [[line[0], *line[fitting:]] for line in lines])

    def _curve(self, run: Any) -> None:
        import plotext

        if len(points := run.training_curve()) > 2:
            (steps, returns), figure = zip(*points, strict=True), plotext.figure
            figure.plot_size(min(self._console.width, 90), 15)
            figure.theme("colorless")
            figure.draw(figure.signal(steps, returns, marker="braille").lines())
            ticks = [steps[-1] * quarter / 4 for quarter in range(1, 5)]
            figure.ruler("x").ticks(ticks, [count(tick) for tick in ticks])
            ticks = [min(returns) + (max(returns) - min(returns)) * quarter / 4 for quarter in range(5)]
            figure.ruler("y").ticks(ticks, [number(tick) for tick in ticks])
            figure.title("return of training episodes, by step")
            figure.show()

    def run(self, run: Any) -> None:
        if self._printed_as_json(run.model_dump()):
            return
        if self._console.is_terminal:
            self._curve(run)
        self._say(f"{run.algo} on {run.env}: {_score(run)}", "bold")
        where = f"{run.backend} back end, {run.device}" + (f" ×{run.workers}" if run.workers > 1 else "")
        self._say(
            f"{run.steps:,} training steps in {number(run.train_seconds)} s ({where}); "
            f"{number(run.total_seconds)} s in all"
        )
        self._say(
            f"{run.eval_steps:,} more steps for evaluation, {run.validation_steps:,} of them to choose the policy"
        )
        if run.stopped_by == "target":
            self._say(f"stopped on a confirmed return of {run.threshold:g}")
        self._notes(run)
        self._say(f"saved in {run.dir}")

    def _notes(self, score: Any) -> None:
        dropped = [f"{score.dropped_episodes:,} episodes were dropped for NaN"] if score.dropped_episodes else []
        for note in dropped + score.notes:
            self._say(f"note: {note}", "yellow")

    def score(self, score: Any) -> None:
        if not self._printed_as_json(score.model_dump()):
            self._say(_score(score) + (f"\nvideo in {score.video}" if score.video else ""))
            self._notes(score)

    def exported(self, path: Path) -> None:
        if not self._printed_as_json({"onnx": path}):
            self._say(f"wrote {path}; onnxruntime gives the same actions as predict")

    def comparison(self, comparison: Any) -> None:
        from gres_gym.study.cells import caption, table, with_interval  # `train` must not wait for SciPy.

        if self._printed_as_json([row.model_dump() for row in comparison.rows]):
            return
        for env, rows in comparison.tasks.items():
            self._say(f"\n{caption(env, rows)}", "bold")
            self._figures(*table(rows))
        if aggregate := comparison.aggregate():
            self._say("\nAll tasks, each scaled from its worst run (0) to its best (1)", "bold")
            self._figures(["algorithm", "IQM [95%]"], [[x.name, with_interval(x.iqm, x.interval)] for x in aggregate])
        self._say("\n" + "\n".join(comparison.verdicts()), "bold")
        for line in comparison.baseline_notes():
            self._say(line)
        self._say(f"report, curves and rows: {comparison.dir / 'report.html'}")

    def tuned(self, tuned: Any, objective: str) -> None:
        if self._printed_as_json(tuned._asdict()):
            return

        def spell(score: float) -> str:
            return f"return {number(score)}" if objective == "return" else f"{count(10**-score)} steps"

        if tuned.settings:
            self._say(f"best: {settings_text(tuned.settings)}", "bold")
            self._say(f"{spell(tuned.confirmed_score)} on new seeds ({spell(tuned.search_score)} in the search)")
        else:
            self._say("no trial beat the starting settings on new seeds", "bold")
        self._say(f"starting settings: {spell(tuned.starting_score)} on new seeds")
        self._say(f"use it with --config {shlex.quote(str(tuned.config))}")

    def algorithms(self, algorithms: list[dict[str, Any]], in_full: bool) -> None:
        if self._printed_as_json(algorithms):
            return
        if not in_full:
            lines = [
                [x["name"], x["summary"], f"{len(x['presets'])} tasks" if x["presets"] else "none"] for x in algorithms
            ]
            self._table(["algorithm", "what it is", "presets"], lines)
            self._say("\nFor one's settings and presets: gres-gym list NAME")
            return
        (algo,) = algorithms
        self._say(f"{algo['name']}: {algo['summary']}\n", "bold")
        self._table(
            ["setting", "default", "meaning"], [[name, x["default"], x["help"]] for name, x in algo["settings"].items()]
        )
        if algo["presets"]:
            self._say("")
            self._table(["preset", "values"], [[env, settings_text(values)] for env, values in algo["presets"].items()])


def _score(score: Any) -> str:
    error = "" if score.standard_error is None else f", standard error {number(score.standard_error)}"
    text = f"mean return {number(score.mean_return)} (deviation {number(score.std_return)}{error})"
    text += f" over {score.episodes} fresh episodes"
    if score.mean_length is not None:
        text += f"\nthey lasted {number(score.mean_length)} steps on average; {score.termination_rate:.0%} terminated"
    if score.success_rate is not None:
        text += f"; {score.success_rate:.0%} succeeded"
    if score.capped_episodes:
        text += f"; {score.capped_episodes} were cut at episode_cap={score.episode_cap:,} steps"
    return text
