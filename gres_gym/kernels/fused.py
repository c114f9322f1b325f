"""One Numba kernel that builds members, runs their policies and steps a compiled env."""

from typing import Any

import numpy as np

from gres_gym.envs import classic_control as tasks
from gres_gym.kernels.mlp import PACKED_SIZE, decide, forward, pack_member, pack_parent
from gres_gym.kernels.simd import WIDTH, inlined, kernel, load, peek, store

# Rows of the float table, which has one column a lane.
STATE, ACTION, REWARD, TERMINATED, SEEN, INPUT, SUMS, FLOAT_ROWS = 0, 4, 5, 6, 7, 13, 14, 26
# Rows of the integer table.
JOB, CLOCK, TURN_END, TURN_START, DEADLINE, EPISODE_START, INTEGER_ROWS = range(7)


@inlined
def _put(lanes: np.ndarray, row: int, vectors: Any) -> None:
    for index in range(len(vectors)):
        store(lanes, (row + index) * WIDTH, vectors[index])


@inlined
def _state(lanes: np.ndarray) -> Any:
    return load(lanes, 0), load(lanes, WIDTH), load(lanes, 2 * WIDTH), load(lanes, 3 * WIDTH)


@inlined
def _observe(task: int, lanes: np.ndarray) -> None:
    state = _state(lanes)
    if task == tasks.CART_POLE:
        _put(lanes, SEEN, tasks.see_all(state))
    elif task == tasks.PENDULUM:
        _put(lanes, SEEN, tasks.see_pendulum(state))
    elif task == tasks.ACROBOT:
        _put(lanes, SEEN, tasks.see_acrobot(state))
    else:
        _put(lanes, SEEN, tasks.see_car(state))


@kernel
def advance(task: int, lanes: np.ndarray) -> None:
    """Step every lane with its ACTION, and fill in its STATE, REWARD, TERMINATED and what is SEEN."""
    state, action = _state(lanes), load(lanes, ACTION * WIDTH)
    if task == tasks.CART_POLE:
        state, reward, terminated = tasks.cart_pole(state, action)
    elif task == tasks.PENDULUM:
        state, reward, terminated = tasks.pendulum(state, action)
    elif task == tasks.ACROBOT:
        state, reward, terminated = tasks.acrobot(state, action)
    elif task == tasks.MOUNTAIN_CAR:
        state, reward, terminated = tasks.mountain_car(state, action)
    else:
        state, reward, terminated = tasks.mountain_car_continuous(state, action)
    _put(lanes, STATE, state)
    _put(lanes, REWARD, (reward, terminated))
    _observe(task, lanes)


@inlined
def _prepare_inputs(scaling: np.ndarray, lanes: np.ndarray, x: np.ndarray) -> None:
    features = scaling.shape[1]
    for index in range(features):
        seen, limit = load(lanes, (SEEN + index) * WIDTH), scaling[2, index]
        first, second = (SUMS + index) * WIDTH, (SUMS + features + index) * WIDTH
        store(lanes, first, load(lanes, first) + seen)
        store(lanes, second, load(lanes, second) + seen * seen)
        store(lanes, INPUT * WIDTH, ((seen - scaling[0, index]) * scaling[1, index]).clamp(-limit, limit))
        for lane in range(len(x)):
            x[lane, index] = peek(lanes, INPUT * WIDTH + lane)


