"""Numba kernels that run one MLP for many lanes, and add each lane's own low-rank noise to every layer.

The pool holds the parent alone, packed as mlp.py packs it, and factors are read straight from the noise table.
Unlike in BLAS, a lane's sums are added in one order whatever shares its batch, so that results do not depend
on the number of workers or threads.

The parent's share of a wide layer is nearly all the work, so that is done in fixed point. With unit-scale
weights it is off by about 2e-4, where the noise beside it is about sigma.
"""

import math
from typing import Any

import numpy as np
from llvmlite.binding import get_host_cpu_features

from gres_gym.kernels import mlp
from gres_gym.kernels.fixed_point import as_floats, paired, plus_pairs
from gres_gym.kernels.mlp import FAN_IN, FAN_OUT, PACKED_SIZE, RELU, padded
from gres_gym.kernels.simd import WIDTH, greatest, inlined, kernel, load, peek, store, total, zeros

TILE = 6
"""Lanes that share each load of a weight."""
CHUNK = 8 * TILE
"""Lanes that go through all layers together, while their values stay in the cache."""
# A tile's sums must fit in the registers. Numba keys its cache on the processor's features too.
_HAS_WIDE_REGISTERS = bool(get_host_cpu_features().get("avx512f"))
_LEAST_FIXED_POINT_ROWS, _INPUT_LEVELS = 128, 2048


@kernel
def to_fixed_point(layout: np.ndarray, pool: np.ndarray, units: np.ndarray) -> None:
    """Round the parent's wide hidden layers, where tanh bounds the inputs, to 16 bits. Row r is paired with r + half.

    `units` gets what 1 is worth in each such layer's sums, and 0 for the other layers.
    """
    place = 0
    for layer in range(len(layout)):
        rows, columns, units[layer] = layout[layer, FAN_IN], layout[layer, FAN_OUT], 0
        if 0 < layer < len(layout) - 1 and rows >= _LEAST_FIXED_POINT_ROWS and not layout[layer, RELU]:
            levels = _weight_levels(pool, place, rows, columns)
            units[layer], half, column, at = 1 / (levels * _INPUT_LEVELS), (rows + 1) // 2, 0, place
            while column < columns:
                step = mlp.block_vectors(columns - column) * WIDTH
                for index in range(0, half * step, WIDTH):
                    second = load(pool, at + half * step + index) if index < (rows - half) * step else zeros()
                    store(pool, at + index, paired(load(pool, at + index) * levels, second * levels))
                column, at = column + step, at + (rows + 1) * step
        place += layout[layer, PACKED_SIZE]


@inlined
def _weight_levels(pool: Any, place: int, rows: int, columns: int) -> float:
    """The most that the weights can be multiplied by, so that each fits 16 bits and any sum 32. Clears the padding."""
    largest, heaviest, column = zeros(), zeros(), 0
    while column < columns:
        step = mlp.block_vectors(columns - column) * WIDTH
        for row in range(place, place + rows * step, step):
            for at in range(row + columns - column, row + step):  # The padding holds other parameters.
                pool[at] = 0
        for first in range(place, place + step, WIDTH):
            sizes = zeros()
            for at in range(first, first + rows * step, step):
                size = load(pool, at) | (0 - load(pool, at))
                largest, sizes = largest | size, sizes + size
            heaviest = heaviest | sizes
        column, place = column + step, place + (rows + 1) * step
    # Rounding may add a half to each weight, and float32 a little to everything.
    room = 0.99 * 2**31 / _INPUT_LEVELS - rows / 2
    return min(32_000 / (greatest(largest) + 1e-20), room / (greatest(heaviest) + 1e-20))


@inlined
def _plus(kind: Any, sums: Any, factor: Any, pool: Any, at: int) -> Any:
    """Four vectors of sums, plus `factor` times a row of weights. The compiler drops those that are not stored."""
    a, b, c, d = load(pool, at), load(pool, at + WIDTH), load(pool, at + 2 * WIDTH), load(pool, at + 3 * WIDTH)
    if kind[1]:
        a, b = plus_pairs(sums[0], factor, a), plus_pairs(sums[1], factor, b)
        return a, b, plus_pairs(sums[2], factor, c), plus_pairs(sums[3], factor, d)
    return sums[0] + factor * a, sums[1] + factor * b, sums[2] + factor * c, sums[3] + factor * d


