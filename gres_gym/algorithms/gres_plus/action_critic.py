"""A critic of actions, Q(state, action).

The critic is a stack of networks with two ReLU layers, the second scaled to unit length. No step depends on the
rewards' units: hidden layers move by a set amount, and the last layer by a share of its least-squares solution.
"""

from functools import cache
from typing import ClassVar, NamedTuple

import numpy as np

from gres_gym.algorithms.gres_plus.preconditioner import Preconditioner
from gres_gym.kernels.replay import blend, keep_active, rectify, rectify_to_unit_length, undo_unit_length
from gres_gym.state import Stateful

_HEAD_DAMPING = 0.02
_HIDDEN_RATE, _HEAD_RATE = 0.035, 0.3
_TARGET_RATE = 0.4
_FORECAST_RATE, _FORECAST_SHARE = 0.1, 0.5
"""A forecast's errors pull on the hidden layers with this share of the value's force."""
_WORST_MISS = 2.0
_UNIT_DECAY = 0.995


@cache
def _equal_shares(count: int) -> np.ndarray:
    return np.full((1, count), 1 / count, np.float32)


def _row_mean(values: np.ndarray) -> np.ndarray:
    """The rows' axis is kept. On short rows, NumPy's `mean` takes many times as long."""
    return _equal_shares(values.shape[-2]) @ values


