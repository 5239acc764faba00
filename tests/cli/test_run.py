"""`fusedrnn run`, against `python`."""

import os
import subprocess
import sys
import textwrap

import pytest

LOOKS_AROUND = """
    import pickle, sys

    class Mine: ...

    pickle.loads(pickle.dumps(Mine()))
    print(__name__, __file__, __package__, sys.argv, sys.path, "torch" in sys.modules, getattr(sys, "theirs", None))
    if sys.argv[1:] == ["fail"]:
        raise KeyError(input())
    sys.exit(7)
"""
TRAINS = """
    import multiprocessing
    import {first}
    import torch

    def node(batch=None):
        return type(torch.nn.GRU(4, 6)(torch.ones(5, 3, 4))[0].grad_fn).__name__

    if __name__ == "__main__":
        print(node())
        if {spawn}:
            print(*torch.utils.data.DataLoader([0], num_workers=1, collate_fn=node, multiprocessing_context="spawn"))
"""


def python(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(folder / "site")}
    options = {"cwd": folder, "env": environment, "input": "typed\n", "capture_output": True, "text": True}
    result = subprocess.run([sys.executable, *arguments], **options, timeout=120)
    return result.returncode, result.stdout, result.stderr


def write(path, source):
    path.parent.mkdir(exist_ok=True)
    path.write_text(textwrap.dedent(source))


@pytest.mark.parametrize(
    "arguments", [["app/main.py", "--explain", "--", "-m", "--help"], ["-m", "app.main", "fail"], ["absent.py"]]
)
def test_a_program_runs_as_under_python(arguments, tmp_path):
    write(tmp_path / "app" / "main.py", LOOKS_AROUND)
    if "-m" in arguments[:1]:
        write(tmp_path / "site" / "sitecustomize.py", "import sys; sys.theirs = True")
    expected = python(tmp_path, *arguments)
    assert expected[0] != 0
    assert python(tmp_path, "-m", "fusedrnn", "run", *arguments) == expected


@pytest.mark.parametrize(("first", "spawn"), [("torch.nn", True), ("fusedrnn.torch", False)])
def test_layers_are_fused_in_workers_too_and_explained_once(first, spawn, tmp_path):
    write(tmp_path / "train.py", TRAINS.format(first=first, spawn=spawn))
    status, output, errors = python(tmp_path, "-m", "fusedrnn", "run", "--explain", "train.py")
    assert (status, output.split()) == (0, ["EagerBackward"] * (1 + spawn)), errors
    _, row, _ = errors.splitlines()
    assert row.split()[:9] == ["GRU", "T=5", "N=3", "I=4", "H=6", "float32", "training", "fusedrnn", "1"]
