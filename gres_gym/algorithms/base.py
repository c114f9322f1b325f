"""What every evolution method shares: ask and tell, noise, and the way from a trajectory to fitness."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from gymnasium import Space

from gres_gym.algorithms.arithmetic import centred_ranks, made_finite, orthogonalised
from gres_gym.algorithms.settings import EpisodeSettings
from gres_gym.algorithms.side_work import Assistant
from gres_gym.arrays import Array, like, namespace, to_numpy
from gres_gym.errors import UsageError
from gres_gym.policy.architecture import Architecture, cnn_or_mlp
from gres_gym.policy.network import MLP
from gres_gym.policy.normaliser import Scaling
from gres_gym.population.low_rank import LowRank
from gres_gym.population.perturbation import NOISE_OFFSETS, Dense, Perturbation, noise_rows, normal_table
from gres_gym.population.population import Population
from gres_gym.rollout.trajectory import Plan, Trajectory
from gres_gym.seeding import SEED_RANGE, TRAINING
from gres_gym.state import Stateful
from gres_gym.turns.credit import credit_rule

_WARY_GENERATIONS = 8


class Problem(NamedTuple):
    """What a method may know of the task. An optimiser of a plain function has none."""

    architecture: Architecture
    horizon: int


class Method(Stateful):
    """An optimiser that maximises fitness. A subclass writes `update`, and may write `setup` and `sample`.

    Public numbers and arrays made in `setup` are checkpointed. `sample` must not change them.
    """

    Settings: ClassVar[Any] = EpisodeSettings
    default_steps: ClassVar[int] = 1_000_000
    least_generations: ClassVar[int] = 20
    """The default budget allows for this many, however wide a vector env makes them."""
    checkpoint_keys: ClassVar = {
        "parent": "parent",
        "generation": "generation",
        "steps": "steps",
        "last_ruin": "last_ruin",
    }
    runs_on_tensors: ClassVar[bool] = False
    """True if it is written against the array API. Other methods are always handed NumPy arrays."""

    def __init__(self, parent: Array, settings: Any, seed: int = 0, problem: Problem | None = None) -> None:
        self.parent, self.settings, self.seed, self.problem = parent, settings, seed, problem
        self.generation = self.steps = 0
        self.last_ruin = like(parent, np.full(1, -_WARY_GENERATIONS))
        """The last generation in which a member's fitness was −inf."""
        self._asked: Population | None = None
        self.setup()

    def setup(self) -> None:
        """Create the method's state."""

    def sample(self, rng: np.random.Generator) -> Population:
        return self.gaussian(rng, self.settings.sigma)

    def update(self, population: Population, fitness: Array) -> None:
        """Move `self.parent`, given one finite fitness for each member."""
        raise NotImplementedError

    def best_guess(self) -> Array:
        """The parameters to hand back now."""
        return self.parent

    def diagnostics(self) -> dict[str, float]:
        """Numbers that help to explain a run. They go into its metrics."""
        return {}

    @classmethod
    def usual_policy(cls, space: Space, first_observations: Sequence[Any]) -> str:
        """The kind that `policy=auto` stands for."""
        return cnn_or_mlp(space)

    @classmethod
    def defaults_for(
        cls, observation_space: Space, action_space: Space, given: Mapping[str, Any], lanes: int | None
    ) -> dict[str, Any]:
        """What suits these spaces, the user's own settings and a vector env's lanes, where there is no preset."""
        return {}

    @classmethod
    def memory_needed(cls, settings: Any, size: int) -> int:
        """Bytes for the method's own arrays, with `size` parameters."""
        return 32 * size + 8 * size * settings.population * getattr(settings, "orthogonal", False)

    @classmethod
    def step_memory_needed(cls, settings: Any, problem: Problem) -> dict[str, float]:
        """Bytes for the env steps that the method records or keeps, by cause."""
        return {}

    def _attributes(self) -> dict[str, str]:
        """A user's method need declare no keys: its other public attributes are stored under their own names."""
        declared = super()._attributes()
        undeclared = vars(self).keys() - {*declared.values(), "seed"}
        return {name: name for name in sorted(undeclared) if not name.startswith("_")} | declared

    # Ways to make a population.

    def gaussian(self, rng: np.random.Generator, sigma: Array) -> Population:
        """Members with standard normal noise, times `sigma`: one number, or one a parameter.

        With `noise_rank`, the noise on each weight matrix has that rank, and sigma may vary only between layers.
        """
        if getattr(self.settings, "orthogonal", False):
            return self.along(self.normal_rows(rng), sigma)
        return self._population(sigma, self.seed, rng.integers(NOISE_OFFSETS, size=self.directions))

    def normal_rows(self, rng: np.random.Generator) -> np.ndarray:
        """Standard normal directions, one a row; orthogonal if the settings say so."""
        offsets = rng.choice(NOISE_OFFSETS, self.directions, replace=False)
        rows = noise_rows(normal_table(self.seed, to_numpy(self.parent)), offsets, len(self.parent))
        return orthogonalised(rows) if getattr(self.settings, "orthogonal", False) else rows

    def along(self, directions: np.ndarray, sigma: Array = 1.0) -> Population:
        """Members at `parent + sigma · direction`, for `self.directions` rows; mirrored too if the method is."""
        if rank := self.settings.noise_rank:
            raise UsageError(f"noise_rank={rank}, but this method draws its own directions; drop noise_rank")
        table = np.ascontiguousarray(directions, np.float32).ravel()
        return self._population(sigma, table, np.arange(len(directions)) * len(self.parent))

    @property
    def directions(self) -> int:
        return self.settings.population // (2 if self.settings.mirrored else 1)

    def _population(self, sigma: Array, table: int | np.ndarray, offsets: np.ndarray) -> Population:
        mirrored, offsets = self.settings.mirrored, offsets.reshape(-1, self.settings.group_size)
        offsets = offsets.repeat(2, axis=0) if mirrored else offsets
        signs = np.ones(offsets.shape, np.float32)
        if mirrored:
            signs[1::2] = -1
        return Population(self.parent, sigma, self._perturbation(table, offsets, signs), mirrored)

    def _perturbation(self, table: int | np.ndarray, offsets: np.ndarray, signs: np.ndarray) -> Perturbation:
        if not (rank := self.settings.noise_rank):
            return Dense(table, offsets, signs)
        network = self.problem and self.problem.architecture.network
        if not isinstance(network, MLP):
            raise UsageError(f"noise_rank={rank}, but only an MLP policy has weight matrices; drop noise_rank")
        return LowRank(table, offsets, signs, network.shapes, rank)

    # Fitness shaping. By rank alone, a small risk of −inf would pass as worth taking.

    def ranks(self, fitness: Array, members: Any = slice(None)) -> Array:
        """Centred ranks of these members, in which each who met −inf weighs as much as all the others together."""
        xp, ranks = namespace(fitness), centred_ranks(fitness[members])
        if self._is_plain:
            return ranks
        ruined = xp.astype(self._is_ruined[members], ranks.dtype)
        return ranks - len(ranks) / 2 * (ruined - xp.mean(ruined))

    def for_selection(self, fitness: Array) -> Array:
        """What to choose an elite by. In an env, luck plays a part, so for a while only escaping −inf counts."""
        xp, ruined = namespace(fitness), self._is_ruined
        is_wary = self.last_ruin + _WARY_GENERATIONS > self.generation
        return xp.where(is_wary, -xp.astype(ruined, fitness.dtype), fitness) if self.problem else fitness

    # Schedules.

    @property
    def progress(self) -> float:
        """From 0 to 1 over `decay_steps`."""
        return min(self.steps / self.settings.decay_steps, 1.0) if self.settings.decay_steps else 0.0

    @property
    def rate(self) -> float:
        """The learning rate now, for settings that have `learning_rate` and `decay`."""
        return self.settings.learning_rate * (1 - self.settings.decay * self.progress)

    # Ask and tell, for any function of a vector.

    def ask(self) -> Population:
        """This generation's members. Iterate over them, or take `np.asarray` of them."""
        self._rng = np.random.default_rng([self.seed, self.generation])
        self._asked = self.sample(self._rng)
        return self._asked

    def tell(self, fitness: Any, steps: int | None = None) -> None:
        """Take each member's fitness, in order. −inf is the worst, and NaN counts as the median."""
        if self._asked is None:
            raise UsageError("tell() follows ask(), once for each generation")
        xp = namespace(self.parent)
        fitness = xp.astype(like(self.parent, fitness), xp.float64)
        if fitness.shape != (len(self._asked),):
            raise UsageError(f"tell() got shape {tuple(fitness.shape)}; give {len(self._asked)} numbers, one a member")
        self._is_ruined = fitness == -np.inf
        self._is_plain = xp is np and bool(np.isfinite(fitness).all())  # To ask a GPU would be to wait for it.
        if not self._is_plain:
            self.last_ruin = xp.where(xp.any(self._is_ruined), self.generation, self.last_ruin)
        self.update(self._asked, fitness if self._is_plain else made_finite(fitness))
        self.end_generation(len(fitness) if steps is None else steps)

    def end_generation(self, steps: int) -> None:
        xp = namespace(self.parent)
        self.parent = xp.astype(self.parent, xp.float32, copy=False)
        self._asked, self.generation, self.steps = None, self.generation + 1, self.steps + steps

    # The same, for a collector.

    def plan(self) -> Plan:
        population, settings = self.ask(), self.settings
        # Members are compared with their mirrors, or else with everyone, so those meet the same episodes.
        sharing = 2 if population.mirrored else population.groups
        seeds = TRAINING + self._rng.integers(SEED_RANGE, size=(population.groups // sharing, settings.episodes))
        return Plan(population, seeds.repeat(sharing, axis=0), settings.turn_length, None, settings.action_noise)

    @property
    def needs_staggered_episodes(self) -> bool:
        """Whether episodes that run on between generations should start at different times in different lanes."""
        return False

    def side_work(self, scaling: Scaling) -> Callable[[Assistant], None] | None:
        """Learning that needs no new steps. It runs between `plan` and `learn`, perhaps while the members play."""
        return None

    def learn(self, plan: Plan, trajectory: Trajectory, scaling: Scaling) -> None:
        """Update from the trajectory of `plan`: a member's fitness is its credit for the group's whole episodes."""
        xp = namespace(trajectory.scores)
        scores, steps = trajectory.scores.sum(1), trajectory.steps.sum(1)
        shift = self.settings.reward_shift
        credit = credit_rule(self.settings.credit)(scores + shift * steps if shift else scores)
        fitness = xp.where(steps > 0, credit, xp.nan).reshape(-1)
        self.tell(fitness, trajectory.counted_steps)
