"""`compare`: several algorithms, settings, tasks and seeds, on equal terms."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from gres_gym.arenas.task import EnvSource
from gres_gym.errors import UsageError, unknown
from gres_gym.methods import registry
from gres_gym.methods.base import Method
from gres_gym.methods.settings import CODE_SETTINGS, validate
from gres_gym.storage import write_json
from gres_gym.study.commands import compare_command, spelled
from gres_gym.study.pool import Work, runner, runs_at_once
from gres_gym.study.report import INDEX, gather, read_index, task_name, write_report
from gres_gym.study.results import Comparison
from gres_gym.training.folder import RunFolder, claim, file_name, fresh_folder
from gres_gym.training.job import prepare
from gres_gym.training.presets import read_config
from gres_gym.training.record import Run
from gres_gym.training.request import Request, label, revive

DEFAULT_ALGOS = ("gres", "gres-plus", "es", "ppo")
MOST_RUNS = 10_000
OnRun = Callable[[int, int, str, Run], None]
"""Told of each finished run: how many are done, out of how many, its row's name, and the run."""


class _Cell(NamedTuple):
    """One run of a comparison."""

    name: str
    env: str
    folder: str
    request: Request


def _as_list(values: Any) -> list[Any]:
    return list(dict.fromkeys(values)) if isinstance(values, list | tuple) else [values]


