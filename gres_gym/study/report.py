"""`report`: a page, plots and tables from runs that exist."""

import base64
import csv
import io
import re
from collections.abc import Sequence
from importlib.resources import files
from itertools import combinations
from pathlib import Path, PurePath
from typing import Any

import jinja2

from gres_gym.envs.identity import differing_keys
from gres_gym.envs.identity import entry as identity_entry
from gres_gym.errors import FolderError
from gres_gym.formatting import count, json_text, number, spelled
from gres_gym.runs.folder import COMPARISON, RunFolder, claim, file_name, fresh_folder, resume_hint
from gres_gym.runs.storage import read_json, write_atomically, write_table
from gres_gym.runs.summary import Run
from gres_gym.runs.values import spelled_value
from gres_gym.study import cells, plots
from gres_gym.study.commands import train_command
from gres_gym.study.results import Comparison, Entry, Row


def task_name(env: str, request: dict[str, Any]) -> str:
    """Other kwargs or wrappers make another task."""
    changes = [f"{key}={spelled_value(x)}" for key, x in request["env_kwargs"].items()] + request["wrappers"]
    changes += [f"eval {key}={spelled_value(x)}" for key, x in request["eval_env_kwargs"].items()]
    return f"{env} ({', '.join(changes)})" if changes else env


def read_index(folder: Path) -> dict[str, Any]:
    index = read_json(folder / COMPARISON, "comparison")
    for cell in index["cells"]:
        if PurePath(cell["folder"]).name != cell["folder"] or cell["folder"] in ("", ".."):
            raise FolderError(
                f"{folder / COMPARISON} points outside its folder, to {cell['folder']!r}; run the comparison again"
            )
    return index


def _entry(path: Path, name: str | None = None, env: str | None = None) -> Entry:
    folder = RunFolder(path)
    run, manifest = folder.summary(), folder.manifest()
    return Entry(name or run.algo, env or task_name(run.env, manifest["request"]), run, manifest)


def _choices(entry: Entry) -> dict[str, str]:
    request = entry.manifest["request"]
    chosen = {name: request[name] for name in ("steps", "seconds", "target", "threshold", "init")} | request["settings"]
    chosen["train_wrappers"] = ",".join(request["train_wrappers"]) or "none"
    if chosen["decay_steps"] == request["steps"]:
        chosen["decay_steps"] = "steps"
    return {
        name: spelled(value)
        for name, value in (chosen | {"backend": entry.run.backend, "device": entry.run.device}).items()
    }


def _identity(entry: Entry) -> dict[str, str]:
    request = entry.manifest["request"]
    identity = dict(request["env_identity"] or {})
    if not identity and ":" in request["env"] and not re.search(r"-v\d+$", request["env"]):
        identity["source"] = request["env"]  # All that a run without an identity knows of its factory.
    return identity | {"episode_cap": str(entry.run.episode_cap)}


def envs_told_apart(entries: list[Entry]) -> list[Entry]:
    """Runs share a task only if their envs are the same. Where the names are alike, they get what differs."""
    identities, kinds = [_identity(entry) for entry in entries], dict[str, list[dict[str, str]]]()
    for entry, identity in zip(entries, identities, strict=True):
        if identity not in kinds.setdefault(entry.env, []):
            kinds[entry.env].append(identity)
    named = []
    for entry, identity in zip(entries, identities, strict=True):
        pairs = combinations(kinds[entry.env], 2)
        keys = dict.fromkeys(
            key
            for a, b in pairs
            for key in differing_keys(a, b)
            if ("class" in a) == ("class" in b) or key == "episode_cap"
        )
        # A kwarg often shows again as an attribute.
        words = dict.fromkeys(identity_entry(identity, key) for key in keys if key in identity)
        named.append(entry._replace(env=f"{entry.env} [{', '.join(words)}]") if words else entry)
    return named


def _told_apart(entries: list[Entry]) -> list[Entry]:
    """Runs share a row only if nothing but their seeds differs. Names say what does."""
    groups: dict[tuple[str, str], list[dict[str, str]]] = {}
    for entry in entries:
        if (choices := _choices(entry)) not in groups.setdefault((entry.name, entry.env), []):
            groups[entry.name, entry.env].append(choices)
    named = []
    for entry in entries:
        peers = groups[entry.name, entry.env]
        differing = [f"{key}={x}" for key, x in _choices(entry).items() if any(peer.get(key) != x for peer in peers)]
        named.append(entry._replace(name=" ".join([entry.name, *differing])))
    return named


