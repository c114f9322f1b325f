"""From a request to a finished run: configuration, the loop, evaluation and presets."""
