import importlib
import math
import os
import random
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from scipy import stats
from toys import weights

import gres_gym
from gres_gym import FunctionalEnv, GresError
from gres_gym.algorithms.gres import Gres
from gres_gym.algorithms.settings import validate
from gres_gym.envs.tracing.dynamics import Dynamics
from gres_gym.kernels.lanes import LaneEnv
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.normaliser import Scaling
from gres_gym.rollout.agreement import check
from gres_gym.rollout.batched_lanes import BatchedCollector
from gres_gym.rollout.compiled import CompiledCollector
from gres_gym.rollout.tensor_env import TensorSimulator

PRICES = np.random.default_rng(0).uniform(1, 9, 50)
GRID = np.arange(20).reshape(4, 5) ** 2
MOVES = {0: (0, 1), 1: (1, 0), 2: (0, -1), 3: (-1, 0)}
PAIRS = [(n, n / 2) for n in range(9)]
BOTH = pytest.mark.parametrize("device", [None, "cpu"], ids=["llvm", "torch"])


class Formula(FunctionalEnv):
    """Shows what a function makes of a number x, a whole number n from −2 to 3, and a vector v."""

    action_space = spaces.Discrete(2)

    def __init__(self, function, precision="float64"):
        self.function, self.precision = function, precision
        size = np.size(function(0.5, 1, np.ones(4), np.random.default_rng(0)))
        self.observation_space = spaces.Box(-np.inf, np.inf, (size,), np.float64)

    def initial(self, rng):
        return rng.uniform(-3, 3), rng.integers(-2, 4), rng.normal(size=4)

    def transition(self, state, action, rng):
        return self.initial(rng)

    def observation(self, state, rng):
        return self.function(state[0], state[1], state[2].copy(), rng)

    def reward(self, state, action, next_state, rng):
        return 0


def architecture_of(env, policy="mlp"):
    return Architecture(env.observation_space, env.action_space, policy, (8,))


def compiled(env, device):
    dynamics = Dynamics(env)
    return TensorSimulator(dynamics, 9, device) if device else LaneEnv(dynamics, architecture_of(env))


def branches(x, n, v, rng):
    if x > 2:
        return 1, v[0]
    if n == 0 or (x < -1 and not n > 1):
        v[1] = y = 7
    elif -1 < x <= 0.5:
        y = x if n in (1, 3) else -x
    else:
        y = (n and x) or 4
    match n:
        case 1 | 2 if x > 0:
            y += 10
        case -1:
            y *= 3
    return y, v[1]


def loops(x, n, v, rng):
    total, found, k = 0, -1, 0
    for i, part in enumerate(v):
        if part < -0.5:
            continue
        for j in range(3):
            if j > n:
                break
            total += part * j
        if part > 1:
            found = i
            break
    else:
        total -= 100
    while k < 3:
        k += 1
        if v[k] > x + 1:
            return total, found, k
    return total, found, sum(p for p in v if p > 0) + len([p for p in v if p < x]) + any(p > 1 for p in v)


def _drain(queue, amount):
    for i in range(len(queue)):
        if amount <= 0:
            return
        taken = min(queue[i], amount)
        queue[i] -= taken
        amount -= taken


def changes_in_place(x, n, v, rng):
    queue, alias, view, whole = [1.0, 2.0], v, v[2:], np.zeros(2, int)
    if n > 0:
        _drain(queue, x)
        view *= 2
        queue.append(queue.pop(0))
    v[n] += 1
    v[v < -1] = 0
    whole[0], grid = x, np.zeros((2, 3))
    grid[n % 2][abs(n) % 3] = x
    first, *rest = alias
    return *queue, first, *rest, *whole, *grid.ravel()


def tables(x, n, v, rng):
    t = int(abs(x) * 10)
    ahead = PRICES[t + 1 : t + 4]
    guarded = PRICES[t * 3] if t * 3 < len(PRICES) else 0
    return PRICES[n], *ahead, guarded, GRID[n, t % 5], GRID[n][1], *MOVES[n % 4], [5, 6, 7, 8, 9][n], v[n], *PAIRS[n]


