"""Low-rank noise beside dense noise: speed, memory and learning.

    python benchmarks/low_rank.py [SECTION ...] [--write]

With --write, the tables in docs/low-rank.md are replaced. `speed` and `memory` need 6 GB of memory. `solving` and
`defaults` count steps, not time, and keep their runs in results/low_rank.json; delete that to make them again.
"""

import json
import math
import statistics
import time
import tracemalloc
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from common import UNSCORED, all_cores, markdown, rate, run, run_sections

from gres_gym.formatting import count

SECTIONS: dict[str, Callable[[], str]] = {}
RESULTS = Path(__file__).parent / "results" / "low_rank.json"
POPULATION, WIDTHS, RANKS = 1024, (256, 1024), (0, 1)
# Each kind of env, with the length of its episodes.
ENVS = {"Pendulum, compiled": 200, "CartPole, a vector env of 1,024 lanes": 50, "Pendulum, through Gymnasium": 200}
SIGMAS, TUNING_SEEDS, SEEDS = (1.0, 2.0), (1000, 1001), range(7)
# For each population: the budgets of a tuning run and of a reported one, and the learning rates to try.
SEARCHES = {128: (4_000_000, 4_000_000, (0.5, 1.0)), 1024: (10_000_000, 24_000_000, (1.0, 2.0, 4.0))}
# The threshold, and the budget.
TASKS = {"CartPole-v1": (475, 1_000_000), "Acrobot-v1": (-100, 2_000_000)}


def section(function: Callable[[], str]) -> Callable[[], str]:
    SECTIONS[function.__name__] = function
    return function


def _es(kind: str, width: int, rank: int, length: int, generations: int, **options: Any) -> Any:
    settings = UNSCORED | {"hidden": (width, width), "population": POPULATION, "noise_rank": rank}
    if "vector" in kind:
        env = gym.make_vec("CartPole-v1", POPULATION, max_episode_steps=length)
    else:
        env, options = "Pendulum-v1", options | {"env_kwargs": {"max_episode_steps": length}}
        options |= {"backend": "compiled" if "compiled" in kind else "gymnasium"}
    steps = generations * POPULATION * length
    return run("es", env, steps=steps, settings=settings, preset=False, device="cpu", progress=False, **options)


@section
def speed() -> str:
    rows = []
    for (kind, length), width in product(ENVS.items(), WIDTHS):
        cores = {} if "vector" in kind else {"workers": all_cores()}
        # The fused kernel sizes its threads by the generation before, so its first does not count.
        generations = 1 if "Gymnasium" in kind or ("vector" in kind and width > 256) else 2 if width > 256 else 8
        dense, low = (_last_rate(kind, width, rank, length, generations, **cores) for rank in RANKS)
        rows.append([kind, f"{width:,}×{width:,}", count(dense), f"{count(low)} (**{low / dense:.1f}×**)"])
    return markdown([f"steps/s of `es`, population 1,024, cores: {all_cores()}", "policy", "dense", "rank 1"], rows)


def _last_rate(*arguments: Any, **options: Any) -> float:
    """Over all generations but the first, if there are several."""
    marks = [(0, 0.0)]
    _es(*arguments, callbacks=[lambda now: marks.append((now.steps, now.train_seconds))], **options)
    steps, seconds = np.subtract(marks[-1], marks[1 if len(marks) > 2 else 0])
    return steps / seconds


def _peak_bytes(kind: str, width: int, rank: int) -> int:
    """The most that a run's second generation holds, of all that the run has allocated."""
    peaks = []

    def note(now: Any) -> None:
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.reset_peak()

    _es(kind, 8, rank, 2, 1, workers=1)  # Loads the code. With another seed below, the noise table is made anew.
    tracemalloc.start()
    _es(kind, width, rank, 2, 2, workers=1, seed=1, callbacks=[note])
    tracemalloc.stop()
    return peaks[1]


@section
def memory() -> str:
    rows = []
    for kind, width in product(ENVS, WIDTHS):
        dense, low = (_peak_bytes(kind, width, rank) / 1e6 for rank in RANKS)
        rows.append([kind, f"{width:,}×{width:,}", f"{dense:,.0f} MB", f"{low:,.0f} MB (**{low / dense:.2f}×**)"])
    return markdown(["peak memory of `es`, population 1,024, one process", "policy", "dense", "rank 1"], rows)


def _steps_to_solve(algo: str, env: str, target: float, budget: int, seed: int, **settings: Any) -> float:
    """Infinite if the budget ran out first."""
    key = " ".join([algo, env, *(f"{name}={value}" for name, value in sorted(settings.items())), f"seed={seed}"])
    known = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    if key not in known:
        settings |= {"hidden": (256, 256), "eval_episodes": 1, "checkpoint_seconds": 1e6}
        options = {"preset": False, "workers": 1, "device": "cpu", "progress": False}
        known[key] = run(
            algo, env, steps=budget, target=target, seed=seed, settings=settings, **options
        ).threshold_steps
        RESULTS.write_text(json.dumps(known, indent=1, sort_keys=True) + "\n")
    return known[key] or math.inf


