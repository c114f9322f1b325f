"""Settings that algorithms share. Each algorithm's own are in its file."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PositiveInt,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from gres_gym.errors import UsageError, unknown
from gres_gym.imports import name_of
from gres_gym.policy.architecture import KINDS
from gres_gym.policy.network import MLP, Network
from gres_gym.turns.credit import RULES


def whole_number(value: Any) -> Any:
    """Take counts as people write them: 100000, 100_000, 1e5, 100k or 0.1M."""
    if isinstance(value, str):
        text = value.strip()
        if re.fullmatch(r"0\d\d", text):  # The tail of a number like 1,024 that was split at its comma.
            raise ValueError("write thousands without a comma, such as 1024")
        scale = {"k": 10**3, "K": 10**3, "m": 10**6, "M": 10**6}.get(text[-1:], 1)
        try:
            return round(float(text[:-1] if scale > 1 else text) * scale, 6)
        except ValueError:
            return value
    return value


def _widths(value: Any) -> Any:
    if isinstance(value, str):
        if re.search(r"(?<!\d)(\d,\d{3}|0\d\d)(?!\d)", value):
            raise ValueError("a comma may mean thousands or the next layer; write one layer as 1024, and two as 8x128")
        return [] if value.lower() == "none" else value.strip("[]() ").replace("x", ",").replace(",", " ").split()
    return [value] if isinstance(value, int) else value


def _name_or_code(kind: str, names: Any) -> Any:
    def check(value: Any) -> Any:
        if value is not None and not callable(value) and value not in tuple(names):
            raise unknown(kind, str(value), [*names, "module:name"])
        return value

    return BeforeValidator(check)


_LABEL = PlainSerializer(lambda value: name_of(value) if callable(value) else value, when_used="json")
Count = Annotated[int, Field(gt=0), BeforeValidator(whole_number)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Momentum = Annotated[float, Field(ge=0, lt=1)]
EliteShare = Annotated[float, Field(gt=0, lt=1)]
Widths = Annotated[tuple[PositiveInt, ...], BeforeValidator(_widths)]
Function = Annotated[Any, _name_or_code("function", ()), _LABEL]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True)

    policy: Annotated[Any, _name_or_code("policy", KINDS), _LABEL] = "auto"
    """mlp, linear, recurrent, toeplitz, pooled, cnn or your module:Class. auto is mlp, except for pictures."""
    hidden: Widths = (32, 32)
    """The widths of the hidden layers."""
    activation: Literal["tanh", "relu"] = "tanh"
    """What follows each hidden layer."""
    normalise: bool = True
    """Standardise observations by their running mean and deviation."""
    reward_shift: float = 0.0
    """Added to every training reward; −1 cancels a survival bonus of 1. Scores never include it."""
    decay_steps: Count | None = None
    """The steps over which schedules run. The default is the step budget."""
    eval_episodes: Count | None = None
    """Fresh episodes that score the final policy. By default 50: more if they are short, fewer if they are dear."""
    validation_episodes: Count | None = None
    """Episodes in each validation during training. By default 10, or more if they are short."""
    episode_cap: Count = 10_000
    """Where episodes are cut if the env has no TimeLimit."""
    checkpoint_seconds: NonNegative = 5.0
    """The least time between checkpoints."""
    stall_seconds: Positive = 120.0
    """How long a worker may go without a step before it counts as hung."""


class EvolutionSettings(Settings):
    mirrored: ClassVar[bool] = True
    """Members come in pairs with opposite noise."""
    fewest_groups: ClassVar[int] = 1
    needs_dense_noise: ClassVar[str] = "this method reads each member's whole noise"
    """Why `noise_rank` is refused; empty where it is not."""

    population: Count = 32
    """Members in a generation."""
    group_size: Count = 1
    """Members who take turns in one episode."""
    turn_length: Count = 20
    """Steps in a turn."""
    sigma: Positive = 0.5
    """The size of the noise, in unit-scale weights."""
    noise_rank: Annotated[int, Field(ge=0)] | None = None
    """The rank of a member's noise on each weight matrix; 0 is dense. es and gres take 1 for large policies."""
    action_noise: NonNegative = 0.0
    """Above 0 the policy is stochastic: the softmax temperature, or the deviation in half action ranges."""
    bank: Literal["auto", "torch"] = "auto"
    """torch runs the GPU's code on the CPU too."""

    @property
    def groups(self) -> int:
        return self.population // self.group_size

    def lane_steps(self, episode_length: int) -> int:
        """The steps that a group plays in a generation."""
        raise NotImplementedError

    def natural_group_size(self, layers: int) -> int:
        """The group size where the user gave none."""
        return self.group_size

    def fitting_population(self, given: set[str], lanes: int | None) -> tuple[int, str]:
        """The nearest population that can be played, and why. `lanes` is set where the env has a fixed number."""
        unit, least = self.group_size * (2 if self.mirrored else 1), max(2, self.fewest_groups * self.group_size)
        # A vector env's spare lanes would step for nothing.
        filling = 0 if "population" in given else (lanes or 0) * self.group_size // unit * unit
        fitting = unit * math.ceil(max(self.population, least, filling) / unit)
        if self.population < least:
            return fitting, f"this method needs {least} members or more"
        return fitting, f"members come in {'mirrored pairs of ' * self.mirrored}groups of {self.group_size}"

    @model_validator(mode="after")
    def _fit_population(self, info: ValidationInfo) -> Self:
        """What the user gave must agree; what came from a default or a preset gives way."""
        context = info.context or {}
        given = context.get("given", set(self.model_fields_set))
        if "group_size" not in given:
            self.group_size = self.natural_group_size(context.get("layers", 1))
        fitting, reason = self.fitting_population(given, context.get("lanes"))
        if fitting != self.population and "population" in given:
            raise ValueError(f"population={self.population} does not fit: {reason}; use population={fitting}")
        self.population = fitting
        return self

    def natural_noise_rank(self, network: MLP) -> int:
        """The rank where the user gave none."""
        return 0

    def _against_low_rank(self, network: Network | None) -> tuple[str, str] | None:
        """What rules low-rank noise out, and the remedy that keeps it."""
        if self.needs_dense_noise:
            return self.needs_dense_noise, "use es, gres, ars or fd"
        for name in ("orthogonal", "layering"):
            if getattr(self, name, False):
                return f"{name}=true is another kind of noise", f"set {name}=false"
        if network and (not isinstance(network, MLP) or network.toeplitz):
            return "this policy's layers are not all plain matrices", "use policy=mlp, linear or recurrent"
        return None

    @model_validator(mode="after")
    def _choose_noise(self, info: ValidationInfo) -> Self:
        network = (info.context or {}).get("network")
        obstacle = self._against_low_rank(network)
        if self.noise_rank is None:
            self.noise_rank = self.natural_noise_rank(network) if network and not obstacle else 0
        elif self.noise_rank and obstacle:
            raise ValueError(f"noise_rank={self.noise_rank}, but {obstacle[0]}; drop noise_rank, or {obstacle[1]}")
        return self


