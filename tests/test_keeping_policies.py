"""A good policy is never lost, and no failure leaves a folder worse than it was."""

import json
from pathlib import Path

import gymnasium as gym
import pytest
from toys import Echo, Failing, files_of, weights

from gres_gym import GresError, evaluate, export, load, resume, tune
from gres_gym.algorithms.es import ES


class Collapsing(ES):
    """Unlearns everything after 3,000 steps."""

    def best_guess(self):
        return self.parent * (1 if self.steps < 3000 else -1)


class Perverse(ES):
    def update(self, population, fitness):
        super().update(population, -fitness)


class PowerCut(Exception):
    pass


def cut_after(steps):
    def cut(now):
        if now.steps > steps:
            raise PowerCut

    return cut


def test_the_policy_that_a_run_starts_from_wins_over_worse_ones(train):
    good = train("es", "Echo-v0", steps=2500)
    run = train(Perverse, "Echo-v0", steps=20_000, init=good)
    assert (run.mean_return, run.policy_steps, "started from" in run.notes[0]) == (8, 0, True)
    assert (weights(run) == weights(good)).all()


def test_the_start_is_scored_afresh_and_loses_to_a_better_policy(train, monkeypatch):
    run = train("es", "Echo-v0", steps=2500)
    step = Echo.step
    monkeypatch.setattr(Echo, "step", lambda env, action: step(env, 1 - action))
    assert resume(run, steps=30_000).mean_return == 8


def test_an_extended_run_keeps_its_policy_on_disk_until_a_better_one_is_known(train):
    run = train(Collapsing, "Echo-v0", steps=2500, checkpoint_seconds=0)
    before = weights(run)
    with pytest.raises(PowerCut):
        resume(run, steps=9000, algo=Collapsing, callbacks=[cut_after(6000)])
    assert (weights(run) == before).all()
    longer = resume(run, algo=Collapsing)
    assert (longer.mean_return, longer.steps > 8000, longer.policy_steps < 3000) == (8, True, True)


@pytest.mark.parametrize("moment", ["probe", "training", "scoring"])
def test_a_failed_resume_leaves_the_folder_as_it_was(train, moment):
    fuse = Path("fuse").absolute()
    run = train("es", Failing, steps=1000, env_kwargs={"how": "raise", "fuse": fuse})
    export(run) if moment == "scoring" else None
    before = files_of(run.dir)
    fuse.touch() if moment == "probe" else None
    with pytest.raises(RuntimeError, match="fell over"):
        resume(run, env=Failing, steps=3000, callbacks=[lambda now: fuse.touch() or moment != "scoring"])
    assert files_of(run.dir) == before


def test_a_run_without_its_checkpoint_is_refused_and_the_hint_works(train):
    run = train("es", "Echo-v0", steps=2500)
    (run.dir / "checkpoint.safetensors").unlink()
    before = files_of(run.dir)
    with pytest.raises(GresError, match=f"--init {run.dir}"):
        resume(run, steps=2600)
    assert files_of(run.dir) == before
    assert train("es", "Echo-v0", steps=300, init=run.dir).mean_return == 8


def test_a_vector_env_run_is_saved_in_mid_episode_however_long_that_is(train, monkeypatch):
    monkeypatch.setattr("gres_gym.rollout.vector_env.MOST_REPLAYED_STEPS", 100)

    def make():
        return gym.vector.SyncVectorEnv([lambda: Echo(length=-1)] * 4)

    options = {"checkpoint_seconds": 0, "episode_cap": 20, "turn_length": 2, "out": "run"}
    with pytest.raises(PowerCut):
        train("gres-plus", make, steps=5000, callbacks=[cut_after(3000)], **options)
    assert evaluate("run", env=make, episodes=4).mean_return == 20
    assert resume("run", env=make).repeated_steps == 0


def test_no_export_outlives_its_policy(train):
    run = train("es", "CartPole-v1", steps=500)
    for name in ("policy.onnx", "episode.mp4"):
        (run.dir / name).write_text("of the first policy")
    first = load(run)
    assert not load(resume(run, steps=30_000)).acts_like(first)
    assert not [*run.dir.glob("*.onnx"), *run.dir.glob("*.mp4")]


@pytest.mark.parametrize("appended", [False, True])
def test_a_torn_line_in_a_searchs_journal_costs_that_trial_only(monkeypatch, appended):
    monkeypatch.setattr("os.symlink", None)  # As for most users of Windows.
    options = {"steps": 300, "seeds": 1, "confirm_seeds": 1, "cores": 1, "out": "search", "search": {"population": [8]}}
    tune("es", "Echo-v0", trials=3, **options)
    journal, done = Path("search/trials.log"), []
    text = journal.read_text()
    journal.write_text(text[:-30] + (text.splitlines()[1] + "\n") * appended)
    tune("es", "Echo-v0", trials=4, on_trial=lambda count, *_: done.append(count), **options)
    assert done == [3, 4]
    assert all(map(json.loads, journal.read_text().splitlines()))


def test_a_table_that_a_spreadsheet_holds_open_does_not_end_the_run(train, monkeypatch):
    replace = Path.replace

    def locked(source, target):
        if target.name == "metrics.csv":
            raise PermissionError(13, "The process cannot access the file")
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", locked)
        run = train("es", "Echo-v0", steps=2500, checkpoint_seconds=0)
    assert (run.mean_return, (run.dir / "metrics-new.csv").read_text().count("\n") > 5) == (8, True)
    resume(run, steps=3000)
    assert [path.name for path in run.dir.glob("*.csv")] == ["metrics.csv"]
