"""A run means one env: what describes it comes back exactly or is asked for again, and hints work as printed."""

import json
import shlex
import subprocess
import sys
import textwrap
import tomllib
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st
from toys import Echo, files_of

from gres_gym import GresError, compare, evaluate, report, resume, tune
from gres_gym.runs.values import decoded, encoded, is_whole

QUICK = {"seeds": 1, "cores": 1, "preset": False, "settings": {"eval_episodes": 3, "validation_episodes": 2}}
hashable = st.one_of(st.none(), st.booleans(), st.integers(-9, 9), st.sampled_from(["a", "$tuple", b"\0", 1.5, 2j]))
values = st.recursive(
    hashable | st.sampled_from([np.inf, Path("a/b"), range(1, 9, 2), np.float32(0.1), np.int8([[1, 2]]), np.zeros(0)]),
    lambda parts: st.one_of(
        st.lists(parts, max_size=3),
        st.lists(parts, max_size=3).map(tuple),
        st.dictionaries(hashable | st.tuples(hashable), parts, max_size=3),
        st.sets(hashable, max_size=1),
        st.frozensets(hashable, max_size=1),
    ),
    max_leaves=6,
)


@given(values)
def test_a_kwarg_comes_back_from_json_and_toml_with_its_exact_type(value):
    from_toml = tomllib.loads(tomli_w.dumps({"x": encoded(value, has_null=False)}))["x"]
    assert repr(decoded(json.loads(json.dumps(encoded(value))))) == repr(value)
    assert repr(decoded(from_toml)) == repr(value) or decoded(from_toml) == value  # TOML may reorder a table's keys.
    assert not is_whole(encoded([value, object()]))


@dataclass
class Prices:
    offset: float


class Priced(Echo):
    def __init__(self, prices):
        super().__init__(offset=prices.offset if isinstance(prices, Prices) else float(prices[(0, 1)].sum()))


gym.register("Priced-v0", Priced)


def test_data_needs_no_naming_again_and_an_object_is_asked_for_and_checked(train):
    data = train("es", "Priced-v0", steps=3000, env_kwargs={"prices": {(0, 1): np.array([1, 2])}})
    assert evaluate(data).mean_return == data.mean_return == 32
    run = train("es", "Priced-v0", steps=3000, env_kwargs={"prices": Prices(1.0)})
    with pytest.raises(GresError, match="only Python can name it again, so pass env_kwargs="):
        evaluate(run)
    with pytest.raises(GresError, match=r"Prices\(offset=2.0\) where the run had Prices\(offset=1.0\)"):
        resume(run, steps=4000, env_kwargs={"prices": Prices(2.0)})
    assert resume(run, steps=4000, env_kwargs={"prices": Prices(1.0)}).mean_return == 16


def scaled(factor):
    return lambda env: gym.wrappers.TransformReward(env, lambda reward: factor * reward)


def test_gymnasiums_wrappers_come_back_in_order_around_the_users_own(train):
    wrappers = [partial(gym.wrappers.ClipReward, max_reward=0.5), scaled(3), gym.wrappers.FlattenObservation]
    run = train("es", "Echo-v0", steps=3000, wrappers=wrappers)
    assert evaluate(run, wrappers=[scaled(3)]).mean_return == run.mean_return == 12
    assert resume(run, steps=4000, wrappers=[scaled(3)]).mean_return == 12


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"env": "Echo-v0"}, {"env": "CartPole-v1"}),
        ({"env": "Echo-v0"}, {"env_kwargs": {"max_episode_steps": 5}}),
        ({"env": "Echo-v0"}, {"eval_env_kwargs": {"length": 5}}),
        ({"env": "Echo-v0"}, {"wrappers": ["ClipReward(0, 0.5)"]}),
        ({"env": "Echo-v0"}, {"train_wrappers": ["ClipReward(0, 0.5)"]}),
        ({"env": "Echo-v0", "wrappers": ["ClipReward(0, 1)"]}, {"wrappers": ["ClipReward(0, 0.5)"]}),
        ({"env": "Echo-v0", "wrappers": [scaled(2)]}, {"wrappers": [scaled(3)]}),
        ({"env": lambda: Echo(offset=1)}, {"env": lambda: Echo(offset=2)}),
        ({"env": lambda: gym.make("Pendulum-v1")}, {"env": lambda: gym.make("Pendulum-v1", max_episode_steps=9)}),
        ({"env": Echo(length=3)}, {"env": Echo(length=4)}),
        ({"env": gym.vector.SyncVectorEnv([Echo] * 2)}, {"env": gym.vector.SyncVectorEnv([partial(Echo, 5)] * 2)}),
    ],
)
def test_resume_refuses_another_env_before_it_touches_a_file(train, first, second):
    run = train("es", steps=400, population=2, **first)
    before = files_of(run.dir)
    with pytest.raises(GresError, match=r"--init|use the same env"):
        resume(run, steps=800, **second)
    assert files_of(run.dir) == before
    assert resume(run, steps=800, **first).steps > run.steps


