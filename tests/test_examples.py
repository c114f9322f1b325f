import json
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from warm_python import python

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LEAST_RETURN = {"compiled_env": -1100, "mujoco_batch": 38, "custom_env": 75, "tensor_vector_env": 26}


SLOW_EXAMPLES = ("custom_env", "mlflow_logging", "torch_policy")
EXAMPLES = [
    pytest.param(path, id=path.stem, marks=[pytest.mark.slow] * (path.stem in SLOW_EXAMPLES))
    for path in sorted(ROOT.glob("examples/*.py"))
]


@pytest.mark.parametrize("path", EXAMPLES)
def test_each_example_learns(path):
    printed = python(path).stdout
    assert float(printed.rpartition("return:")[2]) >= LEAST_RETURN.get(path.stem, 475)


def test_a_users_method_works_from_the_shell_and_resumes(cli):
    shutil.copy(ROOT / "examples/new_method.py", ".")
    cli("train --algo new_method:SignES --env CartPole-v1 --steps 5k --set group_size=2 --out run")
    assert "--algo new_method:SignES" in cli("resume run --steps 300k", code=2).stderr
    assert json.loads(cli("resume run --steps 300k --algo new_method:SignES --json").stdout)["mean_return"] >= 475


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_the_python_in_the_docs_runs(page, capsys):
    """It must define every name that its text assigns, and print a line for each print call at its top level."""
    code = "\n".join(blocks(page, "python"))
    Path("page.py").write_text(code, encoding="utf-8")
    names = runpy.run_path("page.py").keys()
    assigned = set(re.findall(r"^(\w+)(?:, \w+)* = ", code, re.MULTILINE))
    assert assigned and assigned <= names
    assert len(capsys.readouterr().out.splitlines()) >= len(re.findall(r"^print\(", code, re.MULTILINE))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "console")], ids=lambda page: page.name)
@pytest.mark.slow
def test_the_console_sessions_in_the_docs_run(cli, page):
    """Blocks marked `console` are quick and are run. Those marked `sh` install things or take long."""
    shutil.copy(ROOT / "examples/custom_env.py", ".")
    for text in blocks(page, "toml"):
        Path("settings.toml").write_text(text, encoding="utf-8")
    for line in re.findall(r"^\$ gres-gym (.*)", "".join(blocks(page, "console")), re.MULTILINE):
        assert cli("", *shlex.split(line, comments=True)).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs_lead_somewhere(page):
    prose = re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
def test_the_study_runs_in_its_quick_mode():
    printed = python(ROOT / "benchmarks/study.py", "study", "--quick", "--cores", "1").stdout
    assert all(
        f"## {name}" in printed for name in ("groups", "seconds", "layering", "turns", "additions", "size", "adam")
    )
    assert "`gres recombination=elite group_size=8`" in printed
    assert Path("study/study-groups.png").exists()
