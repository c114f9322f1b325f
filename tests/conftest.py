import gc
import inspect
import itertools
import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from warm_python import python

import gres_gym

settings.register_profile(
    "quick", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
torch.set_num_threads(1)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
os.environ["SDL_VIDEODRIVER"] = os.environ["SDL_AUDIODRIVER"] = "dummy"


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk through torch, JAX and Ray.


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def train(tmp_path):
    """`gres_gym.train` with few evaluation episodes, and settings as keyword arguments.

    With `brief_replay`, gres-plus goes through all that replay does, but with a small critic and few updates.
    """
    numbers = itertools.count()
    options = inspect.signature(gres_gym.train).parameters

    def run(algo, env, brief_replay=False, **given):
        if brief_replay and algo == "gres-plus":
            given = {"replay_ratio": 4, "critic_width": 32} | given
        chosen = {"out": tmp_path / f"run{next(numbers)}", "preset": False} | {
            k: v for k, v in given.items() if k in options
        }
        own = {"eval_episodes": 5, "validation_episodes": 3} | {k: v for k, v in given.items() if k not in options}
        return gres_gym.train(algo, env, settings=own, **chosen)

    return run


@pytest.fixture
def cli():
    return lambda line, *words, code=0: python("-m", "gres_gym_cli", *line.split(), *words, code=code)