def arithmetic(x, n, v, rng):
    def twice(y, factor=2):
        return y * factor + n

    whole = n // 2, n % 3, -n % -4, n & 6, n | 1, n ^ 5, ~n, 1 << abs(n), 2**n, round(x), int(x), math.ceil(x)
    return *whole, x // 0.7, x % -0.7, (n / 2) % 0.1, x**3, x**-2, abs(x) ** 0.3, round(x, 1), twice(x), (x > 0) + True


def functions(x, n, v, rng):
    ours = math.sin(99 * x), np.cos(x), math.exp(9 * x), math.log(abs(x)), np.tanh(x / 20), np.log10(10.0**n)
    theirs = math.atan2(x, n), np.arcsin(x / 3), math.erf(x), math.tan(x / 3), np.log1p(x * x), math.hypot(x, n)
    return *ours, *theirs, np.sign(x), math.copysign(2, x), math.fmod(x, 0.7), np.interp(x, [-2, 0, 1], [5, 1, 2])


def arrays(x, n, v, rng):
    moved = np.concatenate([np.roll(v, 1), np.clip(v, -1, x), np.where(v > 0, v, n), np.maximum(v, 0), np.sort(v)])
    totals = [v.sum(), v.mean(), v.std(), np.max(v), v.argmin(), np.linalg.norm(v), v @ v, (v > 0).sum(), (v > x).all()]
    others = max(v, key=abs), sorted(v)[1], *(GRID.T @ v), *np.cumsum(v), *np.exp(v).astype(int), *np.diff(v)
    return np.append(moved, [*totals, *others])


def draws(x, n, v, rng):
    extra = rng.normal(x, 2) if x > 0 else rng.poisson(20 * abs(x))
    return extra, rng.random(), *rng.uniform([0, 5], [1, 9]), rng.choice([2, 4, 9], p=[0.2, 0.3, 0.5])


@BOTH
@pytest.mark.parametrize("function", [branches, loops, changes_in_place, tables, arithmetic, functions, arrays, draws])
def test_compiled_code_computes_what_python_does(function, device):
    env = Formula(function)
    assert check(Dynamics(env), env, 9, architecture_of(env), device)


@pytest.mark.parametrize(("precision", "tolerance"), [("float64", 1e-13), ("float32", 2e-6)])
def test_our_own_polynomials_are_exact_to_rounding(precision, tolerance):
    class Functions(Formula):
        def initial(self, rng):
            return [0.0] * 5

        def transition(self, state, action, rng):
            return np.sin(state[0]), np.cos(state[1]), np.exp(state[2]), np.log(state[3]), np.tanh(state[4])

        def observation(self, state, rng):
            return state[0]

    x = np.concatenate([np.linspace(-80, 80, 999), np.geomspace(1e-30, 80, 99), [0, np.inf, -np.inf, np.nan]])
    x, ones = x.astype(precision).astype(float), np.ones(len(x), int)
    env = compiled(Functions(lambda *_: 0, precision), None)
    got = env.try_steps(np.tile(x[:, None], 5), ones, ones, ones[:, None])[:, 6:11].T
    with np.errstate(all="ignore"):
        expected = [f(x) for f in (np.sin, np.cos, np.exp, np.log, np.tanh)]
    np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance / 1e3)


def distributions(x, n, v, rng):
    zero = 0 * x  # So that these means are not fixed.
    counts = rng.poisson(3), rng.poisson(zero + 15), rng.poisson(zero + 17), rng.poisson(400), rng.binomial(9, 0.3)
    others = rng.uniform(2, 5), *rng.normal(1, 2, 2), rng.exponential(3), rng.lognormal(0, 0.5)
    return *counts, rng.integers(2, 7), rng.choice(3, p=[0.2, 0.3, 0.5]), *others


def test_draws_have_their_distributions_and_are_independent():
    count = 100_000
    seeds, ages = np.divmod(np.arange(count), 100)
    rows = compiled(Formula(distributions), None).try_steps(np.zeros((count, 6)), seeds, ages, np.zeros((count, 1)))
    now, following = rows[:, 6:18], rows[:, 24:36]
    laws = [*map(stats.poisson, (3, 15, 17, 400)), stats.binom(9, 0.3), stats.randint(2, 7)]
    laws += [stats.rv_discrete(values=([0, 1, 2], [0.2, 0.3, 0.5])), stats.uniform(2, 3), *[stats.norm(1, 2)] * 2]
    for values, law in zip(now.T, [*laws, stats.expon(0, 3), stats.lognorm(0.5)], strict=True):
        points = np.unique(values[:300])
        assert np.abs(np.searchsorted(np.sort(values), points, "right") / count - law.cdf(points)).max() < 0.006
    assert np.abs(np.corrcoef(np.hstack([now, following]).T) - np.eye(24)).max() < 0.015


