"""From a network's outputs to members of an action space.

An action is a row of *slots*, one for each scalar in it. A Box slot reads one output; any other
slot picks the largest of one output for each of its values.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from gres_gym.arrays import Array, namespace, to_numpy
from gres_gym.errors import UsageError
from gres_gym.seeding import ACTION_NOISE, uniform
from gres_gym.spaces.structure import choices, element_count, leaves, nest, pick

# Columns of the slot table. OPTIONS is 0 for a Box slot, whose value is CENTRE + REACH · output,
# or CENTRE + REACH · tanh(output) with SQUASH.
FIRST_OUTPUT, OPTIONS, CENTRE, REACH, LOW, HIGH, WHOLE, SQUASH = range(8)
_FLAT_TANH = 3.0
FORBIDDEN = -1e30


def _box_slots(box: spaces.Box, squash: float) -> np.ndarray:
    low, high = (bound.ravel().astype(np.float64) for bound in (box.low, box.high))
    whole = not np.issubdtype(box.dtype, np.floating)
    # Bounds such as the dtype's own limits stand for "none", and must not set the scale.
    huge = 2.0**31 - 3 if whole else 1e30
    has_low, has_high = low > -huge, high < huge
    largest = 2.0**53 if whole else float(np.finfo(np.float32 if box.dtype.itemsize > 2 else np.float16).max)
    low, high = np.maximum(low, -largest), np.minimum(high, largest)
    bounded = has_low & has_high
    centre = np.select([bounded, has_low, has_high], [(low + high) / 2, low + 1, high - 1], 0.0)
    reach = np.where(bounded, (high - low) / 2, 1.0)
    if 0 < squash < 1:
        low, high = centre - squash * reach, centre + squash * reach
    none = np.zeros_like(low)
    return np.stack([none, none, centre, reach, low, high, none + whole, none + squash], axis=1)


def _choice_slots(leaf: Any) -> np.ndarray:
    firsts, counts = choices(leaf)
    slots = np.zeros((len(counts), 8))
    slots[:, OPTIONS], slots[:, LOW] = counts, firsts
    return slots


class ActionCodec:
    def __init__(self, space: Space, squash: float = 0.0) -> None:
        """With `squash`, outputs pass through tanh, and then stop at that share of their range."""
        self.space, self.squash = space, squash
        self.leaves = leaves(space)
        if not sum(element_count(leaf) for _, leaf in self.leaves):
            raise UsageError(f"the action space {space} is empty; give the policy something to do")
        tables = [_box_slots(x, squash) if isinstance(x, spaces.Box) else _choice_slots(x) for _, x in self.leaves]
        self.slots = np.concatenate(tables)
        self._edges = np.cumsum([0, *map(len, tables)]).tolist()
        widths = np.maximum(self.slots[:, OPTIONS], 1).astype(int)
        self.slots[:, FIRST_OUTPUT] = np.cumsum(widths) - widths
        self._layout = self.slots[:, :2].astype(int).tolist()
        self.outputs = int(widths.sum())
        self.is_choice = np.repeat(self.slots[:, OPTIONS] > 0, widths)
        """For each output, whether it is one option of a choice."""

    def output_limits(self) -> np.ndarray:
        """The lowest and highest value of each output that still changes the action, shape (2, outputs)."""
        limits = np.repeat([[-1e30], [1e30]], self.outputs, axis=1)
        boxes = self.slots[self.slots[:, OPTIONS] == 0]
        reach = boxes[:, REACH]
        within = (boxes[:, [LOW, HIGH]].T - boxes[:, CENTRE]) / np.maximum(reach, 1e-30)
        limits[:, ~self.is_choice] = np.where(reach > 0, within, [[-1], [1]]) * (_FLAT_TANH if self.squash else 1)
        return limits.clip(-1e30, 1e30).astype(np.float32)

    def decide(self, outputs: Array, slots: Array) -> Array:
        """Slot values, shape (batch, slots). `slots` is `self.slots` on the device of `outputs`."""
        xp = namespace(outputs)
        parts = []
        for start, stop in zip(self._edges, self._edges[1:], strict=False):
            first, options = self._layout[start]
            table = slots[start:stop]
            if options:
                for index, (first, options) in enumerate(self._layout[start:stop]):
                    best = xp.argmax(outputs[:, first : first + options], axis=1, keepdims=True)
                    parts.append(best + table[index, LOW])
            else:
                own = outputs[:, first : first + stop - start]
                values = table[:, CENTRE] + table[:, REACH] * (xp.tanh(own) if self.squash else own)
                values = xp.where(table[:, WHOLE] > 0, xp.floor(values + 0.5), values)
                parts.append(xp.minimum(xp.maximum(values, table[:, LOW]), table[:, HIGH]))
        return xp.concat(parts, axis=1)

    def batch(self, values: Array) -> Any:
        """Slot values as a batch of actions, in the structure that vector envs take."""
        return nest(self.space, iter(self.leaf_batches(values)))

    def leaf_batches(self, values: Array) -> list[Array]:
        xp = namespace(values)
        return [
            xp.reshape(xp.astype(values[:, start:stop], getattr(xp, leaf.dtype.name)), (-1, *leaf.shape))
            for (_, leaf), start, stop in zip(self.leaves, self._edges, self._edges[1:], strict=False)
        ]

    def each(self, values: np.ndarray) -> Sequence[Any]:
        """Slot values as one action a row. The common spaces skip the general route, as this runs every step."""
        space = self.space
        if isinstance(space, spaces.Discrete):
            return list(map(int, values.ravel().tolist()))
        if isinstance(space, spaces.Box) and len(space.shape) == 1:
            return values.astype(space.dtype)  # type: ignore[return-value]
        batches = self.leaf_batches(values)
        # `[row, ...]` keeps a scalar Box's action an array, which is what its space contains.
        return [
            nest(
                space,
                (
                    batch[row] if isinstance(leaf, spaces.Discrete) else batch[row, ...]
                    for batch, (_, leaf) in zip(batches, self.leaves, strict=True)
                ),
            )
            for row in range(len(values))
        ]

    def allowed(self, mask: Any) -> np.ndarray:
        """One env's `action_mask`, in the form that `space.sample(mask)` takes, as one flag an output.

        One flat array of flags for all outputs, as sb3-contrib has it, is taken too.
        """
        if mask is None:
            return np.ones(self.outputs, bool)
        flags = []
        try:
            for path, leaf in self.leaves if isinstance(mask, dict | tuple) else [((), self.space)]:
                part = pick(mask, path)
                if part is None or isinstance(leaf, spaces.Box):
                    flags.append(np.ones(self._outputs_of(leaf), bool))
                elif isinstance(leaf, spaces.MultiBinary) and np.size(part) == element_count(leaf):
                    flags.append(np.stack([np.ravel(part) != 1, np.ravel(part) != 0], axis=1).ravel())
                else:
                    flags.append(_flatten(part) != 0)
            allowed = np.concatenate(flags)
        except (KeyError, IndexError, TypeError):
            allowed = np.zeros(0, bool)
        if len(allowed) != self.outputs:
            raise UsageError(
                f"action_mask {mask!r} does not fit {self.space}; give it as that space's sample(mask) takes it"
            )
        return allowed

    def permits(self, values: np.ndarray, mask: Any) -> bool:
        """Whether one action, as slot values, obeys a mask."""
        chosen = (self.slots[:, FIRST_OUTPUT] + values - self.slots[:, LOW])[self.slots[:, OPTIONS] > 0]
        return bool(self.allowed(mask)[chosen.astype(int)].all())

    @staticmethod
    def _outputs_of(leaf: Any) -> int:
        return element_count(leaf) if isinstance(leaf, spaces.Box) else int(choices(leaf)[1].sum())

    def allowed_batch(self, masks: Any, count: int) -> Array:
        """`allowed` for a batch: an array of flags, or one mask an env."""
        if getattr(masks, "shape", None) == (count, self.outputs):
            return masks != 0
        return np.stack([self.allowed(_row(masks, index)) for index in range(count)])

    def noise(self, seeds: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """Unit noise for the outputs, shape (seeds, steps, outputs).

        It is Gaussian for Box slots, and Gumbel for choices, which samples their softmax.
        """
        index = 2 * (steps[:, None] * self.outputs + np.arange(self.outputs))
        waiting = -np.log(uniform(seeds, ACTION_NOISE, index))
        gaussian = np.sqrt(2 * waiting) * np.cos(2 * np.pi * uniform(seeds, ACTION_NOISE, index + 1))
        return np.where(self.is_choice, -np.log(waiting), gaussian).astype(np.float32)


def _flatten(mask: Any) -> np.ndarray:
    if isinstance(mask, tuple | list) and len(mask) and not np.isscalar(mask[0]):
        return np.concatenate([_flatten(part) for part in mask])
    return to_numpy(mask).ravel()


def _row(masks: Any, index: int) -> Any:
    if isinstance(masks, dict):  # Vector envs turn a dict of masks into a dict of batches.
        return {key: _row(part, index) for key, part in masks.items() if key[1:] not in masks}
    return masks[index]


def mask_bias(allowed: Array) -> Array:
    """What to add to the outputs so that no forbidden option is the largest."""
    xp = namespace(allowed)
    return xp.astype(~allowed, xp.float32) * FORBIDDEN
