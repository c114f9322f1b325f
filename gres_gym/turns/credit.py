"""Credit rules: from the rewards that members collected to their fitness."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from gres_gym.arrays import Array, like, namespace, to_numpy
from gres_gym.errors import UsageError, unknown

CreditRule: TypeAlias = Callable[[Array], Array]


def paper(scores: Array) -> Array:
    """(g·s_i + Σ_{j≠i} s_j) / (2g − 1), from section 3 of the GrES paper."""
    size = scores.shape[-1]
    return (
        scores if size == 1 else ((size - 1) * scores + scores.sum(-1)[..., None]) / (2 * size - 1)
    )  # 0 · ∞ would be NaN.


def own(scores: Array) -> Array:
    return scores


def team(scores: Array) -> Array:
    xp = namespace(scores)
    return xp.zeros_like(scores) + xp.sum(scores, axis=-1, keepdims=True)


RULES: dict[str, CreditRule] = {"paper": paper, "own": own, "team": team}


def credit_rule(credit: str | CreditRule) -> CreditRule:
    """A rule over scores of shape (..., group_size). A user's function sees one group at a time."""
    if isinstance(credit, str):
        if credit not in RULES:
            raise unknown("credit rule", credit, RULES)
        return RULES[credit]

    def credit_group(scores: np.ndarray) -> np.ndarray:
        fitness = np.asarray(credit(scores.copy()), dtype=np.float64)
        if fitness.shape != scores.shape:
            raise UsageError(
                f"the credit function returned shape {fitness.shape}; return {len(scores)} numbers, one a member"
            )
        return fitness

    return lambda scores: like(scores, np.apply_along_axis(credit_group, -1, to_numpy(scores)))