SEEN = []


def uses_a_global_generator(x, n, v, rng):
    return x + random.random()  # here


def uses_numpys(x, n, v, rng):
    return x + np.random.default_rng().normal()  # here


def reads_the_clock(x, n, v, rng):
    return time.time()  # here


def keeps_a_log(x, n, v, rng):
    SEEN.append(x)  # here
    return x


def changes_a_table(x, n, v, rng):
    GRID[0][0] *= n  # here
    return x


def loops_without_a_bound(x, n, v, rng):
    while x < 5:  # here
        x += 1
    return x


def loops_over_a_draw(x, n, v, rng):
    return sum(v[0] for _ in range(n))  # here


def changes_one_of_two_arrays(x, n, v, rng):
    other = v + 1
    chosen = v if x > 0 else other
    chosen[0] = 5  # here
    return v


def grows_a_list(x, n, v, rng):
    items = [x]
    if n:  # here
        items.append(n)
    return sum(items)


def draws_something_else(x, n, v, rng):
    return rng.gamma(2)  # here


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (uses_a_global_generator, "draw from rng"),
        (uses_numpys, "draw from rng"),
        (reads_the_clock, "time has no compiled version"),
        (keeps_a_log, "keep whatever changes in the state"),
        (changes_a_table, "keep whatever changes in the state"),
        (loops_without_a_bound, "with a break"),
        (loops_over_a_draw, "fixed ranges"),
        (changes_one_of_two_arrays, "change a copy"),
        (grows_a_list, "same shape on every path"),
        (draws_something_else, "rng.gamma"),
    ],
)
def test_code_that_cannot_be_compiled_is_refused_at_its_line(function, remedy):
    with pytest.raises(GresError, match=rf"test_functional.py, line \d+:\n.*# here\n.*{remedy}.*backend=gymnasium"):
        Dynamics(Formula(function))


@BOTH
def test_where_python_would_raise_the_episode_fails(device):
    def risky(x, n, v, rng):
        if x > 2:
            raise ValueError("too far")
        return PRICES[20 * n]

    count = np.arange(300)
    rows = compiled(Formula(risky), device).try_steps(np.zeros((300, 6)), count, 0 * count, np.zeros((300, 1)))
    assert (np.isnan(rows[:, 6]) == ((rows[:, 0] > 2) | (rows[:, 1] == 3))).all()


class Shelf(NamedTuple):
    stock: np.ndarray
    day: int


@dataclass
class Shop:
    shelf: Shelf
    notes: dict


class Market(FunctionalEnv):
    """Nested states and spaces, draws in every function, and episodes that end in both ways."""

    observation_space = spaces.Dict(stock=spaces.Box(-np.inf, np.inf, (24,)), day=spaces.Discrete(3, start=1))
    action_space = spaces.Tuple([spaces.Box(0, 2, (2,)), spaces.Discrete(3, start=-1), spaces.MultiBinary(2)])
    ruin = math.nan
    risk = 0.0

    def get_default_params(self):
        return {"closing": 0.1}

    def initial(self, rng):
        return Shop(Shelf(rng.random(24), 0), {"cash": 0, "open": True})

    def transition(self, state, action, rng, params):
        amounts, change, flags = action
        stock = np.roll(state.shelf.stock, 1)
        stock[:2] = amounts * flags + rng.poisson(2)
        state.shelf = state.shelf._replace(stock=stock, day=state.shelf.day + 1)
        state.notes["cash"] += change * PRICES[state.shelf.day] - amounts[0] ** 2
        state.notes["open"] = rng.random() > params["closing"]
        return state

    def observation(self, state, rng):
        return {"stock": state.shelf.stock + rng.normal(0, 0.1), "day": state.shelf.day % 3 + 1}

    def reward(self, state, action, next_state, rng):
        return self.ruin if rng.random() < self.risk else next_state.notes["cash"] - state.notes["cash"]

    def terminal(self, state, rng):
        return not state.notes["open"]

    def state_info(self, state):
        return {"days": state.shelf.day}


