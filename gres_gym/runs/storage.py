"""Files that are written whole or not at all, and that say when they are damaged."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from gres_gym.errors import FolderError
from gres_gym.runs.migrations import FORMAT, migrated
from gres_gym.state import State

PARTIAL = ".partial"


def write_atomically(path: Path, content: bytes) -> None:
    partial = path.with_name(path.name + PARTIAL)
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink(missing_ok=True)
        raise FolderError(
            f"cannot write {path}: {error.strerror}; what was saved before is intact, so fix that and resume"
        ) from error


def write_table(path: Path, content: bytes) -> None:
    """For a CSV file, which a spreadsheet on Windows locks while it is open. The content then goes beside it."""
    beside = path.with_stem(f"{path.stem}-new")
    try:
        write_atomically(path, content)
    except FolderError as error:
        if not isinstance(error.__cause__, PermissionError):
            raise
        write_atomically(beside, content)
    else:
        with suppress(PermissionError):
            beside.unlink(missing_ok=True)


def _checksum(data: dict[str, Any], tensors: State) -> str:
    digest = hashlib.sha256(json.dumps(data, sort_keys=True).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.reshape(-1).data)
    return digest.hexdigest()


def _sealed(data: dict[str, Any], tensors: State, indent: int | None = None) -> str:
    data = json.loads(json.dumps({"format": FORMAT, **data}))
    return json.dumps({**data, "checksum": _checksum(data, tensors)}, indent=indent)


def _damaged(path: Path, fault: str) -> FolderError:
    return FolderError(f"{path} {fault}; restore it from a copy, or train again")


def _unsealed(path: Path, kind: str, text: str | bytes, tensors: State) -> tuple[dict[str, Any], State]:
    try:
        data = json.loads(text)
        version, checksum = data["format"], data.pop("checksum", None)
        if version > FORMAT:
            raise FolderError(f"{path} has format {version}, and this gres-gym reads up to {FORMAT}; upgrade gres-gym")
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(path, "is cut off, or is not a gres-gym file") from error
    if checksum != _checksum(data, tensors):
        raise _damaged(path, "was altered after it was written")
    del data["format"]
    return migrated(kind, version, data, tensors)


def write_json(path: Path, data: dict[str, Any]) -> None:
    write_atomically(path, (_sealed(data, {}, indent=1) + "\n").encode())


def read_json(path: Path, kind: str) -> dict[str, Any]:
    """In today's format, whichever it was written in. `kind` says which migration that takes."""
    return _unsealed(path, kind, path.read_bytes(), {})[0]


def write_tensors(path: Path, data: dict[str, Any], tensors: State) -> None:
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    write_atomically(path, safetensors.numpy.save(tensors, {"gres-gym": _sealed(data, tensors)}))


def read_tensors(path: Path, kind: str) -> tuple[dict[str, Any], State]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            names = file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
            text = (file.metadata() or {}).get("gres-gym", "")
    except (safetensors.SafetensorError, TypeError, FileNotFoundError) as error:
        raise _damaged(path, "is missing, cut off, or not a gres-gym file") from error
    return _unsealed(path, kind, text, tensors)
