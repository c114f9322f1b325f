"""Spaces to and from vectors, networks, noise, the policy bank and the saved policy."""
