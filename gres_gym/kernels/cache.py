"""Where compiled kernels are kept: in the user's cache folder, under a digest of the source that they come from.

Numba's own choice is the package folder, where pip leaves them behind, and its stamp covers a kernel's own file only.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
import platformdirs


@cache
def cache_folder() -> Path | None:
    """None where nothing can be written. Kernels are then compiled in each process."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    # The kernels, and all that they may import.
    for path in sorted(
        path for part in ("", "kernels/", "spaces/", "envs/**/") for path in package.glob(f"{part}*.py")
    ):
        digest.update(path.read_bytes())
    try:
        root = os.environ.get("NUMBA_CACHE_DIR") or platformdirs.user_cache_dir("gres-gym", appauthor=False)
        folder = Path(root, digest.hexdigest()[:16])
        if root.startswith("~"):  # There is no home folder to put in its place.
            return None
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError):
        return None
    return folder


def cached(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """`numba.njit`, with the result kept in `cache_folder()`. Other Numba code in the process keeps its own place."""

    def decorate(function: Callable[..., Any]) -> Any:
        config: Any = numba.config
        theirs, config.CACHE_DIR = config.CACHE_DIR, str(cache_folder())
        try:
            return numba.njit(cache=cache_folder() is not None, **options)(function)
        finally:
            config.CACHE_DIR = theirs

    return decorate
