"""A run's folder. docs/run-format.md describes its files."""

import csv
import io
import platform
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from gres_gym.errors import FolderError
from gres_gym.policy.policy import Policy
from gres_gym.state import State
from gres_gym.storage import PARTIAL, read_json, read_tensors, write_atomically, write_json, write_tensors
from gres_gym.training.record import Run

_LOCK = ".lock"
_RESUME_HINT = "what was saved is kept; go on with: gres-gym resume "
_PACKAGES = ("gres-gym", "gymnasium", "numpy", "numba", "torch", "stable-baselines3")


def versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _PACKAGES}


def file_name(*parts: Any) -> str:
    """A name that every file system takes."""
    return re.sub(r"[^A-Za-z0-9=,.+-]+", "_", "-".join(map(str, parts))).strip(".")[:100]


def fresh_folder(*parts: Any) -> Path:
    """A new folder under runs/."""
    name = file_name(*parts, f"{datetime.now():%Y%m%d-%H%M%S}")
    for attempt in count(1):
        path = Path("runs", name if attempt == 1 else f"{name}-{attempt}")
        try:
            path.mkdir(parents=True)
            break
        except FileExistsError:
            if not path.parent.is_dir():
                raise FolderError("runs is a file, so no run can go there; give a folder with --out") from None
        except OSError as error:
            raise FolderError(f"cannot create {path}: {error.strerror}; give another folder with --out") from error
    return path


@contextmanager
def claim(path: Path, must_be_empty: bool) -> Iterator[None]:
    """Be the only process that writes to `path`. The lock ends with the process, however that ends."""

    def check_empty() -> None:
        if must_be_empty and any(x.name != _LOCK and x.suffix != PARTIAL for x in path.iterdir()):
            raise FolderError(f"{path} is not empty; give a new folder, or go on with: gres-gym resume {path}")

    lock = FileLock(path / _LOCK, timeout=0)
    try:
        path.mkdir(parents=True, exist_ok=True)
        if not (path / _LOCK).exists():
            check_empty()  # Before the lock file goes into a folder that is not ours.
        lock.acquire()
    except Timeout:
        raise FolderError(f"another process is writing to {path}; wait for it, or give another folder") from None
    except OSError as error:
        raise FolderError(f"cannot write to {path}: {error.strerror}; give another folder") from error
    try:
        check_empty()
        yield
    except BaseException as error:
        is_resumable = any((path / name).is_file() for name in ("run.json", "compare.json"))
        if is_resumable and not isinstance(error, FolderError):
            # A comparison's hint replaces that of the run inside it.
            notes = [note for note in getattr(error, "__notes__", ()) if not note.startswith(_RESUME_HINT)]
            error.__notes__ = [*notes, _RESUME_HINT + shlex.quote(str(path))]
        raise
    finally:
        lock.release()


class RunFolder:
    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        self._request, self._summary = self.path / "run.json", self.path / "summary.json"
        self._policy = self.path / "policy.safetensors"
        self._checkpoint = self.path / "checkpoint.safetensors"
        self.initial = self.path / "initial.safetensors"
        """A copy of the policy that the run started from, so that resuming needs no other folder."""

    @property
    def started(self) -> bool:
        return self._request.is_file()

    @property
    def finished(self) -> bool:
        return self._summary.is_file()

    def write_request(self, stored: dict[str, Any]) -> None:
        write_json(self._request, {"request": stored, "versions": versions()})
        self._summary.unlink(missing_ok=True)

    def manifest(self) -> dict[str, Any]:
        if not self.started:
            raise FolderError(
                f"{self.path} is not a run folder: it has no run.json; give the folder that train printed"
            )
        return read_json(self._request)

    def write_checkpoint(self, rows: list[dict[str, Any]], state: State) -> None:
        write_tensors(self._checkpoint, {"metrics": rows}, state)

    def checkpoint(self) -> tuple[list[dict[str, Any]], State] | None:
        if not self._checkpoint.is_file():
            return None
        data, state = read_tensors(self._checkpoint)
        return data["metrics"], state

    def write_results(self, policy: Policy, rows: list[dict[str, Any]]) -> None:
        policy.save(self._policy)
        text = io.StringIO()
        writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
        write_atomically(self.path / "metrics.csv", text.getvalue().encode())

    @property
    def has_policy(self) -> bool:
        return self._policy.is_file()

    def policy(self, module: Any = None) -> Policy:
        self.manifest()
        if not self.has_policy:
            raise FolderError(f"{self.path} has no policy yet; go on with: gres-gym resume {self.path}")
        return Policy.read(self._policy, module)

    def write_summary(self, run: Run) -> None:
        write_json(self._summary, run.model_dump(mode="json", exclude={"run_dir"}))

    def summary(self) -> Run:
        self.manifest()
        if not self.finished:
            raise FolderError(f"the run in {self.path} has not finished; go on with: gres-gym resume {self.path}")
        return Run(**read_json(self._summary), run_dir=self.path)
