"""Train Gymnasium policies with Group Evolution Strategies."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gres_gym.algorithms.base import Method as Method
    from gres_gym.algorithms.settings import EpisodeSettings as EpisodeSettings
    from gres_gym.baselines.convert import from_sb3 as from_sb3
    from gres_gym.envs.functional import FunctionalEnv as FunctionalEnv
    from gres_gym.errors import GresError as GresError
    from gres_gym.policy.policy import Policy as Policy
    from gres_gym.population.population import Population as Population
    from gres_gym.runs.summary import Evaluation as Evaluation
    from gres_gym.runs.summary import Run as Run
    from gres_gym.study.compare import compare as compare
    from gres_gym.study.compare import resume_comparison as resume_comparison
    from gres_gym.study.report import report as report
    from gres_gym.study.tune import tune as tune
    from gres_gym.training.progress import Progress as Progress
    from gres_gym.training.registry import optimiser as optimiser
    from gres_gym.training.registry import register as register
    from gres_gym.training.saved import evaluate as evaluate
    from gres_gym.training.saved import export as export
    from gres_gym.training.saved import load as load
    from gres_gym.training.start import resume as resume
    from gres_gym.training.start import train as train
    from gres_gym.turns.wrapper import GroupTurnEnv as GroupTurnEnv

# Imported on first use, so that the wrapper and `--help` load neither torch nor Numba.
_HOMES = {
    "EpisodeSettings": "algorithms.settings",
    "Evaluation": "runs.summary",
    "FunctionalEnv": "envs.functional",
    "GresError": "errors",
    "GroupTurnEnv": "turns.wrapper",
    "Method": "algorithms.base",
    "Policy": "policy.policy",
    "Population": "population.population",
    "Progress": "training.progress",
    "Run": "runs.summary",
    "compare": "study.compare",
    "evaluate": "training.saved",
    "export": "training.saved",
    "from_sb3": "baselines.convert",
    "load": "training.saved",
    "optimiser": "training.registry",
    "register": "training.registry",
    "report": "study.report",
    "resume": "training.start",
    "resume_comparison": "study.compare",
    "train": "training.start",
    "tune": "study.tune",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'gres_gym' has no attribute {name!r}")
    return getattr(import_module(f"gres_gym.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
