"""`compare`: several algorithms, settings, tasks and seeds, on equal terms."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from gres_gym.envs.naming import EnvSource
from gres_gym.errors import UsageError, unknown
from gres_gym.formatting import number, spelled
from gres_gym.runs.folder import COMPARISON, RunFolder, claim, file_name, fresh_folder
from gres_gym.runs.hints import CODE_SETTINGS, env_reference
from gres_gym.runs.storage import write_json
from gres_gym.runs.summary import Run
from gres_gym.study.commands import compare_command
from gres_gym.study.pool import Work, pinned, runner, runs_at_once
from gres_gym.study.report import gather, read_index, task_name, write_report
from gres_gym.study.results import Comparison
from gres_gym.training import registry
from gres_gym.training.display import open_display
from gres_gym.training.experiment import on_one_node, resolve
from gres_gym.training.presets import env_options_for, read_config
from gres_gym.training.request import Request, RunConfig, checked, label
from gres_gym.training.start import reopen_same
from gres_gym.training.stored import revived, stored

DEFAULT_ALGOS = ("gres", "gres-plus", "es", "ppo")
MOST_RUNS = 10_000
OnRun = Callable[[int, int, str, Run], None]
"""Told of each finished run: how many are done, out of how many, its row's name, and the run."""


class _Cell(NamedTuple):
    """One run of a comparison."""

    name: str
    env: str
    folder: str
    config: RunConfig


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
) -> Iterator[tuple[str, str, RunConfig]]:
    """Each row's name, task and configuration. Whatever cannot run is refused here, before any work."""
    tasks: list[str] = []
    for env in envs:
        task, files = None, {label(algo): _config_for(algo, env, envs, configs) for algo in algos}
        on_env = _with_env_options(replace(base, env=env), [path for path in files.values() if path])
        for algo in algos:
            varied = _own(algo, vary)
            # A baseline has no compiled back end, and is compared on the Gymnasium env.
            is_lacking = base.backend == "compiled" and "compiled" not in registry.find(algo).backends
            backend = "gymnasium" if is_lacking else base.backend
            for values in product(*map(_as_list, varied.values())):
                chosen = dict(zip(varied, values, strict=True))
                settings = _own(algo, base.settings) | chosen
                request = replace(on_env, algo=algo, config=files[label(algo)], backend=backend, settings=settings)
                with resolve(on_one_node(replace(request, workers=base.workers or 1))) as experiment:
                    config = pinned(experiment, backend)
                    if task is None:
                        task = task_name(experiment.job.task.name, stored(config))
                        task += f" #{len(tasks) + 1}" if task in tasks else ""
                yield " ".join([label(algo), *(f"{key}={spelled(x)}" for key, x in chosen.items())]), task, config
        tasks.append(str(task))


def _with_env_options(request: Request, paths: list[Path]) -> Request:
    """All algorithms meet one env, so a config file's kwargs and wrappers hold for them all."""
    given = {path: options for path in paths if (options := env_options_for(request, read_config(path), path))}
    for path, options in given.items():
        if repr(options) != repr(first := next(iter(given.values()))):
            raise UsageError(
                f"{next(iter(given))} and {path} describe different envs; make their kwargs and wrappers agree"
            )
        request = replace(request, **first)
    return request


