"""Time functional envs beside the same envs through Gymnasium, and in JAX under evosax. Linux only.

    python benchmarks/functional.py [SECTION ...] [--write]

With --write, the tables in docs/functional-envs.md are replaced.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import product

import functional_envs  # noqa: F401  It registers them.
from common import all_cores, markdown, on_cores, peer, rate, run_sections

from gres_gym.formatting import count


def speed() -> str:
    tables = []
    for cores in dict.fromkeys([1, all_cores()]):
        rows = []
        for env, population in product(("Inventory-v0", "Building-v0"), (512, 32)):
            with on_cores(cores):
                jax = peer("jax", "evosax_peer.py", env, 32, population, 1)
                for algo in ("es", "gres"):
                    ours, plain = (
                        rate(algo, env, {"population": population}, seconds=seconds, workers=cores, backend=backend)
                        for backend, seconds in (("compiled", 1), ("gymnasium", 2))
                    )
                    others = (f"{count(x)} (**{ours / x:.{digits}f}×**)" for x, digits in ((plain, 0), (jax, 1)))
                    rows.append([env, population, f"`{algo}`", count(ours), *others])
        heading = f"steps/s on {cores} core{'s' * (cores > 1)}"
        tables.append(markdown([heading, "population", "", "compiled", "through Gymnasium", "evosax"], rows))
    return "\n\n".join(tables)


def first_run() -> str:
    asked, pairs = "train --algo gres --env Pendulum-v1 --steps 20k", []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as scratch:
            command = [sys.executable, "-m", "gres_gym_cli", *asked.split()]
            empty_cache, clock = os.environ | {"NUMBA_CACHE_DIR": scratch}, [time.perf_counter()]
            for _ in range(2):
                subprocess.run(command, capture_output=True, cwd=scratch, env=empty_cache, check=True)
                clock.append(time.perf_counter())
        pairs.append((clock[1] - clock[0], clock[2] - clock[1]))
    first, second = map(statistics.median, zip(*pairs, strict=True))
    row = [f"`gres-gym {asked}`", f"{first:.1f}", f"{second:.1f}", f"**{first - second:.1f}**"]
    return markdown(["seconds, median of 3", "first run", "second run", "difference"], [row])


SECTIONS = {"speed": speed, "first-run": first_run}

if __name__ == "__main__":
    run_sections(SECTIONS, "functional-envs.md", __doc__)
