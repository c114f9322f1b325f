"""Numba kernels that run many MLPs at once, each lane with its own member's weights.

Members live in one float32 *pool*. `places[member, layer]` says where a layer starts in it, so
members can share the layers that they do not perturb. A hidden layer is stored row by row, bias
last, each row padded to whole vectors. The last layer, usually narrow, is stored by output instead.
"""

import math
from typing import Any

import numpy as np

from gres_gym.policy.actions import CENTRE, FIRST_OUTPUT, HIGH, LOW, OPTIONS, REACH, WHOLE
from gres_gym.policy.population import EVERY_LAYER
from gres_gym.policy.simd import WIDTH, kernel, load, peek, store, total

# Columns of the layout table, one row a layer.
FAN_IN, FAN_OUT, START, STOP, FIRST_ROW, ROW_STEP, PACKED_SIZE, RELU = range(8)


@kernel
def padded(count: int) -> int:
    return (count + WIDTH - 1) & -WIDTH


@kernel
def _pack_layer(layout: np.ndarray, layer: int, parameters: np.ndarray, pool: np.ndarray, place: int) -> None:
    rows, columns = layout[layer, FAN_IN], layout[layer, FAN_OUT]
    first, step, biases = layout[layer, FIRST_ROW], layout[layer, ROW_STEP], layout[layer, STOP] - columns
    scale = np.float32(1 / math.sqrt(rows + 1))
    if layer < len(layout) - 1:
        for row in range(rows + 1):
            source = first + row * step if row < rows else biases
            for column in range(0, columns, WIDTH):
                store(pool, place, load(parameters, source + column) * scale)
                place += WIDTH
    else:
        for column in range(columns):
            weights = pool[place + column * padded(rows) :]
            for row in range(padded(rows)):
                weights[row] = peek(parameters, first + row * step + column) * scale if row < rows else 0
            pool[place + columns * padded(rows) + column] = parameters[biases + column] * scale


@kernel
def pack_member(
    layout: np.ndarray,
    members: Any,
    group: int,
    member: int,
    scratch: np.ndarray,
    pool: np.ndarray,
    place: int,
    places: np.ndarray,
) -> int:
    """Build one member's own layers in the pool from `place` on, and return the next free place.

    Its other layers are the parent's, which is the first thing in the pool.
    """
    centres, sigma, table, offsets, signs, layers = members
    centre, sign = centres[group if len(centres) > 1 else 0], signs[group, member]
    parents_place = 0
    for layer in range(len(layout)):
        places[layer] = parents_place
        parents_place += layout[layer, PACKED_SIZE]
        if layers[group, member] == EVERY_LAYER or layers[group, member] == layer:
            start = layout[layer, START]
            noise, parameters = offsets[group, member] + start, scratch[start : layout[layer, STOP]]
            for index in range(len(parameters)):
                step = sign * peek(sigma, start + index) * peek(table, noise + index)
                parameters[index] = peek(centre, start + index) + step
            _pack_layer(layout, layer, scratch, pool, place)
            places[layer] = place
            place += layout[layer, PACKED_SIZE]
    return place


@kernel
def pack_parent(layout: np.ndarray, parent: np.ndarray, scratch: np.ndarray, pool: np.ndarray) -> int:
    for index in range(len(parent)):
        scratch[index] = parent[index]
    place = 0
    for layer in range(len(layout)):
        _pack_layer(layout, layer, scratch, pool, place)
        place += layout[layer, PACKED_SIZE]
    return place


@kernel
def pack_all(
    layout: np.ndarray, members: Any, scratch: np.ndarray, pool: np.ndarray, places: np.ndarray
) -> None:
    groups, size = members[3].shape
    place = pack_parent(layout, members[0][0], scratch, pool)
    for group in range(groups):
        for member in range(size):
            place = pack_member(
                layout, members, group, member, scratch, pool, place, places[group * size + member]
            )


