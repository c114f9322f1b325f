"""Numba code: vectors, the MLP's forward pass and the fused rollout."""