def _own(algo: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that are for this algorithm: `algo.key`, and each plain key that it has."""
    fields, prefix = registry.find(algo).Settings.model_fields, f"{label(algo)}."
    scoped = {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
    return {key: value for key, value in values.items() if key in fields} | scoped


def _check_keys(algos: list[Any], keys: list[str]) -> None:
    for key in keys:
        scope, _, name = key.rpartition(".")
        if scope and scope not in map(label, algos):
            raise unknown("algorithm in this comparison", scope, map(label, algos))
        if not scope and not any(name in registry.find(algo).Settings.model_fields for algo in algos):
            raise unknown("setting", name, {n for algo in algos for n in registry.find(algo).Settings.model_fields})


def _config_for(algo: Any, env: Any, envs: list[Any], configs: Sequence[Path]) -> Path | None:
    """A file is for the algorithm that it names. Its env counts where the comparison has that env."""
    named = {path: read_config(path) for path in configs}
    fitting = [
        path for path, config in named.items()
        if config.algo in (None, label(algo)) and (config.env == label(env) or config.env not in [*map(label, envs)])
    ]  # fmt: skip
    fitting = [path for path in fitting if named[path].env == label(env)] or fitting
    if len(fitting) > 1:
        raise UsageError(f"{fitting[0]} and {fitting[1]} both apply to {label(algo)} on {label(env)}; give one")
    return fitting[0] if fitting else None


def _rows(
    base: Request, algos: list[Any], envs: list[Any], vary: Mapping[str, Sequence[Any]], configs: list[Path]
) -> Iterator[tuple[str, str, Request]]:
    """Each row's name, task and resolved request. Whatever cannot run is refused here, before any work."""
    tasks: list[str] = []
    for env in envs:
        task = None
        for algo in algos:
            varied, config = _own(algo, vary), _config_for(algo, env, envs, configs)
            for values in product(*map(_as_list, varied.values())):
                chosen = dict(zip(varied, values, strict=True))
                is_baseline = not issubclass(registry.find(algo), Method)
                backend = "gymnasium" if is_baseline and base.backend == "compiled" else base.backend
                update = {"algo": algo, "env": env, "config": config, "backend": backend, "workers": base.workers or 1}
                request = base.model_copy(update=update | {"settings": _own(algo, base.settings) | chosen})
                with prepare(request.on_one_node()) as job:
                    where = {"device": "cuda" if job.placement.device == "cuda" else "cpu", "backend": backend}
                    resolved = job.request.model_copy(update=where)
                    task = task or task_name(job.task.name, resolved.stored())
                task += f" #{len(tasks) + 1}" if task in tasks else ""
                words = [f"{key}={spelled(x)}" for key, x in chosen.items()]
                yield " ".join([label(algo), *words]), task, resolved
        tasks.append(str(task))


def compare(
    algos: Any = DEFAULT_ALGOS,
    envs: EnvSource | Sequence[EnvSource] = "Pendulum-v1",
    *,
    seeds: int = 5,
    vary: Mapping[str, Sequence[Any]] | None = None,
    configs: Sequence[Path | str] = (),
    cores: int | None = None,
    out: Path | str | None = None,
    on_run: OnRun | None = None,
    **options: Any,
) -> Comparison:
    """Train every algorithm on every env for `seeds` seeds, and write a report.

    Args:
        vary: Settings to turn into rows, each with its values.
        configs: TOML files; each applies to the algorithm that it names, or else to all.
        cores: How many to use. Each run gets `workers` of them, 1 unless you say otherwise.
        options: Those of `train`. `seed` is the first seed. A key of `settings` or `vary` applies to
            each algorithm that has it, or to one only if written `algo.key`.
    """
    algos, envs, vary, paths = _as_list(algos), _as_list(envs), vary or {}, [Path(path) for path in configs]
    base = validate(Request, {name: value for name, value in options.items() if value is not None} | {"watch": True})
    if seeds < 1 or not algos or not envs or not all(len(_as_list(values)) for values in vary.values()):
        raise UsageError(f"nothing to run with seeds={seeds}; give at least one seed, algorithm, env and value to vary")
    _check_keys(algos, [*base.settings, *vary])
    for path in paths:
        if (algo := read_config(path).algo) not in (None, *map(label, algos)):
            raise UsageError(
                f"{path} holds settings for {algo}, which is not in this comparison; add it, or drop the file"
            )
    rows = list(_rows(base, algos, envs, vary, paths))
    if len(rows) * seeds > MOST_RUNS:
        raise UsageError(f"that is {len(rows) * seeds:,} runs, and the limit is {MOST_RUNS:,}; use fewer seeds or rows")
    # Seed by seed, so that every algorithm shares the machine with the same neighbours.
    cells = [
        _Cell(name, task, f"{file_name(number, name, task)}-seed{seed}", request.model_copy(update={"seed": seed}))
        for seed in range(base.seed, base.seed + seeds)
        for number, (name, task, request) in enumerate(rows, start=1)
    ]
    command = compare_command(base.stored(), [*map(label, algos)], [*map(label, envs)], seeds, vary, paths)
    folder = Path(out or fresh_folder("compare"))
    with claim(folder, must_be_empty=True):
        stored = [cell._asdict() | {"request": cell.request.stored()} for cell in cells]
        write_json(folder / INDEX, {"command": command, "cells": stored})
        return _finish(folder, cells, command, cores, base.address, on_run)


def resume_comparison(
    folder: Path | str,
    *,
    algos: Any = (),
    envs: Any = (),
    cores: int | None = None,
    address: str | None = None,
    on_run: OnRun | None = None,
    **given: Any,
) -> Comparison:
    """Finish an interrupted comparison. Pass again whatever of your own code it used, as for `resume`."""
    folder, labels = Path(folder), [label(env) for env in _as_list(envs)]
    index, settings = read_index(folder), given.pop("settings", None) or {}
    if len(set(labels)) < len(labels):
        raise UsageError(f"the envs {labels} cannot be told apart by name; resume each run by itself first")
    named = {"algo": {label(x): x for x in _as_list(algos)}, "env": dict(zip(labels, _as_list(envs), strict=True))}

    def revived(stored: dict[str, Any]) -> Request:
        uses = {key for key in CODE_SETTINGS if ":" in str(stored["settings"].get(key))}
        own = {key: value for key, value in settings.items() if key in uses or key not in CODE_SETTINGS}
        code = {kind: objects.get(stored[kind]) for kind, objects in named.items()}
        return revive(stored, given | code | {"settings": own}, to_train=True)

    with claim(folder, must_be_empty=False):
        waiting = [cell for cell in index["cells"] if not RunFolder(folder / "runs" / cell["folder"]).finished]
        cells = [_Cell(**cell | {"request": revived(cell["request"])}) for cell in waiting]
        return _finish(folder, cells, index["command"], cores, address, on_run)


def _finish(
    folder: Path, cells: list[_Cell], command: str, cores: int | None, address: str | None, on_run: OnRun | None
) -> Comparison:
    works = [Work(cell.request, folder / "runs" / cell.folder) for cell in cells]
    names, requests = {cell.folder: cell.name for cell in cells}, [cell.request for cell in cells]
    if works:
        with runner(min(runs_at_once(requests, cores), len(works)), requests[0].backend, address) as run_all:
            for done, work in enumerate(run_all(works), start=1):
                if on_run:
                    on_run(done, len(works), names[work.folder.name], RunFolder(work.folder).summary())
    return write_report(Comparison.of(gather(folder), folder, command))
