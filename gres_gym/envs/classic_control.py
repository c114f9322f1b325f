"""Gymnasium's classic control tasks as functional envs. They stand in for Gymnasium's own in training."""

import math
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces

from gres_gym.envs.functional import FunctionalEnv

State: TypeAlias = Any


def _within(*high: float) -> spaces.Box:
    return spaces.Box(-np.array(high, np.float32), np.array(high, np.float32))


def _wrapped(angle: float) -> float:
    return angle - 2 * math.pi * round(angle / (2 * math.pi))


def _clipped(x: float, low: float, high: float) -> float:
    return min(max(x, low), high)


class CartPole(FunctionalEnv):
    observation_space, action_space = _within(4.8, math.inf, 2 * math.pi / 15, math.inf), spaces.Discrete(2)
    precision = "float32"
    sutton_barto_reward = False

    def initial(self, rng: Any) -> State:
        return tuple(rng.uniform(-0.05, 0.05, 4))

    def transition(self, state: State, action: int, rng: Any) -> State:
        position, speed, angle, spin = state
        mass, pole_mass, half_length, tick = 1.1, 0.1, 0.5, 0.02
        sin, cos = math.sin(angle), math.cos(angle)
        push = (20 * action - 10 + pole_mass * half_length * spin * spin * sin) / mass
        spin_rate = (9.8 * sin - cos * push) / (half_length * (4 / 3 - pole_mass / mass * cos * cos))
        speed_rate = push - pole_mass * half_length / mass * spin_rate * cos
        return position + tick * speed, speed + tick * speed_rate, angle + tick * spin, spin + tick * spin_rate

    def reward(self, state: State, action: int, next_state: State, rng: Any) -> float:
        return -float(self.terminal(next_state, rng)) if self.sutton_barto_reward else 1.0

    def terminal(self, state: State, rng: Any) -> bool:
        return abs(state[0]) > 2.4 or abs(state[2]) > math.pi / 15


class Pendulum(FunctionalEnv):
    observation_space, action_space = _within(1, 1, 8), _within(2)
    precision = "float32"
    g = 10.0

    def initial(self, rng: Any) -> State:
        return rng.uniform(-math.pi, math.pi), rng.uniform(-1, 1)

    def transition(self, state: State, action: np.ndarray, rng: Any) -> State:
        angle, spin, tick = state[0], state[1], 0.05
        spin = _clipped(spin + (1.5 * self.g * math.sin(angle) + 3 * action[0]) * tick, -8, 8)
        return _wrapped(angle + spin * tick), spin

    def observation(self, state: State, rng: Any) -> Any:
        return math.cos(state[0]), math.sin(state[0]), state[1]

    def reward(self, state: State, action: np.ndarray, next_state: State, rng: Any) -> float:
        return -(state[0] ** 2 + 0.1 * state[1] ** 2 + 0.001 * action[0] ** 2)


def _acrobot_rates(state: State, torque: float) -> np.ndarray:
    """Sutton and Barto's equations with unit masses, lengths and inertias, and centres at half length."""
    shoulder, elbow, shoulder_spin, elbow_spin = state
    half_sin, cos = 0.5 * math.sin(elbow), math.cos(elbow)
    inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
    lower_pull = 4.9 * math.sin(shoulder + elbow)
    upper_pull = 14.7 * math.sin(shoulder) + lower_pull - half_sin * elbow_spin * (elbow_spin + 2 * shoulder_spin)
    ratio = coupling / inertia
    drive = torque + ratio * upper_pull - half_sin * shoulder_spin * shoulder_spin - lower_pull
    elbow_rate = drive / (1.25 - coupling * ratio)
    return np.array([shoulder_spin, elbow_spin, -(coupling * elbow_rate + upper_pull) / inertia, elbow_rate])


class Acrobot(FunctionalEnv):
    observation_space, action_space = _within(1, 1, 1, 1, 4 * math.pi, 9 * math.pi), spaces.Discrete(3)
    precision = "float32"

    def initial(self, rng: Any) -> State:
        return rng.uniform(-0.1, 0.1, 4)

    def transition(self, state: State, action: int, rng: Any) -> State:
        torque, tick = action - 1, 0.2
        first = _acrobot_rates(state, torque)  # One Runge-Kutta step.
        second = _acrobot_rates(state + tick / 2 * first, torque)
        third = _acrobot_rates(state + tick / 2 * second, torque)
        fourth = _acrobot_rates(state + tick * third, torque)
        shoulder, elbow, *spins = state + tick / 6 * (first + 2 * second + 2 * third + fourth)
        limits = np.array([4, 9]) * math.pi
        return np.array([_wrapped(shoulder), _wrapped(elbow), *np.clip(spins, -limits, limits)])

    def observation(self, state: State, rng: Any) -> Any:
        return math.cos(state[0]), math.sin(state[0]), math.cos(state[1]), math.sin(state[1]), state[2], state[3]

    def reward(self, state: State, action: int, next_state: State, rng: Any) -> float:
        return 0.0 if self.terminal(next_state, rng) else -1.0

    def terminal(self, state: State, rng: Any) -> bool:
        return math.cos(state[0]) + math.cos(state[0] + state[1]) < -1


class MountainCar(FunctionalEnv):
    observation_space = spaces.Box(np.array([-1.2, -0.07], np.float32), np.array([0.6, 0.07], np.float32))
    action_space: spaces.Space = spaces.Discrete(3)
    precision = "float32"
    goal_position, goal_velocity = 0.5, 0.0

    def initial(self, rng: Any) -> State:
        return rng.uniform(-0.6, -0.4), 0.0

    def force(self, action: Any) -> float:
        return (action - 1) * 0.001

    def transition(self, state: State, action: Any, rng: Any) -> State:
        speed = _clipped(state[1] + self.force(action) - 0.0025 * math.cos(3 * state[0]), -0.07, 0.07)
        position = _clipped(state[0] + speed, -1.2, 0.6)
        return position, 0.0 if position <= -1.2 and speed < 0 else speed

    def reward(self, state: State, action: Any, next_state: State, rng: Any) -> float:
        return -1.0

    def terminal(self, state: State, rng: Any) -> bool:
        return state[0] >= self.goal_position and state[1] >= self.goal_velocity


class MountainCarContinuous(MountainCar):
    action_space = _within(1)
    goal_position = 0.45

    def force(self, action: Any) -> float:
        return action[0] * 0.0015

    def reward(self, state: State, action: Any, next_state: State, rng: Any) -> float:
        return 100.0 * self.terminal(next_state, rng) - 0.1 * action[0] ** 2


_PACKAGE = "gymnasium.envs.classic_control"
BY_ENTRY_POINT: dict[str, type[FunctionalEnv]] = {
    f"{_PACKAGE}.cartpole:CartPoleEnv": CartPole,
    f"{_PACKAGE}.pendulum:PendulumEnv": Pendulum,
    f"{_PACKAGE}.acrobot:AcrobotEnv": Acrobot,
    f"{_PACKAGE}.mountain_car:MountainCarEnv": MountainCar,
    f"{_PACKAGE}.continuous_mountain_car:Continuous_MountainCarEnv": MountainCarContinuous,
}