def compare(
    algos: Any = DEFAULT_ALGOS,
    envs: EnvSource | Sequence[EnvSource] = "Pendulum-v1",
    *,
    seeds: int | Sequence[int] = 5,
    vary: Mapping[str, Sequence[Any]] | None = None,
    configs: Sequence[Path | str] = (),
    cores: int | None = None,
    out: Path | str | None = None,
    on_run: OnRun | None = None,
    progress: bool | None = None,
    **options: Any,
) -> Comparison:
    """Train every algorithm on every env for several seeds, and write a report.

    Args:
        seeds: How many, or a list of them.
        vary: Settings to turn into rows, each with its values.
        configs: TOML files; each applies to the algorithm that it names, or else to all.
        cores: How many to use. Each run gets `workers` of them, 1 unless you say otherwise.
        options: Those of `train`. `seed` is the first seed. A key of `settings` or `vary` applies to
            each algorithm that has it, or to one only if written `algo.key`.
    """
    algos, envs, vary, paths = _as_list(algos), _as_list(envs), vary or {}, [Path(path) for path in configs]
    base = checked(Request, options | {"watch": True})
    for name in ("callbacks", "config"):
        if name in options:
            raise UsageError(f"compare takes no {name}; use {'on_run' if name == 'callbacks' else 'configs'}")
    asked = range(base.seed, base.seed + min(seeds, MOST_RUNS + 1)) if isinstance(seeds, int) else seeds
    numbers = list(dict.fromkeys(checked(Request, {"seed": seed}).seed for seed in asked))
    if not numbers or not algos or not envs or not all(len(_as_list(values)) for values in vary.values()):
        raise UsageError(f"nothing to run with seeds={seeds}; give at least one seed, algorithm, env and value to vary")
    _check_keys(algos, [*base.settings, *vary])
    for path in paths:
        if (algo := read_config(path).algo) not in (None, *map(label, algos)):
            raise UsageError(
                f"{path} holds settings for {algo}, which is not in this comparison; add it, or drop the file"
            )
    rows = list(_rows(base, algos, envs, vary, paths))
    if len(rows) * len(numbers) > MOST_RUNS:
        raise UsageError(f"that is more than the limit of {MOST_RUNS:,} runs; use fewer seeds or rows")
    # Seed by seed, so that every algorithm shares the machine with the same neighbours.
    cells = [
        _Cell(name, task, f"{file_name(place, name, task)}-seed{seed}", replace(config, seed=seed))
        for seed in numbers
        for place, (name, task, config) in enumerate(rows, start=1)
    ]
    env_names = list(dict.fromkeys(env_reference(stored(config)) for _, _, config in rows))
    seed_text = str(seeds) if isinstance(seeds, int) else "".join(f"{seed}," for seed in numbers)
    command = compare_command(stored(base), [*map(label, algos)], env_names, seed_text, vary, paths)
    folder = Path(out or fresh_folder("compare"))
    with claim(folder, must_be_empty=True):
        index = [{"name": x.name, "env": x.env, "folder": x.folder, "request": stored(x.config)} for x in cells]
        write_json(folder / COMPARISON, {"command": command, "cells": index})
        return _finish(folder, cells, command, cores, base.address, on_run, progress)


def resume_comparison(
    folder: Path | str,
    *,
    algos: Any = (),
    envs: Any = (),
    cores: int | None = None,
    address: str | None = None,
    on_run: OnRun | None = None,
    progress: bool | None = None,
    **given: Any,
) -> Comparison:
    """Finish an interrupted comparison. Pass again whatever of your own code it used, as for `resume`."""
    folder, labels = Path(folder), [label(env) for env in _as_list(envs)]
    index, settings = read_index(folder), given.pop("settings", None) or {}
    if len(set(labels)) < len(labels):
        raise UsageError(f"the envs {labels} cannot be told apart by name; resume each run by itself first")
    named = {"algo": {label(x): x for x in _as_list(algos)}, "env": dict(zip(labels, _as_list(envs), strict=True))}

    def config_of(request: dict[str, Any]) -> RunConfig:
        uses = {key for key in CODE_SETTINGS if ":" in str(request["settings"].get(key))}
        own = {key: value for key, value in settings.items() if key in uses or key not in CODE_SETTINGS}
        keys = {"algo": request["algo"], "env": env_reference(request).removesuffix("<object>")}
        code = {kind: objects.get(keys[kind]) for kind, objects in named.items()}
        return revived(request, given | code | {"settings": own}, to_train=True)

    with claim(folder, must_be_empty=False):
        cells, checked_rows = [], set()
        for cell in index["cells"]:
            if not (run := RunFolder(folder / "runs" / cell["folder"])).finished:
                cells.append(_Cell(cell["name"], cell["env"], cell["folder"], config_of(cell["request"])))
                if (cell["name"], cell["env"]) not in checked_rows:
                    with reopen_same(cell["request"], on_one_node(cells[-1].config), run):
                        checked_rows.add((cell["name"], cell["env"]))
        return _finish(folder, cells, index["command"], cores, address, on_run, progress)


def _finish(
    folder: Path,
    cells: list[_Cell],
    command: str,
    cores: int | None,
    address: str | None,
    on_run: OnRun | None,
    progress: bool | None,
) -> Comparison:
    works = [Work(cell.config, folder / "runs" / cell.folder) for cell in cells]
    names, configs = {cell.folder: cell.name for cell in cells}, [cell.config for cell in cells]
    if works:
        at_once = min(runs_at_once(configs, cores), len(works))
        with runner(at_once, configs[0].backend, address) as run_all, open_display(progress) as display:
            display.stage(f"0 of {len(works)} runs", 0.0)
            for done, work in enumerate(run_all(works), start=1):
                name, run = names[work.folder.name], RunFolder(work.folder).summary()
                result = f"{number(run.mean_return)} in {number(run.train_seconds)} s"
                display.log(f"[{done}/{len(works)}] {name} on {run.env}, seed {run.seed}: {result}")
                display.stage(f"{done} of {len(works)} runs", done / len(works))
                if on_run:
                    on_run(done, len(works), name, run)
    return write_report(Comparison.of(gather(folder), folder, command))
