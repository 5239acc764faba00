import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from fusedrnn.bench import tour
from fusedrnn.bench.contenders import NATIVE, PEERS, Contender
from fusedrnn.bench.problem import Problem
from fusedrnn.cli import bench
from fusedrnn.cli.main import app
from fusedrnn.jit.targets import host_target

SMALL = [Problem("small", cell, 4, 3, 20, training) for training in (False, True) for cell in ("GRU", "LSTM")]


def fusedrnn_command(*arguments, **environment):
    command = [sys.executable, "-m", "fusedrnn", *arguments]
    return subprocess.run(command, env=os.environ | {"COLUMNS": "300"} | environment, capture_output=True, text=True)


def test_info(tmp_path):
    result = fusedrnn_command("info", FUSEDRNN_CACHE_DIR=str(tmp_path / "[bold]"), FUSEDRNN_NUM_THREADS="1")
    for expected in [host_target().name, "1 of", "[bold] (0 kernels", "native (default), onednn, reference", "PyTorch"]:
        assert expected in result.stdout


@pytest.mark.parametrize("name", ["FUSEDRNN_NUM_THREADS", "FUSEDRNN_BACKEND", "FUSEDRNN_DEBUG"])
def test_a_bad_setting_is_named_without_a_traceback(name):
    result = fusedrnn_command("info", **{name: "many"})
    assert result.returncode == 2
    assert result.stderr.startswith(f"fusedrnn: {name} must be")


def test_the_tour_times_every_peer(monkeypatch):
    monkeypatch.setattr(tour, "PROBLEMS", SMALL)
    result = CliRunner().invoke(app, ["bench"])
    assert result.exit_code == 0
    rows = [line.split() for line in result.stdout.splitlines() if "4,3,20" in line]
    assert [sum(cell.endswith("x") for cell in row) for row in rows] == [1 + len(PEERS)] * 2 + [2] * 2


def _slightly_wrong(problem, threads):
    call = NATIVE.prepare(problem, threads)
    return lambda: [array * 1.0001 for array in call()]


def _broken(problem, threads):
    raise ImportError("libpeer.so is missing")


def test_a_wrong_or_broken_contender_gets_no_time(monkeypatch):
    monkeypatch.setattr(tour, "PROBLEMS", SMALL[:1])
    monkeypatch.setattr(bench, "NATIVE", NATIVE._replace(prepare=_slightly_wrong))
    monkeypatch.setattr(bench, "PEERS", [Contender("Peer", _broken)])
    result = CliRunner().invoke(app, ["bench"])
    assert result.exit_code == 1
    assert "fusedrnn failed on GRU, small: wrong result" in result.stderr
    assert "libpeer.so is missing" in result.stderr
    assert "failed" in result.stdout


def test_the_flop_rule():
    assert Problem("", "LSTM", 25, 16, 512).gflop == pytest.approx(2 * 0.8388608)