def _summary(steps: list[float]) -> str:
    median = statistics.median(steps)
    return f"{count(median) if median < math.inf else 'never'}, {sum(x < math.inf for x in steps)}/{len(steps)}"


def _on_pendulum(population: int, rank: int, chosen: tuple[float, float], seeds: Iterable[int]) -> list[float]:
    settings = {"population": population, "momentum": 0.0, "sigma": chosen[0], "learning_rate": chosen[1]}
    budget = SEARCHES[population][0 if seeds is TUNING_SEEDS else 1]
    return [_steps_to_solve("es", "Pendulum-v1", -200, budget, seed, noise_rank=rank, **settings) for seed in seeds]


@section
def solving() -> str:
    rows = []
    for (population, (tuning_budget, budget, learning_rates)), rank in product(SEARCHES.items(), RANKS):
        costs = {
            chosen: np.minimum(_on_pendulum(population, rank, chosen, TUNING_SEEDS), 2 * tuning_budget).sum()
            for chosen in product(SIGMAS, learning_rates)
        }
        best = min(costs, key=costs.__getitem__)
        each = _on_pendulum(population, rank, best, SEEDS)
        listed = ", ".join(f"{x / 1e6:.1f}" if x < math.inf else "–" for x in each)
        rows.append([population, count(budget), f"rank {rank}" if rank else "dense", *best, listed, _summary(each)])
    settings = ["population", "budget", "noise", "sigma", "learning_rate"]
    return markdown([*settings, "each seed, millions", "median steps, seeds solved"], rows)


@section
def defaults() -> str:
    rows = []
    for (env, task), (algo, population) in product(TASKS.items(), (("es", 128), ("gres", 512))):
        sides = (
            [_steps_to_solve(algo, env, *task, seed, population=population, noise_rank=rank) for seed in SEEDS]
            for rank in RANKS
        )
        rows.append([env, f"`{algo}`", population, *(_summary(side) for side in sides)])
    return markdown(["median steps to solve, seeds solved", "method", "population", "dense", "rank 1"], rows)


def forward_rates(device: str, width: int, population: int, seconds: float) -> tuple[float, float, float]:
    """Rows a second through a plain network and through the bank, and the steps/s of whole generations."""
    import torch
    from bank import population_of

    from gres_gym.policy.architecture import Architecture
    from gres_gym.policy.normaliser import Scaling
    from gres_gym.population.bank import make_bank
    from gres_gym.population.torch_bank import fuse

    @torch.no_grad()
    def rows_a_second(work: Callable[[], torch.Tensor]) -> float:
        for _ in range(3):
            work().cpu()
        began, passes = time.perf_counter(), 0
        while time.perf_counter() < began + seconds:
            [work() for _ in range(50)][-1].cpu()  # Waits for the device.
            passes += 50
        return passes * population / (time.perf_counter() - began)

    env, settings = gym.make("Pendulum-v1"), {"hidden": (width, width), "population": population, "noise_rank": 1}
    layers = [torch.nn.Linear(3, width), torch.nn.Tanh(), torch.nn.Linear(width, width), torch.nn.Tanh()]
    plain = fuse(torch.nn.Sequential(*layers, torch.nn.Linear(width, 1)).to(device), device)
    architecture = Architecture(env.observation_space, env.action_space, "mlp", (width, width))
    bank, acting = make_bank(architecture, device), np.arange(population)
    bank.load(population_of(architecture, group_size=1, **settings), Scaling.identity(3))
    inputs, recurrent = torch.randn(population, 3, device=device), torch.zeros(population, 0, device=device)
    return (
        rows_a_second(lambda: plain(inputs)),
        rows_a_second(lambda: bank.act(inputs, acting, recurrent)),
        rate("es", "Pendulum-v1", settings | {"bank": "torch"}, seconds=seconds, preset=False, device=device),
    )


@section
def gpu() -> str:
    import torch

    if not torch.cuda.is_available():
        return "Not measured: the machine has no CUDA GPU."
    plain, *ours = forward_rates("cuda", 1024, 16_384, 5.0)
    row = [torch.cuda.get_device_name(), count(plain), *(f"{count(x)} (**{x / plain:.0%}**)" for x in ours)]
    return markdown(["steps/s", "a plain forward pass", "the bank at rank 1", "`es` on Pendulum"], [row])


if __name__ == "__main__":
    run_sections(SECTIONS, "low-rank.md", __doc__)