gym.register("Market-v0", Market, max_episode_steps=12)


@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric)")
def test_it_is_an_ordinary_gymnasium_env():
    check_env(gym.make("Market-v0").unwrapped, skip_render_check=True)
    with pytest.raises(GresError, match=r"'rsik'.*risk"):
        gym.make("Market-v0", rsik=1)


@pytest.mark.parametrize("rounds", [None, 2])
def test_the_kernel_and_torch_play_the_same_steps(rounds):
    dynamics, architecture = Dynamics(Market()), architecture_of(Market(), "recurrent")
    parent = np.random.default_rng(0).standard_normal(architecture.size, np.float32)
    plan = Gres(parent, validate(Gres.Settings, {"population": 80, "group_size": 2, "turn_length": 3})).plan()
    collectors = [
        CompiledCollector(dynamics, 9, architecture, 1),
        BatchedCollector(TensorSimulator(dynamics, 9, "cpu"), architecture, "cpu"),
    ]
    for generation in range(2):
        plan = replace(plan, rounds=rounds, seeds=plan.seeds + 100 * generation)
        ours, theirs = (x.collect(plan, Scaling.identity(27), plan.length(9)).to(None) for x in collectors)
        ours, theirs = (ours.transitions, theirs.transitions) if rounds else (ours, theirs)
        assert ours.terminated.any() and ours.truncated.any()
        for name, values in theirs.arrays().items():
            if rounds or name != "recurrent":  # It means nothing once the episode is over.
                np.testing.assert_allclose(getattr(ours, name), values, atol=1e-3, rtol=1e-4, err_msg=name)


@pytest.mark.parametrize("rounds", [None, 2])
def test_on_a_gpu_a_step_is_one_graph_that_is_compiled_beforehand(monkeypatch, rounds):
    graphs, env = [], Formula(lambda x, n, v, rng: PRICES[n] % x)
    backend = lambda graph, _: graphs.append(graph) or graph  # noqa: E731
    monkeypatch.setattr(
        "gres_gym.rollout.tensor_env.fuse", lambda f, _: torch.compile(f, fullgraph=True, backend=backend)
    )
    architecture = architecture_of(env)
    plan = replace(Gres(np.ones(architecture.size, np.float32), validate(Gres.Settings, {})).plan(), rounds=rounds)
    collector = BatchedCollector(TensorSimulator(Dynamics(env), 3, "cpu"), architecture, "cpu")
    for limit in (0, 5, 5):
        collector.collect(plan, Scaling.identity(1), limit)
        assert len(graphs) == 1
    torch.compiler.reset()


@pytest.mark.parametrize("algo", ["es", "gres-plus"])
def test_a_seed_gives_one_policy_at_any_thread_count_and_after_a_resume(train, monkeypatch, algo):
    monkeypatch.setattr("gres_gym.rollout.compiled._WORK_FOR_A_THREAD", 1)
    shared = {"steps": 8000, "hidden": (8,), "brief_replay": True}
    seen = []
    note = [lambda progress: seen.append(progress.policy())]
    whole = train(algo, "Market-v0", workers=1, callbacks=note, **shared)
    last = seen.pop()
    part = train(algo, "Market-v0", workers=3, callbacks=[lambda progress: progress.steps < 3000], **shared)
    assert whole.backend == "compiled" and part.steps < whole.steps
    gres_gym.resume(part.run_dir, callbacks=note)
    assert seen[-1].acts_like(last)


@pytest.mark.parametrize("algo", ["es", "gres-plus"])
@pytest.mark.parametrize("ruin", [math.nan, -math.inf])
def test_training_outlives_rewards_that_are_not_finite(train, algo, ruin):
    run = train(algo, "Market-v0", steps=4000, env_kwargs={"risk": 0.002, "ruin": ruin}, brief_replay=True)
    assert run.backend == "compiled" and np.isfinite(weights(run)).all()


