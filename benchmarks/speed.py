"""Time gres-gym beside its peers, in one run on the same cores. Linux only.

    python benchmarks/speed.py [SECTION ...] [--write]

With --write, the tables in docs/performance.md are replaced.
"""

import pickle
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any
from unittest.mock import patch

import bare_loop
import psutil
from common import (
    UNSCORED,
    all_cores,
    geometric_mean,
    markdown,
    median_pair,
    on_cores,
    peer,
    rate,
    run,
    run_sections,
)
from replay_cores import replay_rates

from gres_gym.formatting import count
from gres_gym.rollout.workers import OneProcess
from gres_gym.training.registry import BUILT_IN

SECTIONS: dict[str, Callable[[], str]] = {}
CLASSIC = ("CartPole-v1", "Acrobot-v1", "MountainCar-v0", "MountainCarContinuous-v0")
BARE_STEPS = {
    "LunarLander-v3": 80_000,
    "BipedalWalker-v3": 55_000,
    "HalfCheetah-v5": 64_000,
    "Walker2d-v5": 30_000,
    "Ant-v5": 35_000,
}
GRES_GYM = str(Path(sys.executable).with_name("gres-gym"))


def section(measure: Callable[[], str]) -> Callable[[], str]:
    SECTIONS[measure.__name__.replace("_", "-")] = measure
    return measure


def _beside_evosax(cores: int, cells: list[tuple[str, int, int]]) -> str:
    rows, ratios = [], []
    with on_cores(cores):
        for env, width, population in cells:
            theirs, settings = (
                peer("jax", "evosax_peer.py", env, width, population, 1),
                {"hidden": (width, width), "population": population},
            )
            ours = [rate(algo, env, settings, seconds=1, preset=False, workers=cores) for algo in ("es", "gres")]
            ratios.append([x / theirs for x in ours])
            rows.append(
                [env, f"{width}×{width}", population, count(theirs), *(f"{count(x)} ({x / theirs:.1f}×)" for x in ours)]
            )
    rows.append(["geometric mean", "", "", "", *(f"**{geometric_mean(x):.1f}×**" for x in zip(*ratios, strict=True))])
    return markdown(
        [f"steps/s on {cores} core{'s' * (cores > 1)}", "policy", "population", "evosax", "`es`", "`gres`"], rows
    )


@section
def compiled() -> str:
    grid = list(product(["Pendulum-v1"], (16, 32, 64), (64, 512, 4096)))
    tables = [_beside_evosax(cores, grid) for cores in dict.fromkeys([1, all_cores()])]
    return "\n\n".join([*tables, _beside_evosax(1, [(env, 32, 512) for env in CLASSIC])])


@section
def bare() -> str:
    rows, cores = [], all_cores()
    for env, steps in BARE_STEPS.items():
        row = [env]
        for algo in ("es", "gres"):
            episodes = bare_loop.record(algo, env, steps)
            ours, theirs = median_pair(
                partial(rate, algo, env, steps=steps, preset=False, workers=cores),
                partial(bare_loop.bare_rate, env, episodes, cores),
            )
            row.append(f"{count(ours)} of {count(theirs)} (**{ours / theirs:.0%}**)")
        rows.append(row)
    return markdown(["steps/s, ours of the bare loop's", "`es`", "`gres`"], rows)


@section
def replay_cores() -> str:
    rows = []
    for env in ("HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5", "Humanoid-v5"):
        one, two = replay_rates(env)
        rows.append([env, count(one), f"{count(two)} (**{two / one:.2f}×**)"])
    return markdown(["steps/s", "one core", "two cores"], rows)


