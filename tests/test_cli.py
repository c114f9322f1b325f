import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import imageio.v2 as imageio
import pytest

from gres_gym import GresError, export


def test_json_is_alone_on_stdout_and_an_env_comes_from_the_working_folder(cli):
    Path("chatty.py").write_text(
        "import os, gymnasium, toys\nprint('hello'); os.write(1, b'hello from C')\n"
        "gymnasium.register('Chatty-v0', toys.Echo)"
    )
    line = "train --algo gres --env chatty:Chatty-v0 --env-kwarg length=5 --steps 4k --seed 3"
    line += " --set turn_length=1 --out run --json"
    run = json.loads(cli(line, "--wrapper", "ClipReward(0, max_reward=0.5)").stdout)
    expected = {
        "algo": "gres",
        "env": "chatty:Chatty-v0",
        "seed": 3,
        "backend": "gymnasium",
        "steps": 4000,
        "mean_return": 2.5,
        "run_dir": "run",
    }
    assert expected.items() <= run.items()
    assert 0 < run["train_seconds"] < run["total_seconds"]
    assert run["eval_steps"] >= 250
    assert cli("eval run", code=2).stderr.endswith("name it again with --env chatty:Chatty-v0\n")
    assert json.loads(cli("eval run --env chatty:Chatty-v0 --json").stdout)["mean_return"] == 2.5


def test_a_run_goes_through_every_command_in_plain_lines(cli):
    trained = cli("train --algo es --env CartPole-v1 --steps 100k --out run")
    assert "mean return 500.0" in trained.stdout
    assert "saved in run" in trained.stdout
    assert "steps/s" in trained.stderr
    assert "\x1b" not in trained.stdout + trained.stderr
    assert json.loads(cli("resume run --steps 150k --json").stdout)["steps"] > 120_000
    assert "over 2 fresh episodes" in cli("eval run --episodes 2 --video --env-kwarg max_episode_steps=20").stdout
    assert imageio.get_reader("run/episode.mp4").count_frames() == 21
    cli("export run")
    assert Path("run/policy.onnx").stat().st_size > 4000
    assert "compiled" in cli("report run --out paper").stdout
    assert {"report.html", "rows.csv", "rows.json"} <= {path.name for path in Path("paper").iterdir()}


def test_compare_prints_a_table_or_rows(cli):
    line = "compare --algos gres,a2c --env CartPole-v1 --seeds 2 --steps 1000 --set eval_episodes=3"
    rows = json.loads(cli(f"{line} --out study --json").stdout)
    assert [(row["algo"], row["backend"], row["seeds"], len(row["interval"])) for row in rows] == [
        ("gres", "compiled", 2, 2),
        ("a2c", "gymnasium", 2, 2),
    ]
    table = cli("report study").stdout
    assert all(
        word in table
        for word in ("threshold 475", "steps to it", "seconds to it", "back end", "tuned", "no clear winner")
    )


def test_a_terminal_gets_a_progress_bar_and_a_curve():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "gres_gym_cli", "train", "--algo", "gres", "--env", "Pendulum-v1"]
    process, shown = subprocess.Popen(command, stdout=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}), b""
    os.close(theirs)
    while b"saved in" not in shown:
        shown += os.read(ours, 65536)
    assert process.wait() == 0
    assert all(text in shown.decode() for text in ("steps/s", "s left", "return of training episodes"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train --algo gress --env Pendulum-v1", "unknown algorithm 'gress'; nearest: gres"),
        ("train --env pendulum-v0", "unknown env 'pendulum-v0'; nearest: Pendulum-v1"),
        ("train --env Pendulum-v1 --set sigam=1", "unknown setting 'sigam'; nearest: sigma"),
        ("train --env Pendulum-v1 --set sigma", "write it as KEY=VALUE"),
        ("train --env Pendulum-v1 --steps lots", "steps='lots'"),
        ("train --env Pendulum-v1 --env-kwarg gee=1", "'gee'"),
        ("train --env nowhere:Thing-v0", "no module 'nowhere'"),
        ("train", "no env was given"),
        ("compare --algos gres,pop", "unknown algorithm 'pop'"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(cli, line, message):
    done = cli(line, code=2)
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1
    assert not list(Path().iterdir())


def test_list_shows_algorithms_settings_and_presets(cli):
    assert all(name in cli("list").stdout for name in ("gres-plus", "ppo"))
    shown = cli("list gres").stdout
    assert all(text in shown for text in ("recombination", "Each member perturbs", "Pendulum-v1"))
    assert all(
        setting["help"] for algo in json.loads(cli("list --json").stdout) for setting in algo["settings"].values()
    )


def test_help_version_and_completion_need_no_heavy_import(cli):
    assert cli("--version").stdout.startswith("gres-gym 0.")
    assert "Examples" in cli("train --help").stdout
    assert "--install-completion" in cli("--help").stdout
    code = "import sys, gres_gym_cli.app; print({'numpy', 'pydantic', 'gymnasium'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_missing_extra_gives_its_install_command(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(GresError, match=r'pip install "\.\[onnx\]"'):
        export(train("es", "CartPole-v1", steps=100).dir)
