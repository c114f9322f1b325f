"""What every evolution method shares: ask and tell, noise, and the way from a trace to fitness."""

from typing import Any, ClassVar, NamedTuple

import numpy as np

from gres_gym.arenas.plan import Plan, Trace
from gres_gym.arrays import Array, like, namespace, to_numpy
from gres_gym.errors import UsageError
from gres_gym.methods.settings import EpisodeSettings
from gres_gym.methods.steps import orthogonalised
from gres_gym.policy.architecture import Architecture
from gres_gym.policy.observations import Scaling
from gres_gym.policy.population import NOISE_OFFSETS, Population
from gres_gym.seeding import SEED_RANGE, TRAINING
from gres_gym.state import Stateful
from gres_gym.turns.credit import credit_rule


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
    runs_on_tensors: ClassVar[bool] = False
    """True if it is written against the array API. Other methods are always handed NumPy arrays."""

    def __init__(self, parent: Array, settings: Any, seed: int = 0, problem: Problem | None = None) -> None:
        self.parent, self.settings, self.seed, self.problem = parent, settings, seed, problem
        self.generation = self.steps = 0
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
    def memory_needed(cls, settings: Any, size: int) -> int:
        """Bytes for the method's own arrays, with `size` parameters."""
        return 32 * size + 8 * size * settings.population * getattr(settings, "orthogonal", False)

    # Ways to make a population.

    def gaussian(self, rng: np.random.Generator, sigma: Array) -> Population:
        """Members with standard normal noise, times `sigma`: one number, or one a parameter."""
        if getattr(self.settings, "orthogonal", False):
            return self.along(self.normal_rows(rng), sigma)
        return self._population(sigma, self.seed, rng.integers(NOISE_OFFSETS, size=self.directions))

    def normal_rows(self, rng: np.random.Generator) -> np.ndarray:
        """Standard normal directions, one a row; orthogonal if the settings say so."""
        offsets = rng.choice(NOISE_OFFSETS, self.directions, replace=False)
        rows = self._population(1.0, self.seed, offsets).to(None).slices(offsets, 0, len(self.parent))
        return orthogonalised(rows) if getattr(self.settings, "orthogonal", False) else rows

    def along(self, directions: np.ndarray, sigma: Array = 1.0) -> Population:
        """Members at `parent + sigma · direction`, for `self.directions` rows; mirrored too if the method is."""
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
        return Population(self.parent, sigma, table, offsets, signs, mirrored)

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
        """Take each member's fitness, in order. One that is NaN or infinite counts as the median."""
        if self._asked is None:
            raise UsageError("tell() follows ask(), once for each generation")
        xp = namespace(self.parent)
        fitness = xp.astype(like(self.parent, fitness), xp.float64)
        if fitness.shape != (len(self._asked),):
            raise UsageError(f"tell() got shape {tuple(fitness.shape)}; give {len(self._asked)} numbers, one a member")
        known = xp.isfinite(fitness)
        if xp.all(known):
            self.update(self._asked, fitness)
        elif xp.any(known):
            self.update(self._asked, xp.where(known, fitness, float(np.median(to_numpy(fitness[known])))))
        self.end_generation(len(fitness) if steps is None else steps)

    def end_generation(self, steps: int) -> None:
        xp = namespace(self.parent)
        self.parent = xp.astype(self.parent, xp.float32, copy=False)
        self._asked, self.generation, self.steps = None, self.generation + 1, self.steps + steps

    # The same, for an arena.

    def plan(self) -> Plan:
        population, settings = self.ask(), self.settings
        # Members are compared with their mirrors, or else with everyone, so those meet the same episodes.
        sharing = 2 if population.mirrored else population.groups
        seeds = TRAINING + self._rng.integers(SEED_RANGE, size=(population.groups // sharing, settings.episodes))
        return Plan(population, seeds.repeat(sharing, axis=0), settings.turn_length, None, settings.action_noise)

    def learn(self, plan: Plan, trace: Trace, scaling: Scaling) -> None:
        """Update from the trace of `plan`. Unsound episodes have been taken out of it."""
        xp = namespace(trace.scores)
        scores, steps = xp.sum(trace.scores, axis=1), xp.sum(trace.steps, axis=1)
        scores = scores + self.settings.reward_shift * steps
        if self.settings.episodes > 1:  # A dropped episode must not count as a score of zero.
            played = xp.sum(xp.any(trace.steps > 0, axis=2), axis=1, keepdims=True)
            scores = scores * (self.settings.episodes / played.clip(1, None))
        fitness = xp.where(steps > 0, credit_rule(self.settings.credit)(scores), xp.nan)
        self.tell(fitness.reshape(-1), int(xp.sum(steps)))
