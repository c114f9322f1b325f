"""What earlier releases stored opens whole. The fixtures were written by those releases, and are never written again.

format-1-more has what 0.1.0's own fixtures lack: a comparison cut off before its second run had saved anything,
a search, a run with a wrapper, a run on category codes, and the actions that 0.1.0 gave for each policy.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from test_methods import EVOLUTION
from toys import Codes, weights

from gres_gym import GresError, evaluate, export, load, report, resume, resume_comparison, tune
from gres_gym.runs.folder import RunFolder

FIXTURES = Path(__file__).parent / "fixtures"
ACTIONS = json.loads((FIXTURES / "format-1-more/actions.json").read_text())


def copy(name):
    return Path(shutil.copytree(FIXTURES / name, "stored"))


@pytest.mark.parametrize("name", ACTIONS)
def test_a_stored_policy_acts_as_it_did(name):
    policy = load(FIXTURES / name)
    shape = policy.architecture.observations.space.shape
    observations = (0.1 * np.sin(np.arange(16 * np.prod(shape)) ** 2)).astype(np.float32).reshape(16, *shape)
    assert len(set(ACTIONS[name])) > 1
    np.testing.assert_allclose(policy.predict(observations)[0].ravel(), ACTIONS[name], rtol=1e-6)


@pytest.mark.parametrize("name", [f"{x.parent.name}/{x.name}" for x in sorted(FIXTURES.glob("format-?/*"))])
def test_a_stored_run_is_evaluated_reported_and_resumed(name):
    folder, seen = copy(name), []
    stored, before = resume(folder), load(folder)
    assert min(stored.mean_return, evaluate(folder, episodes=10).mean_return) > 475
    assert report(folder).rows[0].iqm_return == stored.mean_return
    longer = resume(folder, steps=stored.steps + 10_000, callbacks=[lambda now: seen.append((now, now.policy()))])
    first, policy = seen[0]
    assert 0.8 * stored.steps < first.steps <= longer.steps
    assert np.corrcoef(policy.parameters, before.parameters)[0, 1] > 0.9
    np.testing.assert_allclose(policy.scaling.scale, before.scaling.scale, rtol=0.5)
    assert (longer.generations > stored.generations, longer.mean_return > 475) == (True, True)
    assert json.loads((folder / "run.json").read_text())["format"] == 2


def test_a_format_1_run_keeps_its_kwargs_its_wrapper_and_its_search_state(train):
    folder = copy("format-1-more/wrapped")
    assert evaluate(folder, episodes=2).mean_length == 200
    assert export(folder).stat().st_size > 500
    with pytest.raises(GresError, match=r"g=1 where the run had 9\.0"):
        resume(folder, steps=20_000, env_kwargs={"g": 1})
    options = {"hidden": 4, "env_kwargs": {"g": 9.0}, "wrappers": ["FrameStackObservation(2)"], "decay_steps": 8000}
    seen = []
    note = [lambda now: seen.append(now.policy().parameters) if now.generation == 3 else None]
    resume(folder, steps=20_000, callbacks=note)
    train("cma-es", "Pendulum-v1", steps=20_000, callbacks=note, **options)
    np.testing.assert_allclose(*seen, atol=1e-4)


def test_a_format_1_run_goes_on_seeing_its_observations_as_it_did():
    """A new run would scale both of these features up, by 50 and by 350 times as much."""
    folder, seen = copy("format-1-more/codes"), []
    for steps in (400, 600):  # The second time, the checkpoint is one of today's format.
        resume(folder, env=Codes, steps=steps, callbacks=[lambda now: seen.append(now.policy().scaling.scale)])
    np.testing.assert_allclose([seen[0], seen[-1]], [[1 / 25, 1e6]] * 2, rtol=1e-4)


def test_training_on_says_which_stored_settings_no_longer_apply(caplog):
    folder = copy("format-1/gres-plus")
    evaluate(folder, episodes=1)
    assert (caplog.text, RunFolder(folder).manifest()["request"]["settings"]["averaging"]) == ("", 0.5)
    resume(folder, steps=resume(folder).steps + 1000)
    assert "averaging=0.5" in caplog.text
    assert "damping" not in caplog.text  # It had the value that it has today.


def test_a_format_1_comparison_is_finished_under_the_new_names():
    found = resume_comparison(copy("format-1-more/comparison"), cores=1)
    assert [row.name for row in found.rows] == ["es", "gres-plus"]
    assert found.rows[1].entries[0].manifest["request"]["settings"]["gamma"] == 0.98
    assert "--set gres-plus.gamma=0.98" in found.command
    assert list(report(found.dir).tasks) == ["CartPole-v1"]


def test_a_format_1_search_goes_on_and_its_config_still_trains(train):
    folder, done = copy("format-1-more/search"), []
    run = train(None, None, config=folder / "best.toml")
    assert RunFolder(run).manifest()["request"]["settings"]["gamma"] == 0.97
    settings = {"eval_episodes": 5, "validation_episodes": 2, "hidden": 4}
    options = {"steps": 2500, "seeds": 1, "confirm_seeds": 1, "cores": 1, "preset": False, "settings": settings}
    tune("gres-plus", "CartPole-v1", trials=3, out=folder, on_trial=lambda n, *_: done.append(n), **options)
    assert done == [3]


@pytest.mark.parametrize("algo", EVOLUTION)
def test_our_methods_declare_every_checkpoint_key(train, algo):
    """Only a user's method may fall back on its attributes' names, as a rename would then change the format."""
    methods = []
    run = train(algo, "CartPole-v1", steps=1500, callbacks=[lambda now: methods.append(now.policy.__self__.method)])
    declared = {key for cls in type(methods[0]).__mro__ for key in vars(cls).get("checkpoint_keys", ())}
    assert {key.split(".")[0] for key in methods[0].state()} <= declared | {"cma", "chunks"}
    assert np.isfinite(weights(run)).all()
