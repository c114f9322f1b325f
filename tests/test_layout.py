"""The rules of docs/code-map.md that a program can check."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "gres_gym"
SOURCES = {path.relative_to(PACKAGE): path.read_text(encoding="utf-8") for path in sorted(PACKAGE.rglob("*.py"))}
# From the bottom up, as the code map lists them. The modules at the top level come before them all.
FOLDERS = re.findall(r"^\| `gres_gym/(\w+)/`", (PACKAGE.parent / "docs/code-map.md").read_text("utf-8"), re.MULTILINE)


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def height(part):
    return FOLDERS.index(part) if part in FOLDERS else -1


def test_the_code_map_lists_every_folder():
    assert set(FOLDERS) == {path.parts[0] for path in SOURCES if len(path.parts) > 1}


@pytest.mark.parametrize("folder", ["", *FOLDERS])
def test_no_folder_imports_from_one_above_it(folder):
    own = {path: text for path, text in SOURCES.items() if height(path.parts[0]) == height(folder)}
    own.pop(Path("__init__.py"), None)
    assert own
    names = [(path, name.split(".")) for path, text in own.items() for name in imported(text)]
    assert [(path, x) for path, x in names if x[0] == "gres_gym" and height(x[1]) > height(folder)] == []


def test_private_names_of_others_are_used_in_one_module_only():
    def uses(source):
        yield from (name for name in imported(source) if re.search(r"\._[a-z]|^unittest", name))
        own = set(re.findall(r"(?:self\.|def |cls\.)(_\w+)", source)) | {
            "_replace",
            "_asdict",
            "_fields",
            "_make",
            "_exit",
        }
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Attribute) and re.match(r"_[a-z]", node.attr) and node.attr not in own:
                yield from [] if ast.unparse(node.value) == "super()" else [node.attr]

    found = {str(path): names for path, source in SOURCES.items() if (names := list(uses(source)))}
    assert list(found) == ["internals.py"], found
