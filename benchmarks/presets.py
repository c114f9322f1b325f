"""The searches behind the `es` and `gres` presets: the same effort for each, on seeds kept for tuning.

python benchmarks/presets.py FOLDER [CORES]
"""

import sys
from pathlib import Path

from gres_gym import tune

# The step budget of a trial, the threshold, and the number of trials.
TASKS = {
    "CartPole-v1": (100_000, 475, 16),
    "Acrobot-v1": (200_000, -100, 16),
    "MountainCarContinuous-v0": (300_000, 90, 16),
    "MountainCar-v0": (2_000_000, -110, 16),
    "Pendulum-v1": (3_000_000, -200, 16),
    "LunarLanderContinuous-v3": (500_000, 200, 10),
    "LunarLander-v3": (500_000, 200, 10),
}
SEARCH = {"population": [8, 16, 32, 64], "sigma": "0.25:2.0", "learning_rate": "0.05:0.8"}

for env, (steps, threshold, trials) in TASKS.items():
    for algo in ("es", "gres"):
        tuned = tune(
            algo, env, steps=steps, threshold=threshold, objective="steps", trials=trials, seeds=2, confirm_seeds=3,
            preset=False, settings={"eval_episodes": 10}, search=SEARCH,
            out=Path(sys.argv[1], f"{algo}-{env}"), cores=int(sys.argv[2]) if sys.argv[2:] else None,
        )  # fmt: skip
        print(
            algo,
            env,
            f"{10**-tuned.starting_score:,.0f} to {10**-tuned.confirmed_score:,.0f} steps",
            tuned.settings,
            flush=True,
        )
