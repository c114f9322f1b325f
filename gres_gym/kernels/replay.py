"""What lies between replay's matrix products. NumPy would make several passes of each, and take as long as those.

Arrays are contiguous. A stack has the axes (networks or members, rows, units).
"""

from typing import Any

import numpy as np

from gres_gym.internals import WITHOUT_REFERENCE_COUNTS, only_inlined
from gres_gym.kernels.mlp import activated, standardise
from gres_gym.kernels.simd import WIDTH, kernel, load, peek, store


def _plain_dot(first: Any, second: Any) -> Any:
    total = np.float32(0)
    for index in range(len(first)):
        total += peek(first, index) * peek(second, index)
    return total


# Only a loop that stores nothing may reorder its sum. In others, the order would depend on where the arrays lie.
_dot = only_inlined(_plain_dot, fastmath={"reassoc", "contract"}, **WITHOUT_REFERENCE_COUNTS)


@kernel
def activate(sums: Any, bias: Any, relu: bool) -> None:
    """The policy's activation of a matrix plus a row, in place. Its rows are a multiple of WIDTH."""
    width = len(bias)
    for first in range(0, len(sums) - WIDTH + 1, WIDTH):
        for row in range(first, first + WIDTH):
            for unit in range(width):
                sums[row, unit] += bias[unit]
        for at in range(first * width, (first + WIDTH) * width, WIDTH):
            store(sums, at, activated(load(sums, at), relu))


@kernel
def rectify(values: Any) -> None:
    """ReLU in place, on a flat array."""
    for index in range(len(values)):
        values[index] = np.float32(0) if values[index] < 0 else values[index]


@kernel
def keep_active(slopes: Any, values: Any) -> None:
    """Back through the ReLU that gave `values`, in place. Both are flat."""
    for index in range(len(slopes)):
        slopes[index] *= np.float32(values[index] > 0)


@kernel
def rectify_to_unit_length(stack: Any, shrink: Any) -> None:
    """In place. `shrink` gets each row's factor."""
    for network in range(len(stack)):
        for row in range(stack.shape[1]):
            values = stack[network, row]
            rectify(values)
            shrink[network, row] = factor = np.float32(1 / np.sqrt(_dot(values, values) + 1e-6))
            for unit in range(len(values)):
                values[unit] *= factor


@kernel
def undo_unit_length(stack: Any, features: Any, shrink: Any) -> None:
    """From slopes at `features` to those before their scaling, in place."""
    for network in range(len(stack)):
        for row in range(stack.shape[1]):
            slopes, direction = stack[network, row], features[network, row]
            along, factor = _dot(slopes, direction), shrink[network, row]
            for unit in range(len(slopes)):
                slopes[unit] = factor * (slopes[unit] - along * direction[unit])


@kernel
def blend(values: Any, kept: float, others: Any, share: float) -> None:
    """`kept · values + share · others`, in place. Both are flat."""
    for index in range(len(values)):
        values[index] = np.float32(kept) * values[index] + np.float32(share) * others[index]


@kernel
def advance(weights: Any, step: Any, gradient: Any, length: float) -> None:
    """Add each row of `step`, divided by the root of its product with `gradient`, and times `length`."""
    for network in range(len(weights)):
        size = np.sqrt(abs(_dot(step[network], gradient[network])) + 1e-30)
        blend(weights[network], 1.0, step[network], length / size)


@kernel
def credit_changes(credit: Any, stack: Any, parent: Any, estimate: Any) -> None:
    """Add to `estimate` how each member's units differ from the parent's, times its credit on that row."""
    for member in range(len(stack)):
        for row in range(len(parent)):
            own = credit[member, row]
            for unit in range(parent.shape[1]):
                estimate[row, unit] += own * (stack[member, row, unit] - parent[row, unit])


@kernel
def gather_standardised(scaling: Any, observations: Any, places: Any, inputs: Any) -> None:
    """Into the first columns of `inputs`."""
    for row in range(len(places)):
        standardise(scaling, observations, places[row], inputs, row)


@kernel
def fill_regrets(outputs: Any, forbidden: Any, edges: Any, regrets: Any) -> None:
    """For each option, the highest output that its choice allows, less its own. Output 0 is not an option's."""
    for network in range(len(outputs)):
        for row in range(len(forbidden)):
            for choice in range(len(edges) - 1):
                best, is_any = np.float32(0), False  # A mask may allow nothing.
                for option in range(edges[choice], edges[choice + 1]):
                    if not forbidden[row, option]:
                        value = outputs[network, row, option + 1]
                        best, is_any = max(best, value) if is_any else value, True
                for option in range(edges[choice], edges[choice + 1]):
                    regrets[network, row, option] = best - outputs[network, row, option + 1]
