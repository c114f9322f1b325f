"""Stable-Baselines3's PPO and A2C, behind the same loop, evaluation and run folder as evolution."""

from typing import TYPE_CHECKING, Any

from pydantic import Field

from gres_gym.algorithms.interface import Job
from gres_gym.algorithms.settings import Count, NonNegative, Positive, Settings, Share, Widths
from gres_gym.envs.task import Task
from gres_gym.errors import UsageError
from gres_gym.memory import check_memory
from gres_gym.policy.architecture import Architecture
from gres_gym.rollout.placement import Placement, Resources, choose_device
from gres_gym.rollout.workers import WorkerPool

if TYPE_CHECKING:
    from gres_gym.baselines.learner import BaselineLearner


class BaselineSettings(Settings):
    """The defaults are Stable-Baselines3's, and so are the names of what it alone has."""

    hidden: Widths = (64, 64)
    """The widths of the actor's hidden layers, and of the critic's."""
    normalise: bool = False
    """Standardise observations and rewards with VecNormalize."""
    n_envs: Count = 1
    """Envs stepped side by side."""
    decay: Share = 0.0
    """The share of the learning rate that is gone after decay_steps."""
    gamma: Share = 0.99
    """The discount."""
    ent_coef: NonNegative = 0.0
    """The weight of the entropy bonus."""
    vf_coef: NonNegative = 0.5
    """The weight of the value loss."""
    max_grad_norm: Positive = 0.5
    """Where gradients are clipped."""
    use_sde: bool = False
    """Explore with state-dependent noise."""
    sde_sample_freq: int = -1
    """Steps between draws of that noise; −1 is once a rollout."""
    log_std_init: float = 0.0
    """The first log deviation of continuous actions."""
    ortho_init: bool = True
    """Start from orthogonal weights."""
    rescale_actions: bool = True
    """Act in [−1, 1] as the evolution methods do, not in the env's own units."""


class PPOSettings(BaselineSettings):
    learning_rate: Positive = 3e-4
    """Adam's step size."""
    n_steps: Count = Field(2048, ge=2)
    """Steps of each env in a rollout."""
    batch_size: Count = Field(64, ge=2)
    """Steps in a minibatch."""
    n_epochs: Count = 10
    """Passes over each rollout."""
    gae_lambda: Share = 0.95
    """The λ of the advantage estimate."""
    clip_range: Positive = 0.2
    """Where the probability ratio is clipped."""
    clip_decay: Share = 0.0
    """The share of clip_range that is gone after decay_steps."""


class A2CSettings(BaselineSettings):
    learning_rate: Positive = 7e-4
    """RMSprop's step size."""
    n_steps: Count = 5
    """Steps of each env in a rollout."""
    gae_lambda: Share = 1.0
    """The λ of the advantage estimate."""


class Baseline:
    """Importing Stable-Baselines3 takes seconds, so that waits until a learner is built."""

    Settings: Any
    default_steps = 1_000_000
    backends: tuple[str, ...] = ("gymnasium",)
    squashes = False

    def __init__(self) -> None:
        self.summary = self.__doc__ or ""

    def defaults_for(self, task: Task) -> dict[str, Any]:
        return {}

    def least_default_steps(self, task: Task, settings: Any) -> int:
        return 0

    def place(self, resources: Resources, task: Task, architecture: Architecture, settings: Any) -> Placement:
        """Refuse what Stable-Baselines3 cannot do."""
        obstacles = {
            f"the {resources.backend} back end": resources.backend not in ("auto", *self.backends),
            "a vector env": task.vector is not None,
            f"policy={architecture.kind}": architecture.kind not in ("mlp", "linear", "cnn"),
            "use_sde with discrete actions": settings.use_sde and architecture.actions.is_choice.all(),
        }
        obstacle = next((name for name, applies in obstacles.items() if applies), None)
        if obstacle or task.traits.gives_masks:
            raise UsageError(
                f"{type(self).__name__.lower()} is Stable-Baselines3's, which cannot use {obstacle or 'action masks'}; "
                "use an evolution method for this"
            )
        rollout = settings.n_steps * (task.lanes or settings.n_envs)
        check_memory({"a rollout (n_steps, n_envs)": rollout * (12 * architecture.observations.size + 100)})
        # Small MLPs train fastest on one CPU thread.
        return Placement(
            "gymnasium", choose_device(resources.device, architecture.kind == "cnn"), resources.workers or 1
        )

    def learner(self, job: Job, pool: WorkerPool) -> "BaselineLearner":
        from gres_gym.baselines.learner import BaselineLearner

        return BaselineLearner(type(self).__name__, job)


class PPO(Baseline):
    """Stable-Baselines3's Proximal Policy Optimization."""

    Settings = PPOSettings


class A2C(Baseline):
    """Stable-Baselines3's Advantage Actor-Critic."""

    Settings = A2CSettings
