import csv
import json
import shlex
import tomllib
from html.parser import HTMLParser
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import scipy.stats
from toys import Echo, Masked

from gres_gym import GresError, compare, evaluate, report, tune
from gres_gym.study import statistics
from gres_gym.study.search_space import Range, middle
from gres_gym.training.presets import read_config

QUICK = {"cores": 1, "preset": False, "settings": {"eval_episodes": 5, "validation_episodes": 3}}


def nothing(scores):
    """A credit rule under which no method learns."""
    return 0 * scores


def test_statistics_agree_with_rliable():
    """The fixture holds what rliable 1.2.0 gives for these scores; benchmarks/peers/rliable_peer.py writes it."""
    theirs = json.loads((Path(__file__).parent / "fixtures" / "rliable.json").read_text())
    x, y = (list(np.array(theirs[name]).T) for name in "xy")
    assert statistics.interquartile_mean(x) == pytest.approx(theirs["iqm"])
    assert statistics.probability_of_improvement(x, y) == pytest.approx(theirs["improvement"])
    assert statistics.interval(statistics.interquartile_mean, x) == pytest.approx(theirs["iqm_interval"], abs=0.02)
    assert statistics.interval(statistics.probability_of_improvement, x, y) == pytest.approx(
        theirs["improvement_interval"], abs=0.02
    )
    assert statistics.interval(statistics.interquartile_mean, [np.ones(1)]) is None


def test_a_winner_needs_what_mann_whitney_needs():
    rng = np.random.default_rng(0)
    for seeds in [1, 3, 4, 5, 5, 8, 8] * 4:
        ours, theirs = rng.normal(1.5, 1, seeds), rng.normal(0, 1, seeds)
        exact = 2 * scipy.stats.mannwhitneyu(ours, theirs, alternative="greater", method="exact").pvalue
        assert abs(exact - 0.05) < 0.008 or statistics.clearly_better([ours], [theirs]) == (exact < 0.05)
    assert not statistics.clearly_better([np.ones(9)], [np.ones(9)])


def test_a_comparison_shows_runs_that_never_got_there_and_names_only_supported_winners():
    found = compare("es", ["Echo-v0", "CartPole-v1"], steps=4000, seeds=4, vary={"credit": ["own", nothing]}, **QUICK)
    learns, stuck = found.tasks["Echo-v0"]
    assert (learns.name, learns.reached, learns.iqm_return, learns.interval) == ("es credit=own", 4, 8, (8, 8))
    assert (stuck.reached, stuck.threshold_steps, len(stuck.returns)) == (0, None, 4)
    assert learns.threshold_steps < 4000
    assert found.verdicts()[0] == "Over all tasks: es credit=own has the best final return."
    assert "es credit=own reaches the threshold in the fewest steps" in found.verdicts()[1]
    assert [odds.probability for odds in found.odds() if odds.env == "Echo-v0"] == [1, 0]
    assert "never" in (found.dir / "report.html").read_text()
    assert len(list(found.dir.glob("*.png"))) == 4
    assert report(found.dir).rows == found.rows

    single = compare("es", "Echo-v0", steps=4000, seeds=1, vary={"credit": ["own", nothing]}, **QUICK)
    assert single.rows[0].interval is None
    assert "no clear winner" in single.verdicts()[0]


def test_watching_does_not_change_the_policy(train):
    watched, plain = (train("es", "Acrobot-v1", steps=100_000, watch=watch) for watch in (True, False))
    assert watched.mean_return == plain.mean_return
    assert watched.validation_steps <= 0.15 * watched.steps < watched.eval_steps


def test_a_target_stops_only_on_a_confirmed_score(train):
    run = train("es", "Acrobot-v1", steps=10**7, decay_steps=10**5, target=-100)
    assert (run.stopped_by, run.threshold_steps, run.policy_steps) == ("target", run.steps, run.steps)
    assert evaluate(run.dir, episodes=50).mean_return > -105
    # A policy that cannot learn averages 4, and three validation episodes will often average more than 4.5.
    assert train("es", "Echo-v0", steps=20_000, target=4.5, credit=nothing).stopped_by == "steps"