@inlined
def _add_sums(kind: Any, unit: float, sums: Any, y: Any, out: int) -> None:
    vectors, is_fixed = kind
    store(y, out, load(y, out) + (as_floats(sums[0]) * unit if is_fixed else sums[0]))
    if vectors == 4:
        store(y, out + WIDTH, load(y, out + WIDTH) + (as_floats(sums[1]) * unit if is_fixed else sums[1]))
        store(y, out + 2 * WIDTH, load(y, out + 2 * WIDTH) + (as_floats(sums[2]) * unit if is_fixed else sums[2]))
        store(y, out + 3 * WIDTH, load(y, out + 3 * WIDTH) + (as_floats(sums[3]) * unit if is_fixed else sums[3]))


@inlined
def _tiles(kind: Any, block: Any, pool: Any, count: int, x: Any, y: Any, column: int) -> None:
    """Add the parent's weighted sums in one block of columns to `y`, six lanes at a time.

    `kind` is the block's width, 1 or 4 vectors, and whether it is in fixed point. Inlining makes both constants.
    """
    (place, rows, step, unit), width = block, x.shape[1]
    for first in range(0, count * width, TILE * width):
        a = b = c = d = e = f = zeros(), zeros(), zeros(), zeros()
        at = place
        for index in range(first, first + rows):
            a = _plus(kind, a, peek(x, index), pool, at)
            b = _plus(kind, b, peek(x, index + width), pool, at)
            c = _plus(kind, c, peek(x, index + 2 * width), pool, at)
            d = _plus(kind, d, peek(x, index + 3 * width), pool, at)
            e = _plus(kind, e, peek(x, index + 4 * width), pool, at)
            f = _plus(kind, f, peek(x, index + 5 * width), pool, at)
            at += step
        _add_sums(kind, unit, a, y, first + column)
        _add_sums(kind, unit, b, y, first + column + width)
        _add_sums(kind, unit, c, y, first + column + 2 * width)
        _add_sums(kind, unit, d, y, first + column + 3 * width)
        _add_sums(kind, unit, e, y, first + column + 4 * width)
        _add_sums(kind, unit, f, y, first + column + 5 * width)


@kernel
def _add_block(is_wide: bool, block: Any, pool: Any, count: int, x: Any, y: Any, column: int) -> None:
    is_fixed = block[3] > 0
    if _HAS_WIDE_REGISTERS and is_wide:
        if is_fixed:
            _tiles((4, True), block, pool, count, x, y, column)
        else:
            _tiles((4, False), block, pool, count, x, y, column)
    elif is_fixed:
        _tiles((1, True), block, pool, count, x, y, column)
    else:
        _tiles((1, False), block, pool, count, x, y, column)


@inlined
def _add_parent(layout: Any, layer: int, pool: Any, place: int, unit: float, count: int, x: Any, y: Any) -> None:
    """Add the parent's hidden layer to the noise that is in `y`, and apply the activation. `x` is overwritten."""
    rows, columns, relu, width = layout[layer, FAN_IN], layout[layer, FAN_OUT], layout[layer, RELU], x.shape[1]
    terms, column = (rows + 1) // 2 if unit else rows, 0
    for first in range(0, count * width if unit else 0, width):
        for at in range(first, first + terms, WIDTH):
            store(x, at, paired(load(x, at) * _INPUT_LEVELS, load(x, at + terms) * _INPUT_LEVELS))
    while column < columns:
        step = mlp.block_vectors(columns - column) * WIDTH
        is_wide = _HAS_WIDE_REGISTERS and step == 4 * WIDTH
        for part in range(0, step, step if is_wide else WIDTH):
            _add_block(is_wide, (place + part, terms, step, unit), pool, count, x, y, column + part)
        for part in range(0, step, WIDTH):
            bias = load(pool, place + rows * step + part)
            for out in range(column + part, count * width, width):
                store(y, out, mlp.activated(load(y, out) + bias, relu))
        column, place = column + step, place + (rows + 1) * step


