"""A critic of actions, Q(state, action), and the whitened momentum step that trains it and the policy.

The critic is a stack of networks with two ReLU layers, the second scaled to unit length. No step depends on the
rewards' units: hidden layers move by a set amount, and the last layer by a share of its least-squares solution.
"""

from typing import ClassVar, NamedTuple

import numpy as np

from gres_gym.arrays import Array, flushed, like, namespace
from gres_gym.state import Stateful

_MOMENTUM = 0.8
_COVARIANCE_DECAY = 0.7
_DAMPING, _HEAD_DAMPING = 1.0, 0.02
_HIDDEN_RATE, _HEAD_RATE = 0.035, 0.3
_TARGET_RATE = 0.4
_FORECAST_RATE, _FORECAST_SHARE = 0.1, 0.5
"""A forecast's errors pull on the hidden layers with this share of the value's force."""
_WORST_MISS = 2.0
_UNIT_DECAY = 0.995


def _total(values: Array) -> Array:
    """The sum over the last two axes, which are kept."""
    return values.sum(axis=(-2, -1), keepdims=True)


def _row_mean(values: Array) -> Array:
    """The rows' axis is kept. On so few numbers, NumPy's `mean` takes three times as long."""
    return values.sum(axis=-2, keepdims=True) / values.shape[-2]


def _inner(first: Array, second: Array) -> Array:
    """`_total` of the product, without making it."""
    flat = (*first.shape[:-2], 1, 1, -1)
    return namespace(first).vecdot(first.reshape(flat), second.reshape(flat))


class Preconditioner(Stateful):
    """For a dense layer, or a stack of them: the inverse covariance of its inputs, and its gradient's momentum."""

    checkpoint_keys: ClassVar = {"covariance": "covariance", "inverse": "inverse", "momentum": "momentum"}

    def __init__(self, weights: Array, damping: float = _DAMPING) -> None:
        self.covariance = like(weights, np.zeros((weights.shape[-2],) * 2, np.float32))
        """A stack too, unless all its layers get the same inputs."""
        self.inverse, self.momentum, self._damping = self.covariance + 0, weights * 0, damping

    def observe(self, inputs: Array, is_first: bool) -> None:
        xp, size = namespace(inputs), inputs.shape[-1]
        share = 1.0 if is_first else 1 - _COVARIANCE_DECAY
        self.covariance = flushed((1 - share) * self.covariance + share / inputs.shape[-2] * (inputs.mT @ inputs))
        self.momentum = flushed(self.momentum)
        ridge = self._damping / size * xp.linalg.trace(self.covariance)[..., None, None] + 1e-9
        inverse = xp.linalg.inv(self.covariance + ridge * xp.eye(size, dtype=inputs.dtype, device=inputs.device))
        # A checkpoint hands arrays back in row order, and BLAS may round another order differently.
        self.inverse = inverse.reshape(-1).reshape(inverse.shape)

    def step(self, inputs: Array, slopes: Array, distance: float) -> Array:
        """A change of weights that moves the layer's outputs up these slopes by about `distance`, root mean square."""
        self.momentum *= _MOMENTUM
        self.momentum += inputs.mT @ slopes
        step = self.inverse @ self.momentum
        step *= distance * (abs(_inner(step, self.momentum)) / step.shape[-1] + 1e-30) ** -0.5
        return step


class _Pass(NamedTuple):
    """A forward pass. Each array has the axes (networks, rows, units)."""

    lower: Array
    upper: Array
    shrink: Array
    """What scales each row of `upper` to unit length."""
    outputs: Array
    """Without the bias."""


def _forward(weights: list[Array], inputs: Array) -> _Pass:
    # ReLU passes a factor on, so the one scaling at the end serves both layers.
    lower = (inputs @ weights[0]).clip(0, 1e30)
    upper = (lower @ weights[1]).clip(0, 1e30)
    shrink = (namespace(upper).vecdot(upper, upper)[..., None] + 1e-6) ** -0.5
    return _Pass(lower, upper, shrink, upper @ weights[2] * shrink)


def _upper_slopes(head: Array, seen: _Pass, slopes: Array) -> Array:
    """From slopes at the outputs of this head, which `seen` has, to those at the upper units."""
    slopes, head = slopes * seen.shrink, head.mT
    upper = slopes @ head if head.shape[-2] > 1 else slopes * head
    upper -= seen.upper * (namespace(slopes).vecdot(slopes, seen.outputs)[..., None] * seen.shrink)
    return upper


def _backward(weights: list[Array], seen: _Pass, upper: Array) -> tuple[Array, Array]:
    """From slopes at the upper units to those before the lower and the upper ReLU."""
    upper *= seen.upper > 0
    lower = upper @ weights[1].mT
    lower *= seen.lower > 0
    return lower, upper


class Sizes(NamedTuple):
    inputs: int
    width: int
    outputs: int
    networks: int
    forecasts: int = 0
    """Numbers that it learns to foretell besides the value."""


