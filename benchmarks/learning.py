"""Measure how soon gres-plus learns, and rewrite the tables in docs/results.md.

    python benchmarks/learning.py [SECTION ...] [--tasks ID ...] [--seeds N] [--again]

Each run's figures are kept in benchmarks/results/learning.json. A run that is there is not repeated
without --again, so the work can be done in parts. With --seeds 0 only the tables are rewritten.
The tasks of other suites need `pip install 'shimmy[dm-control]' minigrid minatar`.
"""

import argparse
import importlib
import json
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from common import geometric_mean, markdown, replace_section, run

from gres_gym.formatting import count

RESULTS = Path(__file__).parent / "results" / "learning.json"
PAGE = Path(__file__).parents[1] / "docs" / "results.md"


class Task(NamedTuple):
    threshold: float
    plain_threshold: float
    plain_budget: int
    """The threshold and the budget without a preset."""
    is_timed: bool = False
    """Whether it is timed beside tuned PPO."""


TASKS = {
    "CartPole-v1": Task(475, 475, 500_000, is_timed=True),
    "Acrobot-v1": Task(-100, -100, 500_000, is_timed=True),
    "Pendulum-v1": Task(-200, -200, 500_000, is_timed=True),
    "MountainCarContinuous-v0": Task(90, 90, 500_000, is_timed=True),
    "MountainCar-v0": Task(-110, -125, 500_000),
    "LunarLander-v3": Task(200, 200, 500_000, is_timed=True),
    "LunarLanderContinuous-v3": Task(200, 200, 500_000, is_timed=True),
    "BipedalWalker-v3": Task(300, 240, 2_000_000),
    "Hopper-v5": Task(3000, 2400, 2_000_000),
    "Swimmer-v5": Task(340, 272, 2_000_000),
    "HalfCheetah-v5": Task(4800, 3840, 2_000_000, is_timed=True),
}
CLASSIC, CLASSIC_AND_LANDERS = list(TASKS)[:5], list(TASKS)[:7]
HELD_OUT = {
    "InvertedPendulum-v5": 20_000,
    "Pusher-v5": 100_000,
    "HumanoidStandup-v5": 50_000,
    "dm_control/cheetah-run-v0": 100_000,
    "dm_control/quadruped-walk-v0": 100_000,
    "dm_control/reacher-easy-v0": 100_000,
    "FrozenLake8x8-v1": 100_000,
    "Blackjack-v1": 50_000,
    "MiniGrid-LavaGapS5-v0": 40_000,
    "MinAtar/Asterix-v1": 100_000,
}
"""Tasks that have no part in any choice of settings, and our budget on each."""
BUDGETS = {
    "Pendulum-v1": 6_000,
    "InvertedDoublePendulum-v5": 50_000,
    "Reacher-v5": 200_000,
    "HalfCheetah-v5": 1_000_000,
    "Hopper-v5": 1_000_000,
    "Walker2d-v5": 1_000_000,
    "Ant-v5": 1_000_000,
    "Humanoid-v5": 1_000_000,
    "dm_control/walker-walk-v0": 200_000,
    "dm_control/cartpole-swingup-v0": 100_000,
    "dm_control/finger-spin-v0": 100_000,
    "Taxi-v4": 300_000,
    "CliffWalking-v1": 100_000,
    "FrozenLake-v1": 200_000,
    "MiniGrid-Empty-Random-5x5-v0": 20_000,
    "MiniGrid-DoorKey-5x5-v0": 60_000,
    "MinAtar/Breakout-v1": 1_000_000,
}
"""Tasks that are scored by their return after so many steps."""
LUCKY = ("Blackjack-v1", "FrozenLake-v1", "FrozenLake8x8-v1", "Taxi-v4")
"""Their episodes are short, and their returns owe much to chance."""


class PayAtEnd(gym.Wrapper):
    """Holds back every reward until the episode's last step."""

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self._owed = 0.0
        return self.env.reset(**options)

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._owed += float(reward)
        return observation, self._owed if terminated or truncated else 0.0, terminated, truncated, info


