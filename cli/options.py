"""Options that several commands share, and how their text is read."""

import ast
import math
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from gres_gym.errors import UsageError

_BUDGET, _SETTINGS, _ENV, _WHERE, _OUTPUT = "Budget", "Settings", "Environment", "Where it runs", "Output"


def _option(*names: str, help: str, panel: str | None = None, metavar: str | None = None, **more: Any) -> Any:
    return Option(*names, help=help, rich_help_panel=panel, metavar=metavar, show_default=False, **more)


def _algorithms() -> list[str]:
    from gres_gym.training.registry import names

    return names()


def _env_ids() -> list[str]:
    import gymnasium

    return list(gymnasium.registry)


_ENV_HELP = "A Gymnasium id; module:Env-v0 to import the module that registers it; or module:factory or module:Class."
Folder = Annotated[Path, Argument(metavar="DIR", help="A run folder.", show_default=False)]
Algo = Annotated[
    str | None,
    _option("--algo", help="A name from `gres-gym list`, or module:Class.", metavar="NAME", autocompletion=_algorithms),
]
Env = Annotated[str | None, _option("--env", help=_ENV_HELP, metavar="ID", autocompletion=_env_ids)]
Envs = Annotated[
    list[str] | None, _option("--env", help=f"{_ENV_HELP} Repeatable.", metavar="ID", autocompletion=_env_ids)
]
Steps = Annotated[
    str | None, _option("--steps", help="The most training steps: 200000, 200k or 2e5.", panel=_BUDGET, metavar="N")
]
Seconds = Annotated[
    float | None, _option("--seconds", help="The most seconds of training.", panel=_BUDGET, metavar="S")
]
Target = Annotated[
    float | None,
    _option("--target", help="Stop once fresh episodes confirm this mean return.", panel=_BUDGET, metavar="RETURN"),
]
Threshold = Annotated[
    float | None,
    _option(
        "--threshold",
        help="The return that counts as solved, in place of the env's own.",
        panel=_BUDGET,
        metavar="RETURN",
    ),
]
Seed = Annotated[int, _option("--seed", help="The seed; of several runs, the first. Default: 0.", metavar="K")]
Set = Annotated[
    list[str] | None,
    _option("--set", help="A setting; see `gres-gym list ALGO`. Repeatable.", panel=_SETTINGS, metavar="KEY=VALUE"),
]
Config = Annotated[
    Path | None, _option("--config", help="A TOML file of settings, as `tune` writes.", panel=_SETTINGS, metavar="FILE")
]
Configs = Annotated[
    list[Path] | None,
    _option(
        "--config",
        help="A TOML file of settings for the algorithm it names. Repeatable.",
        panel=_SETTINGS,
        metavar="FILE",
    ),
]
NoPreset = Annotated[bool, _option("--no-preset", help="Ignore the settings tuned for this env.", panel=_SETTINGS)]
Init = Annotated[Path | None, _option("--init", help="Start from this run's policy.", panel=_SETTINGS, metavar="DIR")]
EnvKwarg = Annotated[
    list[str] | None,
    _option("--env-kwarg", help="An argument for the env. Repeatable.", panel=_ENV, metavar="KEY=VALUE"),
]
EvalEnvKwarg = Annotated[
    list[str] | None,
    _option(
        "--eval-env-kwarg", help="The same, for the final score only: a test set.", panel=_ENV, metavar="KEY=VALUE"
    ),
]
Wrapper = Annotated[
    list[str] | None,
    _option(
        "--wrapper",
        help="Gymnasium's Name or your module:Name, with any (arguments). Repeatable.",
        panel=_ENV,
        metavar="NAME",
    ),
]
TrainWrapper = Annotated[
    list[str] | None,
    _option(
        "--train-wrapper",
        help="The same, for training only: reward shaping that scores must not see.",
        panel=_ENV,
        metavar="NAME",
    ),
]
Workers = Annotated[
    int | None, _option("--workers", help="Processes or threads for one run.", panel=_WHERE, metavar="N")
]
Cores = Annotated[
    int | None,
    _option("--cores", help="Cores to spread the runs over. Default: all.", panel=_WHERE, metavar="N", min=1),
]
Backend = Annotated[
    str, _option("--backend", help="auto (default), gymnasium, compiled or ray.", panel=_WHERE, metavar="NAME")
]
Device = Annotated[str | None, _option("--device", help="auto (default), cpu or cuda.", panel=_WHERE, metavar="NAME")]
Address = Annotated[
    str | None,
    _option("--address", help="The Ray cluster to join. Default: start one here.", panel=_WHERE, metavar="HOST:PORT"),
]
Out = Annotated[
    Path | None,
    _option("--out", help="The folder to write. Default: a new one under runs/.", panel=_OUTPUT, metavar="DIR"),
]
Tensorboard = Annotated[
    bool, _option("--tensorboard", help="Also log to TensorBoard, in the run folder.", panel=_OUTPUT)
]
Vary = Annotated[list[str] | None, Option(help="A row for each value. Repeatable.", metavar="KEY=A,B,C")]
Objective = Annotated[str, Option(help="The final return, or steps to the threshold.", metavar="return|steps")]
Search = Annotated[
    list[str] | None, Option(help="A range or values to search. Repeatable.", metavar="KEY=LOW:HIGH|A,B")
]
Quiet = Annotated[bool, _option("--quiet", help="Show no progress.", panel=_OUTPUT)]
Json = Annotated[bool, _option("--json", help="Print one JSON value on stdout, and nothing else there.", panel=_OUTPUT)]


def pairs(flag: str, texts: list[str] | None) -> dict[str, str]:
    for text in texts or ():
        if "=" not in text.lstrip("="):
            raise UsageError(f"{flag} {text!r} has no value; write it as KEY=VALUE")
    return {key.strip(): value.strip() for key, _, value in (text.partition("=") for text in texts or ())}


def _literal(text: str) -> Any:
    words = {"true": True, "false": False, "none": None, "null": None, "inf": math.inf, "-inf": -math.inf}
    try:
        return words[text.lower()] if text.lower() in words else ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return text


def kwargs(flag: str, texts: list[str] | None) -> dict[str, Any]:
    return {key: _literal(value) for key, value in pairs(flag, texts).items()}


def listed(text: str) -> list[str]:
    return [part.strip() for part in text.split(",") if part.strip()]


def seeds(text: str) -> int | list[int]:
    try:
        return [int(seed) for seed in listed(text)] if "," in text else int(text)
    except ValueError:
        raise UsageError(f"--seeds {text!r}; give a count such as 5, or a list such as 3,7,11") from None


def library_options(context: Context, *own: str) -> dict[str, Any]:
    """A command's parameters as the library's keyword arguments, but for those that it handles itself."""
    options = {name: x for name, x in context.params.items() if name not in (*own, "as_json") and x not in (None, ())}
    for name, flag in (("env_kwargs", "--env-kwarg"), ("eval_env_kwargs", "--eval-env-kwarg")):
        if name in options:
            options[name] = kwargs(flag, options[name])
    if "settings" in options:
        options["settings"] = pairs("--set", options["settings"])
    for flag, name in (("no_preset", "preset"), ("quiet", "progress")):
        if flag in options:
            options[name] = not options.pop(flag)
    return options
