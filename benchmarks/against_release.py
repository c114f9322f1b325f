"""This checkout beside an earlier commit, taking turns on the same cores. Needs git.

    python benchmarks/against_release.py [COMMIT] [--write]                       # steps a second
    python benchmarks/against_release.py [COMMIT] [--write] --tasks ID ... [--seeds N] [--presets]

With --tasks it times gres-plus to their thresholds, and --write replaces those rows in docs/results.md.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

from common import markdown, median_pair, merged_into, middle_seconds, replace_section, seconds_text
from learning import TASKS

from gres_gym.formatting import count

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results" / "against_release.json"
RELEASE_0_1_0 = "2c877e8"
CASES: list[tuple[str, str, str, int, dict[str, Any]]] = [
    ("es", "Pendulum-v1", "compiled", 1, {"population": 512}),
    ("es", "Pendulum-v1", "compiled", 1, {"population": 64, "hidden": "16x16"}),
    ("gres", "Pendulum-v1", "compiled", 1, {"population": 64, "hidden": "16x16"}),
    ("gres", "Acrobot-v1", "compiled", 2, {"population": 512}),
    ("gres-plus", "Pendulum-v1", "compiled", 1, {}),
    ("es", "CartPole-v1", "gymnasium", 1, {}),
    ("gres", "LunarLander-v3", "gymnasium", 2, {}),
    ("gres-plus", "LunarLander-v3", "gymnasium", 2, {}),
]
# A long schedule keeps every generation like the first, however many fit into the time. 0.1.0 had no replay.
_TIMED = """
import json, sys, common, gres_gym
from pathlib import Path
algo, env, backend, workers, settings = json.loads(sys.argv[1])
settings |= {"decay_steps": 10**10}
if algo == "gres-plus" and Path(gres_gym.__file__).with_name("algorithms").exists():
    settings["replay_ratio"] = 0
print(common.rate(algo, env, settings, seconds=0.8, preset=False, backend=backend, workers=workers))
"""
_TO_THRESHOLD = """
import json, sys, common
env, threshold, seed, options = json.loads(sys.argv[1])
print(common.seconds_to(env, threshold, seed, **options))
"""


def measured(script: str, source: Path, case: tuple[Any, ...]) -> float:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(source), str(ROOT / "benchmarks")])}
    command = [sys.executable, "-P", "-c", script, json.dumps(case)]
    return float(subprocess.check_output(command, env=environment, text=True).split()[-1])


def rates(earlier: Path, name: str) -> str:
    rows = []
    for case in CASES:
        ours, theirs = median_pair(*(partial(measured, _TIMED, source, case) for source in (ROOT, earlier)))
        method = " ".join([f"`{case[0]}`", *(f"{key}={value}" for key, value in case[4].items())])
        rows.append([method, *case[1:4], count(theirs), f"{count(ours)} (**{ours / theirs:.2f}×**)"])
    return markdown(["steps/s", "env", "back end", "workers", name, "now"], rows)


def seconds_of(earlier: Path, env: str, seeds: int, presets: bool) -> list[list[float]]:
    """For each seed, the earlier commit's and this checkout's."""
    task = TASKS[env]
    threshold = task.threshold if presets else task.plain_threshold
    options = {} if presets else {"preset": False, "steps": task.plain_budget}
    cases = [(env, threshold, seed, options) for seed in range(seeds)]
    return [[measured(_TO_THRESHOLD, source, case) for source in (earlier, ROOT)] for case in cases]


def thresholds(results: dict[str, list[list[float]]], name: str) -> str:
    rows = []
    for env, settings in product(TASKS, ("default", "preset")):
        if pairs := results.get(f"{env} {settings}"):
            before, now = map(middle_seconds, zip(*pairs, strict=True))
            ratio = f"{now / before:.2f}×" if min(before, now) > 0 else ""
            rows.append([env, settings, len(pairs), seconds_text(before), seconds_text(now), ratio])
    return markdown(["task", "settings", "seeds", name, "now", "as long"], rows)


def main(arguments: argparse.Namespace, earlier: Path) -> None:
    archive = subprocess.check_output(["git", "archive", arguments.commit, "gres_gym"], cwd=ROOT)
    subprocess.run(["tar", "-x", "-C", earlier], input=archive, check=True)
    name = "0.1.0" if arguments.commit == RELEASE_0_1_0 else arguments.commit
    if not arguments.tasks:
        print(text := rates(earlier, name))
        if arguments.write:
            replace_section(ROOT / "docs" / "performance.md", "release", text)
        return
    settings = "preset" if arguments.presets else "default"
    results = {
        f"{env} {settings}": seconds_of(earlier, env, arguments.seeds, arguments.presets) for env in arguments.tasks
    }
    print(thresholds(results, name))
    if arguments.write:
        results = merged_into(RESULTS, results)
        replace_section(ROOT / "docs" / "results.md", "against-release", thresholds(results, name))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit", nargs="?", default=RELEASE_0_1_0)
    parser.add_argument("--tasks", nargs="+", choices=list(TASKS), metavar="ID")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--presets", action="store_true")
    parser.add_argument("--write", action="store_true")
    with tempfile.TemporaryDirectory() as folder:
        main(parser.parse_args(), Path(folder))
