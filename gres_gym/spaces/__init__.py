"""Gymnasium spaces to and from flat vectors."""
