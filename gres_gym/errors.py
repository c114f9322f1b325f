"""Errors that a user can act on. The CLI prints them without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class GresError(Exception):
    """Base of every error that gres-gym raises on purpose."""


class UsageError(GresError, ValueError):
    """A name, setting or space that cannot be used."""


class UnknownEnvError(UsageError):
    """An id that nothing in this process has registered."""


class FolderError(GresError):
    """A run folder that is taken, damaged or cannot be written."""


class EnvError(GresError):
    """An environment or a worker that failed during a run."""


def unknown(kind: str, name: str, valid: Iterable[str]) -> UsageError:
    """The error for a mistyped name, with the nearest valid ones."""
    by_lower_case = {option.lower(): option for option in valid}
    nearest = get_close_matches(name.lower(), by_lower_case, n=3, cutoff=0.5)
    if not nearest and len(by_lower_case) <= 30:
        return UsageError(f"unknown {kind} {name!r}; choose from {', '.join(by_lower_case.values())}")
    nearest = nearest or get_close_matches(name.lower(), by_lower_case, n=3, cutoff=0)
    return UsageError(f"unknown {kind} {name!r}; nearest: {', '.join(by_lower_case[n] for n in nearest)}")
