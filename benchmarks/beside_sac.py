"""Training seconds to a return: the default gres-plus beside RLtools's SAC, on one core. Linux only.

    python benchmarks/beside_sac.py [ENV ...] [--seeds N] [--write]

With --write, those rows of the table in docs/results.md are replaced.
"""

import argparse
import statistics
from pathlib import Path
from typing import Any, NamedTuple

from common import (
    geometric_mean,
    markdown,
    merged_into,
    middle_seconds,
    on_cores,
    peer,
    replace_section,
    seconds_text,
    seconds_to,
)

RESULTS = Path(__file__).parent / "results" / "beside_sac.json"
PAGE = Path(__file__).parents[1] / "docs" / "results.md"
PATIENCE, LEAST_PATIENCE = 6, 60
"""SAC is stopped after this many times our seconds, but not before so many seconds."""
_WIDE = {"N_WARMUP_STEPS": 10_000, "ACTOR_HIDDEN_DIM": 128, "CRITIC_HIDDEN_DIM": 128}
_HALF_AS_OFTEN = {"CRITIC_TRAINING_INTERVAL": 2, "ACTOR_TRAINING_INTERVAL": 2, "OPTIMIZER_ALPHA": 2e-3}


class Task(NamedTuple):
    threshold: float
    sac_settings: dict[str, Any]


TASKS = {
    "Pendulum-v1": Task(-200, {}),
    "LunarLanderContinuous-v3": Task(200, {}),
    "HalfCheetah-v5": Task(7000, _WIDE),
    "Walker2d-v5": Task(3500, _WIDE),
}


def sac_seconds(env: str, seed: int, most: float) -> float:
    """The sooner of two settings. Negative if neither got there in `most` seconds."""
    threshold, usual = TASKS[env]
    best = -most
    for settings in (usual | _HALF_AS_OFTEN, usual):
        words = [f"{name}={value}" for name, value in settings.items()]
        seconds = peer("rltools", "rltools_peer.py", env, threshold, abs(best), seed, *words)
        print(env, seed, *words, seconds, flush=True)
        best = seconds if 0 < seconds < abs(best) else best
    return best


def measure(env: str, seeds: int) -> list[tuple[float, float]]:
    with on_cores(1):
        ours = [seconds_to(env, TASKS[env].threshold, seed, preset=False) for seed in range(seeds)]
        print(env, "ours", *ours, flush=True)
        most = max(PATIENCE * statistics.median(map(abs, ours)), LEAST_PATIENCE)
        return [(own, sac_seconds(env, seed, most)) for seed, own in enumerate(ours)]


def table(results: dict[str, list[tuple[float, float]]]) -> str:
    rows, ratios = [], []
    for env in (env for env in TASKS if env in results):
        ours, theirs = map(middle_seconds, zip(*results[env], strict=True))
        ratios.append(abs(theirs / ours))
        cells = map(seconds_text, (ours, theirs))
        bound = "under " if ours < 0 else "over " if theirs < 0 else ""
        rows.append([env, f"{TASKS[env].threshold:,}", len(results[env]), *cells, f"{bound}{ratios[-1]:.1f}×"])
    rows.append(["geometric mean", "", "", "", "", f"**{geometric_mean(ratios):.1f}×**"])
    return markdown(["task", "return", "seeds", "`gres-plus`", "RLtools's SAC", "sooner"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("envs", nargs="*", choices=[[], *TASKS], metavar="ENV", help=", ".join(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    results = {env: measure(env, arguments.seeds) for env in arguments.envs or TASKS}
    print(table(results))
    if arguments.write:
        results = merged_into(RESULTS, results)
        replace_section(PAGE, "beside-sac", table(results))