def rewards_times_1000(env: gym.Env) -> gym.Env:
    return gym.wrappers.TransformReward(env, lambda reward: 1000 * float(reward))


def rewards_plus_10(env: gym.Env) -> gym.Env:
    return gym.wrappers.TransformReward(env, lambda reward: float(reward) + 10)


def observations_plus_100(env: gym.Env) -> gym.Env:
    space = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
    return gym.wrappers.TransformObservation(env, lambda observation: observation + 100, space)


def actions_0_to_500(env: gym.Env) -> gym.Env:
    return gym.wrappers.RescaleAction(env, np.float32(0), np.float32(500))


# The task, what is changed, the wrapper that changes it, the threshold in the new units, and the budget.
VARIANTS = [
    ("Pendulum-v1", "rewards × 1,000", rewards_times_1000, -200_000, 500_000),
    ("Pendulum-v1", "rewards + 10", rewards_plus_10, 1800, 500_000),
    ("Pendulum-v1", "observations + 100", observations_plus_100, -200, 500_000),
    ("Pendulum-v1", "actions in [0, 500]", actions_0_to_500, -200, 500_000),
    ("CartPole-v1", "rewards × 1,000", rewards_times_1000, 475_000, 500_000),
    ("CartPole-v1", "observations + 100", observations_plus_100, 475, 500_000),
    ("CartPole-v1", "paid at the end", PayAtEnd, 475, 1_000_000),
    ("LunarLanderContinuous-v3", "paid at the end", PayAtEnd, 200, 1_000_000),
]
ABLATIONS: dict[str, dict[str, Any]] = {
    "drift=0": {"drift": 0},
    "curiosity=0": {"curiosity": 0},
}


class Outcome(NamedTuple):
    reached: bool
    steps: int
    seconds: float
    mean_return: float


@dataclass
class Bench:
    tasks: Sequence[str] | None = None
    seeds: int = 0
    again: bool = False
    _done: set[str] = field(default_factory=set)

    def outcomes(self, label: str, algo: str, env: str, most_seeds: int = 5, **options: Any) -> list[Outcome]:
        """One for each seed that has been run under this label, after running those that are due."""
        name = f"{algo} | {env} | {label}"
        options["settings"] = {"eval_episodes": 20} | options.get("settings", {})
        for seed in range(min(self.seeds, most_seeds) if not self.tasks or env in self.tasks else 0):
            key = f"{name} | {seed}"
            if key in self._done or (key in _stored() and not self.again):
                continue
            done = run(algo, env, seed=seed, workers=1, device="cpu", **_suite_options(env) | options)
            figures = round(done.train_seconds, 4), round(done.mean_return, 3)
            outcome = Outcome(done.threshold_steps is not None, done.steps, *figures)
            _store(key, outcome)
            self._done.add(key)
            print(key, outcome, flush=True)
        return [Outcome(*row) for key, row in _stored().items() if key.rpartition(" | ")[0] == name]

    def with_preset(self, algo: str, env: str) -> list[Outcome]:
        return self.outcomes("preset", algo, env, target=TASKS[env].threshold)

    def without_preset(self, algo: str, env: str, label: str = "default", **options: Any) -> list[Outcome]:
        usual: dict[str, Any] = {"target": TASKS[env].plain_threshold, "steps": TASKS[env].plain_budget}
        return self.outcomes(label, algo, env, preset=False, **usual | options)


def _suite_options(env: str) -> dict[str, Any]:
    """Import the suite that registers this env, and say how to wrap it."""
    if env.startswith("dm_control"):
        importlib.import_module("shimmy")
    if env.startswith("MinAtar") and env not in gym.registry:
        importlib.import_module("minatar.gym").register_envs()
    if env.startswith("MiniGrid"):
        return {"wrappers": [importlib.import_module("minigrid.wrappers").ImgObsWrapper]}
    return {}


def _stored() -> dict[str, list[Any]]:
    return json.loads(RESULTS.read_text(encoding="utf-8")) if RESULTS.exists() else {}


