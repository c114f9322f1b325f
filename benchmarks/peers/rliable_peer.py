"""Prints rliable's statistics for seeded scores: the contents of tests/fixtures/rliable.json."""

import json

import numpy as np
from rliable import library, metrics

rng = np.random.default_rng(0)
x, y = (rng.normal(mean + np.arange(3) / 4, 0.5, (7, 3)).round(1) for mean in (1.0, 0.8))
iqm, iqm_interval = library.get_interval_estimates(
    {"x": x}, lambda s: np.array([metrics.aggregate_iqm(s)]), reps=20_000
)
odds, odds_interval = library.get_interval_estimates({"x": (x, y)}, metrics.probability_of_improvement, reps=5000)
results = {"x": x, "y": y, "iqm": iqm["x"][0], "iqm_interval": iqm_interval["x"].ravel()}
results |= {"improvement": odds["x"], "improvement_interval": odds_interval["x"].ravel()}
print(json.dumps({name: np.asarray(value).tolist() for name, value in results.items()}))
