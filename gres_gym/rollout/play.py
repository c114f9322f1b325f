"""The rollout loop: the bank acts, the lanes step, and on request every step is recorded."""

from collections.abc import Callable
from time import perf_counter
from typing import Protocol

import numpy as np

from gres_gym.arrays import Array, like, zeros
from gres_gym.policy.architecture import Architecture
from gres_gym.population.bank import Bank
from gres_gym.rollout.trajectory import Plan, Trajectory, Transitions


class Lanes(Protocol):
    """Copies of an env, one for each group of a plan, whose members take turns in it."""

    device: str | None
    """Where its arrays are."""
    observations: Array
    """Flat, one row a lane."""
    mask_bias: Array | None
    """What to add to the outputs to obey the action masks. None until the env gives one."""
    recurrent: Array
    """The recurrent state, which belongs to the episode: a reset clears it."""
    acting: np.ndarray
    """The member whose turn it is in each lane, as the bank numbers them."""

    def begin(self, plan: Plan, episode: int, limit: int, into: Trajectory) -> None:
        """Reset with the plan's seeds, except where a segment carries an open episode on."""

    def step(self, actions: Array, step: int) -> bool:
        """Take one step, and say whether any lane still plays. In a segment, record what the env returned."""

    def end(self) -> None:
        """Write the totals into the trajectory."""


def play(
    lanes: Lanes,
    bank: Bank | None,
    architecture: Architecture,
    plan: Plan,
    limit: int,
    deadline: float,
    heartbeat: Callable[[], None] = lambda: None,
) -> Trajectory:
    """Play a plan whose members `bank` holds, or which the lanes run themselves if there is none.

    `heartbeat` is called after every step, to show that no env hangs.
    """
    groups, device = plan.population.groups, lanes.device
    trajectory, activations = Trajectory.blank(architecture, plan, device), None
    if plan.rounds:
        trajectory.transitions = Transitions.blank(architecture, groups, limit, device)
        activations = zeros((groups, sum(architecture.network.widths)), "float32", device)
    record, is_recurrent = trajectory.transitions, architecture.network.state_size > 0
    for episode, seeds in enumerate(plan.seeds.T):
        if perf_counter() > deadline:
            trajectory.timed_out = True
            break
        lanes.begin(plan, episode, limit, trajectory)
        for step in range(limit):
            bias = lanes.mask_bias
            if record:
                record.observations[:, step] = lanes.observations
                if is_recurrent:
                    record.recurrent[:, step] = lanes.recurrent
                if bias is not None:
                    record.forbidden[:, step] = bias < 0
            if plan.action_noise:
                noise = np.float32(plan.action_noise) * architecture.actions.noise(seeds, np.array([step]))[:, 0]
                bias = like(lanes.recurrent, noise) + (0 if bias is None else bias)
            actions = bank and bank.act(lanes.observations, lanes.acting, lanes.recurrent, bias, activations)
            if record:
                record.activations[:, step], record.actions[:, step] = activations, actions
            goes_on = lanes.step(actions, step)
            heartbeat()
            if not goes_on or perf_counter() > deadline:
                trajectory.timed_out = goes_on and step + 1 < limit
                break
        lanes.end()
        trajectory.recurrent[:, episode] = lanes.recurrent
        trajectory.masked |= lanes.mask_bias is not None
        if trajectory.timed_out:
            break
    return trajectory
