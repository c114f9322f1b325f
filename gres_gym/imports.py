"""Importing optional extras, and code that the user names."""

import re
import shlex
import sys
from collections.abc import Sequence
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
    return f"{module_name(named.__module__)}:{named.__qualname__}"


def module_name(name: str) -> str:
    """The name under which another process would import a module. For the running script, that is its file's."""
    module = sys.modules.get(name)
    if name != "__main__" or not (file := getattr(module, "__file__", None)) or not file.endswith(".py"):
        return name
    spec = getattr(module, "__spec__", None)
    if spec and spec.name.startswith(("loky.", "ray.")):  # A worker's __main__ is not the script that sent the code.
        return name
    return spec.name if spec else Path(file).stem


def fits_a_command(label: str) -> bool:
    """False for what only Python can pass: a lambda, a local or notebook definition, or an object."""
    return not re.search(r"<(lambda|locals|object)>|__main__:|functools:partial", label)


def naming_hint(flags: Sequence[tuple[str, str]], arguments: Sequence[str]) -> str:
    """How to name code again: by these flags and their values, or by these arguments in Python."""
    in_python = ", ".join(f"{name}=..." for name in dict.fromkeys(arguments))
    if all(fits_a_command(value) for _, value in flags):
        return f"in Python pass {in_python}, or name it again with {shlex.join(x for pair in flags for x in pair)}"
    return f"only Python can name it again, so pass {in_python} there"
