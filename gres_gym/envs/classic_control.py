"""Gymnasium's classic control tasks, as equations over many lanes at once.

The same functions run on torch tensors and, compiled, on `simd` vectors. A state is four numbers,
of which the simpler tasks use two. A step returns the next state, the reward and "terminated".
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numba.extending import register_jitable

from gres_gym.seeding import START_STATE, uniform

Lanes: TypeAlias = Any
Quad: TypeAlias = tuple[Lanes, Lanes, Lanes, Lanes]
Outcome: TypeAlias = tuple[Quad, Lanes, Lanes]
equation = register_jitable(fastmath={"contract"})


@equation
def _wrapped(angle: Lanes) -> Lanes:
    return angle - (2 * math.pi) * (angle * (0.5 / math.pi) + 0.5).floor()


@equation
def cart_pole(state: Quad, action: Lanes) -> Outcome:
    position, speed, angle, spin = state
    mass, pole_mass, half_length, tick, tilt = 1.1, 0.1, 0.5, 0.02, math.pi / 15
    sin, cos = angle.sin(), angle.cos()
    push = (20 * action - 10 + (pole_mass * half_length) * spin * spin * sin) * (1 / mass)
    spin_rate = (9.8 * sin - cos * push) / (half_length * (4 / 3 - (pole_mass / mass) * cos * cos))
    speed_rate = push - (pole_mass * half_length / mass) * spin_rate * cos
    position, angle = position + tick * speed, angle + tick * spin
    fallen = (position < -2.4) | (position > 2.4) | (angle < -tilt) | (angle > tilt)
    return (position, speed + tick * speed_rate, angle, spin + tick * spin_rate), action * 0 + 1, fallen


@equation
def pendulum(state: Quad, torque: Lanes) -> Outcome:
    angle, spin, tick = state[0], state[1], 0.05
    cost = angle * angle + 0.1 * spin * spin + 0.001 * torque * torque
    spin = (spin + (15 * angle.sin() + 3 * torque) * tick).clamp(-8.0, 8.0)
    return (_wrapped(angle + spin * tick), spin, state[2], state[3]), 0 - cost, cost < 0


@equation
def _acrobot_rates(state: Quad, torque: Lanes) -> Quad:
    """Sutton and Barto's equations with unit masses, lengths and inertias, and centres at half length."""
    shoulder, elbow, shoulder_spin, elbow_spin = state
    half_sin, cos = 0.5 * elbow.sin(), elbow.cos()
    inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
    lower_pull = 4.9 * (shoulder + elbow).sin()
    upper_pull = 14.7 * shoulder.sin() + lower_pull - half_sin * elbow_spin * (elbow_spin + 2 * shoulder_spin)
    ratio = coupling / inertia
    drive = torque + ratio * upper_pull - half_sin * shoulder_spin * shoulder_spin - lower_pull
    elbow_rate = drive / (1.25 - coupling * ratio)
    return shoulder_spin, elbow_spin, 0 - (coupling * elbow_rate + upper_pull) / inertia, elbow_rate


@equation
def _moved(state: Quad, rates: Quad, time: float) -> Quad:
    a, b, c, d = state
    return a + time * rates[0], b + time * rates[1], c + time * rates[2], d + time * rates[3]


@equation
def acrobot(state: Quad, action: Lanes) -> Outcome:
    torque, tick = action - 1, 0.2
    first = _acrobot_rates(state, torque)  # One Runge-Kutta step.
    second = _acrobot_rates(_moved(state, first, tick / 2), torque)
    third = _acrobot_rates(_moved(state, second, tick / 2), torque)
    fourth = _acrobot_rates(_moved(state, third, tick), torque)
    state = _moved(_moved(state, first, tick / 6), second, tick / 3)
    shoulder, elbow, shoulder_spin, elbow_spin = _moved(_moved(state, third, tick / 3), fourth, tick / 6)
    shoulder, elbow = _wrapped(shoulder), _wrapped(elbow)
    spins = shoulder_spin.clamp(-4 * math.pi, 4 * math.pi), elbow_spin.clamp(-9 * math.pi, 9 * math.pi)
    raised = shoulder.cos() + (shoulder + elbow).cos() < -1
    return (shoulder, elbow, spins[0], spins[1]), raised * 1.0 - 1, raised


@equation
def _drive(state: Quad, force: Lanes, goal: float) -> tuple[Quad, Lanes]:
    speed = (state[1] + force - 0.0025 * (3 * state[0]).cos()).clamp(-0.07, 0.07)
    position = (state[0] + speed).clamp(-1.2, 0.6)
    speed = speed * ((position > -1.2) | (speed >= 0))
    return (position, speed, state[2], state[3]), (position >= goal) & (speed >= 0)


@equation
def mountain_car(state: Quad, action: Lanes) -> Outcome:
    state, arrived = _drive(state, (action - 1) * 0.001, 0.5)
    return state, action * 0 - 1, arrived


@equation
def mountain_car_continuous(state: Quad, force: Lanes) -> Outcome:
    state, arrived = _drive(state, force * 0.0015, 0.45)
    return state, 100.0 * arrived - 0.1 * force * force, arrived


@equation
def see_all(state: Quad) -> tuple[Lanes, ...]:
    return state


@equation
def see_pendulum(state: Quad) -> tuple[Lanes, ...]:
    return state[0].cos(), state[0].sin(), state[1]


@equation
def see_acrobot(state: Quad) -> tuple[Lanes, ...]:
    return state[0].cos(), state[0].sin(), state[1].cos(), state[1].sin(), state[2], state[3]


@equation
def see_car(state: Quad) -> tuple[Lanes, ...]:
    return state[0], state[1]


@dataclass(frozen=True)
class Dynamics:
    number: int
    """Its branch in the fused kernel."""
    step: Callable[[Quad, Lanes], Outcome]
    observe: Callable[[Quad], tuple[Lanes, ...]]
    start_reach: tuple[float, float, float, float]
    start_centre: tuple[float, float, float, float] = (0, 0, 0, 0)

    def starts(self, seeds: np.ndarray) -> np.ndarray:
        """The start state for each reset seed, from Gymnasium's distribution."""
        draws = 2 * uniform(seeds, START_STATE, range(4)) - 1
        return (draws * self.start_reach + self.start_centre).astype(np.float32)


CART_POLE, PENDULUM, ACROBOT, MOUNTAIN_CAR, MOUNTAIN_CAR_CONTINUOUS = range(5)
_CAR_STARTS = (0.1, 0, 0, 0), (-0.5, 0, 0, 0)
_PACKAGE = "gymnasium.envs.classic_control"
BY_ENTRY_POINT = {
    f"{_PACKAGE}.cartpole:CartPoleEnv": Dynamics(CART_POLE, cart_pole, see_all, (0.05, 0.05, 0.05, 0.05)),
    f"{_PACKAGE}.pendulum:PendulumEnv": Dynamics(PENDULUM, pendulum, see_pendulum, (math.pi, 1, 0, 0)),
    f"{_PACKAGE}.acrobot:AcrobotEnv": Dynamics(ACROBOT, acrobot, see_acrobot, (0.1, 0.1, 0.1, 0.1)),
    f"{_PACKAGE}.mountain_car:MountainCarEnv": Dynamics(MOUNTAIN_CAR, mountain_car, see_car, *_CAR_STARTS),
    f"{_PACKAGE}.continuous_mountain_car:Continuous_MountainCarEnv": Dynamics(
        MOUNTAIN_CAR_CONTINUOUS, mountain_car_continuous, see_car, *_CAR_STARTS
    ),
}
