"""Comparisons, tuning, statistics and the report."""
