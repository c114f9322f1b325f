"""The policies' activation on a whole batch. NumPy's tanh takes several times as long."""

from typing import Any

from gres_gym.kernels.mlp import activated
from gres_gym.kernels.simd import WIDTH, kernel, load, store


@kernel
def activate(sums: Any, relu: bool) -> None:
    """In place, on a flat float32 array that is a whole number of vectors long."""
    for first in range(0, len(sums) - WIDTH + 1, WIDTH):
        store(sums, first, activated(load(sums, first), relu))
