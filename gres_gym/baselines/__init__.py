"""Stable-Baselines3's algorithms, behind the same loop, evaluation and run folder as evolution."""
