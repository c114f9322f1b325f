"""A run's folder. docs/run-format.md describes its files."""

import csv
import io
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from gres_gym.errors import FolderError
from gres_gym.policy.policy import Policy
from gres_gym.runs.hints import resume_command
from gres_gym.runs.policy_file import read_policy, write_policy
from gres_gym.runs.storage import PARTIAL, read_json, read_tensors, write_json, write_table, write_tensors
from gres_gym.runs.summary import Run
from gres_gym.state import CHUNKS, State, prefixed, section

COMPARISON = "compare.json"
_MANIFEST, _LOCK = "run.json", ".lock"
_EXPORTS = ("policy.onnx", "episode.mp4")
_RESUME_HINT = "what was saved is kept; go on with: "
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


def resume_hint(path: Path) -> str:
    """The command that goes on with the run or comparison in a folder, with the user's code named again."""
    requests = []
    with suppress(FolderError, OSError):
        if (path / COMPARISON).is_file():
            requests = [cell["request"] for cell in read_json(path / COMPARISON, "comparison")["cells"]]
        else:
            requests = [read_json(path / _MANIFEST, "manifest")["request"]]
    return resume_command(path, requests, (path / COMPARISON).is_file())


@contextmanager
def claim(path: Path, must_be_empty: bool) -> Iterator[None]:
    """Be the only process that writes to `path`. The lock ends with the process, however that ends."""

    def check_empty() -> None:
        if must_be_empty and any(x.name != _LOCK and x.suffix != PARTIAL for x in path.iterdir()):
            raise FolderError(f"{path} is not empty; give a new folder, or go on with: {resume_hint(path)}")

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
        is_resumable = any((path / name).is_file() for name in (_MANIFEST, COMPARISON))
        if is_resumable and not isinstance(error, FolderError):
            # A comparison's hint replaces that of the run inside it.
            notes = [note for note in getattr(error, "__notes__", ()) if not note.startswith(_RESUME_HINT)]
            error.__notes__ = [*notes, _RESUME_HINT + resume_hint(path)]
        raise
    finally:
        lock.release()


class RunFolder:
    def __init__(self, path: Run | Path | str) -> None:
        self.path = Path(path.dir if isinstance(path, Run) else path)
        self._manifest, self._summary = self.path / _MANIFEST, self.path / "summary.json"
        self._policy, self._checkpoint = self.path / "policy.safetensors", self.path / "checkpoint.safetensors"
        self.initial = self.path / "initial.safetensors"
        """A copy of the policy that the run started from, so that resuming needs no other folder."""
        self._chunks: list[str] = []

    @property
    def started(self) -> bool:
        return self._manifest.is_file()

    @property
    def finished(self) -> bool:
        return self._summary.is_file()

    def write_manifest(self, request: dict[str, Any], kept_policy_steps: int | None) -> None:
        """From here on the run counts as unfinished. A kept policy stays in place until a later one beats it."""
        write_json(self._manifest, {"request": request, "kept_policy_steps": kept_policy_steps, "versions": versions()})
        self._summary.unlink(missing_ok=True)

    def manifest(self) -> dict[str, Any]:
        if not self.started:
            raise FolderError(
                f"{self.path} is not a run folder: it has no run.json; give the folder that train printed"
            )
        return read_json(self._manifest, "manifest")

    def _chunk(self, name: str) -> Path:
        return self.path / f"chunk-{file_name(name)}.safetensors"

    def write_checkpoint(self, rows: list[dict[str, Any]], state: State) -> None:
        chunks = sorted({key.split(".")[2] for key in state if key.startswith(f"learner.{CHUNKS}.")})
        for name in chunks:
            if name not in self._chunks:  # A file that no checkpoint lists is a leftover, and may differ.
                write_tensors(self._chunk(name), {}, section(f"learner.{CHUNKS}.{name}", state))
        rest = {key: value for key, value in state.items() if not key.startswith(f"learner.{CHUNKS}.")}
        write_tensors(self._checkpoint, {"metrics": rows, "chunks": chunks}, rest)
        self._chunks = chunks
        for path in set(self.path.glob("chunk-*.safetensors")) - {*map(self._chunk, chunks)}:
            path.unlink()

    @property
    def has_checkpoint(self) -> bool:
        return self._checkpoint.is_file()

    def checkpoint(self) -> tuple[list[dict[str, Any]], State] | None:
        if not self.has_checkpoint:
            return None
        data, state = read_tensors(self._checkpoint, "checkpoint")
        self._chunks = data["chunks"]
        for name in self._chunks:
            state |= prefixed(f"learner.{CHUNKS}.{name}", read_tensors(self._chunk(name), "chunk")[1])
        return data["metrics"], state

    def write_metrics(self, rows: list[dict[str, Any]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(dict.fromkeys(name for row in rows for name in row)))
        writer.writeheader()
        writer.writerows(rows)
        write_table(self.path / "metrics.csv", text.getvalue().encode())

    @property
    def has_policy(self) -> bool:
        return self._policy.is_file()

    def write_policy(self, policy: Policy) -> None:
        for name in _EXPORTS:  # They would pass for this policy's.
            try:
                (self.path / name).unlink(missing_ok=True)
            except OSError as error:
                raise FolderError(f"cannot remove the outdated {self.path / name}; close it, and resume") from error
        write_policy(self._policy, policy)

    def policy(self, module: Any = None) -> Policy:
        self.manifest()
        if not self.has_policy:
            raise FolderError(f"{self.path} has no policy yet; go on with: {resume_hint(self.path)}")
        return read_policy(self._policy, module)

    def write_summary(self, run: Run) -> None:
        write_json(self._summary, run.model_dump(exclude={"run_dir"}))

    def summary(self) -> Run:
        self.manifest()
        if not self.finished:
            raise FolderError(f"the run in {self.path} has not finished; go on with: {resume_hint(self.path)}")
        return Run(**read_json(self._summary, "summary"), run_dir=self.path)
