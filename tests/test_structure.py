"""Imports go one way, and the examples in the docs run."""

import ast
import re

import pytest
from support import ROOT

PACKAGE = ROOT / "src" / "fusedrnn"
ROOMS = [
    "runtime",
    "jit",
    "cells",
    "kernels",
    "backends",
    "layers",
    "torch",
    "onnx",
    "mxnet.py",
    "keras.py",
    "bench",
    "lm",
    "cli",
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


@pytest.mark.parametrize("room", ROOMS)
def test_imports_go_down(room):
    names = [
        name.split(".")
        for path in [*PACKAGE.glob(room)] * room.endswith(".py") or (PACKAGE / room).rglob("*.py")
        for name in imports(path)
    ]
    used = {name[1] if name[1:] else "layers" for name in names if name[0] == "fusedrnn"}
    assert used <= set(ROOMS[: ROOMS.index(room) + 1])
    assert room == "jit" or all(name[0] != "llvmlite" for name in names)


def test_the_reference_is_independent():
    names = {name for path in (PACKAGE / "backends" / "reference").glob("*.py") for name in imports(path)}
    assert {name.split(".")[2] for name in names if name.startswith("fusedrnn")} == {"protocol", "reference"}


def test_results_need_none_of_the_runner():
    names = {
        name
        for room in ("results", "report")
        for path in (PACKAGE / "bench" / room).glob("*.py")
        for name in imports(path)
    }
    assert {name.split(".")[2] for name in names if name.startswith("fusedrnn.bench")} == {"results", "report"}


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        *(f"docs/{name}.md" for name in ("api", "streaming", "cells", "dense", "training", "pytorch", "models")),
    ],
)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