def test_a_reregistered_id_is_asked_for_again_and_the_hints_work_as_printed(cli):
    Path("my script.d").mkdir()
    Path("mine.py").write_text(
        textwrap.dedent("""
        import gymnasium as gym, gres_gym
        gym.register("Pendulum-v1", "gymnasium.envs.classic_control:PendulumEnv", max_episode_steps=7, kwargs={"g": 2})
        def stop(now):
            raise KeyboardInterrupt
        if __name__ == "__main__":
            gres_gym.train("es", "Pendulum-v1", steps=900, out="my script.d/it's", callbacks=[stop])
        """)
    )
    hint = subprocess.run([sys.executable, "mine.py"], capture_output=True, text=True, check=False).stderr
    words = shlex.split(hint.rpartition("go on with: gres-gym ")[2])
    assert {"mean_length": 7, "env": "Pendulum-v1"}.items() <= json.loads(cli("", *words, "--json").stdout).items()
    folder = Path("my script.d/it's")
    with pytest.raises(GresError, match=r"another env .*g=unset.* with --env mine:Pendulum-v1"):
        evaluate(folder)
    with pytest.raises(GresError, match=r"another env .* with --env mine:Pendulum-v1"):
        resume(folder, steps=2000)
    told = evaluate(folder, env="Pendulum-v1", episodes=2)
    assert (told.mean_length, "another env" in told.notes[0]) == (200, True)


def test_a_report_keeps_envs_apart_and_every_run_in(train):
    envs = [lambda: Echo(offset=1), lambda: Echo(offset=2), lambda: scaled(2)(Echo(offset=1))]
    for number, env in enumerate(envs):
        for seed in range(2):
            train("es", env, steps=300, seed=seed, out=f"all/deep/er/{number}-{seed}")
    for length in (5, 6):  # An edit of the env's code, which nothing but the results can show.
        train(
            "es",
            type("Echo", (Echo,), {"__init__": lambda s, n=length: Echo.__init__(s, n)}),
            steps=300,
            out=f"all/{length}",
        )
    rows = report("all", out="report").rows
    assert [row.seeds for row in rows] == [2, 2, 2, 2]
    assert "offset=2" in rows[2].env


def test_a_searchs_config_carries_its_env_to_train_and_to_every_row_of_a_comparison(train):
    options = {"env_kwargs": {"prices": {(0, 1): np.array([1.0])}}, "wrappers": ["ClipReward(0, max_reward=1.5)"]}
    tuned = tune("es", "Priced-v0", steps=3000, trials=1, confirm_seeds=1, **options, **QUICK)
    assert train(None, None, config=tuned.config).mean_return == 12
    found = compare(["es", "gres"], "Priced-v0", steps=4000, configs=[tuned.config], vary={"turn_length": [2]}, **QUICK)
    assert (len(found.tasks), [row.iqm_return for row in found.rows]) == (1, [12, 12])
    assert train("es", "Echo-v0", config=tuned.config).mean_return == 8  # Another env takes only the settings.
