"""Learning curves: a thin line a seed, and a thick one for their interquartile mean."""

import io

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure

from gres_gym.formatting import count
from gres_gym.runs.summary import Run
from gres_gym.study.results import Row
from gres_gym.study.statistics import interquartile_mean

AXES = {"steps": "training steps", "seconds": "training seconds"}


def _curve(run: Run, axis: str) -> tuple[np.ndarray, np.ndarray]:
    """A run's evaluations of its policy, ending on the score of the one that it handed back."""
    points = np.array([*(p for p in run.curve if p.steps < run.steps), (run.steps, run.train_seconds, run.mean_return)])
    return np.maximum(points[:, 0 if axis == "steps" else 1], 1e-6), points[:, 2]


def curves(env: str, rows: list[Row], axis: str, names: list[str]) -> bytes:
    """A PNG. `names` lists the rows of all tasks, so that each keeps its colour from plot to plot."""
    with rc_context({"text.parse_math": False, "font.size": 11}):
        figure = Figure(figsize=(6.4, 4 + 0.25 * ((len(rows) + 1) // 2)), dpi=130, layout="constrained")
        axes, handles = figure.add_subplot(), []
        for row in rows:
            index = names.index(row.name)
            colour, dashes = colormaps["tab10"](index % 10), ["-", "--", ":", "-."][index // 10 % 4]
            seeds = [_curve(entry.run, axis) for entry in row.entries]
            for x, y in seeds:
                axes.plot(x, y, color=colour, alpha=0.3, linewidth=0.8, marker=".", markevery=[-1])
            grid = np.geomspace(max(x[0] for x, _ in seeds), max(x[-1] for x, _ in seeds), 80)
            middle = interquartile_mean([np.stack([np.interp(grid, x, y) for x, y in seeds], axis=1)])
            handles += axes.plot(grid, middle, dashes, color=colour, linewidth=2.4)
        for threshold in {row.threshold for row in rows if row.threshold is not None}:
            axes.axhline(threshold, color="0.3", linewidth=1, linestyle="--")
        axes.set(xscale="log", xlabel=AXES[axis], ylabel="mean return", title=env)
        axes.xaxis.set_major_formatter(lambda value, _: count(value) if value >= 1000 else f"{value:g}")
        axes.xaxis.set_minor_formatter(lambda value, _: "")
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        labels = [
            f" {row.name} ({row.backend})" for row in rows
        ]  # The space keeps a name like _mine from being hidden.
        figure.legend(
            handles,
            labels,
            loc="outside lower center",
            ncols=1 + (max(map(len, labels)) < 36),
            frameon=False,
            fontsize=10,
        )
        picture = io.BytesIO()
        figure.savefig(picture, format="png")
    return picture.getvalue()