class EpisodeSettings(EvolutionSettings):
    needs_dense_noise: ClassVar[str] = ""

    episodes: Count = 1
    """Whole episodes that each group plays in a generation."""
    credit: Annotated[Any, _name_or_code("credit rule", RULES), _LABEL] = "paper"
    """How a group's scores become fitness: paper, own, team or your own module:function."""

    def lane_steps(self, episode_length: int) -> int:
        return self.episodes * episode_length


class AscentSettings(EpisodeSettings):
    learning_rate: Positive = 0.2
    """The step size, in unit-scale weights."""
    decay: Share = 0.9
    """The share of the learning rate that is gone after decay_steps."""
    orthogonal: bool = False
    """Make a generation's noise directions orthogonal to each other."""


_Model = TypeVar("_Model", bound=BaseModel)


def validate(model: type[_Model], values: Mapping[str, Any], **context: Any) -> _Model:
    for key in values:
        if key not in model.model_fields:
            raise unknown("setting", key, model.model_fields)
    with naming_the_fault(values):
        return model.model_validate(values, context=context)


@contextmanager
def naming_the_fault(values: Mapping[str, Any]) -> Iterator[None]:
    """Turns pydantic's report on these values into one line about the first fault."""
    try:
        yield
    except ValidationError as report:
        fault = report.errors()[0]
        message = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        name = str(fault["loc"][0]) if fault["loc"] and not message.startswith("unknown") else None
        raise UsageError(f"{name}={values.get(name)!r}: {message}" if name else message) from None