def test_the_memory_check_counts_the_states(train, monkeypatch):
    class Wide(Formula):
        def initial(self, rng):
            return 0.0, 0, np.zeros(1000)

    monkeypatch.setattr("gres_gym.rollout.agreement.check", lambda *_: 0)
    monkeypatch.setattr("gres_gym.memory.free_bytes", lambda _: 10**9)
    with pytest.raises(GresError, match="mostly for the env's states"):
        train("es", lambda: Wide(branches), population=100_000, episode_cap=5)


class Lottery(Formula):
    def __init__(self):
        super().__init__(branches)
        self.prize = random.random()

    def reward(self, state, action, next_state, rng):
        return self.prize * action


def test_the_check_refuses_an_env_that_differs_from_its_compiled_self(train):
    with pytest.raises(GresError, match=r"Lottery.reward gives 0\.\d+, but compiled it gives 0\."):
        train("es", Lottery, episode_cap=5)
    assert train("es", Lottery, episode_cap=5, steps=200, backend="gymnasium").steps


def test_the_checks_steps_are_counted_and_scores_come_from_gymnasium(train, monkeypatch):
    plain = []
    for module in ("envs.functional", "rollout.agreement"):
        advance = gres_gym.envs.tracing.dynamics.advance
        monkeypatch.setattr(f"gres_gym.{module}.advance", lambda *xs, f=advance: plain.append(1) or f(*xs))
    run = train("es", "Market-v0", steps=2000)
    assert (run.backend, run.eval_steps) == ("compiled", len(plain))


class Shaped(Market):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + 1, *rest


@pytest.mark.parametrize(
    ("env", "options"),
    [(Shaped, {}), ("Market-v0", {"train_wrappers": ["ClipReward(-1, 0)"]}), (lambda: gym.Wrapper(Market()), {})],
)
def test_what_the_trace_would_miss_keeps_an_env_on_gymnasium(train, env, options):
    assert train("es", env, steps=400, episode_cap=12, **options).backend == "gymnasium"


EDITED = """
import gymnasium, gres_gym
SCALE, TABLE = {}, [1, 2, 3, 4, {}]
def helper(x):
    return x * {}
class Edited(gres_gym.FunctionalEnv):
    observation_space, action_space = gymnasium.spaces.Box(0, 9), gymnasium.spaces.Discrete(5)
    def initial(self, rng): return 0
    def transition(self, state, action, rng): return action
    def reward(self, state, action, next_state, rng): return helper(SCALE * TABLE[action])
"""


def test_an_edit_always_counts(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for numbers in [(2, 5, 7), (3, 5, 7), (3, 6, 7), (3, 6, 8)]:
        Path("edited.py").write_text(EDITED.format(*numbers) + "\n" * sum(numbers))
        sys.modules.pop("edited", None)
        env, zero = importlib.import_module("edited").Edited(), np.zeros(1, int)
        assert compiled(env, None).try_steps(zero[None], zero, zero, zero[None] + 4)[0, -2] == math.prod(numbers)
    assert [path.name for path in Path.cwd().iterdir()] == ["edited.py"]
    Path("edited.py").write_text(EDITED.format(3, 6, 9))
    with pytest.raises(GresError, match="edited after helper was imported"):
        Dynamics(env)


def test_numpy_is_a_library_wherever_it_is_installed():
    elsewhere = Path("elsewhere").absolute()
    elsewhere.mkdir()
    (elsewhere / "numpy").symlink_to(np.__path__[0])
    (elsewhere / "numpy.libs").symlink_to(np.__path__[0] + ".libs")
    Path("rolling.py").write_text(
        "import numpy\n"
        + EDITED.format(1, 1, "numpy.roll(numpy.array([x, 2.0]), 1)[0]")
        + "print(numpy.__path__[0], gres_gym.train('es', Edited, steps=64, settings={'episode_cap': 2}).backend)"
    )
    paths = os.pathsep.join([str(elsewhere), os.environ["PYTHONPATH"]])
    printed = subprocess.check_output([sys.executable, "rolling.py"], env=os.environ | {"PYTHONPATH": paths}, text=True)
    assert printed.split() == [str(elsewhere / "numpy"), "compiled"]
