"""RLtools's SAC. Prints its training seconds to a return, or minus those that it spent without getting there.

Usage: rltools_peer.py ENV THRESHOLD SECONDS SEED [SETTING=VALUE ...]
It needs a C++ compiler and OpenBLAS's headers.
"""

import os
import sys
import time
from ast import literal_eval

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import gymnasium as gym
import numpy as np
from rltools import SAC
from rltools.src.link_blas import link_blas
from stopwatch import Stopwatch

MOST_STEPS = 1_000_000
name, threshold, most_seconds, seed = sys.argv[1], float(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4])
settings = {key: literal_eval(value) for key, _, value in (word.partition("=") for word in sys.argv[5:])}


def make() -> gym.Env:
    env = gym.make(name)
    env = gym.wrappers.RescaleAction(env, -1, 1) if env.action_space.high.max() != 1 else env
    env.reset(seed=seed)
    return env


if not link_blas("probe")[0]:
    sys.exit("RLtools finds no BLAS, and would be several times slower; install libopenblas-dev")
label = "_".join([name.partition("-")[0], *map(str, settings.values())]).replace(".", "_")
state = SAC(make, enable_evaluation=False, STEP_LIMIT=MOST_STEPS, interface_name=label, **settings).State(seed)
stopwatch, size = Stopwatch(make(), threshold), make().action_space.shape[0]
steps, seconds, is_reached = 0, 0.0, False
while seconds < most_seconds and stopwatch.next_steps < MOST_STEPS and not is_reached:
    began = time.perf_counter()
    while steps < stopwatch.next_steps and seconds + time.perf_counter() - began < most_seconds:
        state.step()
        steps += 1
    seconds += time.perf_counter() - began
    is_reached = stopwatch.is_reached(steps, lambda seen: np.float32(state.action(seen)[:size]).clip(-1, 1))
print(steps, seconds if is_reached else -seconds)
