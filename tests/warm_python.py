"""Run a module or script in a process of its own, forked from one that has already imported the heavy libraries.

Imports are most of a short command's time. Nothing has run in that parent, and it knows none of the tests' envs.
"""

import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    ["gres_gym.training.loop", "scipy.linalg", "stable_baselines3", "torch._dynamo", "onnxscript", "matplotlib.figure"]
)


def _as_main(words, environment, outputs):
    gc.freeze()  # A collection would touch, and so copy, all of the parent's memory.
    os.environ.clear()
    os.environ.update(environment)
    for number, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    is_module = words[0] == "-m"
    sys.argv = words[is_module:]
    sys.path.insert(0, str(Path.cwd() if is_module else Path(words[0]).parent))
    (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")


def python(*words, code=0):
    """As `python WORDS`, which must exit with `code`."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = [Path(folder, "stdout"), Path(folder, "stderr")]
        process = _CONTEXT.Process(target=_as_main, args=([*map(str, words)], dict(os.environ), outputs))
        process.start()
        process.join(300)
        process.kill()
        done = subprocess.CompletedProcess(words, process.exitcode, *(path.read_text() for path in outputs))
    assert done.returncode == code, done.stdout + done.stderr
    return done
