"""Put the claims of the GrES paper, and the questions of Sigaud's slides, to the test.

    python benchmarks/study.py FOLDER [--only TASK ...] [--scale X] [--quick] [--cores N] [--write]

Each experiment is one `compare --vary` for each task, without presets, and its runs stop at the
task's threshold. Running it again goes on where it stopped. With --write, the tables and the plot
in docs/study.md are replaced.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from common import markdown, replace_section
from matplotlib.figure import Figure

from gres_gym import compare, resume_comparison
from gres_gym.formatting import count, number
from gres_gym.study.cells import with_interval
from gres_gym.study.results import Row
from gres_gym.study.statistics import interval

DOCS = Path(__file__).parents[1] / "docs"
# Step budget and threshold.
TASKS = {
    "Acrobot-v1": (500_000, -100),
    "MountainCarContinuous-v0": (1_000_000, 90),
    "Pendulum-v1": (5_000_000, -200),
    "LunarLanderContinuous-v3": (400_000, 200),
    "LunarLander-v3": (400_000, 200),
    "BipedalWalker-v3": (200_000, 300),
}
COMPILED, WITH_A_LANDER = list(TASKS)[:3], list(TASKS)[:4]
REAL = {"replay_ratio": 0}  # Without any one addition there is no replay, so the whole method has none either.
GROUP_SIZES, RECOMBINATIONS = [1, 2, 4, 8], ["gradient", "elite"]


class Experiment(NamedTuple):
    table: str
    algos: list[str]
    tasks: list[str]
    vary: dict[str, list[Any]]
    settings: dict[str, Any] = {}  # noqa: RUF012


EXPERIMENTS = {
    "groups": Experiment("groups", ["gres"], list(TASKS), {"recombination": RECOMBINATIONS, "group_size": GROUP_SIZES}),
    "small-es": Experiment("groups", ["es"], list(TASKS), {"population": [16, 8, 4]}),
    "layering": Experiment(
        "layering", ["gres"], list(TASKS), {"recombination": RECOMBINATIONS, "layering": [True]}, {"group_size": 4}
    ),
    "credit": Experiment("turns", ["gres"], WITH_A_LANDER, {"credit": ["own", "team"]}),
    "turn-length": Experiment("turns", ["gres"], WITH_A_LANDER, {"turn_length": [1, 5, 50]}),
    "no-advantage": Experiment("additions", ["gres-plus"], WITH_A_LANDER, {"credit": ["advantage", "paper"]}, REAL),
    "no-projection": Experiment("additions", ["gres-plus"], WITH_A_LANDER, {"projection": [False]}, REAL),
    "no-whitening": Experiment("additions", ["gres-plus"], WITH_A_LANDER, {"whitening": [False]}, REAL),
    "size": Experiment("size", ["fd", "cem", "cma-es"], COMPILED, {"hidden": ["4", "16x16", "64x64"]}),
    "ascent": Experiment(
        "adam", ["fd"], COMPILED, {"optimiser": ["sgd"], "learning_rate": [0.001, 0.01, 0.1]}, {"hidden": "8"}
    ),
    "adam": Experiment(
        "adam", ["fd"], COMPILED, {"optimiser": ["adam"], "learning_rate": [0.1, 0.3, 1.0]}, {"hidden": "8"}
    ),
    "covariance": Experiment(
        "adam", ["cma-es"], COMPILED, {"covariance": ["full", "diagonal"], "sigma": [0.25, 0.75, 2.0]}, {"hidden": "8"}
    ),
}
Results = dict[str, dict[str, Row]]
"""Rows by name, then by task."""


def run_experiment(experiment: Experiment, task: str, folder: Path, arguments: argparse.Namespace) -> list[Row]:
    if (folder / "compare.json").exists():
        return resume_comparison(folder, cores=arguments.cores).rows
    steps, threshold = TASKS[task]
    few = 1 if arguments.quick else 2 if task == "BipedalWalker-v3" else 5
    return compare(
        experiment.algos, task, seeds=2 if arguments.quick else 5, vary=experiment.vary, preset=False, target=threshold,
        steps=3000 if arguments.quick else round(steps * arguments.scale), cores=arguments.cores, out=folder,
        settings=experiment.settings | {"validation_episodes": few, "eval_episodes": 4 * few},
    ).rows  # fmt: skip


def to_threshold(row: Row, measure: str) -> tuple[float, float, float]:
    """The median over seeds, and its 95% bootstrap interval. A run that never got there is infinite."""
    values, never = -row.scores(measure), 1e30
    bounds = interval(lambda sample: np.median(sample[0], axis=-1), [np.minimum(values, never)]) or (np.nan, np.nan)
    return float(np.median(values)), *(np.inf if bound > never / 4 else bound for bound in bounds)  # type: ignore[return-value]


def cell(row: Row | None, measure: str = "threshold_steps") -> str:
    if row is None:
        return ""
    if row.threshold_steps is None:
        return f"{row.reached}/{row.seeds}; return {with_interval(row.iqm_return, row.interval)}"
    spell = count if measure == "threshold_steps" else number
    middle, low, high = ("never" if np.isinf(x) else spell(x) for x in to_threshold(row, measure))
    return f"**{middle}** [{low}, {high}]"


def table(results: Results, measure: str = "threshold_steps", tasks: Any = TASKS) -> str:
    tasks = [task for task in tasks if any(task in rows for rows in results.values())]
    lines = [[f"`{name}`", *(cell(rows.get(task), measure) for task in tasks)] for name, rows in results.items()]
    return markdown(["", *(task.rpartition("-")[0] for task in tasks)], lines)


def plot_group_sizes(results: Results, path: Path) -> None:
    """Where most runs reached the threshold, the steps that took; elsewhere the final return."""
    lines = {
        f"gres, {name}": [f"gres recombination={name} group_size={size}" for size in GROUP_SIZES]
        for name in RECOMBINATIONS
    }
    lines["es, population 32 / group size"] = [
        lines["gres, gradient"][0],
        *(f"es population={32 // size}" for size in GROUP_SIZES[1:]),
    ]
    figure = Figure(figsize=(10, 6), dpi=100, layout="constrained")
    for axes, task in zip(figure.subplots(2, 3).flat, results[lines["gres, elite"][0]], strict=False):
        rows = {label: [results[name][task] for name in names] for label, names in lines.items()}
        by_steps = np.mean([row.threshold_steps is not None for line in rows.values() for row in line]) > 0.5
        for label, line in rows.items():
            points = [
                to_threshold(row, "threshold_steps") if by_steps else (row.iqm_return, *(row.interval or ()))
                for row in line
            ]
            budget = line[0].entries[0].manifest["request"]["steps"]
            middle, low, high = np.transpose(points)
            (drawn,) = axes.plot(GROUP_SIZES, np.where(np.isinf(middle), np.nan, middle), "o-", label=label)
            axes.fill_between(
                GROUP_SIZES, np.minimum(low, budget), np.minimum(high, budget), color=drawn.get_color(), alpha=0.15
            )
        axes.set(title=task, xscale="log", yscale="log" if by_steps else "linear", xlabel="group size")
        axes.set_ylabel("steps to the threshold" if by_steps else "final return")
        axes.set_xticks(GROUP_SIZES, map(str, GROUP_SIZES))
        axes.set_xticks([], minor=True)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", default=[], metavar="NAME", help="tasks, tables, or both")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every step budget")
    parser.add_argument("--quick", action="store_true", help="a few steps on one task, to test this script")
    parser.add_argument("--cores", type=int)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    tasks = (
        ["MountainCarContinuous-v0"] if arguments.quick else [task for task in TASKS if task in arguments.only] or TASKS
    )
    wanted = [name for name in arguments.only if name not in TASKS]
    found: dict[str, Results] = {}
    for task in tasks:
        for name, experiment in EXPERIMENTS.items():
            if task in experiment.tasks and experiment.table in (wanted or [experiment.table]):
                for row in run_experiment(experiment, task, arguments.folder / name / task, arguments):
                    found.setdefault(experiment.table, {}).setdefault(row.name, {})[task] = row
                print("finished", name, task, flush=True)
    texts = {}
    if groups := found.get("groups"):
        plain = {
            f"gres recombination={name}": groups[f"gres recombination={name} group_size=4"] for name in RECOMBINATIONS
        }
        found["layering"] = plain | found.get("layering", {})
        found["turns"] = {"gres credit=paper turn_length=20": plain["gres recombination=gradient"]} | found.get(
            "turns", {}
        )
        texts["seconds"] = table(
            {name: rows for name, rows in groups.items() if "gradient" in name}, "threshold_seconds", COMPILED
        )
        plot_group_sizes(groups, (DOCS if arguments.write else arguments.folder) / "study-groups.png")
    texts |= {
        name: table(results, tasks=WITH_A_LANDER if name == "turns" else TASKS) for name, results in found.items()
    }
    for name, text in texts.items():
        print(f"\n## {name}\n\n{text}")
        if arguments.write:
            replace_section(DOCS / "study.md", name, text)


if __name__ == "__main__":
    main()