class ActionCritic(Stateful):
    """The last input is always 1. A row's value is its outputs times a `readout`, which picks out the choices made."""

    checkpoint_keys: ClassVar = {
        "weights": "weights",
        "target": "target",
        "preconditioners": "preconditioners",
        "forecast": "forecast",
        "unit": "unit",
    }

    def __init__(self, sizes: Sizes, rng: np.random.Generator, reference: Array) -> None:
        """Its arrays live where `reference` does."""
        inputs, width, outputs, networks, forecasts = self.sizes = sizes
        lower = rng.normal(0, inputs**-0.5, (networks, inputs, width))
        lower[:, -1] = rng.normal(0, 0.5, (networks, width))
        upper = rng.normal(0, (2 / width) ** 0.5, (networks, width, width))
        layers = lower, upper, np.zeros((networks, width, outputs)), np.zeros((networks, 1, outputs))
        self.weights = [like(reference, layer.astype(np.float32)) for layer in layers]
        self.target = [layer + 0 for layer in self.weights]
        """A running mean of the weights. It answers every question, as it is the steadier of the two."""
        self.preconditioners = [*map(Preconditioner, self.weights[:2]), Preconditioner(self.weights[2], _HEAD_DAMPING)]
        self.forecast = like(reference, np.zeros((networks, width, forecasts), np.float32))
        self.unit = like(reference, np.zeros((networks, 1, 1), np.float32))
        """The largest mean error of recent batches."""

    def outputs(self, inputs: Array) -> Array:
        """Shape (networks, rows, outputs)."""
        return _forward(self.target, inputs).outputs + self.target[3]

    def second_opinions(self, inputs: Array) -> Array:
        """Shape (rows, outputs). Of two networks, a row goes to the one that `fit` does not give it to."""
        xp = namespace(inputs)
        shares = xp.flip(inputs.reshape(self.sizes.networks, -1, inputs.shape[1]), axis=0)
        return xp.flip(self.outputs(shares), axis=0).reshape(len(inputs), -1)

    def slopes(self, inputs: Array, readout: Array, columns: slice, network: int) -> Array:
        """Of one network's values, with respect to these columns of the inputs."""
        weights = [layer[network] for layer in self.target]
        seen = _forward(weights, inputs)
        return _backward(weights, seen, _upper_slopes(weights[2], seen, readout))[0] @ weights[0][columns].mT

    def observe(self, inputs: Array, is_first: bool) -> None:
        """Bring the layers' input covariances up to date."""
        seen = _forward(self.weights, inputs)
        features = seen.upper * seen.shrink
        layer_inputs = inputs, seen.lower, features - _row_mean(features)
        for preconditioner, rows in zip(self.preconditioners, layer_inputs, strict=True):
            preconditioner.observe(rows, is_first)

    def fit(self, inputs: Array, readout: Array, targets: Array, pace: float, outcomes: Array = None) -> None:
        """One step on the squared error. `pace` multiplies its length. `outcomes` have mean 0 and are to be forecast.

        Each network learns from its own share of the rows, which is cheaper and keeps their errors apart.
        """
        shares = self.sizes.networks, len(inputs) // self.sizes.networks
        inputs, readout, targets = inputs.reshape(*shares, -1), readout.reshape(*shares, -1), targets.reshape(shares)
        xp, weights, seen = namespace(inputs), self.weights, _forward(self.weights, inputs)
        errors = (targets - xp.vecdot(seen.outputs + weights[3], readout))[..., None]
        # The bias alone follows the values' level. Hidden layers that chased it would lose their sense of the action.
        level = _row_mean(errors)
        weights[3][..., :1] += _HEAD_RATE * pace * level
        errors = (errors - level) * readout
        # Scaled so that squares stay within float32, whatever the rewards' units. The unit outlasts the momentum:
        # with one of its own, a batch that holds a rare reward would count for less than one that holds none.
        unit = self.unit = xp.maximum(_UNIT_DECAY * self.unit, _total(abs(errors)) / shares[1] + 1e-30)
        errors /= unit
        upper = _upper_slopes(weights[2] / unit, seen._replace(outputs=seen.outputs / unit), errors)
        if outcomes is not None:
            pull = self._fit_forecast(seen, outcomes.reshape(*shares, -1), pace)
            upper += pull * (_FORECAST_SHARE * (_inner(upper, upper) / (_inner(pull, pull) + 1e-30)) ** 0.5)
        lower, upper = _backward(weights, seen, upper)
        weights[0] += self.preconditioners[0].step(inputs, lower, _HIDDEN_RATE * pace)
        weights[1] += self.preconditioners[1].step(seen.lower, upper, _HIDDEN_RATE * pace)
        for layer, step in zip(weights[2:], self._head_step(seen, readout, errors), strict=True):
            layer += _HEAD_RATE * pace * unit * step
        for slow, fast in zip(self.target, weights, strict=True):
            slow += _TARGET_RATE * (fast - slow)

    def _fit_forecast(self, seen: _Pass, outcomes: Array, pace: float) -> Array:
        """Move the forecast's own layer, and return the slopes of its errors at the upper units."""
        features = seen.upper * seen.shrink
        mean, seen = _row_mean(features), seen._replace(outputs=features @ self.forecast)
        misses = (outcomes - seen.outputs + mean @ self.forecast).clip(-_WORST_MISS, _WORST_MISS)
        slopes, gradient = _upper_slopes(self.forecast, seen, misses), (features - mean).mT @ misses
        self.forecast += _FORECAST_RATE * pace / outcomes.shape[1] * (self.preconditioners[2].inverse @ gradient)
        return slopes

    def _head_step(self, seen: _Pass, readout: Array, errors: Array) -> tuple[Array, Array]:
        """Towards the least-squares last layer and bias. Centred features leave the bias free of the damping."""
        xp, count = namespace(errors), errors.shape[1]
        mean, level = seen.shrink.mT @ seen.upper / count, _row_mean(errors)
        gradient = seen.upper.mT @ ((errors - level) * seen.shrink)
        step = self.preconditioners[2].inverse @ gradient / count
        # The covariance lags behind the features, so a step that would overshoot on this batch is shortened.
        change = xp.vecdot(seen.upper @ step * seen.shrink - mean @ step, readout)[..., None]
        step *= (_inner(step, gradient) / (_inner(change, change) + 1e-30)).clip(0, 1)
        return step, level - mean @ step