def _inner(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The sum of the product over the last two axes, which are kept."""
    flat = (*first.shape[:-2], 1, 1, -1)
    return np.vecdot(first.reshape(flat), second.reshape(flat))


class _Pass(NamedTuple):
    """A forward pass. Each array starts with the axes (networks, rows)."""

    lower: np.ndarray
    features: np.ndarray
    """The upper units, scaled to unit length."""
    shrink: np.ndarray
    """What scaled each row."""


def _forward(weights: list[np.ndarray], inputs: np.ndarray) -> _Pass:
    # ReLU passes a factor on, so the one scaling at the end serves both layers.
    rectify((lower := inputs @ weights[0]).ravel())
    seen = _Pass(lower, lower @ weights[1], np.empty(lower.shape[:2], np.float32))
    rectify_to_unit_length(seen.features, seen.shrink)
    return seen


def _upper_slopes(head: np.ndarray, seen: _Pass, slopes: np.ndarray) -> np.ndarray:
    """From slopes at the outputs of this head to those at the upper units."""
    # `@` is slow on an outer product.
    upper = slopes @ head.mT if head.shape[-1] > 1 else np.einsum("nro,nuo->nru", slopes, head, order="C")
    undo_unit_length(upper, seen.features, seen.shrink)
    return upper


def _backward(weights: list[np.ndarray], seen: _Pass, upper: np.ndarray) -> np.ndarray:
    """From slopes at the upper units to those before the lower ReLU. `upper` becomes those before the upper one."""
    keep_active(upper.ravel(), seen.features.ravel())
    keep_active((lower := upper @ weights[1].mT).ravel(), seen.lower.ravel())
    return lower


def value_slopes(weights: list[np.ndarray], inputs: np.ndarray, readout: np.ndarray, columns: slice) -> np.ndarray:
    """Of the values of a `snapshot`, with respect to these columns of the inputs."""
    seen = _forward(weights, inputs)
    return _backward(weights, seen, _upper_slopes(weights[2], seen, readout[None]))[0] @ weights[0][0, columns].T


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

    def __init__(self, sizes: Sizes, rng: np.random.Generator) -> None:
        inputs, width, outputs, networks, forecasts = self.sizes = sizes
        lower = rng.normal(0, inputs**-0.5, (networks, inputs, width))
        lower[:, -1] = rng.normal(0, 0.5, (networks, width))
        upper = rng.normal(0, (2 / width) ** 0.5, (networks, width, width))
        layers = lower, upper, np.zeros((networks, width, outputs)), np.zeros((networks, 1, outputs))
        self.weights = [layer.astype(np.float32) for layer in layers]
        self.target = [layer + 0 for layer in self.weights]
        """A running mean of the weights. It answers every question, as it is the steadier of the two."""
        self.preconditioners = [*map(Preconditioner, self.weights[:2]), Preconditioner(self.weights[2], _HEAD_DAMPING)]
        self.forecast = np.zeros((networks, width, forecasts), np.float32)
        self.unit = np.zeros((networks, 1, 1), np.float32)
        """The largest mean error of recent batches."""

    def outputs(self, inputs: np.ndarray) -> np.ndarray:
        """Shape (networks, rows, outputs)."""
        return _forward(self.target, inputs).features @ self.target[2] + self.target[3]

    def second_opinions(self, inputs: np.ndarray) -> np.ndarray:
        """Shape (rows, outputs). Of two networks, a row goes to the one that `fit` does not give it to."""
        shares = inputs.reshape(self.sizes.networks, -1, inputs.shape[1])
        return self.outputs(shares[::-1])[::-1].reshape(len(inputs), -1)

    def snapshot(self, network: int) -> list[np.ndarray]:
        """A copy of one network, for `value_slopes`."""
        return [layer[network : network + 1].copy() for layer in self.target[:3]]

    def observe(self, inputs: np.ndarray, is_first: bool) -> None:
        """Bring the layers' input covariances up to date."""
        seen = _forward(self.weights, inputs)
        layer_inputs = inputs, seen.lower, seen.features - _row_mean(seen.features)
        for preconditioner, rows in zip(self.preconditioners, layer_inputs, strict=True):
            preconditioner.observe(rows, is_first)

    def fit(
        self,
        inputs: np.ndarray,
        readout: np.ndarray,
        targets: np.ndarray,
        pace: float,
        outcomes: np.ndarray | None = None,
    ) -> None:
        """One step on the squared error. `pace` multiplies its length. It also learns to forecast `outcomes`.

        Each network learns from its own share of the rows, which is cheaper and keeps their errors apart.
        """
        shares = self.sizes.networks, len(inputs) // self.sizes.networks
        inputs, readout, targets = inputs.reshape(*shares, -1), readout.reshape(*shares, -1), targets.reshape(shares)
        weights, seen = self.weights, _forward(self.weights, inputs)
        errors = (targets - np.vecdot(seen.features @ weights[2] + weights[3], readout))[..., None]
        # The bias alone follows the values' level. Hidden layers that chased it would lose their sense of the action.
        level = _row_mean(errors)
        weights[3][..., :1] += _HEAD_RATE * pace * level
        errors = (errors - level) * readout
        # Scaled so that squares stay within float32, whatever the rewards' units. The unit outlasts the momentum:
        # with one of its own, a batch that holds a rare reward would count for less than one that holds none.
        unit = self.unit = np.maximum(_UNIT_DECAY * self.unit, _row_mean(abs(errors)).sum(-1, keepdims=True) + 1e-30)
        errors /= unit
        upper = _upper_slopes(weights[2] / unit, seen, errors)
        if outcomes is not None:
            pull = self._fit_forecast(seen, outcomes.reshape(*shares, -1), pace)
            upper += pull * (_FORECAST_SHARE * (_inner(upper, upper) / (_inner(pull, pull) + 1e-30)) ** 0.5)
        lower = _backward(weights, seen, upper)
        self.preconditioners[0].move(weights[0], inputs, lower, _HIDDEN_RATE * pace)
        self.preconditioners[1].move(weights[1], seen.lower, upper, _HIDDEN_RATE * pace)
        for layer, step in zip(weights[2:], self._head_step(seen, readout, errors), strict=True):
            layer += _HEAD_RATE * pace * unit * step
        for slow, fast in zip(self.target, weights, strict=True):
            blend(slow.ravel(), 1 - _TARGET_RATE, fast.ravel(), _TARGET_RATE)

    def _fit_forecast(self, seen: _Pass, outcomes: np.ndarray, pace: float) -> np.ndarray:
        """Move the forecast's own layer, and return the slopes of its errors at the upper units."""
        misses = outcomes - seen.features @ self.forecast
        misses = (misses - _row_mean(misses)).clip(-_WORST_MISS, _WORST_MISS)
        slopes, gradient = _upper_slopes(self.forecast, seen, misses), seen.features.mT @ (misses - _row_mean(misses))
        self.forecast += _FORECAST_RATE * pace / outcomes.shape[1] * (self.preconditioners[2].inverse @ gradient)
        return slopes

    def _head_step(self, seen: _Pass, readout: np.ndarray, errors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Towards the least-squares last layer and bias. Centred features leave the bias free of the damping."""
        level = _row_mean(errors)
        gradient = seen.features.mT @ (errors - level)
        step = self.preconditioners[2].inverse @ gradient / errors.shape[1]
        # The covariance lags behind the features, so a step that would overshoot on this batch is shortened.
        moves = seen.features @ step
        mean_move = _row_mean(moves)
        change = np.vecdot(moves - mean_move, readout)[..., None]
        share = np.minimum(np.maximum(_inner(step, gradient) / (_inner(change, change) + 1e-30), 0), 1)
        return share * step, level - share * mean_move