def gather(path: Path) -> list[Entry]:
    """The runs in a run folder, in a comparison, or in a folder of those."""
    if (path / COMPARISON).is_file():
        listed = [(path / "runs" / cell["folder"], cell) for cell in read_index(path)["cells"]]
        if unfinished := sum(not RunFolder(run).finished for run, _ in listed):
            raise FolderError(f"{unfinished} runs of {path} have not finished; go on with: {resume_hint(path)}")
        return [_entry(run, cell["name"], cell["env"]) for run, cell in listed]
    if RunFolder(path).started:
        return [_entry(path)]
    if not (inside := _runs_within(path)):
        raise FolderError(f"{path} holds no runs; give run folders, comparisons, or folders of those")
    return [entry for child in inside for entry in gather(child)]


def _runs_within(path: Path) -> list[Path]:
    """Run folders and comparisons at any depth."""
    found = []
    for child in sorted(path.glob("*/")):
        is_one = RunFolder(child).started or (child / COMPARISON).is_file()
        found += [child] if is_one else [] if child.is_symlink() else _runs_within(child)
    return found


def report(*folders: Run | Path | str, out: Path | str | None = None) -> Comparison:
    """Compare finished runs. A single comparison's report is rebuilt in place, unless `out` is given."""
    paths = [RunFolder(folder).path for folder in folders]
    if not paths:
        raise FolderError("no runs were given; name one or more run folders")
    entries = _told_apart(envs_told_apart([entry for path in paths for entry in gather(path)]))
    command = read_index(paths[0])["command"] if len(paths) == 1 and (paths[0] / COMPARISON).is_file() else None
    in_place = command is not None and out is None
    folder = paths[0] if in_place else Path(out or fresh_folder("report"))
    with claim(folder, must_be_empty=not in_place):
        return write_report(Comparison.of(entries, folder, command))


def _as_text(value: Any) -> Any:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip(" ").startswith(tuple("=+-@\t\r\n")) else value


def _csv(rows: Sequence[Row]) -> bytes:
    lines = []
    for row in rows:
        low, high = row.interval or (None, None)
        line = row.model_dump(exclude={"interval", "returns"}) | {"interval_low": low, "interval_high": high}
        lines.append({name: _as_text(value) for name, value in line.items()})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(lines[0]))
    writer.writeheader()
    writer.writerows(lines)
    return text.getvalue().encode()


def write_report(comparison: Comparison) -> Comparison:
    folder, names = comparison.dir, list(dict.fromkeys(row.name for row in comparison.rows))
    pictures: dict[str, dict[str, str]] = {}
    for place, (env, rows) in enumerate(comparison.tasks.items(), start=1):
        for axis in plots.AXES:
            picture = plots.curves(env, rows, axis, names)
            write_atomically(folder / f"{place}-{file_name(env)}-{axis}.png", picture)
            pictures.setdefault(env, {})[axis] = base64.b64encode(picture).decode()
    write_table(folder / "rows.csv", _csv(comparison.rows))
    write_atomically(folder / "rows.json", json_text([row.model_dump() for row in comparison.rows], indent=1).encode())
    pages = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = pages.from_string(files("gres_gym.study").joinpath("report.html").read_text(encoding="utf-8"))
    odds: dict[str | None, dict[str, dict[str, Any]]] = {}
    for chance in comparison.odds():
        odds.setdefault(chance.env, {}).setdefault(chance.name, {})[chance.other] = chance
    versions = {
        f"{name} {x}"
        for row in comparison.rows
        for entry in row.entries
        for name, x in entry.manifest["versions"].items()
    }
    page = template.render(
        comparison=comparison, pictures=pictures, odds=odds, versions=sorted(versions),
        cells=cells, number=number, count=count, spelled=spelled, train_command=train_command,
    )  # fmt: skip
    write_atomically(folder / "report.html", page.encode())
    return comparison