@kernel
def _hidden_layer(
    layout: np.ndarray, layer: int, pool: np.ndarray, places: np.ndarray, seats: np.ndarray, x: Any, y: Any
) -> None:
    rows, stride, width, depth = (
        layout[layer, FAN_IN],
        padded(layout[layer, FAN_OUT]),
        x.shape[1],
        len(layout),
    )
    for lane in range(len(seats)):
        if seats[lane] < 0:
            continue
        place, inputs, column = peek(places, seats[lane] * depth + layer), lane * width, 0
        # Four sums at a time keep the multipliers busy: four vectors of one row, or two of two rows, or one of four.
        while column < stride:
            at, out, row = place + column, inputs + column, 0
            bias = at + rows * stride
            a = load(pool, bias)
            b = c = d = a * 0
            if stride - column >= 4 * WIDTH:
                b, c, d = load(pool, bias + WIDTH), load(pool, bias + 2 * WIDTH), load(pool, bias + 3 * WIDTH)
                for row in range(rows):
                    value = peek(x, inputs + row)
                    a, b = a + value * load(pool, at), b + value * load(pool, at + WIDTH)
                    c, d = c + value * load(pool, at + 2 * WIDTH), d + value * load(pool, at + 3 * WIDTH)
                    at += stride
                store(y, out, a)
                store(y, out + WIDTH, b)
                store(y, out + 2 * WIDTH, c)
                store(y, out + 3 * WIDTH, d)
                column += 4 * WIDTH
            elif stride - column >= 2 * WIDTH:
                b = load(pool, bias + WIDTH)
                while row + 2 <= rows:
                    value, second = peek(x, inputs + row), peek(x, inputs + row + 1)
                    a, b = a + value * load(pool, at), b + value * load(pool, at + WIDTH)
                    c, d = c + second * load(pool, at + stride), d + second * load(pool, at + stride + WIDTH)
                    at, row = at + 2 * stride, row + 2
                if row < rows:
                    value = peek(x, inputs + row)
                    a, b = a + value * load(pool, at), b + value * load(pool, at + WIDTH)
                store(y, out, a + c)
                store(y, out + WIDTH, b + d)
                column += 2 * WIDTH
            else:
                while row + 4 <= rows:
                    a = a + peek(x, inputs + row) * load(pool, at)
                    b = b + peek(x, inputs + row + 1) * load(pool, at + stride)
                    c = c + peek(x, inputs + row + 2) * load(pool, at + 2 * stride)
                    d = d + peek(x, inputs + row + 3) * load(pool, at + 3 * stride)
                    at, row = at + 4 * stride, row + 4
                while row < rows:
                    a = a + peek(x, inputs + row) * load(pool, at)
                    at, row = at + stride, row + 1
                store(y, out, (a + b) + (c + d))
                column += WIDTH
    relu = layout[layer, RELU]
    for lane in range(len(seats)):
        if seats[lane] >= 0:
            for out in range(lane * width, lane * width + stride, WIDTH):
                store(y, out, load(y, out).clamp(0.0, 1e30) if relu else load(y, out).tanh())


@kernel
def forward(
    layout: np.ndarray,
    pool: np.ndarray,
    places: np.ndarray,
    seats: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    memory: np.ndarray,
    outputs: np.ndarray,
) -> None:
    """Run member `seats[lane]` on the normalised observation in `x[lane]`; a negative seat is idle.

    `x` and `y` are overwritten, and `memory` moves on a step.
    """
    last, remembered, width = len(layout) - 1, memory.shape[1], x.shape[1]
    for lane in range(len(seats) if remembered else 0):
        for index in range(remembered):
            x[lane, layout[0, FAN_IN] - remembered + index] = memory[lane, index]
    for layer in range(last):
        _hidden_layer(layout, layer, pool, places, seats, x, y)
        x, y = y, x
        for lane in range(len(seats) if remembered and layer == 0 else 0):
            for index in range(remembered):
                memory[lane, index] = x[lane, index]
    rows, columns = padded(layout[last, FAN_IN]), layout[last, FAN_OUT]
    for column in range(columns):
        for lane in range(len(seats)):
            if seats[lane] >= 0:
                place = peek(places, seats[lane] * (last + 1) + last)
                weights = place + column * rows
                products = load(pool, weights) * load(x, lane * width)
                for row in range(WIDTH, rows, WIDTH):
                    products = products + load(pool, weights + row) * load(x, lane * width + row)
                outputs[lane, column] = total(products) + peek(pool, place + columns * rows + column)


@kernel
def decide(slots: np.ndarray, outputs: np.ndarray, actions: np.ndarray) -> None:
    """`ActionCodec.decide`, compiled."""
    width = outputs.shape[1]
    for slot in range(len(slots)):
        first, options, whole = int(slots[slot, FIRST_OUTPUT]), int(slots[slot, OPTIONS]), slots[slot, WHOLE]
        centre, reach, low, high = (
            slots[slot, CENTRE],
            slots[slot, REACH],
            slots[slot, LOW],
            slots[slot, HIGH],
        )
        for lane in range(len(outputs)):
            best, largest = 0, peek(outputs, lane * width + first)
            if options:
                for option in range(1, options):
                    value = peek(outputs, lane * width + first + option)
                    best, largest = option if value > largest else best, max(value, largest)
                actions[lane, slot] = low + best
            else:
                action = centre + reach * largest
                action = np.floor(action + 0.5) if whole else action
                actions[lane, slot] = min(action if action > low else low, high)


@kernel
def act(
    layout: np.ndarray,
    pool: np.ndarray,
    places: np.ndarray,
    slots: np.ndarray,
    scaling: np.ndarray,
    work: np.ndarray,
    outputs: np.ndarray,
    observations: np.ndarray,
    seats: np.ndarray,
    memory: np.ndarray,
    bias: np.ndarray,
    actions: np.ndarray,
) -> None:
    """From raw observations to slot values. A NaN input counts as the lowest, so every action is valid."""
    x = work[0]
    for lane in range(len(seats)):
        if seats[lane] >= 0:
            for index in range(observations.shape[1]):
                value, limit = (
                    (observations[lane, index] - scaling[0, index]) * scaling[1, index],
                    scaling[2, index],
                )
                x[lane, index] = min(value if value > -limit else -limit, limit)
    forward(layout, pool, places, seats, x, work[1], memory, outputs)
    for lane in range(len(bias)):
        for index in range(bias.shape[1]):
            outputs[lane, index] += bias[lane, index]
    decide(slots, outputs, actions)
