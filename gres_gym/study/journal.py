"""A search's trials, in an Optuna journal that survives being cut off anywhere."""

import json
from pathlib import Path
from typing import Any

from gres_gym.runs.migrations import migrated_journal_entry
from gres_gym.runs.storage import write_atomically


class _NoLock:
    """The search's folder is already locked. Optuna's own lock needs symlinks, which Windows denies most users."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def _mend(path: Path, algo: str) -> None:
    """Drop torn lines, after which Optuna would append without a line break, and then fail to read its own file."""
    content, entries = path.read_bytes(), []
    for line in content.splitlines():
        # An older release may have appended a whole entry straight after a torn one.
        for text in (line, line[max(line.rfind(b'{"op_code"'), 0) :]):
            try:
                entries.append(migrated_journal_entry(algo, dict(json.loads(text))))
                break
            except (ValueError, TypeError):
                continue
    mended = "".join(json.dumps(entry, separators=(",", ":")) + "\n" for entry in entries).encode()
    if mended != content:
        write_atomically(path, mended)


def open_study(optuna: Any, path: Path, algo: str, random_trials: int) -> Any:
    if path.is_file():
        _mend(path, algo)
    storage = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend(str(path), _NoLock()))
    study = optuna.create_study(study_name="tune", storage=storage, direction="maximize", load_if_exists=True)
    study.sampler = optuna.samplers.TPESampler(seed=len(study.trials), n_startup_trials=random_trials)
    for trial in study.get_trials(states=[optuna.trial.TrialState.RUNNING]):
        study.tell(trial.number, state=optuna.trial.TrialState.FAIL)
    return study
