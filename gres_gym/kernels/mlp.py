"""Numba kernels that run many MLPs at once, each lane with its own member's weights.

Members live in one float32 *pool*. `places[member, layer]` says where a layer starts in it, so
members can share the layers that they do not perturb. A hidden layer is stored in blocks of
columns, each row by row with the biases last. The last layer, usually narrow, is stored by output.
"""

import math
from typing import Any

import numpy as np

from gres_gym.kernels.simd import WIDTH, inlined, kernel, load, peek, store, total, zeros
from gres_gym.spaces.actions import CENTRE, FIRST_OUTPUT, HIGH, LOW, OPTIONS, REACH, SQUASH, WHOLE

# Columns of the layout table, one row a layer.
FAN_IN, FAN_OUT, START, STOP, FIRST_ROW, ROW_STEP, PACKED_SIZE, RELU = range(8)
# In place of the one layer that a member perturbs.
EVERY_LAYER, NO_LAYER = -1, -2


@kernel
def padded(count: int) -> int:
    return (count + WIDTH - 1) & -WIDTH


@kernel
def block_vectors(columns: int) -> int:
    """How many vectors wide the next block is, with so many columns to go."""
    return 4 if columns > 3 * WIDTH else 2 if columns > WIDTH else 1


@inlined
def _pack_layer(layout: np.ndarray, layer: int, parameters: np.ndarray, pool: np.ndarray, place: int) -> None:
    rows, columns = layout[layer, FAN_IN], layout[layer, FAN_OUT]
    first, step, biases = layout[layer, FIRST_ROW], layout[layer, ROW_STEP], layout[layer, STOP] - columns
    scale = np.float32(1 / math.sqrt(rows + 1))
    if layer < len(layout) - 1:
        column = 0
        while column < columns:
            width = block_vectors(columns - column) * WIDTH
            for row in range(rows + 1):
                source = column + (first + row * step if row < rows else biases)
                for index in range(0, width, WIDTH):
                    store(pool, place + index, load(parameters, source + index) * scale)
                place += width
            column += width
    else:
        for column in range(columns):
            weights = pool[place + column * padded(rows) :]
            for row in range(padded(rows)):
                weights[row] = peek(parameters, first + row * step + column) * scale if row < rows else 0
            pool[place + columns * padded(rows) + column] = parameters[biases + column] * scale


@inlined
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
def pack_all(layout: np.ndarray, members: Any, scratch: np.ndarray, pool: np.ndarray, places: np.ndarray) -> None:
    groups, size = members[3].shape
    place = pack_parent(layout, members[0][0], scratch, pool)
    for group in range(groups):
        for member in range(size):
            place = pack_member(layout, members, group, member, scratch, pool, place, places[group * size + member])