@kernel
def play(
    task: int,
    policy: Any,
    members: Any,
    rules: Any,
    carried: Any,
    results: Any,
    record: Any,
    workspace: Any,
    first_job: int,
    last_job: int,
) -> None:
    """Play jobs `first_job` to `last_job`, a job being one episode of one group.

    A lane takes the next job as soon as it ends one. With room in `record`, a job is instead
    a segment: `limit` steps that run on across resets, and it leaves its env's state in `carried`.
    """
    layout, slots, scaling = policy
    order, turn_length, limit, horizon, bias, starts = rules
    states, ages, carried_recurrent = carried
    scores, steps, sums, has_terminated, has_truncated = results
    seen_before, recorded_recurrent, recorded_activations, recorded_actions, seen_after, rewards, ends = record
    pool, scratch, places, acting, x, y, recurrent, outputs, activations, actions, lanes, counters, earned = workspace
    size, features, episodes = scores.shape[1], scaling.shape[1], len(order) // len(members[3])
    is_segment, member_size = len(rewards) > 0, 0
    for layer in range(len(layout)):
        member_size += layout[layer, PACKED_SIZE]
    pack_parent(layout, members[0][0], scratch, pool)
    next_job, busy, now, next_event = first_job, 0, 0, 0
    for lane in range(len(acting)):
        acting[lane] = -1

    while True:
        # Most steps end no turn and no episode in any lane, and skip this bookkeeping.
        if now >= next_event:
            next_event, restarted = now + limit, False
            for lane in range(len(acting)):
                job = counters[JOB, lane]
                if acting[lane] >= 0:
                    clock, terminated = now - counters[CLOCK, lane], lanes[TERMINATED, lane] > 0
                    ended = terminated or now - counters[EPISODE_START, lane] >= horizon
                    if not ended and now < counters[TURN_END, lane]:
                        next_event = min(next_event, counters[DEADLINE, lane])
                        continue
                    member = acting[lane] - lane * size
                    scores[job, member] += earned[lane]
                    steps[job, member] += now - counters[TURN_START, lane]
                    if is_segment and ended:
                        ends[0 if terminated else 1, job, clock - 1] = True
                        for index in range(4):
                            lanes[STATE + index, lane] = starts[job, clock, index]
                        for index in range(recurrent.shape[1]):
                            recurrent[lane, index] = 0
                        counters[EPISODE_START, lane], restarted = now, True
                    if clock >= limit or (ended and not is_segment):
                        ages[job] = now - counters[EPISODE_START, lane]
                        if ended and not is_segment:
                            has_terminated[job], has_truncated[job] = terminated, not terminated
                        for index in range(2 * features):
                            sums[job, index] = lanes[SUMS + index, lane]
                        for index in range(4):
                            states[job, index] = lanes[STATE + index, lane]
                        for index in range(recurrent.shape[1]):
                            carried_recurrent[job, index] = recurrent[lane, index]
                        acting[lane], busy = -1, busy - 1
                if acting[lane] < 0:
                    if next_job == last_job or not limit:
                        continue
                    job, next_job, busy, restarted = next_job, next_job + 1, busy + 1, True
                    for member in range(size):
                        actor = lane * size + member
                        place = (actor + 1) * member_size
                        pack_member(layout, members, job // episodes, member, scratch, pool, place, places[actor])
                    for index in range(4):
                        lanes[STATE + index, lane] = states[job, index]
                    for index in range(2 * features):
                        lanes[SUMS + index, lane] = 0
                    for index in range(recurrent.shape[1]):
                        recurrent[lane, index] = carried_recurrent[job, index]
                    counters[JOB, lane], counters[CLOCK, lane], counters[EPISODE_START, lane] = (
                        job,
                        now,
                        now - ages[job],
                    )
                began = counters[CLOCK, lane]
                turn = (now - began) // turn_length
                acting[lane], earned[lane] = lane * size + order[job, turn], 0
                counters[TURN_START, lane] = now
                counters[TURN_END, lane] = began + min((turn + 1) * turn_length, limit)
                counters[DEADLINE, lane] = min(counters[TURN_END, lane], counters[EPISODE_START, lane] + horizon)
                next_event = min(next_event, counters[DEADLINE, lane])
            if not busy:
                return
            if restarted:
                _observe(task, lanes)

        for lane in range(len(acting) if is_segment else 0):
            if acting[lane] >= 0:
                job, clock = counters[JOB, lane], now - counters[CLOCK, lane]
                for index in range(features):
                    seen_before[job, clock, index] = lanes[SEEN + index, lane]
                for index in range(recurrent.shape[1]):
                    recorded_recurrent[job, clock, index] = recurrent[lane, index]
        _prepare_inputs(scaling, lanes, x)
        forward(layout, pool, places, acting, x, y, recurrent, outputs, activations)
        for lane in range(len(acting) if len(bias) else 0):
            if acting[lane] >= 0:
                for index in range(outputs.shape[1]):
                    outputs[lane, index] += bias[counters[JOB, lane], now - counters[CLOCK, lane], index]
        decide(slots, outputs, actions)
        advance(task, lanes)
        ending = False
        for lane in range(len(acting)):
            earned[lane] += peek(lanes, REWARD * WIDTH + lane)
            ending |= (peek(lanes, TERMINATED * WIDTH + lane) > 0) & (acting[lane] >= 0)
        for lane in range(len(acting) if is_segment else 0):
            if acting[lane] >= 0:
                job, clock = counters[JOB, lane], now - counters[CLOCK, lane]
                rewards[job, clock], recorded_actions[job, clock, 0] = lanes[REWARD, lane], actions[lane, 0]
                row = recorded_activations[job, clock]
                for index in range(len(row)):
                    row[index] = peek(activations, lane * len(row) + index)
                for index in range(features):
                    seen_after[job, clock, index] = lanes[SEEN + index, lane]
        now += 1
        next_event = now if ending else next_event
