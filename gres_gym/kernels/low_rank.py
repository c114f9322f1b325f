"""Numba kernels that run one MLP for many lanes, and add each lane's own low-rank noise to every layer.

The pool holds the parent alone, packed as mlp.py packs it, and factors are read straight from the noise table.
Unlike in BLAS, a lane's sums are added in one order whatever shares its batch, so that results do not depend
on the number of workers or threads.
"""

import math
from typing import Any

import numpy as np
from llvmlite.binding import get_host_cpu_features

from gres_gym.kernels import mlp
from gres_gym.kernels.mlp import FAN_IN, FAN_OUT, PACKED_SIZE, RELU, padded
from gres_gym.kernels.simd import WIDTH, inlined, kernel, load, peek, store, total, zeros

TILE = 6
"""Lanes that share each load of a weight."""
CHUNK = 8 * TILE
"""Lanes that go through all layers together, while their values stay in the cache."""
# A tile's sums must fit in the registers. Numba keys its cache on the processor's features too.
_HAS_WIDE_REGISTERS = bool(get_host_cpu_features().get("avx512f"))


@inlined
def _load_row(vectors: int, values: Any, at: int) -> Any:
    if vectors == 1:
        return load(values, at), zeros(), zeros(), zeros()
    return load(values, at), load(values, at + WIDTH), load(values, at + 2 * WIDTH), load(values, at + 3 * WIDTH)


@inlined
def _store_row(vectors: int, values: Any, at: int, row: Any) -> None:
    store(values, at, row[0])
    if vectors == 4:
        store(values, at + WIDTH, row[1])
        store(values, at + 2 * WIDTH, row[2])
        store(values, at + 3 * WIDTH, row[3])


@inlined
def _plus(sums: Any, factor: Any, row: Any) -> Any:
    return sums[0] + factor * row[0], sums[1] + factor * row[1], sums[2] + factor * row[2], sums[3] + factor * row[3]


@inlined
def _tile(vectors: int, rows: int, pool: Any, at: int, step: int, x: Any, y: Any, lane: int, column: int) -> None:
    """Add the parent's weighted sums, in 1 or 4 vectors of columns, to six lanes of `y`."""
    width = x.shape[1]
    first, out = lane * width, lane * width + column
    a, b, c = _load_row(vectors, y, out), _load_row(vectors, y, out + width), _load_row(vectors, y, out + 2 * width)
    d, e = _load_row(vectors, y, out + 3 * width), _load_row(vectors, y, out + 4 * width)
    f = _load_row(vectors, y, out + 5 * width)
    for index in range(first, first + rows):
        weights = _load_row(vectors, pool, at)
        a = _plus(a, peek(x, index), weights)
        b = _plus(b, peek(x, index + width), weights)
        c = _plus(c, peek(x, index + 2 * width), weights)
        d = _plus(d, peek(x, index + 3 * width), weights)
        e = _plus(e, peek(x, index + 4 * width), weights)
        f = _plus(f, peek(x, index + 5 * width), weights)
        at += step
    _store_row(vectors, y, out, a)
    _store_row(vectors, y, out + width, b)
    _store_row(vectors, y, out + 2 * width, c)
    _store_row(vectors, y, out + 3 * width, d)
    _store_row(vectors, y, out + 4 * width, e)
    _store_row(vectors, y, out + 5 * width, f)


@inlined
def _add_parent(layout: Any, layer: int, pool: Any, place: int, count: int, x: Any, y: Any) -> None:
    """Add the parent's hidden layer to the noise that is in `y`, and apply the activation."""
    rows, columns, relu, column = layout[layer, FAN_IN], layout[layer, FAN_OUT], layout[layer, RELU], 0
    while column < columns:
        step = mlp.block_vectors(columns - column) * WIDTH
        if _HAS_WIDE_REGISTERS and step == 4 * WIDTH:
            for lane in range(0, count, TILE):
                _tile(4, rows, pool, place, step, x, y, lane, column)
        else:
            for part in range(0, step, WIDTH):
                for lane in range(0, count, TILE):
                    _tile(1, rows, pool, place + part, step, x, y, lane, column + part)
        for part in range(0, step, WIDTH):
            bias = load(pool, place + rows * step + part)
            for out in range(column + part, count * y.shape[1], y.shape[1]):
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
    noise: Any,
    slots: np.ndarray,
    scaling: np.ndarray,
    observations: np.ndarray,
    acting: np.ndarray,
    recurrent: np.ndarray,
    bias: np.ndarray,
    activations: np.ndarray,
    outputs: np.ndarray,
    actions: np.ndarray,
    work: np.ndarray,
    chunk: np.ndarray,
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
                _add_parent(layout, layer, pool, place, count, x, y)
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
