"""The commands. Each imports the library only when it runs, so that --help is instant."""

import io
import os
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from gres_gym_cli import options as o

import gres_gym
from gres_gym.errors import EnvError, GresError, UsageError, unknown

app = typer.Typer(
    no_args_is_help=True, pretty_exceptions_enable=False, context_settings={"help_option_names": ["-h", "--help"]}
)


def _examples(*lines: str) -> str:
    return "Examples:\n\n" + "\n\n".join(f"gres-gym {line}" for line in lines)


def _output(as_json: bool) -> Any:
    from gres_gym_cli.output import Output

    return Output(as_json)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"gres-gym {version('gres-gym')}")
        raise typer.Exit


@app.callback(epilog=_examples("train --algo gres --env Pendulum-v1", "compare --algos gres,es,ppo"))
def root(
    version: Annotated[
        bool, typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    """Train Gymnasium policies by evolution, and compare them with PPO, SAC and DQN."""


# fmt: off
@app.command(epilog=_examples(
    "train --env LunarLander-v3 --target 200",
    "train --algo gres --env Pendulum-v1 --set group_size=8 --set hidden=16,16",
    "train --env my_module:MyEnv-v0 --steps 200k --out runs/mine",
))
def train(
    context: typer.Context,
    algo: o.Algo = None, env: o.Env = None, seed: o.Seed = 0,
    steps: o.Steps = None, seconds: o.Seconds = None, target: o.Target = None,
    settings: o.Set = None, config: o.Config = None, no_preset: o.NoPreset = False, init: o.Init = None,
    env_kwargs: o.EnvKwarg = None, eval_env_kwargs: o.EvalEnvKwarg = None, wrappers: o.Wrapper = None,
    train_wrappers: o.TrainWrapper = None, quiet: o.Quiet = False,
    workers: o.Workers = None, backend: o.Backend = "auto", device: o.Device = None, address: o.Address = None,
    threshold: o.Threshold = None,
    watch: Annotated[bool, typer.Option("--watch", help="Evaluate the policy often, as compare does.")] = False,
    out: o.Out = None, tensorboard: o.Tensorboard = False, as_json: o.Json = False,
) -> None:
    """Train a policy and save it. The default algorithm is gres-plus."""
    output = _output(as_json)
    output.run(gres_gym.train(**o.library_options(context)))


@app.command(epilog=_examples(
    "compare --algos gres,es,ppo",
    "compare --algos gres-plus,ppo --env CartPole-v1 --env Acrobot-v1 --seconds 5",
    "compare --algos gres --vary group_size=1,2,4,8 --vary hidden=16x16,32x32",
))
def compare(
    context: typer.Context,
    algos: Annotated[str, typer.Option(help="Names, with commas between.", metavar="A,B")] = "gres,gres-plus,es,ppo",
    env: o.Envs = None,
    seeds: Annotated[str, typer.Option(help="Runs for each row, or a list of seeds.", metavar="N|A,B")] = "5",
    seed: o.Seed = 0,
    vary: o.Vary = None,
    steps: o.Steps = None, seconds: o.Seconds = None, target: o.Target = None, threshold: o.Threshold = None,
    settings: o.Set = None, configs: o.Configs = None, no_preset: o.NoPreset = False, init: o.Init = None,
    env_kwargs: o.EnvKwarg = None, eval_env_kwargs: o.EvalEnvKwarg = None, wrappers: o.Wrapper = None,
    train_wrappers: o.TrainWrapper = None, quiet: o.Quiet = False,
    workers: o.Workers = None, cores: o.Cores = None, backend: o.Backend = "auto", device: o.Device = None,
    address: o.Address = None, out: o.Out = None, tensorboard: o.Tensorboard = False, as_json: o.Json = False,
) -> None:
    """Compare algorithms over seeds and tasks, and write a report. The default env is Pendulum-v1.

    --set and --vary reach each algorithm that has the key; ALGO.KEY reaches one only.
    """
    options, output = o.library_options(context, "algos", "env", "seeds", "vary"), _output(as_json)
    varied = {key: o.listed(values) for key, values in o.pairs("--vary", vary).items()}
    options |= {"seeds": o.seeds(seeds), "vary": varied}
    output.comparison(gres_gym.compare(o.listed(algos), env or "Pendulum-v1", **options))


@app.command(epilog=_examples("resume runs/mine", "resume runs/mine --steps 2M --env my_module:MyEnv-v0"))
def resume(
    context: typer.Context,
    folder: o.Folder, algo: o.Algo = None, env: o.Envs = None, steps: o.Steps = None, seconds: o.Seconds = None,
    settings: o.Set = None, env_kwargs: o.EnvKwarg = None, eval_env_kwargs: o.EvalEnvKwarg = None,
    wrappers: o.Wrapper = None,
    train_wrappers: o.TrainWrapper = None, quiet: o.Quiet = False,
    workers: o.Workers = None, device: o.Device = None, address: o.Address = None,
    as_json: o.Json = False,
) -> None:
    """Go on with an interrupted run or comparison. --steps or --seconds gives a run a new total."""
    options, output = o.library_options(context, "folder", "algo", "env"), _output(as_json)
    if (folder / "compare.json").is_file():
        if steps or seconds:
            raise UsageError("a comparison keeps its budget; leave out --steps and --seconds, or start a new one")
        output.comparison(gres_gym.resume_comparison(folder, algos=o.listed(algo or ""), envs=env or [], **options))
    else:
        output.run(gres_gym.resume(folder, algo=algo, env=env[-1] if env else None, **options))


def _own_policy(settings: dict[str, str]) -> str | None:
    for name in settings.keys() - {"policy"}:
        raise unknown("setting for a saved policy", name, ["policy"])
    return settings.get("policy")


@app.command("eval", epilog=_examples("eval runs/mine --episodes 200", "eval runs/mine --video --env-kwarg g=9.81"))
def evaluate(
    context: typer.Context,
    folder: o.Folder,
    episodes: Annotated[
        int | None, typer.Option(help="Fresh episodes to play. Default: 100, or fewer if they are dear.", metavar="N")
    ] = None,
    seed: o.Seed = 0,
    video: Annotated[bool, typer.Option("--video", help="Record an episode as DIR/episode.mp4.")] = False,
    env: o.Env = None, env_kwargs: o.EnvKwarg = None, wrappers: o.Wrapper = None, settings: o.Set = None,
    as_json: o.Json = False,
) -> None:
    """Score a saved policy on fresh episodes."""
    options, output = o.library_options(context, "folder", "video"), _output(as_json)
    policy, film = _own_policy(options.pop("settings", {})), folder / "episode.mp4" if video else None
    output.score(score := gres_gym.evaluate(folder, policy=policy, video=film, **options))
    if video and not score.video:
        raise typer.Exit(1)


@app.command(epilog=_examples("export runs/mine", "export runs/mine --set policy=my_module:MyPolicy"))
def export(folder: o.Folder, settings: o.Set = None, as_json: o.Json = False) -> None:
    """Write DIR/policy.onnx, with the normaliser and the action mapping inside."""
    output = _output(as_json)
    output.exported(gres_gym.export(folder, _own_policy(o.pairs("--set", settings))))


@app.command(epilog=_examples("report runs/a runs/b runs/c", "report runs --out paper/figures"))
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Runs, comparisons, or folders of those.")],
    out: o.Out = None, as_json: o.Json = False,
) -> None:
    """Build a comparison's report from runs that already exist."""
    _output(as_json).comparison(gres_gym.report(*folders, out=out))


@app.command(epilog=_examples(
    "tune --env LunarLander-v3 --steps 100k --out runs/search",
    "tune --algo es --env CartPole-v1 --objective steps --search sigma=0.1:2 --search hidden=16,32x32",
))
def tune(
    context: typer.Context,
    algo: o.Algo = None, env: o.Env = None,
    trials: Annotated[int, typer.Option(help="Choices of settings to try.", metavar="N")] = 30,
    seeds: Annotated[int, typer.Option(help="Runs for each trial.", metavar="N")] = 3,
    confirm_seeds: Annotated[int, typer.Option(help="New seeds for the finalists.", metavar="N")] = 5,
    objective: o.Objective = "return",
    search: o.Search = None,
    steps: o.Steps = None, seconds: o.Seconds = None, threshold: o.Threshold = None,
    settings: o.Set = None, config: o.Config = None, no_preset: o.NoPreset = False,
    env_kwargs: o.EnvKwarg = None, eval_env_kwargs: o.EvalEnvKwarg = None, wrappers: o.Wrapper = None,
    train_wrappers: o.TrainWrapper = None, quiet: o.Quiet = False,
    workers: o.Workers = None, cores: o.Cores = None, backend: o.Backend = "auto", device: o.Device = None,
    address: o.Address = None, out: o.Out = None, as_json: o.Json = False,
) -> None:
    """Search settings with Optuna and write a file for --config. Repeat the command with its --out to go on."""
    options, output = o.library_options(context, "search"), _output(as_json)
    output.tuned(gres_gym.tune(search=o.pairs("--search", search), **options), objective)
# fmt: on


@app.command("list", epilog=_examples("list", "list gres"))
def list_(
    algo: Annotated[
        str | None, typer.Argument(help="Show this one's settings and presets.", show_default=False)
    ] = None,
    as_json: o.Json = False,
) -> None:
    """Show the algorithms, their settings and their presets."""
    from gres_gym.study.catalogue import describe
    from gres_gym.training.registry import names

    _output(as_json).algorithms([describe(name) for name in ([algo] if algo else names())], in_full=bool(algo))


class _Stopped(BaseException):
    """Ctrl-C or SIGTERM. Not a KeyboardInterrupt, which Typer would end on without a word."""


def _stop(number: int, frame: Any) -> None:
    raise _Stopped(number)


def main() -> None:
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    for stream in (sys.stdout, sys.stderr):  # A pipe on Windows is often cp1252, which lacks some of our signs.
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    try:
        app()
    except BaseException as error:
        hint = "".join(f"\n{note}" for note in getattr(error, "__notes__", ()))
        # A signal that arrives inside a compiled call surfaces wrapped in a SystemError.
        stop = error.__cause__ if isinstance(error, SystemError) else error
        if isinstance(stop, _Stopped):
            print(f"\nstopped{hint}", file=sys.stderr)
            sys.exit(128 + stop.args[0])
        if isinstance(error, GresError):
            print(f"error: {error}{hint if isinstance(error, EnvError) else ''}", file=sys.stderr)
            sys.exit(2 if isinstance(error, UsageError) else 1)
        raise