def _store(key: str, outcome: Outcome) -> None:
    rows = [f"{json.dumps(name)}: {json.dumps(row)}" for name, row in sorted((_stored() | {key: outcome}).items())]
    RESULTS.parent.mkdir(exist_ok=True)
    RESULTS.write_text("{\n" + ",\n".join(rows) + "\n}\n", encoding="utf-8")


def median(outcomes: Sequence[Outcome], cost: str = "steps") -> float:
    """The cost of reaching the threshold. A run that never did counts as infinite; no runs give NaN."""
    costs = [getattr(outcome, cost) if outcome.reached else math.inf for outcome in outcomes]
    return statistics.median(costs) if costs else math.nan


def median_return(outcomes: Sequence[Outcome]) -> str:
    if not outcomes:
        return "not run"
    middle = statistics.median(outcome.mean_return for outcome in outcomes)
    return f"{middle:,.{0 if abs(middle) >= 100 else 2}f} ({len(outcomes)})"


def median_seconds(outcomes: Sequence[Outcome]) -> str:
    return f"{statistics.median(outcome.seconds for outcome in outcomes):,.1f}" if outcomes else ""


def steps_cell(outcomes: Sequence[Outcome]) -> str:
    if not outcomes:
        return "not run"
    share = f"{sum(outcome.reached for outcome in outcomes)}/{len(outcomes)}"
    if math.isfinite(median(outcomes)):
        return f"{count(median(outcomes))} ({share})"
    last = statistics.median(outcome.mean_return for outcome in outcomes)
    return f"over {count(max(outcome.steps for outcome in outcomes))} ({share}; return {last:,.0f})"


def presets(bench: Bench) -> str:
    rows = [[env, task.threshold, steps_cell(bench.with_preset("gres-plus", env))] for env, task in TASKS.items()]
    return markdown(["task", "threshold", "steps"], rows)


def defaults(bench: Bench) -> str:
    rows = [
        [env, task.plain_threshold, count(task.plain_budget), steps_cell(bench.without_preset("gres-plus", env))]
        for env, task in TASKS.items()
    ]
    return markdown(["task", "threshold", "budget", "steps"], rows)


def defaults_es(bench: Bench) -> str:
    rows = [[env, *(steps_cell(bench.without_preset(algo, env)) for algo in ("gres-plus", "es"))] for env in TASKS]
    return markdown(["steps", "`gres-plus`", "`es`"], rows)


def units(bench: Bench) -> str:
    rows = []
    for env, change, wrapper, threshold, steps in VARIANTS:
        outcomes = bench.without_preset("gres-plus", env, change, wrappers=[wrapper], target=threshold, steps=steps)
        rows.append([env, change, count(steps), steps_cell(outcomes)])
    return markdown(["task", "change", "budget", "steps"], rows)


def _is_a_robot(env: str) -> bool:
    return env.endswith("v5") or env.startswith("dm_control")


def _scoring(env: str) -> dict[str, Any]:
    return {"eval_episodes": 20 if _is_a_robot(env) else 1000 if env in LUCKY else 100}


def returns(bench: Bench) -> str:
    rows = []
    for env, steps in BUDGETS.items():
        options = {"steps": steps, "preset": False, "settings": _scoring(env)}
        whole, real = bench.outcomes("budget", "gres-plus", env, 5 if steps <= 200_000 else 3, **options), []
        if steps < 1_000_000:
            options["settings"] = _scoring(env) | {"replay_ratio": 0}
            real = bench.outcomes("budget, no replay", "gres-plus", env, 1, **options)
        rows.append(
            [env, count(steps), median_return(whole), median_seconds(whole), median_return(real) if real else ""]
        )
    return markdown(["task", "steps", "return (seeds)", "seconds", "with `replay_ratio=0`"], rows)


