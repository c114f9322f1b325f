"""Learning curves: a thin line a seed, and a thick one for their interquartile mean."""

from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from gres_gym.runs.notebook import return_plot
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

    def draw(figure: Figure, axes: Any) -> None:
        handles = []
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
        axes.set_xscale("log")
        # The space keeps a name like _mine from being hidden.
        labels = [f" {row.name} ({row.backend})" for row in rows]
        columns = 1 + (max(map(len, labels)) < 36)
        figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False, fontsize=10)

    return return_plot(env, AXES[axis], 4 + 0.25 * ((len(rows) + 1) // 2), draw)