def test_an_earlier_policy_is_handed_back_if_it_validates_clearly_better(train):
    from gres_gym.algorithms.es import ES

    class Collapsing(ES):
        def best_guess(self):
            return self.parent * (self.progress < 0.7)

    run = train(Collapsing, "Echo-v0", steps=20_000)
    assert run.mean_return == 8
    assert run.policy_steps < 14_000


def test_what_stable_baselines3_cannot_do_is_said_before_anything_runs():
    with pytest.raises(GresError, match=r"a2c .*action masks"):
        compare(["es", "a2c"], Masked, out="study")
    assert not Path("study").exists()


def test_settings_reach_the_algorithms_that_have_them():
    found = compare(
        ["gres", "a2c"],
        "Echo-v0",
        steps=300,
        seeds=1,
        cores=1,
        vary={"group_size": [2, 4]},
        settings={"gres.learning_rate": 0.7, "hidden": "5"},
    )
    settings = [row.entries[0].manifest["request"]["settings"] for row in found.rows]
    assert [row.name for row in found.rows] == ["gres group_size=2", "gres group_size=4", "a2c"]
    assert [(x["learning_rate"], x["hidden"]) for x in settings] == [(0.7, [5]), (0.7, [5]), (0.0007, [5])]
    with pytest.raises(GresError, match="unknown setting 'sigmaa'; nearest: sigma"):
        compare(["gres", "a2c"], settings={"sigmaa": 1})


def test_equal_seconds_and_a_live_instance():
    rows = compare(["es", "gres-plus"], Echo(), seconds=0.2, seeds=1, settings={"eval_episodes": 5}).rows
    assert [(row.entries[0].run.stopped_by, row.train_seconds >= 0.2) for row in rows] == [("seconds", True)] * 2


def test_a_report_pools_only_runs_that_differ_in_nothing_but_their_seed(train):
    runs = [
        train("es", "Echo-v0", steps=600, seed=seed, sigma=sigma) for seed, sigma in [(0, 1), (1, 1), (1, 1), (0, 2)]
    ]
    other = train("es", "Echo-v0", steps=600, env_kwargs={"length": 3})
    rows = report(*(run.dir for run in runs), other.dir).rows
    assert [(row.name, row.env, row.seeds) for row in rows] == [
        ("es sigma=1.0", "Echo-v0", 2),
        ("es sigma=2.0", "Echo-v0", 1),
        ("es", "Echo-v0 (length=3)", 1),
    ]
    assert rows[0].threshold is None


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.text = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append((self.tags[-1] if self.tags else None, data))


def test_users_names_stay_text():
    name = "=cmd|'/c calc'!A1 <script>alert(1)</script> $\\frac$ [bold]\"; rm x"
    found = compare("es", type(name, (Echo,), {}), steps=600, seeds=1, **QUICK)
    page = Page(found.dir / "report.html")
    assert "script" not in page.tags
    assert ("h2", name) in page.text
    assert all(source.startswith("data:") for source in page.sources)
    assert any(word.endswith(name) for word in shlex.split(found.command))
    with (found.dir / "rows.csv").open() as file:
        assert next(csv.DictReader(file))["env"] == f"'{name}"


def test_the_commands_in_a_report_repeat_it(cli):
    options = {"env_kwargs": {"g": 9.0}, "wrappers": ["ClipReward(-5, 0)"], "vary": {"hidden": [(4, 4), ()]}}
    found = compare("gres", "Pendulum-v1", steps=3200, seeds=1, seed=3, **options, **QUICK)
    commands = [
        shlex.split(text) for tag, text in Page(found.dir / "report.html").text if tag == "pre" and text.strip()
    ]
    assert json.loads(cli("", *commands[0][1:], "--json").stdout)["mean_return"] == found.rows[0].returns[0]
    assert [row["returns"] for row in json.loads(cli("", *commands[-1][1:], "--json").stdout)] == [
        row.returns for row in found.rows
    ]