def held_out(bench: Bench) -> str:
    """The baselines train for as many seconds as we took."""
    rows = []
    for env, steps in HELD_OUT.items():
        options: dict[str, Any] = {"preset": False, "settings": _scoring(env)}
        ours = bench.outcomes("equal seconds", "gres-plus", env, 3, steps=steps, **options)
        options["seconds"] = statistics.median(outcome.seconds for outcome in ours) if ours else None
        off_policy = "sac" if _is_a_robot(env) else "dqn"
        theirs = [bench.outcomes("equal seconds", algo, env, 3, **options) for algo in ("ppo", off_policy)]
        seconds = f"{median_seconds(ours)} / {median_seconds(theirs[0])}"
        rows.append([env, count(steps), seconds, *map(median_return, (ours, *theirs))])
    return markdown(
        ["return (seeds)", "our steps", "our / their seconds", "`gres-plus`", "`ppo`", "`sac` or `dqn`"], rows
    )


def against_es(bench: Bench) -> str:
    rows, ratios = [], []
    for env in CLASSIC_AND_LANDERS:
        plus, gres, es = (bench.with_preset(algo, env) for algo in ("gres-plus", "gres", "es"))
        # Where es never got there, its budget makes the ratio a lower bound.
        ratio = min(median(es), max((outcome.steps for outcome in es), default=math.nan)) / median(plus)
        ratios += [ratio] if ratio > 0 else []
        rows.append([env, *map(steps_cell, (plus, gres, es)), f"{ratio:.1f}×" if ratio > 0 else ""])
    if ratios:
        rows.append([f"geometric mean of {len(ratios)}", "", "", "", f"**{geometric_mean(ratios):.1f}×**"])
    return markdown(["steps", "`gres-plus`", "`gres`", "`es`", "`es` ÷ `gres-plus`"], rows)


def seconds(bench: Bench) -> str:
    def cell(outcomes: Sequence[Outcome], theirs: float = math.nan) -> str:
        own = median(outcomes, "seconds")
        if not math.isfinite(own):
            return f"over {max(outcome.seconds for outcome in outcomes):.3g} s" if outcomes else "not run"
        return f"{own:.3g} s" + (f" ({theirs / own:.0f}×)" if math.isfinite(theirs) else "")

    rows = []
    for env, task in TASKS.items():
        if task.is_timed:
            ppo = bench.outcomes("timed", "ppo", env, 3, target=task.threshold)
            ours = [
                cell(
                    bench.outcomes(f"timed on {backend}", "gres-plus", env, target=task.threshold, backend=backend),
                    median(ppo, "seconds"),
                )
                if backend == "gymnasium" or env in CLASSIC
                else ""
                for backend in ("gymnasium", "compiled")
            ]
            rows.append([env, steps_cell(ppo), cell(ppo), *ours])
    return markdown(["task", "PPO's steps", "tuned PPO", "`gres-plus` on Gymnasium", "compiled"], rows)


def ablation(bench: Bench) -> str:
    tasks = [*CLASSIC, "LunarLanderContinuous-v3"]
    rows = [["default", *(steps_cell(bench.without_preset("gres-plus", env)) for env in tasks)]]
    for name, settings in ABLATIONS.items():
        cells = [steps_cell(bench.without_preset("gres-plus", env, name, settings=settings)) for env in tasks]
        rows.append([f"`{name}`", *cells])
    return markdown(["steps", *(env.partition("-")[0] for env in tasks)], rows)


SECTIONS: dict[str, Callable[[Bench], str]] = {
    table.__name__.replace("_", "-"): table
    for table in (presets, defaults, returns, defaults_es, units, held_out, against_es, seconds, ablation)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"of {', '.join(SECTIONS)}; default: all")
    parser.add_argument(
        "--tasks", nargs="+", choices=[*TASKS, *HELD_OUT, *BUDGETS], metavar="ID", help="run only these"
    )
    parser.add_argument("--seeds", type=int, default=5, help="run seeds below this one, up to 5")
    parser.add_argument("--again", action="store_true", help="repeat runs that are already stored")
    arguments = parser.parse_args()
    if strange := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(strange)}; choose from {', '.join(SECTIONS)}")
    bench = Bench(arguments.tasks, arguments.seeds, arguments.again)
    for name in arguments.sections or SECTIONS:
        SECTIONS[name](bench)
    for name, table in SECTIONS.items():  # Sections share runs, so all tables are rewritten.
        replace_section(PAGE, name, table(Bench()))


if __name__ == "__main__":
    main()
