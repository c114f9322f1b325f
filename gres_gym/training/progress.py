"""What callbacks see, and the one that logs to TensorBoard."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from gres_gym.policy.policy import Policy

_TAGS = {
    "train_return": "rollout/ep_rew_mean",
    "episode_length": "rollout/ep_len_mean",
    "eval_return": "eval/mean_reward",
    "info/is_success": "rollout/success_rate",
}


class Progress(NamedTuple):
    steps: int
    generation: int
    train_seconds: float
    fraction: float
    """How much of the budget is spent, from 0 to 1."""
    train_return: float | None
    """The mean return of recent training episodes, played by perturbed policies."""
    eval_return: float | None
    """The mean return at the last evaluation of the policy itself."""
    policy: Callable[[], Policy]
    """Call it for the policy as it is now."""
    metrics: dict[str, Any]
    """The columns of metrics.csv as they are now, with the numbers in the env's last infos as `info/KEY`."""


Callback: TypeAlias = Callable[[Progress], bool | None]
"""Called after each generation. As in Stable-Baselines3, returning False ends the run."""


class TensorBoardLog:
    """Logs under Stable-Baselines3's tags, so that curves overlay."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=first_step + 1)

    def write(self, row: dict[str, Any]) -> None:
        self._writer.add_scalar("time/fps", row["steps"] / row["seconds"], row["steps"])
        for name, value in row.items():
            if value is not None and name not in ("steps", "seconds", "generation"):
                self._writer.add_scalar(_TAGS.get(name, name if "/" in name else f"train/{name}"), value, row["steps"])

    def close(self) -> None:
        self._writer.close()
