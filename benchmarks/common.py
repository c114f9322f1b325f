"""What the benchmarks share: throw-away runs, peers in their own environments, and tables."""

import argparse
import json
import math
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import venv
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gymnasium as gym
from peers.stopwatch import Stopwatch

from gres_gym import Progress, Run, train

PEERS = Path(__file__).parent / "peers"
_PEER_PACKAGES = {
    "jax": ["evosax==0.3.2", "gymnax==1.1.0"],
    "jax-cuda": ["evosax==0.3.2", "gymnax==1.1.0", "jax[cuda12]"],
    "rltools": ["rltools==2.2.1", "box2d", "pygame-ce", "gymnasium[mujoco]"],
    "torch": ["torch==2.13.0", "evotorch==0.6.1", "sb3-contrib==2.9.2", "box2d", "pygame-ce", "gymnasium[mujoco]"],
}
# One short evaluation at the end, and none before: benchmarks of speed time training alone.
UNSCORED = {"eval_episodes": 1, "validation_episodes": 1, "checkpoint_seconds": 1e6}


def run(algo: str, env: Any, **options: Any) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        return train(algo, env, out=folder, **options)


def rate(algo: str, env: Any, settings: dict[str, Any] | None = None, **options: Any) -> float:
    """Training steps a second, for whole generations."""
    done = run(algo, env, settings=UNSCORED | (settings or {}), **options)
    return done.steps / done.train_seconds


def seconds_to(env: str, threshold: float, seed: int, **options: Any) -> float:
    """The training seconds that gres-plus needs on one core. Negative if its budget ran out first."""
    stopwatch = Stopwatch(gym.make(env), threshold)

    def goes_on(now: Progress) -> bool:
        if now.steps < stopwatch.next_steps:
            return True
        policy = now.policy()
        return not stopwatch.is_reached(now.steps, lambda observation: policy.predict(observation)[0])

    done = run("gres-plus", env, seed=seed, workers=1, settings=UNSCORED, callbacks=[goes_on], **options)
    return done.train_seconds if done.stopped_by == "callback" else -done.train_seconds


def middle_seconds(seconds: Sequence[float]) -> float:
    """The median of such seconds, among which a run that never got there is the slowest."""
    return sorted(seconds, key=lambda x: x if x > 0 else math.inf)[len(seconds) // 2]


def seconds_text(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds > 0 else f"over {-seconds:.3g} s"


def median_pair(ours: Callable[[], float], theirs: Callable[[], float]) -> tuple[float, float]:
    """Of three pairs of rates, that with the middle ratio. Taking turns evens out a machine whose speed drifts."""
    return sorted(((ours(), theirs()) for _ in range(3)), key=lambda pair: pair[0] / pair[1])[1]


def peer(environment: str, script: str, *arguments: Any) -> float:
    """The number that a peer's script prints last. Its environment is made on first use."""
    folder = PEERS / f".{environment}-env"
    python = folder / "bin" / "python"
    if not folder.exists():
        venv.create(folder, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *_PEER_PACKAGES[environment]], check=True)
    with tempfile.TemporaryDirectory() as scratch:
        command = [python.absolute(), (PEERS / script).absolute(), *map(str, arguments)]
        done = subprocess.run(command, capture_output=True, text=True, cwd=scratch, check=False)
    if done.returncode:
        sys.exit(f"{script} failed:\n{done.stderr}")
    return float(done.stdout.split()[-1])


def all_cores() -> int:
    return len(os.sched_getaffinity(0))


@contextmanager
def on_cores(count: int) -> Iterator[None]:
    """Hold this process, and the peers and workers that it starts, to the same few cores."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def hardware() -> str:
    names = [
        line.partition(":")[2].strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines()
        if "model name" in line
    ]
    return f"{names[0] if names else platform.machine()}, {all_cores()} cores, Python {platform.python_version()}"


def geometric_mean(values: Iterable[float]) -> float:
    return statistics.geometric_mean(list(values))


def markdown(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def replace_section(page: Path, name: str, text: str) -> None:
    """Rewrite what stands between `<!-- name -->` and `<!-- /name -->` in a docs page."""
    before, opening, rest = page.read_text(encoding="utf-8").partition(f"<!-- {name} -->\n")
    _, closing, after = rest.partition(f"<!-- /{name} -->")
    if not closing:
        sys.exit(f"{page} has no section marked {name}")
    page.write_text(f"{before}{opening}{text}\n{closing}{after}", encoding="utf-8")


def merged_into(path: Path, results: dict[str, Any]) -> dict[str, Any]:
    """Store these results in a JSON file, in place of any under the same names, and return all that it holds."""
    results = (json.loads(path.read_text(encoding="utf-8")) if path.exists() else {}) | results
    path.write_text(json.dumps(results) + "\n", encoding="utf-8")
    return results


def run_sections(sections: dict[str, Callable[[], str]], page: str, description: str) -> None:
    """The command line of a benchmark whose sections each make one table of a docs page."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", choices=[[], *sections], metavar="SECTION", help=", ".join(sections))
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    print(hardware())
    for name in arguments.sections or sections:
        table = sections[name]()
        print(f"\n## {name}\n\n{table}", flush=True)
        if arguments.write:
            replace_section(Path(__file__).parents[1] / "docs" / page, name, table)
