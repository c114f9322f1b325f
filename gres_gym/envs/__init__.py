"""Making and checking a user's env, and the classic control tasks as equations."""
