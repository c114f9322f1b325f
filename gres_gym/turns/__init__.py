"""Turn order, credit rules and GroupTurnEnv. Nothing here imports torch or Numba."""
