"""Collectors, which play a plan and return a trajectory, and the workers that they play on."""