@section
def libraries() -> str:
    rows, counts = [], range(1, all_cores() + 1) if all_cores() <= 4 else (1, all_cores() // 2, all_cores())
    for env in ("CartPole-v1", "Pendulum-v1", "LunarLander-v3"):
        theirs = [
            max((peer("torch", "gym_peers.py", name, env, n, 3), n) for n in counts) for name in ("evotorch", "ars")
        ]
        ours = rate("es", env, {"population": 64}, seconds=4, preset=False, backend="gymnasium")
        rows.append([env, *(f"{count(x)} ({n})" for x, n in theirs), count(ours), f"**{ours / max(theirs)[0]:.1f}×**"])
    return markdown(["steps/s (best worker count)", "EvoTorch", "sb3-contrib ARS", "`es`", "ratio to the faster"], rows)


@section
def gpu() -> str:
    import torch

    if not torch.cuda.is_available():
        return "Not measured: the machine has no CUDA GPU."
    theirs, settings = peer("jax-cuda", "evosax_peer.py", "Pendulum-v1", 32, 65_536, 5), {"population": 65_536}
    ours = [rate("es", "Pendulum-v1", settings, seconds=5, preset=False, device="cuda") for _ in range(2)][-1]
    return markdown(
        ["steps/s", "evosax", "`es`"],
        [[torch.cuda.get_device_name(), count(theirs), f"{count(ours)} (**{ours / theirs:.1f}×**)"]],
    )


def _command_seconds(*words: str) -> float:
    times = []
    for _ in range(6):
        with tempfile.TemporaryDirectory() as scratch:
            began = time.perf_counter()
            subprocess.run([GRES_GYM, *words], capture_output=True, cwd=scratch, check=False)
            times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


@section
def commands() -> str:
    asked = ["--help", "train --stepz 5", "train --algo gres --env Pendulum-v1"]
    seconds = [_command_seconds(*text.split()) for text in asked]
    runs = [
        run("ppo", "Pendulum-v1", seed=seed, watch=True, steps=50_000, settings={"decay_steps": 100_000})
        for seed in range(3)
    ]
    theirs = statistics.median(done.threshold_seconds or float("inf") for done in runs)
    rows = [[f"`gres-gym {text}`", f"{x:.2f}"] for text, x in zip(asked, seconds, strict=True)]
    rows.append(["tuned PPO's training alone, to −200 on Pendulum (median of 3 seeds)", f"{theirs:.2f}"])
    rows.append(["the whole `train` command over that", f"**{seconds[-1] / theirs:.2f}×**"])
    return markdown(["", "seconds"], rows)


@section
def bank() -> str:
    from bank import forward_seconds, one_model_at_a_time, peak_bytes

    (ours, theirs), memory = forward_seconds(), [peak_bytes(layering) / 2**20 for layering in (False, True)]
    rows = [
        [
            "an action from each of 256 members, 32×32",
            f"{theirs * 1e6:.0f} µs, a torch model at a time",
            f"{ours * 1e6:.0f} µs",
            f"**{theirs / ours:.0f}×**",
        ]
    ]
    for env, backend in (("Pendulum-v1", "compiled"), ("Pendulum-v1", "gymnasium"), ("LunarLander-v3", "gymnasium")):
        theirs, ours = one_model_at_a_time(env), rate("es", env, seconds=1, preset=False, workers=1, backend=backend)
        rows.append(
            [
                f"`es` steps/s on {env}, {backend}, 1 core",
                f"{count(theirs)}, a torch model at a time",
                count(ours),
                f"**{ours / theirs:,.1f}×**",
            ]
        )
    rows.append(
        [
            "peak memory of 256 members, 8 layers of 256",
            f"{memory[0]:.0f} MiB unlayered",
            f"{memory[1]:.0f} MiB layered",
            f"**1/{memory[0] / memory[1]:.1f}**",
        ]
    )
    return markdown(["", "beside", "ours", "ratio"], rows)


@section
def shapes() -> str:
    hidden = [
        (),
        (32,),
        (15, 15),
        (16, 16),
        (17, 17),
        (31, 31),
        (32, 32),
        (33, 33),
        (63, 63),
        (64, 64),
        (65, 65),
        (32,) * 3,
        (32,) * 4,
        (32,) * 8,
    ]
    cells = [(x, 512) for x in hidden] + [((32, 32), population) for population in (2, 4, 8, 16, 32, 128)]
    rates = [
        rate("es", "Pendulum-v1", {"hidden": x, "population": n}, seconds=0.3, preset=False, workers=1)
        for x, n in cells
    ]
    rows = [["×".join(map(str, x)) or "linear", n, count(ours)] for (x, n), ours in zip(cells, rates, strict=True)]
    return markdown(["hidden", "population", "`es` steps/s, Pendulum, 1 core"], rows)


@section
def scaling() -> str:
    rows = []
    for algo, steps, population in (("es", 4_000_000, 512), ("gres", 4_000_000, 512), ("gres-plus", 200_000, 256)):
        times, resident = [], []
        for more_steps, more_members in ((1, 1), (10, 1), (10, 10)):
            settings = UNSCORED | {"population": population * more_members}
            settings |= {"replay_ratio": 0} if algo == "gres-plus" else {}
            times.append(
                run(
                    algo, "Pendulum-v1", steps=steps * more_steps, settings=settings, preset=False, workers=1
                ).train_seconds
            )
            resident.append(psutil.Process().memory_info().rss / 2**20)
        rows.append(
            [
                f"`{algo}`",
                f"{times[1] / times[0]:.1f}×",
                f"{times[2] / times[0]:.1f}×",
                f"{resident[1] - resident[0]:+.0f} MiB",
            ]
        )
    return markdown(
        ["", "time for 10× the steps", "time for 10× the population, same generations", "memory after 10× the steps"],
        rows,
    )


@section
def methods() -> str:
    rows, base = [], 0.0
    elsewhere = ("es", "gres", "gres-plus", "ppo", "a2c", "sac", "td3", "dqn")
    for algo in ["es", *(name for name in BUILT_IN if name not in elsewhere)]:
        runs = [run(algo, "CartPole-v1", steps=500_000, seed=seed, preset=False, workers=1) for seed in range(5)]
        ours = statistics.median(done.steps / done.train_seconds for done in runs)
        base = base or ours
        rows.append(
            [f"`{algo}`", f"{sum(done.mean_return >= 475 for done in runs)}/5", count(ours), f"{ours / base:.0%}"]
        )
    return markdown(["defaults, CartPole, 500k steps, 1 core", "seeds solved", "steps/s", "of `es`"], rows)


@section
def messages() -> str:
    """Ray workers get the very calls that one process does, so their size can be taken here."""
    rows, handle, sizes = [], OneProcess.run, list[tuple[int, int]]()

    def measured(pool: Any, calls: Any, catch_up: Any) -> Any:
        replies = handle(pool, calls, catch_up)
        if calls[0].role == "training":
            sizes.append((len(pickle.dumps(calls[0], 5)), len(pickle.dumps(replies[0], 5))))
        return replies

    for algo, settings in (
        ("es", {"population": 32}),
        ("es", {"population": 32, "hidden": (256, 256)}),
        ("gres", {"population": 128}),
        ("gres-plus", {}),
    ):
        with patch.object(OneProcess, "run", measured):
            done = run(algo, "HalfCheetah-v5", steps=32_000, settings=UNSCORED | settings, preset=False, workers=1)
        name = " ".join([f"`{algo}`", *(f"{key}={value}" for key, value in settings.items())])
        rows.append(
            [name, *(f"{x / 1000:.1f} kB" for x in sizes[-1]), f"{1000 * done.train_seconds / done.generations:.0f} ms"]
        )
    return markdown(["one worker's generation on HalfCheetah", "sent to it", "sent back", "its play"], rows)


if __name__ == "__main__":
    run_sections(SECTIONS, "performance.md", __doc__)
