"""Our `ars` beside sb3-contrib's on Swimmer-v5, both with the RL Zoo's settings.

python benchmarks/ars_check.py [STEPS] [SEEDS]
"""

import sys

from common import peer, run

steps, seeds = int(sys.argv[1]) if sys.argv[1:] else 200_000, range(int(sys.argv[2]) if sys.argv[2:] else 5)
# sb3-contrib hands back its last policy, so validation is made too dear to choose ours.
settings = {"eval_episodes": 10, "validation_episodes": steps}
print(
    "ars        ",
    [
        round(run("ars", "Swimmer-v5", steps=steps, seed=seed, settings=settings, workers=1).mean_return)
        for seed in seeds
    ],
    flush=True,
)
print("sb3-contrib", [round(peer("torch", "ars_peer.py", seed, steps)) for seed in seeds])
