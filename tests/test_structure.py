"""Imports go one way."""

import ast
from importlib.util import resolve_name

import pytest
from support import ROOT

PACKAGE = ROOT / "src" / "fusedrnn"
# From the bottom. Rooms on one floor do not import each other.
FLOORS = ["runtime", "jit", "cells", "kernels", "backends", "layers", "torch onnx mxnet keras", "bench lm", "cli"]
FLOOR_OF = {room: floor for floor, rooms in enumerate(FLOORS) for room in rooms.split()}


def used_by(*folders):
    """Each name that their files import, or reach as `fusedrnn.NAME`, which imports a front end. Split at its dots."""
    paths = [
        path for name in folders for pattern in (f"{name}.py", f"{name}/**/*.py") for path in PACKAGE.glob(pattern)
    ]
    assert paths
    for path in paths:
        package = ".".join(path.relative_to(PACKAGE.parent).parent.parts)
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Import(names):
                    yield from (alias.name.split(".") for alias in names)
                case ast.ImportFrom(module, names, level):
                    origin = resolve_name("." * level + (module or ""), package)
                    yield from ([*origin.split("."), alias.name] for alias in names)
                case ast.Attribute(ast.Name("fusedrnn"), name):
                    yield ["fusedrnn", name]


def test_every_room_has_a_floor():
    rooms = {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")}
    assert rooms - {"__init__", "__main__"} == set(FLOOR_OF)


@pytest.mark.parametrize("room", FLOOR_OF)
def test_imports_go_down(room):
    names = list(used_by(room))
    # The package's own public names are those of layers/.
    used = {name[1] if name[1:] and name[1] in FLOOR_OF else "layers" for name in names if name[0] == "fusedrnn"}
    assert {other for other in used - {room} if FLOOR_OF[other] >= FLOOR_OF[room]} == set()
    assert room == "jit" or all(name[0] != "llvmlite" for name in names)


def test_the_reference_is_independent():
    used = {".".join(name[1:3]) for name in used_by("backends/reference") if name[0] == "fusedrnn"}
    assert used == {"backends.protocol", "backends.reference", "backends.stack"}


def test_results_need_none_of_the_runner():
    used = {name[2] for name in used_by("bench/results", "bench/report") if name[:2] == ["fusedrnn", "bench"]}
    assert used == {"results", "report"}
