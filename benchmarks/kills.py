"""Kill training at random moments, resume it, and count the runs that were lost.

    python benchmarks/kills.py [ROUNDS]

A run is lost unless it ends on the very policy of an unbroken one. Checkpoints are written after
every generation, so that many kills land inside a write.
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gres_gym import load, resume, train

SETTINGS = {"eval_episodes": 2, "validation_episodes": 1}
CASES = [
    ("gres", "compiled", 400_000),
    ("gres-plus", "gymnasium", 20_000),
    ("cma-es", "compiled", 200_000),
    ("gres-plus", "compiled", 40_000),
]


def killed_and_resumed(scratch: Path, algo: str, backend: str, steps: int, window: float) -> tuple[bytes, bool]:
    """The final weights, and whether the kill came before the run's end."""
    words = f"train --algo {algo} --env Pendulum-v1 --backend {backend} --steps {steps} --no-preset --workers 1".split()
    words += [f"--set={key}={value}" for key, value in (SETTINGS | {"checkpoint_seconds": 0}).items()]
    command = [sys.executable, "-m", "gres_gym_cli", *words, "--out", str(scratch)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while not (scratch / "run.json").exists() and process.poll() is None:
        time.sleep(0.002)
    time.sleep(random.uniform(0, window))
    process.kill()
    process.wait()
    interrupted = not (scratch / "summary.json").exists()
    return load(resume(scratch, settings={"checkpoint_seconds": 60}).dir).parameters.tobytes(), interrupted


def main(rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        unbroken = {}
        for case in CASES:
            done = train(
                case[0],
                "Pendulum-v1",
                backend=case[1],
                steps=case[2],
                preset=False,
                settings=SETTINGS,
                out=Path(folder, str(case)),
            )
            unbroken[case] = load(done.dir).parameters.tobytes()
        kills = lost = tries = 0
        while kills < rounds:
            case, tries = CASES[tries % len(CASES)], tries + 1
            weights, interrupted = killed_and_resumed(Path(folder, str(tries)), *case, window=0.8)
            kills, lost = kills + interrupted, lost + (weights != unbroken[case])
    print(f"{kills} runs killed before their end, {lost} lost")
    sys.exit(bool(lost))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 100)