@inlined
def _dot(table: Any, at: int, x: Any, first: int, count: int) -> Any:
    a, b, index = zeros(), zeros(), 0
    while index + 2 * WIDTH <= count:
        a = a + load(table, at + index) * load(x, first + index)
        b = b + load(table, at + index + WIDTH) * load(x, first + index + WIDTH)
        index += 2 * WIDTH
    result = total(a + b)
    for rest in range(index, count):
        result += peek(table, at + rest) * peek(x, first + rest)
    return result


@inlined
def _noise(layout: Any, layer: int, noise: Any, members: Any, x: Any, y: Any) -> None:
    """Put in `y` what each lane's own noise adds to this layer's sums."""
    table, offsets, signs, starts, sigmas, rank = noise
    rows, columns, width = layout[layer, FAN_IN], layout[layer, FAN_OUT], x.shape[1]
    unit, shrink = np.float32(sigmas[layer] / math.sqrt(rows + 1)), np.float32(1 / math.sqrt(rank))
    for lane in range(len(members)):
        inward, size, first = offsets[members[lane]] + starts[layer], unit * signs[members[lane]], lane * width
        bias = inward + rank * (rows + columns)
        for term in range(rank):
            along = size * shrink * _dot(table, inward + term * rows, x, first, rows)
            outward = inward + rank * rows + term * columns
            for column in range(0, columns, WIDTH):
                so_far = load(y, first + column) if term else size * load(table, bias + column)
                store(y, first + column, so_far + along * load(table, outward + column))


@inlined
def _copy(source: Any, row: int, into: Any, to_row: int, first: int, count: int) -> None:
    for index in range(count):
        into[to_row, first + index] = source[row, index]


@kernel
def act(
    layout: np.ndarray,
    pool: np.ndarray,
    units: np.ndarray,
    noise: Any,
    slots: np.ndarray,
    scaling: np.ndarray,
    work: np.ndarray,
    chunk: np.ndarray,
    outputs: np.ndarray,
    observations: np.ndarray,
    acting: np.ndarray,
    recurrent: np.ndarray,
    bias: np.ndarray,
    activations: np.ndarray,
    actions: np.ndarray,
) -> None:
    """As `mlp.act`. `work` has room for two layers of CHUNK lanes, and `chunk` for their lanes and members."""
    last, state_size, features, following = len(layout) - 1, recurrent.shape[1], observations.shape[1], 0
    while following < len(acting):
        x, y, count = work[0], work[1], 0
        while following < len(acting) and count < CHUNK:
            if acting[following] >= 0:
                chunk[0, count], chunk[1, count] = following, acting[following]
                mlp.standardise(scaling, observations, following, x, count)
                _copy(recurrent, following, x, count, features, state_size)
                count += 1
            following += 1
        lanes, place, recorded = chunk[0, :count], 0, 0
        for layer in range(last + 1):
            rows, columns = padded(layout[layer, FAN_IN]), layout[layer, FAN_OUT]
            _noise(layout, layer, noise, chunk[1, :count], x, y)
            if layer < last:
                _add_parent(layout, layer, pool, place, units[layer], count, x, y)
            for row in range(count):
                if layer == last:
                    for column in range(columns):
                        y[row, column] += mlp.output(pool, place, rows, columns, column, x, row * x.shape[1])
                    _copy(y, row, outputs, lanes[row], 0, columns)
                if layer == 0:
                    _copy(y, row, recurrent, lanes[row], 0, state_size)
                if len(activations):
                    _copy(y, row, activations, lanes[row], recorded, columns)
            x, y, place, recorded = y, x, place + layout[layer, PACKED_SIZE], recorded + columns
    mlp.decide_with(bias, slots, outputs, actions)
