"""The baselines' settings. The defaults are Stable-Baselines3's, and so are the names of what it alone has."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationInfo, model_validator

from gres_gym.algorithms.settings import Count, NonNegative, Positive, Settings, Share, Widths, whole_number

_SHORTEST_FITTED_ROLLOUT = 32  # Steps of each env. Advantages over fewer would rest on the critic alone.
_Auto = BeforeValidator(lambda value: None if value == "auto" else value)


class BaselineSettings(Settings):
    hidden: Widths = (64, 64)
    """The widths of the actor's hidden layers, and of the critic's."""
    normalise: bool = False
    """Standardise observations with VecNormalize. Without a preset it is on, but for images and discrete ones."""
    normalise_reward: bool | None = None
    """Scale training rewards with VecNormalize. Unset, it follows normalise."""
    n_envs: Count = 1
    """Envs stepped side by side."""
    decay: Share = 0.0
    """The share of the learning rate that is gone after decay_steps."""
    gamma: Share = 0.99
    """The discount."""

    def keep_pace(self, lanes: int, given: set[str]) -> None:
        """Make up for having `lanes` envs in place of `n_envs`, in settings that the user left open."""
        raise NotImplementedError

    @model_validator(mode="after")
    def _fit_lanes(self, info: ValidationInfo) -> Self:
        """What the user gave must agree with the env; what came from a default or a preset gives way."""
        context = info.context or {}
        lanes, given = context.get("lanes"), context.get("given", set())
        if lanes and lanes != self.n_envs:
            if "n_envs" in given:
                raise ValueError(
                    f"n_envs={self.n_envs}, but there can only be {lanes} of this env; drop n_envs, "
                    "or give an id or a factory of independent single envs"
                )
            self.keep_pace(lanes, given)
            self.n_envs = lanes
        return self


class _StateDependentNoise(BaselineSettings):
    use_sde: bool = False
    """Explore with state-dependent noise."""
    sde_sample_freq: int = Field(-1, ge=-1)
    """Steps between draws of that noise; −1 is once a rollout."""


class OnPolicySettings(_StateDependentNoise):
    n_steps: Count
    ent_coef: NonNegative = 0.0
    """The weight of the entropy bonus."""
    vf_coef: NonNegative = 0.5
    """The weight of the value loss."""
    max_grad_norm: Positive = 0.5
    """Where gradients are clipped."""
    log_std_init: float | None = None
    """The first log deviation of continuous actions. Unset, it is that of the policy given as init, or else 0."""
    ortho_init: bool = True
    """Start from orthogonal weights."""
    rescale_actions: bool = True
    """Act in [−1, 1] as the evolution methods do, not in the env's own units."""

    def keep_pace(self, lanes: int, given: set[str]) -> None:
        if "n_steps" not in given:
            self.n_steps = max(self.n_steps * self.n_envs // lanes, min(self.n_steps, _SHORTEST_FITTED_ROLLOUT))


class PPOSettings(OnPolicySettings):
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


class A2CSettings(OnPolicySettings):
    learning_rate: Positive = 7e-4
    """RMSprop's step size."""
    n_steps: Count = 5
    """Steps of each env in a rollout."""
    gae_lambda: Share = 1.0
    """The λ of the advantage estimate."""


class OffPolicySettings(BaselineSettings):
    activation: Literal["tanh", "relu"] = "relu"
    """What follows each hidden layer."""
    normalise_reward: bool | None = False
    """Scale training rewards with VecNormalize."""
    buffer_size: Count = 1_000_000
    """Steps that the replay buffer holds."""
    learning_starts: Annotated[int, Field(ge=0), BeforeValidator(whole_number)] = 100
    """Steps with random actions before the first update."""
    batch_size: Count = 256
    """Steps in a minibatch."""
    tau: Annotated[float, Field(gt=0, le=1)] = 0.005
    """How far a target network moves at each of its updates."""
    train_freq: Count = 1
    """Steps of each env between rounds of updates."""
    gradient_steps: int = Field(1, ge=-1)
    """Updates in a round; −1 is one for each step taken."""

    def keep_pace(self, lanes: int, given: set[str]) -> None:
        if "gradient_steps" not in given and self.gradient_steps > 0:
            self.gradient_steps = max(self.gradient_steps * lanes // self.n_envs, 1)


class SACSettings(OffPolicySettings, _StateDependentNoise):
    hidden: Widths = (256, 256)
    """The widths of the actor's hidden layers, and of the critics'."""
    learning_rate: Positive = 3e-4
    """Adam's step size."""
    ent_coef: Annotated[NonNegative | None, _Auto] = None
    """The weight of the entropy bonus. Unset, or auto, it is learnt."""
    target_entropy: Annotated[float | None, _Auto] = None
    """What a learnt ent_coef aims for. Unset, or auto, it is −1 for each action dimension."""
    log_std_init: float = -3.0
    """The first log deviation of state-dependent noise."""
    use_expln: bool = False
    """Keep that deviation from growing exponentially."""


class TD3Settings(OffPolicySettings):
    hidden: Widths = (400, 300)
    """The widths of the actor's hidden layers, and of the critics'."""
    learning_rate: Positive = 1e-3
    """Adam's step size."""
    noise_type: Literal["normal", "ornstein-uhlenbeck"] = "normal"
    """The kind of exploration noise."""
    noise_std: NonNegative = 0.0
    """Its deviation, in half action ranges. Without a preset it is 0.1."""
    policy_delay: Count = 2
    """Updates of the critics for each one of the actor."""
    target_policy_noise: NonNegative = 0.2
    """The deviation of the noise that smooths the target's actions."""
    target_noise_clip: NonNegative = 0.5
    """Where that noise is clipped."""


class DQNSettings(OffPolicySettings):
    hidden: Widths = (64, 64)
    """The widths of the Q-network's hidden layers."""
    learning_rate: Positive = 1e-4
    """Adam's step size."""
    batch_size: Count = 32
    """Steps in a minibatch."""
    tau: Annotated[float, Field(gt=0, le=1)] = 1.0
    """How far the target network moves at each of its updates."""
    train_freq: Count = 4
    """Steps of each env between rounds of updates."""
    target_update_interval: Count = 10_000
    """Steps between updates of the target network."""
    exploration_fraction: Annotated[float, Field(gt=0, le=1)] = 0.1
    """The share of decay_steps over which the chance of a random action falls."""
    exploration_initial_eps: Share = 1.0
    """That chance at first."""
    exploration_final_eps: Share = 0.05
    """That chance in the end."""
    max_grad_norm: Positive = 10.0
    """Where gradients are clipped."""


def normalises_rewards(settings: Any) -> bool:
    return settings.normalise if settings.normalise_reward is None else settings.normalise_reward
