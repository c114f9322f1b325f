"""The searches behind the presets, on seeds kept for tuning. Each prints what its winner changes.

python benchmarks/presets.py FOLDER [--algos NAME ...] [--tasks ID ...] [--cores N]
"""

import argparse
from pathlib import Path
from typing import Any

from gres_gym import tune
from gres_gym.training.presets import find_preset

# For es and gres alike: the step budget of a trial, the threshold, and the number of trials.
TASKS = {
    "CartPole-v1": (100_000, 475, 16),
    "Acrobot-v1": (200_000, -100, 16),
    "MountainCarContinuous-v0": (300_000, 90, 16),
    "MountainCar-v0": (2_000_000, -110, 16),
    "Pendulum-v1": (3_000_000, -200, 16),
    "LunarLanderContinuous-v3": (500_000, 200, 12),
    "LunarLander-v3": (500_000, 200, 12),
}
SEARCH = {"population": [8, 16, 32, 64], "sigma": "0.25:2.0", "learning_rate": "0.05:0.8"}

# gres-plus starts from its preset, and keeps what sets the cost of a step.
PLUS_COSTS = ("population", "group_size", "turn_length")
PLUS_SEARCH = {"sigma": "0.7:2.5", "learning_rate": "0.1:0.6", "trace_decay": "0.55:0.92", "drift": "0.15:0.6"}
PLUS_SEARCH |= {"drift_steps": "30:250", "damping": "0.05:0.5", "averaging": "0.3:0.85", "discount": "0.97:0.997"}


def options(algo: str, env: str) -> dict[str, Any]:
    steps, threshold, trials = TASKS[env]
    looks = {"eval_episodes": 10, "validation_episodes": 4}
    if algo != "gres-plus":
        effort = {"steps": steps, "trials": trials, "seeds": 2, "confirm_seeds": 3, "preset": False}
        return effort | {"threshold": threshold, "settings": looks, "search": SEARCH}
    preset = find_preset(algo, env)
    kept = {name: preset.settings[name] for name in PLUS_COSTS}
    effort = {"trials": 48, "seeds": 2, "confirm_seeds": 10}
    return effort | {"threshold": threshold, "settings": looks | kept, "search": PLUS_SEARCH}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--algos", nargs="+", default=["es", "gres", "gres-plus"])
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=list(TASKS), metavar="ID")
    parser.add_argument("--cores", type=int)
    arguments = parser.parse_args()
    for env in arguments.tasks:
        for algo in arguments.algos:
            out = arguments.folder / f"{algo}-{env}"
            tuned = tune(algo, env, objective="steps", out=out, cores=arguments.cores, **options(algo, env))
            before, after = 10**-tuned.starting_score, 10**-tuned.confirmed_score
            print(algo, env, f"{before:,.0f} to {after:,.0f} steps", tuned.settings, flush=True)
