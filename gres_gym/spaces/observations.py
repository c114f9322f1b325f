"""Observations as flat float32 vectors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from gres_gym.arrays import Array, like, namespace, to_numpy
from gres_gym.errors import UsageError
from gres_gym.spaces.pictures import Blocks, holds_brightness, is_picture
from gres_gym.spaces.structure import choices, element_count, leaves, nest, pick

_FLOAT32_HEADROOM = 4096  # A feature this many times its own changes keeps only 12 bits of them in float32.
_MOST_BLOCKS = 480
"""What pooling leaves of an observation's pictures. Whitening a layer costs the cube of its inputs."""
_LEAST_CONTRAST = 25.0
"""Of 255."""


def _is_categorical(leaf: Any) -> bool:
    return isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete)


class ObservationCodec:
    """Flattens batches of observations, in the layout of `gymnasium.spaces.flatten`."""

    def __init__(self, space: Space, origin: np.ndarray | None = None, pools: bool = False) -> None:
        """If it `pools`, the means of a picture's blocks stand in for its pixels."""
        self.space = space
        self.leaves = leaves(space, role="observation")
        if not spaces.flatdim(space):
            raise UsageError(f"the observation space {space} is empty; give the policy something to see")
        self.origin = np.zeros(spaces.flatdim(space)) if origin is None else origin
        """Subtracted in float64, so that a timestamp or the like keeps its small changes."""
        self._edges = np.cumsum([0, *(spaces.flatdim(leaf) for _, leaf in self.leaves)]).tolist()
        pictures = {path: leaf.shape for path, leaf in self.leaves if pools and is_picture(leaf)}
        self.blocks = {path: Blocks(shape, _MOST_BLOCKS // len(pictures)) for path, shape in pictures.items()}
        self.sizes = [self.blocks[path].size if path in pictures else spaces.flatdim(x) for path, x in self.leaves]
        """The features of each leaf."""
        self.size = sum(self.sizes)
        self._has_origin = self.origin.any()
        self.is_plain = isinstance(space, spaces.Box) and len(space.shape) == 1 and not self._has_origin
        """Whether an observation needs nothing but the cast."""

    def origin_for(self, observations: Sequence[Any]) -> np.ndarray:
        """The first observation's value for each feature that float32 might blur, and zero for the others."""
        if not observations:
            return self.origin
        flat = np.array([self.flatten(observation) for observation in observations])
        # Envs often return float64 under a space that says float32, so the values decide.
        dtypes = [np.asarray(pick(observations[0], path)).dtype for path, _ in self.leaves]
        pairs = zip(self.leaves, dtypes, strict=True)
        wide = [isinstance(leaf, spaces.Box) and not np.can_cast(dtype, np.float32) for (_, leaf), dtype in pairs]
        with np.errstate(invalid="ignore"):
            size, spread = np.abs(flat[0]), np.ptp(flat, axis=0)
            # What stays constant over several steps, and is not large, is a flag or a setting.
            may_vary = (spread > 0) | (size > _FLOAT32_HEADROOM) | (len(flat) < 3)
            is_far = (size > _FLOAT32_HEADROOM * spread) & may_vary & np.isfinite(size)
        return np.where(is_far & np.repeat(wide, np.diff(self._edges)), flat[0], 0.0)

    def encode(self, batch: Any) -> Array:
        """Shape (batch, size). Each leaf of `batch` is an array with a leading batch axis."""
        parts = []
        for (path, leaf), start, stop in zip(self.leaves, self._edges, self._edges[1:], strict=False):
            values = pick(batch, path)
            xp = namespace(values)
            values = xp.reshape(values, (-1, element_count(leaf)))
            if _is_categorical(leaf):
                firsts, counts = choices(leaf)
                element = np.repeat(np.arange(len(counts)), counts)
                value = np.concatenate([np.arange(count) for count in counts]) + firsts[element]
                values = xp.astype(values, xp.int64)[:, like(values, element)] == like(values, value)
            elif self.origin[start:stop].any():
                values = xp.astype(values, xp.float64) - like(values, self.origin[start:stop])
            values = xp.astype(values, xp.float32)
            parts.append(self.blocks[path].means(values) if path in self.blocks else values)
        return xp.concat(parts, axis=1)

    def flatten(self, observation: Any) -> np.ndarray:
        """One observation in float64, before the origin is taken off."""
        parts = [(leaf, pick(observation, path)) for path, leaf in self.leaves]
        flat: list[Any] = [spaces.flatten(leaf, x) if _is_categorical(leaf) else np.ravel(x) for leaf, x in parts]
        return np.concatenate(flat, dtype=np.float64)

    def encode_one(self, observation: Any) -> np.ndarray:
        if self.blocks:
            return self.encode(nest(self.space, (np.asarray(pick(observation, path)) for path, _ in self.leaves)))[0]
        if isinstance(self.space, spaces.Box) and not self._has_origin:
            return np.asarray(observation, np.float32).reshape(-1)
        return (self.flatten(observation) - self.origin).astype(np.float32)

    def checked(self, observation: Any) -> tuple[np.ndarray, bool]:
        """A caller's observation or batch, encoded as a batch, and whether it was a single one."""
        try:
            parts = [to_numpy(pick(observation, path)) for path, _ in self.leaves]
        except (KeyError, IndexError, TypeError, ValueError) as error:
            raise UsageError(
                f"the observation does not have the parts of {self.space}; pass it as the env gave it"
            ) from error
        is_single = parts[0].shape == self.leaves[0][1].shape
        for part, (_, leaf) in zip(parts, self.leaves, strict=True):
            if part.shape != (() if is_single else parts[0].shape[:1]) + leaf.shape:
                raise UsageError(f"an observation has shape {part.shape}; pass {leaf.shape}, or a batch of those")
            if part.dtype.kind not in "biuf" or np.isnan(part).any():
                raise UsageError(f"the observation {part} holds NaN or is not numbers; pass a number for each feature")
            if _is_categorical(leaf):
                firsts, counts = choices(leaf)
                places = part.reshape(-1, len(counts)) - firsts
                if ((places < 0) | (places >= counts) | (places % 1 != 0)).any():
                    raise UsageError(f"the observation {part} is not in {leaf}; pass one of its values")
        return self.encode(nest(self.space, iter(parts))), is_single

    def has_pictures(self, observations: Sequence[Any]) -> bool:
        """Whether it has pictures and no large grid of codes, as far as these observations show."""
        large = [(path, leaf) for path, leaf in self.leaves if is_picture(leaf)]
        return bool(large) and all(is_picture(leaf, [pick(x, path) for x in observations]) for path, leaf in large)

    def least_deviation(self, observations: Sequence[Any]) -> np.ndarray:
        """A floor under each feature's standard deviation, so that a rare flag or pixel is not blown up."""
        floors = []
        for path, leaf in self.leaves:
            if not isinstance(leaf, spaces.Box):
                floors.append(0.1)
            elif path in self.blocks:
                floors.append(_LEAST_CONTRAST * float(leaf.high.max()) / 255 / self.blocks[path].side)
            elif np.issubdtype(leaf.dtype, np.floating):
                floors.append(0.0)
            elif holds_brightness(leaf, [pick(x, path) for x in observations]):
                floors.append(_LEAST_CONTRAST)
            else:
                floors.append(0.1)
        return np.repeat(floors, self.sizes)
