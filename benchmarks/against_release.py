"""Steps a second of this checkout beside an earlier commit, taking turns on the same cores. Needs git.

python benchmarks/against_release.py [COMMIT] [--write]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from common import markdown, median_pair, replace_section

from gres_gym.formatting import count

ROOT = Path(__file__).parents[1]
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


def rate_of(source: Path, case: tuple[Any, ...]) -> float:
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(source), str(ROOT / "benchmarks")])}
    command = [sys.executable, "-P", "-c", _TIMED, json.dumps(case)]
    return float(subprocess.check_output(command, env=environment, text=True).split()[-1])


def table(commit: str) -> str:
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", commit, "gres_gym"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        for case in CASES:
            ours, theirs = median_pair(partial(rate_of, ROOT, case), partial(rate_of, Path(folder), case))
            name = " ".join([f"`{case[0]}`", *(f"{key}={value}" for key, value in case[4].items())])
            rows.append([name, *case[1:4], count(theirs), f"{count(ours)} (**{ours / theirs:.2f}×**)"])
    return markdown(
        ["steps/s", "env", "back end", "workers", "0.1.0" if commit == RELEASE_0_1_0 else commit, "now"], rows
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("commit", nargs="?", default=RELEASE_0_1_0)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    print(text := table(arguments.commit))
    if arguments.write:
        replace_section(ROOT / "docs" / "performance.md", "release", text)
