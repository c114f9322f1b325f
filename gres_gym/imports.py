"""Importing optional extras, and code that the user names."""

import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from gres_gym.errors import UsageError, unknown


def missing_extra(extra: str, purpose: str) -> UsageError:
    return UsageError(f'{purpose} needs the {extra} extra; in the gres-gym clone run: pip install ".[{extra}]"')


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise missing_extra(extra, purpose) from error


def import_user_module(name: str) -> ModuleType:
    """Import an installed module, or one from the working folder."""
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The user's module exists, and one of its own imports failed.
        raise UsageError(
            f"no module {name!r}; install it, or run from the folder that holds it, and leave off .py"
        ) from error


def import_named(reference: str) -> Any:
    """The object that `module:name` refers to."""
    module_name, _, name = reference.partition(":")
    module = import_user_module(module_name)
    if not hasattr(module, name):
        raise unknown(f"name in {module_name}", name, (n for n in dir(module) if not n.startswith("_")))
    return getattr(module, name)


def name_of(code: Any) -> str:
    """A `module:name` label for a function, class or instance. Labels are stored, never imported."""
    named = code if hasattr(code, "__qualname__") else type(code)
    return f"{named.__module__}:{named.__qualname__}"
