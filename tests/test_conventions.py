"""Rules of the source's layout that keep each thing in its one place."""

import ast
import re
from pathlib import Path

import pytest

from metal_plugin.features import FEATURES

ROOT = Path(__file__).parent.parent
SOURCES = {
    str(path.relative_to(ROOT)): path.read_text()
    for package in ("metal_plugin", "shim_torch")
    for path in sorted((ROOT / package).rglob("*.py"))
}
FOLDERS = [name.split(".")[2] for name in FEATURES]
# These belong to Python's own named tuples, or are documented despite their underscore.
PUBLIC = {"_replace", "_asdict", "_fields", "_exit"}


def files_matching(pattern, outside=()):
    return [
        name
        for name, text in SOURCES.items()
        if re.search(pattern, text) and not name.startswith(outside)
    ]


def foreign_private_names(text):
    """Yield each private name that the code imports, or reads from anything but `self`."""
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.ImportFrom):
            names = [*node.module.split("."), *(alias.name for alias in node.names)]
        elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in ("self", "cls"):
            names = [node.attr]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("attr"):
            names = [arg.value for arg in node.args[1:2] if isinstance(arg, ast.Constant)]
        else:
            continue
        yield from (name for name in names if re.match(r"_[^_]", name) and name not in PUBLIC)


def test_private_names_are_found():
    code = "from a._b import _c\nx._d\ngetattr(y, '_e')\nself._ours\nz._replace()"
    assert sorted(foreign_private_names(code)) == ["_b", "_c", "_d", "_e"]


def test_only_upstream_uses_private_names_of_other_libraries():
    found = {
        (name, private)
        for name, text in SOURCES.items()
        for private in foreign_private_names(text)
        # A module may also use a private attribute of one of its own classes.
        if name != "metal_plugin/upstream.py" and f"self.{private}" not in text
    }
    assert not found


@pytest.mark.parametrize(
    ("pattern", "home"),
    [
        (r"currentframe|_getframe|f_locals|inspect\.stack", ("metal_plugin/upstream.py",)),
        (r"unittest|\bmock\b", ()),
        (r"ContextVar", ("metal_plugin/forward_context.py",)),
        (r"\"__class__\"", ("metal_plugin/interception.py",)),
        (r"scheduler_output\.", ("metal_plugin/worker/model_runner.py",)),
        (r"\bmx\.load\(", ("metal_plugin/arrays.py",)),
        (
            r"(?i)qwen|gemma|llama(?<!ollama)|mistral|deepseek|kimi|whisper|bert|smol|gpt[-_2]",
            ("metal_plugin/models/",),
        ),
    ],
    ids=["frames", "mocks", "contexts", "interception", "steps", "weights", "models"],
)
def test_it_has_one_home(pattern, home):
    assert not files_matching(pattern, outside=home)
    assert not home or files_matching(pattern)


@pytest.mark.parametrize("folder", FOLDERS)
def test_only_the_list_names_a_feature(folder):
    users = files_matching(rf"features\.{folder}\b", outside=(f"metal_plugin/features/{folder}/",))
    assert users == ["metal_plugin/features/__init__.py"]


def test_every_folder_is_in_the_list():
    folders = (ROOT / "metal_plugin/features").glob("*/feature.py")
    assert sorted(path.parent.name for path in folders) == sorted(FOLDERS)
