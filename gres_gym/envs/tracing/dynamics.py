"""A functional env, traced: its reset and its step as numbers that depend on a flat state and action."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from gres_gym.envs.functional import FunctionalEnv, advance, call
from gres_gym.envs.tracing.draws import Draws
from gres_gym.envs.tracing.interpreter import Interpreter
from gres_gym.envs.tracing.structures import array_of, filled, flattened, layout, parts
from gres_gym.envs.tracing.values import NUMBERS, Value, apply, both, cast, either, given, kind_of, truth, where, widest
from gres_gym.errors import UsageError
from gres_gym.seeding import ENV_STEP, INDEX_STEP, SEED_STEP, START_STATE, STREAMS
from gres_gym.spaces.observations import ObservationCodec
from gres_gym.spaces.structure import choices, element_count, leaves, nest, pick

DRAWS_A_STEP = 2**22
"""The n-th draw of a function is `seeding.uniform(seed, stream, age · DRAWS_A_STEP + first + n)`."""
# As (stream, first). An observation has draws of its own, so that a resumed episode sees the same one again.
STARTING, STEPPING, OBSERVING = (START_STATE, 0), (ENV_STEP, 0), (ENV_STEP, DRAWS_A_STEP // 2)
_OBSERVING_NEXT = (ENV_STEP, OBSERVING[1] + DRAWS_A_STEP)


def key_parts(stream: int, first: int) -> tuple[int, int, int, int]:
    """A draw's bits before mixing are the dot product of these with (seed, age, n, 1), in signed 64-bit numbers."""
    each = STREAMS * INDEX_STEP
    parts = SEED_STEP, DRAWS_A_STEP * each, each, first * each + (stream + 1) * INDEX_STEP
    return tuple(map(signed, parts))  # type: ignore[return-value]


def signed(bits: int) -> int:
    return (bits + 2**63) % 2**64 - 2**63


def _narrowed(x: Any, space: Any) -> Any:
    return apply("single", float, x) if space.dtype == np.float32 else x


def _corresponding(template: Any, state: Any) -> list[Any] | None:
    """The numbers of `state` in the order of those of `template`, or None if they have other shapes."""
    if isinstance(template, dict) and isinstance(state, dict) and template.keys() == state.keys():
        state = {key: state[key] for key in template}
    if parts(template) is None or parts(state) is None:
        return flattened(state) if len(flattened(template)) == len(flattened(state)) == 1 else None
    if layout(template) != layout(state):
        return None
    inner = [_corresponding(*pair) for pair in zip(parts(template) or (), parts(state) or (), strict=True)]
    return None if any(part is None for part in inner) else [x for part in inner for x in part or ()]


class Dynamics:
    """Its inputs are "state", "action" (slot values) and the episode's "age". Observations are as policies see them.

    Where plain Python would raise, as for an index outside a table, the reward or the observation is NaN.
    """

    def __init__(self, env: FunctionalEnv, origin: np.ndarray | None = None) -> None:
        self._env, self._name, self.precision = env, type(env).__name__, env.precision
        if self.precision not in ("float32", "float64"):
            raise UsageError(f"{self._name}.precision is {self.precision!r}; use 'float64' or 'float32'")
        self.codec = ObservationCodec(env.observation_space, origin)
        self._interpreter = Interpreter({kind.__module__.partition(".")[0] for kind in type(env).__mro__})
        self._interpreter.fix(env)
        first, failed_start = self._traced(STARTING, call, env, "initial")
        self._template = first
        kinds, settled = None, list(map(kind_of, self.flat(first, "initial")))
        # A number that starts whole may become a fraction, and make others so in later steps.
        while kinds != (kinds := settled):
            state = [given("state", n, kind) for n, kind in enumerate(kinds)]
            (reached, reward, terminated), failed = self._traced(
                STEPPING, advance, env, filled(self._template, iter(state)), self._action()
            )
            following = self.flat(reached, "transition")
            settled = [widest(x, least=kind) for x, kind in zip(following, kinds, strict=True)]
        self.size, fresh = len(kinds), given("age") == 0
        start = [where(fresh, new, old) for new, old in zip(self.flat(first, "initial"), state, strict=True)]
        self.reset = start, self._observed(start, OBSERVING, both(fresh, failed_start))
        """The state, which is a first one at age 0, and its observation."""
        reward = where(failed, math.nan, cast(self._single(reward, "reward"), float))
        outcome = [reward, truth(self._single(terminated, "terminal"))]
        self.step = following, self._observed(following, _OBSERVING_NEXT, False), outcome
        """The next state, its observation, and the reward and "terminated"."""

    def flat(self, state: Any, function: str) -> list[Any]:
        numbers = _corresponding(self._template, state)
        if numbers is None:
            raise self._unfit(function, "a state of another shape than initial's; keep to one shape")
        for x in numbers:
            if not isinstance(x, (Value, *NUMBERS)):
                raise self._unfit(function, f"a state that holds {x!r}; keep only numbers in it")
        return numbers

    def _unfit(self, function: str, what: str) -> UsageError:
        code = getattr(getattr(self._env, function), "__code__", None)
        place = f" ({code.co_filename}, line {code.co_firstlineno})" if code else ""
        return UsageError(f"{self._name}.{function}{place} returns {what}, or train with backend=gymnasium")

    def _single(self, x: Any, function: str) -> Any:
        if len(numbers := flattened(x)) != 1 or not isinstance(numbers[0], (Value, *NUMBERS)):
            raise self._unfit(function, f"a {type(x).__name__}; return one number")
        return numbers[0]

    def _traced(self, key: tuple[int, int], function: Callable[..., Any], *arguments: Any) -> tuple[Any, Any]:
        rng = Draws(lambda count: Value("uniform", (count,), float, key))
        return self._interpreter.trace(rng.taken, function, *arguments, rng)

    def _action(self) -> Any:
        def each() -> Iterator[Any]:
            first = 0
            for _, leaf in leaves(self._env.action_space):
                kind, count = float if leaf.dtype.kind == "f" else int, element_count(leaf)
                slots = array_of([_narrowed(given("action", first + n, kind), leaf) for n in range(count)])
                yield slots[0] if isinstance(leaf, spaces.Discrete) else slots.reshape(leaf.shape)
                first += count

        return nest(self._env.action_space, each())

    def _observed(self, state: list[Any], key: tuple[int, int], failed: Any) -> list[Any]:
        seen, raised = self._traced(key, call, self._env, "observation", filled(self._template, iter(state)))
        features = []
        for path, leaf in self.codec.leaves:
            numbers = flattened(pick(seen, path))
            if len(numbers) != element_count(leaf):
                raise self._unfit("observation", f"{len(numbers)} numbers for {leaf}; change one of them")
            if isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
                for x, first, count in zip(numbers, *choices(leaf), strict=True):
                    raised = either(raised, (x < first) | (x >= first + count))
                    features += [x == value for value in range(first, first + count)]
            else:
                features += [_narrowed(x, leaf) for x in numbers] if self.codec.origin.any() else numbers
        features = [
            apply("single", float, x - float(origin)) for x, origin in zip(features, self.codec.origin, strict=True)
        ]
        return [where(either(failed, raised), math.nan, features[0]), *features[1:]]