@inlined
def _block(vectors: int, rows: int, pool: Any, at: int, x: Any, inputs: int, y: Any, out: int) -> None:
    """One lane's outputs in a block 1, 2 or 4 vectors wide. Inlining makes that width a constant."""
    biases, end, rows_at_once = at + rows * vectors * WIDTH, inputs + rows, 8 // vectors
    a, b, c, d = load(pool, biases), zeros(), zeros(), zeros()
    if vectors >= 2:
        b = load(pool, biases + WIDTH)
    if vectors == 4:
        c, d = load(pool, biases + 2 * WIDTH), load(pool, biases + 3 * WIDTH)
    if rows >= 8:
        # It takes eight independent sums to keep the multipliers busy.
        e, f, g, h = zeros(), zeros(), zeros(), zeros()
        while inputs + rows_at_once <= end:
            a = a + peek(x, inputs) * load(pool, at)
            b = b + peek(x, inputs + 1 // vectors) * load(pool, at + WIDTH)
            c = c + peek(x, inputs + 2 // vectors) * load(pool, at + 2 * WIDTH)
            d = d + peek(x, inputs + 3 // vectors) * load(pool, at + 3 * WIDTH)
            e = e + peek(x, inputs + 4 // vectors) * load(pool, at + 4 * WIDTH)
            f = f + peek(x, inputs + 5 // vectors) * load(pool, at + 5 * WIDTH)
            g = g + peek(x, inputs + 6 // vectors) * load(pool, at + 6 * WIDTH)
            h = h + peek(x, inputs + 7 // vectors) * load(pool, at + 7 * WIDTH)
            at, inputs = at + 8 * WIDTH, inputs + rows_at_once
        a, b, c, d = a + e, b + f, c + g, d + h
        if vectors < 4:
            a, b = a + c, b + d
        if vectors < 2:
            a = a + b
    while inputs < end:
        value = peek(x, inputs)
        a = a + value * load(pool, at)
        if vectors >= 2:
            b = b + value * load(pool, at + WIDTH)
        if vectors == 4:
            c, d = c + value * load(pool, at + 2 * WIDTH), d + value * load(pool, at + 3 * WIDTH)
        at, inputs = at + vectors * WIDTH, inputs + 1
    store(y, out, a)
    if vectors >= 2:
        store(y, out + WIDTH, b)
    if vectors == 4:
        store(y, out + 2 * WIDTH, c)
        store(y, out + 3 * WIDTH, d)


@inlined
def _blocks(vectors: int, layer: Any, column: int, pool: Any, places: Any, acting: Any, x: Any, y: Any) -> None:
    number, rows = layer
    depth, width, skipped = places.shape[1], x.shape[1], column * (rows + 1)
    for lane in range(len(acting)):
        actor = peek(acting, lane)
        if actor >= 0:
            at = peek(places, actor * depth + number) + skipped
            _block(vectors, rows, pool, at, x, lane * width, y, lane * width + column)


@inlined
def activated(sums: Any, relu: Any) -> Any:
    return sums.clamp(0.0, 1e30) if relu else sums.tanh()


@inlined
def output(pool: Any, place: int, rows: int, columns: int, column: int, x: Any, first: int) -> Any:
    """One output of the last layer, which is at `place`, for the padded `rows` of inputs from `first` on."""
    weights = place + column * rows
    products = load(pool, weights) * load(x, first)
    for row in range(WIDTH, rows, WIDTH):
        products = products + load(pool, weights + row) * load(x, first + row)
    return total(products) + peek(pool, place + columns * rows + column)


@inlined
def _hidden_layer(layout: Any, number: int, pool: Any, places: Any, acting: Any, x: Any, y: Any) -> None:
    layer, column, columns = (number, layout[number, FAN_IN]), 0, layout[number, FAN_OUT]
    while column < columns:
        vectors = block_vectors(columns - column)
        if vectors == 4:
            _blocks(4, layer, column, pool, places, acting, x, y)
        elif vectors == 2:
            _blocks(2, layer, column, pool, places, acting, x, y)
        else:
            _blocks(1, layer, column, pool, places, acting, x, y)
        column += vectors * WIDTH
    width, relu = y.shape[1], layout[number, RELU]
    for column in range(0, columns, WIDTH):
        for out in range(column, len(acting) * width, width):
            store(y, out, activated(load(y, out), relu))


@inlined
def _record(values: np.ndarray, columns: int, activations: np.ndarray, first: int) -> int:
    for lane in range(len(activations)):
        row = activations[lane, first : first + columns]
        for column in range(columns):
            row[column] = peek(values, lane * values.shape[1] + column)
    return first + columns


@inlined
def forward(
    layout: np.ndarray,
    pool: np.ndarray,
    places: np.ndarray,
    acting: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    recurrent: np.ndarray,
    outputs: np.ndarray,
    activations: np.ndarray,
) -> None:
    """Run member `acting[lane]` on the normalised observation in `x[lane]`; a lane with −1 is idle.

    `x` and `y` are overwritten, and `recurrent` moves on a step. If `activations` has rows, they get
    every layer's values.
    """
    last, state_size, width, recorded = len(layout) - 1, recurrent.shape[1], x.shape[1], 0
    for lane in range(len(acting) if state_size else 0):
        for index in range(state_size):
            x[lane, layout[0, FAN_IN] - state_size + index] = recurrent[lane, index]
    for layer in range(last):
        _hidden_layer(layout, layer, pool, places, acting, x, y)
        x, y = y, x
        recorded = _record(x, layout[layer, FAN_OUT], activations, recorded)
        for lane in range(len(acting) if state_size and layer == 0 else 0):
            for index in range(state_size):
                recurrent[lane, index] = x[lane, index]
    rows, columns = padded(layout[last, FAN_IN]), layout[last, FAN_OUT]
    for column in range(columns):
        for lane in range(len(acting)):
            if acting[lane] >= 0:
                place = peek(places, acting[lane] * (last + 1) + last)
                outputs[lane, column] = output(pool, place, rows, columns, column, x, lane * width)
    _record(outputs, columns, activations, recorded)


@inlined
def decide(slots: np.ndarray, outputs: np.ndarray, actions: np.ndarray) -> None:
    """`ActionCodec.decide`, compiled."""
    width = outputs.shape[1]
    for slot in range(len(slots)):
        first, options, whole = int(slots[slot, FIRST_OUTPUT]), int(slots[slot, OPTIONS]), slots[slot, WHOLE]
        squash = slots[slot, SQUASH]
        centre, reach, low, high = (slots[slot, CENTRE], slots[slot, REACH], slots[slot, LOW], slots[slot, HIGH])
        for lane in range(len(outputs)):
            best, largest = 0, peek(outputs, lane * width + first)
            if options:
                for option in range(1, options):
                    value = peek(outputs, lane * width + first + option)
                    best, largest = option if value > largest else best, max(value, largest)
                actions[lane, slot] = low + best
            else:
                action = centre + reach * (math.tanh(largest) if squash else largest)
                action = np.floor(action + 0.5) if whole else action
                actions[lane, slot] = min(action if action > low else low, high)


@inlined
def standardise(scaling: np.ndarray, observations: np.ndarray, lane: int, x: np.ndarray, row: int) -> None:
    """A NaN counts as the lowest input, so that every action is valid."""
    for index in range(observations.shape[1]):
        value, limit = (observations[lane, index] - scaling[0, index]) * scaling[1, index], scaling[2, index]
        x[row, index] = min(value if value > -limit else -limit, limit)


@inlined
def decide_with(bias: np.ndarray, slots: np.ndarray, outputs: np.ndarray, actions: np.ndarray) -> None:
    for lane in range(len(bias)):
        for index in range(bias.shape[1]):
            outputs[lane, index] += bias[lane, index]
    decide(slots, outputs, actions)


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
    acting: np.ndarray,
    recurrent: np.ndarray,
    bias: np.ndarray,
    activations: np.ndarray,
    actions: np.ndarray,
) -> None:
    """From raw observations to slot values."""
    x = work[0]
    for lane in range(len(acting)):
        if acting[lane] >= 0:
            standardise(scaling, observations, lane, x, lane)
    forward(layout, pool, places, acting, x, work[1], recurrent, outputs, activations)
    decide_with(bias, slots, outputs, actions)


@kernel
def add_moments(observations: np.ndarray, acting: np.ndarray, sums: np.ndarray) -> None:
    """Add each playing lane's observation, and its square, to that lane's sums."""
    for lane in range(len(acting)):
        if acting[lane] >= 0:
            for index in range(observations.shape[1]):
                value = np.float64(observations[lane, index])
                sums[lane, 0, index] += value
                sums[lane, 1, index] += value * value
