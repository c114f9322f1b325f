"""From the plain Python of a functional env to arithmetic without branches, which many lanes can run at once."""
