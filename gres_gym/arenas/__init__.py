"""Where members play: an arena takes a plan and returns a trace."""