def test_tune_resumes_confirms_its_winner_and_writes_a_config(train):
    Path("poor.toml").write_text('credit = "test_study:nothing"')
    seen = []
    options = {
        "steps": 2000,
        "seeds": 2,
        "confirm_seeds": 2,
        "out": "search",
        "config": "poor.toml",
        "search": {"sigma": "0.3:1.0", "credit": ["own"]},
        **QUICK,
    }
    for trials in (2, 4):
        tuned = tune("es", "Echo-v0", trials=trials, on_trial=lambda done, *_: seen.append(done), **options)
    assert seen == [1, 2, 3, 4]
    assert tuned.confirmed_score == 8 > tuned.starting_score
    assert tomllib.loads(tuned.config.read_text())["sigma"] == tuned.settings["sigma"]
    assert train(None, None, config=tuned.config, seed=7).mean_return == 8
    rows = compare(["es", "cem"], "Echo-v0", steps=600, seeds=1, configs=[tuned.config], **QUICK).rows
    assert [row.entries[0].manifest["request"]["settings"]["sigma"] for row in rows] == [tuned.settings["sigma"], 0.5]
    with pytest.raises(GresError, match="other options"):
        tune("es", "CartPole-v1", trials=5, **options)


def test_the_middle_of_trials_is_a_median_for_a_range_and_a_mode_for_a_list():
    space = {"sigma": Range(0.1, 9.0), "hidden": ["16", "32x32"]}
    trials = [{"sigma": 8.0, "hidden": "16"}, {"sigma": 0.2, "hidden": "32x32"}, {"sigma": 0.5, "hidden": "16"}]
    assert middle(trials, space) == {"sigma": 0.5, "hidden": "16"}


def test_tune_takes_a_baseline_and_counts_steps():
    tuned = tune(
        "a2c",
        "Echo-v0",
        steps=600,
        trials=1,
        seeds=1,
        confirm_seeds=1,
        objective="steps",
        search={"n_steps": [4]},
        **QUICK,
    )
    assert 10**-tuned.confirmed_score <= 600


@pytest.mark.parametrize(
    "saved", [lambda text: text.replace("\n", "\r\n").encode(), lambda text: text.encode("utf-8-sig")]
)
def test_a_config_saved_on_windows_reads_the_same(saved):
    Path("a.toml").write_bytes(saved('sigma = 0.3\nalgo = "es"\n'))
    assert read_config(Path("a.toml")) == ({"sigma": 0.3}, None, "es", None, None)


@pytest.mark.parametrize(("text", "message"), [('algo = ""', "algo = ''"), ("sigma: 1", "line 1"), ("[es]", "table")])
def test_a_config_that_cannot_be_meant_names_the_cause(text, message):
    Path("a.toml").write_text(text)
    with pytest.raises(GresError, match=message):
        read_config(Path("a.toml"))


def test_tensorboard_gets_stable_baselines3s_tags_and_a_callback_can_stop_a_run(train):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    run = train(
        "es",
        lambda: gym.make("CartPole-v1"),
        steps=10**5,
        watch=True,
        tensorboard=True,
        callbacks=[lambda now: now.generation < 4],
    )
    events = EventAccumulator(str(run.dir / "tensorboard")).Reload()
    assert (run.stopped_by, run.generations) == ("callback", 4)
    assert {"rollout/ep_rew_mean", "rollout/ep_len_mean", "eval/mean_reward", "time/fps"} <= set(
        events.Tags()["scalars"]
    )
    assert [event.step for event in events.Scalars("eval/mean_reward")] == [point.steps for point in run.curve]
