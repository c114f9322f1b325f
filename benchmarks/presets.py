"""The searches behind the es and gres presets, and ones around gres-plus's. Each prints what its winner changes.

python benchmarks/presets.py FOLDER [--algos NAME ...] [--tasks ID ...] [--cores N]
"""

import argparse
from itertools import product
from pathlib import Path
from typing import Any

from gres_gym import tune
from gres_gym.algorithms.gres_plus.method import GresPlusSettings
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

# gres-plus starts from its preset, and keeps its schedule and what sets the cost of a step. Its runs are so short that
# looking for the threshold would take most of the time, so a trial is scored by its return after these steps.
PLUS_STEPS = {
    "CartPole-v1": 4_000,
    "Pendulum-v1": 18_000,
    "LunarLanderContinuous-v3": 30_000,
    "LunarLander-v3": 45_000,
}
PLUS_KEPT = ("decay_steps", "population", "group_size", "turn_length")
# Each of these is searched within a factor of the preset's value, or of what that leaves to 1.
PLUS_FACTORS = {"sigma": 1.6, "learning_rate": 1.8, "drift": 1.7}
PLUS_REMAINDERS = {"gamma": 2, "gae_lambda": 1.6}


def options(algo: str, env: str) -> dict[str, Any]:
    steps, threshold, trials = TASKS[env]
    if algo != "gres-plus":
        episodes = {"eval_episodes": 10, "validation_episodes": 4}
        effort = {"steps": steps, "trials": trials, "seeds": 2, "confirm_seeds": 3, "preset": False}
        return effort | {"objective": "steps", "threshold": threshold, "settings": episodes, "search": SEARCH}
    preset = find_preset(algo, env)
    start = GresPlusSettings(
        **{"decay_steps": preset.steps, "gamma": 0.997, "gae_lambda": 0.82} | preset.settings
    ).model_dump()
    ranges = {name: (start[name] / x, start[name] * x) for name, x in PLUS_FACTORS.items()}
    ranges |= {name: (1 - (1 - start[name]) * x, 1 - (1 - start[name]) / x) for name, x in PLUS_REMAINDERS.items()}
    search = {name: ":".join(str(type(start[name])(x)) for x in ends) for name, ends in ranges.items()}
    settings = {"eval_episodes": 8} | {name: start[name] for name in PLUS_KEPT}
    effort = {
        "steps": PLUS_STEPS[env],
        "trials": 100 if PLUS_STEPS[env] < 20_000 else 60,
        "seeds": 3,
        "confirm_seeds": 16,
    }
    return effort | {"settings": settings, "search": search}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--algos", nargs="+", default=["es", "gres", "gres-plus"])
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=list(TASKS), metavar="ID")
    parser.add_argument("--cores", type=int)
    arguments = parser.parse_args()
    for env, algo in product(arguments.tasks, arguments.algos):
        if algo != "gres-plus" or env in PLUS_STEPS:
            out = arguments.folder / f"{algo}-{env}"
            tuned = tune(algo, env, out=out, cores=arguments.cores, **options(algo, env))
            print(
                algo, env, f"from {tuned.starting_score:.2f} to {tuned.confirmed_score:.2f}", tuned.settings, flush=True
            )
