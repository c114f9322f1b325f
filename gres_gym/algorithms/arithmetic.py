"""Arithmetic that methods share: fitness shaping, directions, and Adam."""

from typing import ClassVar

import numpy as np

from gres_gym.arrays import Array, flushed, namespace
from gres_gym.state import Stateful

_FLUSH_INTERVAL = 64


def made_finite(fitness: Array) -> Array:
    """NaN goes to the median, and ±inf so far out that one such member outweighs the others. No device is awaited."""
    xp, is_finite = namespace(fitness), namespace(fitness).isfinite(fitness)
    low = xp.where(xp.any(is_finite), xp.min(xp.where(is_finite, fitness, np.inf)), 0.0)
    high = xp.max(xp.where(is_finite, fitness, low))
    span = len(fitness) * xp.where(high > low, high - low, 1.0 + abs(low))
    fitness = xp.where(fitness == -np.inf, low - span, xp.where(fitness == np.inf, high + span, fitness))
    known = xp.sum(~xp.isnan(fitness))
    middle = xp.take(xp.sort(fitness), xp.stack([(known - 1).clip(0, None) // 2, known // 2]))  # NaN sorts last.
    return xp.where(xp.isnan(fitness), xp.where(known > 0, xp.mean(middle), 0.0), fitness)


def centred_ranks(fitness: Array) -> Array:
    """Ranks scaled to [−0.5, 0.5]. Ties share their mean rank, so flat fitness gives zeros."""
    xp, count = namespace(fitness), len(fitness)
    order = fitness.argsort()
    ordered, ranks = fitness[order], xp.empty_like(fitness)
    doubled = xp.searchsorted(ordered, ordered) + xp.searchsorted(ordered, ordered, side="right") - count
    ranks[order] = xp.astype(doubled, fitness.dtype) / (2 * max(count - 1, 1))
    return ranks


def elite_weights(fitness: Array, share: float) -> Array:
    """Equal weights, adding up to 1, on the best `share` of members. Those tied at the cut share its places."""
    xp, places = namespace(fitness), max(1, round(share * len(fitness)))
    cut = xp.sort(fitness)[-places]
    above, tied = xp.astype(fitness > cut, fitness.dtype), xp.astype(fitness == cut, fitness.dtype)
    return (above + tied * (places - xp.sum(above)) / xp.sum(tied)) / places


def orthogonalised(rows: np.ndarray) -> np.ndarray:
    """Gram-Schmidt in blocks of as many rows as there are columns, keeping each row's length.

    Each row of a Gaussian matrix is then still Gaussian (Choromanski et al., 2018).
    """
    blocks = []
    for first in range(0, len(rows), rows.shape[1]):
        block = rows[first : first + rows.shape[1]]
        # Going through the Gram matrix is far faster than QR, but a nearly square block needs float64 for it.
        block = block if 2 * len(block) < rows.shape[1] else block.astype(np.float64)
        gram = block @ block.T
        blocks.append(np.sqrt(gram.diagonal())[:, None] * np.linalg.inv(np.linalg.cholesky(gram)) @ block)
    return np.concatenate(blocks, dtype=np.float32)


class Adam(Stateful):
    """Kingma and Ba (2015), algorithm 1."""

    checkpoint_keys: ClassVar = {"mean": "mean", "square": "square", "count": "count"}

    def __init__(self, parent: Array, momentum: float, square_decay: float = 0.99) -> None:
        self._momentum, self._square_decay = momentum, square_decay
        self.mean, self.square, self.count = parent * 0, parent * 0, 0

    def direction(self, gradient: Array, rate: float) -> Array:
        self.count += 1
        self.mean = self.mean + (1 - self._momentum) * (gradient - self.mean)
        self.square = self.square + (1 - self._square_decay) * (gradient * gradient - self.square)
        if not self.count % _FLUSH_INTERVAL:  # Both limits are far below the 1e-12 that is added to the root.
            self.mean, self.square = flushed(self.mean, 1e-20), flushed(self.square, 1e-32)
        rate *= (1 - self._square_decay**self.count) ** 0.5 / (1 - self._momentum**self.count)
        return rate * self.mean / (namespace(gradient).sqrt(self.square) + 1e-12)
