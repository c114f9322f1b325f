"""The gres-gym command. It parses options and prints results; the work is all in gres_gym."""
