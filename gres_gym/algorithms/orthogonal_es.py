"""Structured evolution (Choromanski et al., 2018): antithetic differences along orthogonal directions.

The paper's compact networks are `policy=toeplitz`, which any method can train.
"""

from gres_gym.algorithms.fd import GradientAscent, GradientSettings


class OrthogonalSettings(GradientSettings):
    orthogonal: bool = True
    """Make a generation's noise directions orthogonal to each other."""


class OrthogonalES(GradientAscent):
    """Antithetic finite differences along orthogonal directions."""

    Settings = OrthogonalSettings
