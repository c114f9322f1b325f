"""One Numba kernel that builds members, runs their policies and steps a compiled env.

It calls the env by its address, so it is compiled once for all envs.
"""

from typing import Any

from gres_gym.kernels.lanes import AGE, EARNED, RESTARTED, REWARD, SEED, SEEN, TERMINATED
from gres_gym.kernels.mlp import PACKED_SIZE, decide, forward, pack_member, pack_parent
from gres_gym.kernels.simd import WIDTH, call, copy, kernel, peek

# Rows of the integer table, which has one column a lane.
JOB, CLOCK, TURN_END, TURN_START, DEADLINE, INTEGER_ROWS = range(6)


@kernel
def play(
    env: Any,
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
    (reset, step), (layout, slots) = env, policy
    order, turn_length, limit, horizon, bias, first_seeds = rules
    states, seeds, ages, carried_recurrent = carried
    scores, steps, sums, has_terminated, has_truncated = results
    seen_before, recorded_recurrent, recorded_activations, recorded_actions, seen_after, rewards, ends = record
    pool, scratch, places, acting, y, recurrent, outputs, activations, counters, lanes, x, actions, memory = workspace
    count, size, episodes = len(acting), scores.shape[1], len(order) // len(members[3])
    features, state_size, recurrent_size = seen_before.shape[2], states.shape[1], recurrent.shape[1]
    seen, summed, state = SEEN * WIDTH, (SEEN + features) * WIDTH, (SEEN + 3 * features) * WIDTH
    is_segment, member_size = len(rewards) > 0, 0
    for layer in range(len(layout)):
        member_size += layout[layer, PACKED_SIZE]
    pack_parent(layout, members[0][0], scratch, pool)
    next_job, busy, now, next_event = first_job, 0, 0, 0
    for lane in range(count):
        acting[lane] = -1

    while True:
        # Most steps end no turn and no episode in any lane, and skip this bookkeeping.
        if now >= next_event:
            next_event, restarted = now + limit, False
            for lane in range(count):
                job, own = counters[JOB, lane], lane * recurrent_size
                if acting[lane] >= 0:
                    clock, terminated = now - counters[CLOCK, lane], lanes[TERMINATED, lane] > 0
                    ended = terminated or lanes[AGE, lane] >= horizon
                    if not ended and now < counters[TURN_END, lane]:
                        next_event = min(next_event, counters[DEADLINE, lane])
                        continue
                    member = acting[lane] - lane * size
                    scores[job, member] += lanes[EARNED, lane]
                    steps[job, member] += now - counters[TURN_START, lane]
                    if is_segment and ended:
                        ends[0 if terminated else 1, job, clock - 1] = True
                        seeds[job] = first_seeds[job] + clock
                        lanes[SEED, lane], lanes[AGE, lane], lanes[RESTARTED, lane], restarted = seeds[job], 0, 1, True
                        for index in range(recurrent_size):
                            recurrent[lane, index] = 0
                    if clock >= limit or (ended and not is_segment):
                        ages[job] = lanes[AGE, lane]
                        if ended and not is_segment:
                            has_terminated[job], has_truncated[job] = terminated, not terminated
                        copy(2 * features, lanes, summed + lane, WIDTH, sums, job * 2 * features, 1)
                        copy(state_size, lanes, state + lane, WIDTH, states, job * state_size, 1)
                        copy(recurrent_size, recurrent, own, 1, carried_recurrent, job * recurrent_size, 1)
                        acting[lane], busy = -1, busy - 1
                if acting[lane] < 0:
                    if next_job == last_job or not limit:
                        continue
                    job, next_job, busy, restarted = next_job, next_job + 1, busy + 1, True
                    for member in range(size):
                        actor = lane * size + member
                        place = (actor + 1) * member_size
                        pack_member(layout, members, job // episodes, member, scratch, pool, place, places[actor])
                    copy(2 * features, sums, job * 2 * features, 1, lanes, summed + lane, WIDTH)
                    copy(state_size, states, job * state_size, 1, lanes, state + lane, WIDTH)
                    copy(recurrent_size, carried_recurrent, job * recurrent_size, 1, recurrent, own, 1)
                    lanes[SEED, lane], lanes[AGE, lane], lanes[RESTARTED, lane] = seeds[job], ages[job], 1
                    counters[JOB, lane], counters[CLOCK, lane] = job, now
                began = counters[CLOCK, lane]
                turn = (now - began) // turn_length
                acting[lane], lanes[EARNED, lane] = lane * size + order[job, turn], 0
                counters[TURN_START, lane] = now
                counters[TURN_END, lane] = began + min((turn + 1) * turn_length, limit)
                counters[DEADLINE, lane] = min(counters[TURN_END, lane], now + horizon - int(lanes[AGE, lane]))
                next_event = min(next_event, counters[DEADLINE, lane])
            if not busy:
                return
            if restarted:
                call(reset, memory)

        for lane in range(count if is_segment else 0):
            if acting[lane] >= 0:
                at = counters[JOB, lane] * limit + now - counters[CLOCK, lane]
                copy(features, lanes, seen + lane, WIDTH, seen_before, at * features, 1)
                copy(recurrent_size, recurrent, lane * recurrent_size, 1, recorded_recurrent, at * recurrent_size, 1)
        forward(layout, pool, places, acting, x, y, recurrent, outputs, activations)
        for lane in range(count if len(bias) else 0):
            if acting[lane] >= 0:
                for index in range(outputs.shape[1]):
                    outputs[lane, index] += bias[counters[JOB, lane], now - counters[CLOCK, lane], index]
        decide(slots, outputs, actions)
        call(step, memory)
        ending = False
        for lane in range(count):
            ending |= (peek(lanes, TERMINATED * WIDTH + lane) > 0) & (peek(acting, lane) >= 0)
        for lane in range(count if is_segment else 0):
            if acting[lane] >= 0:
                at, width = counters[JOB, lane] * limit + now - counters[CLOCK, lane], activations.shape[1]
                copy(1, lanes, REWARD * WIDTH + lane, 1, rewards, at, 1)
                copy(len(slots), actions, lane * len(slots), 1, recorded_actions, at * len(slots), 1)
                copy(width, activations, lane * width, 1, recorded_activations, at * width, 1)
                copy(features, lanes, seen + lane, WIDTH, seen_after, at * features, 1)
        now += 1
        next_event = now if ending else next_event
