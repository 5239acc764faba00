"""Programs and command lines that were written against a release keep working. Additions are allowed."""

import json
from typing import Annotated, Literal

import pytest
import typer
from released import interface
from support import ROOT

from fusedrnn.cli.main import app

FOLDER = ROOT / "tests" / "released" / "0.1.0"


def test_public_names_and_signatures():
    assert interface.python_breaks(json.loads((FOLDER / "python.json").read_text()), interface.public_names()) == []


def test_commands_arguments_and_flags():
    assert interface.command_breaks(json.loads((FOLDER / "commands.json").read_text()), app) == []


@pytest.mark.parametrize(
    ("changed", "fault"),
    [
        (lambda a, b=1, *, c=2, **more: 0, None),
        (lambda a=0, b=1, c=2, d=3, *, e=4, **others: 0, None),
        (lambda a, *, c=2, **more: 0, "has lost b"),
        (lambda a, d=3, b=1, *, c=2, **more: 0, "has moved b"),
        (lambda a, *, b=1, c=2, **more: 0, "takes b in fewer ways"),
        (lambda a, /, b=1, *, c=2, **more: 0, "takes a in fewer ways"),
        (lambda a, b=1, *, c=3, **more: 0, "has changed the default of c"),
        (lambda a, b, *, c=2, **more: 0, "has changed the default of b"),
        (lambda a, b=1, *, c=2, d, **more: 0, "now needs d"),
        (lambda a, b=1, *, c=2: 0, "no longer takes **more"),
    ],
)
def test_which_changes_break_a_function(changed, fault):
    old = interface.python_listing({"f": lambda a, b=1, *, c=2, **more: 0})
    assert interface.python_breaks(old, {"f": changed}) == ([f"f {fault}"] if fault else [])


def test_which_changes_break_a_class():
    size, read_only = property(len, len), property(len)
    before = type("C", (ValueError,), {"__init__": lambda self: None, "size": size, "run": lambda self: 0})
    old = interface.python_listing({"C": before})
    assert interface.python_breaks(old, {"C": type("C", (before,), {"more": read_only})}) == []
    assert interface.python_breaks(old, {}) == ["C is gone", "C.run is gone", "C.size is gone"]
    after = type("C", (Exception,), {"__init__": lambda self: None, "size": read_only, "run": read_only})
    faults = ["C is no longer a ValueError", "C.run cannot be called", "C.size cannot be set"]
    assert interface.python_breaks(old, {"C": after}) == faults


def test_which_changes_break_a_command():
    def before(file: str, size: int = 1, cell: Literal["a", "b"] = "a", tag: list[str] | None = None, old: int = 0): ...

    def wider(
        path: str,
        size: int = 1,
        cell: Literal["a", "b", "c"] = "a",
        tag: list[str] | None = None,
        old: Annotated[int, typer.Option("--new", "--old")] = 0,
        quick: bool = False,
    ): ...

    def narrower(
        file: str,
        other: str,
        size: Annotated[int, typer.Option(min=1, max=9)] = 2,
        cell: Literal["a", "c"] = "a",
        tag: int | None = None,
    ): ...

    def app_of(function):
        made = typer.Typer(add_completion=False)
        made.command()(function)
        return made

    old = interface.command_listing(app_of(before))
    assert interface.command_breaks(old, app_of(wider)) == []
    assert [fault.removeprefix("fusedrnn ") for fault in interface.command_breaks(old, app_of(narrower))] == [
        "--old is gone",
        "<2> is now needed",
        "--size has changed its default",
        "--size has a higher minimum",
        "--size has a lower maximum",
        "--cell has lost choices",
        "--tag can be given only once",
        "--tag has changed its type",
    ]
