"""The training loop, evaluation, presets and the run folder."""
