"""A run as a notebook shows it, and the pieces that a comparison's plots and tables share with it."""

import base64
import io
from collections.abc import Callable, Sequence
from html import escape
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from gres_gym.formatting import count, number
from gres_gym.runs.summary import Run


def return_plot(title: str, x_label: str, height: float, draw: Callable[[Figure, Any], None]) -> bytes:
    """A PNG of what `draw` puts on the axes."""
    with rc_context({"text.parse_math": False, "font.size": 11}):
        figure = Figure(figsize=(6.4, height), dpi=130, layout="constrained")
        axes = figure.add_subplot(xlabel=x_label, ylabel="mean return", title=title)
        draw(figure, axes)
        axes.xaxis.set_major_formatter(lambda value, _: count(value) if value >= 1000 else f"{value:g}")
        axes.xaxis.set_minor_formatter(lambda value, _: "")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        picture = io.BytesIO()
        figure.savefig(picture, format="png")
    return picture.getvalue()


def html_section(headings: Sequence[str], lines: Sequence[Sequence[str]], env: str, picture: bytes) -> str:
    """A table above its curve."""
    rows = [[f"<th>{escape(x)}</th>" for x in headings], *([f"<td>{escape(x)}</td>" for x in line] for line in lines)]
    table = "".join(f"<tr>{''.join(row)}</tr>" for row in rows)
    source = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
    return f'<table>{table}</table><img width="560" alt="Return on {escape(env)} by training step" src="{source}">'


def html_paragraphs(lines: Sequence[str]) -> str:
    return "".join(f"<p>{escape(line)}</p>" for line in lines)


def run_html(run: Run) -> str:
    def draw(figure: Figure, axes: Any) -> None:
        if training := run.training_curve():
            axes.plot(*zip(*training, strict=True), alpha=0.6, label="training episodes")
        if run.curve:
            axes.plot([x.steps for x in run.curve], [x.mean_return for x in run.curve], ".-", label="validation")
        axes.plot(run.policy_steps, run.mean_return, "k*", markersize=11, label="final score")
        figure.legend(loc="outside lower center", ncols=3, frameon=False, fontsize=10)

    figures: dict[str, tuple[Any, Callable[[Any], str]]] = {
        "algorithm": (run.algo, str),
        "env": (run.env, str),
        "mean return": (run.mean_return, number),
        "standard error": (run.standard_error, number),
        "episodes": (run.episodes, count),
        "length": (run.mean_length, number),
        "terminated": (run.termination_rate, "{:.0%}".format),
        "success": (run.success_rate, "{:.0%}".format),
        "dropped": (run.dropped_episodes or None, count),
        "steps": (run.steps, count),
        "seconds": (run.train_seconds, number),
    }
    cells = {heading: spell(value) for heading, (value, spell) in figures.items() if value is not None}
    section = html_section([*cells], [[*cells.values()]], run.env, return_plot(run.env, "training steps", 3.4, draw))
    return section + html_paragraphs([*(f"note: {note}" for note in run.notes), f"saved in {run.dir}"])
