"""The GPU back ends, where there is a GPU, and what they say where there is none."""

import os
from contextlib import closing
from dataclasses import replace
from unittest import mock

import pytest
import torch
from bench_support import GEMM, LSTM, PRETEND_GPU, PROBLEMS, fusedrnn_command, measure

from fusedrnn.bench.backends import ENTRIES
from fusedrnn.bench.backends.base import Unsupported
from fusedrnn.bench.problems.conv import Conv
from fusedrnn.bench.problems.products import Gemm
from fusedrnn.bench.results.files import read
from fusedrnn.bench.rows import Settings
from fusedrnn.bench.runner import Runner
from fusedrnn.bench.shapes.kinds import ConvShape, GemmShape

NAME, LIBRARY = ("rocm", "MIOpen") if torch.version.hip else ("cuda", "cuDNN")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module")
def runner():
    entries = [ENTRIES[NAME + variant] for variant in ("", "-unfused", "-dense", "-profiled")]
    with closing(Runner(entries, Settings("test", 1, repeats=1), "float32")) as started:
        assert started.absent == {}
        yield started


@needs_gpu
@pytest.mark.parametrize("precision", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("name", [name for name in PROBLEMS if "skip" not in name])
def test_results_are_right(runner, name, precision):
    rows = measure(runner, replace(PROBLEMS[name], precision=precision), [NAME, f"{NAME}-unfused", f"{NAME}-dense"])
    assert [row for row in rows if row.status in ("wrong", "failed")] == []
    assert rows[0].status == "ok" or precision == "bfloat16"
    assert all(row.device == "gpu" for row in rows)


@needs_gpu
def test_float32_is_not_tf32(runner):
    """Large and aligned, as tensor cores like them."""
    lstm = replace(LSTM, shape=LSTM.shape._replace(hidden=512, batch=64), training=True)
    for problem in [Gemm(GemmShape(512, 512, 512)), Conv(ConvShape(32, 32, 64, 16, 64, 3, 3, 1, 1)), lstm]:
        assert all(row.error < 3e-5 for row in measure(runner, problem, [NAME]) if not row.derived and row.error)
        assert measure(runner, problem, [NAME])[0].status == "ok"


@needs_gpu
def test_int8(runner):
    assert measure(runner, replace(GEMM, precision="int8"), [NAME])[0].error == 0
    assert "needs n above 16" in measure(runner, Gemm(GemmShape(8, 4, 8), precision="int8"), [NAME])[0].reason


@needs_gpu
def test_rows_name_what_ran(runner):
    assert measure(runner, LSTM, [NAME])[0].algorithm.startswith(LIBRARY)
    assert measure(runner, PROBLEMS["conv"], [f"{NAME}-profiled"])[0].algorithm not in ("", LIBRARY)
    assert LIBRARY in runner.libraries


@needs_gpu
def test_the_device_is_waited_for(runner):
    """A launch alone would seem many times faster than the peak."""
    (row,) = measure(runner, Gemm(GemmShape(4096, 4096, 4096)), [NAME])
    assert row.share_of_peak < 3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_allreduce(tmp_path):
    ranks = torch.cuda.device_count()
    flags = ["bench", "allreduce", "--backend", NAME, "--shape", 1000, "--repeats", 2]
    assert fusedrnn_command(*flags, "--ranks", ranks, "--output", tmp_path / "a.csv").returncode == 0
    assert read(tmp_path / "a.csv").rows[0].algorithm in ("NCCL", "RCCL")


def test_the_shared_code_runs_with_the_cpu_for_a_gpu():
    entries = [PRETEND_GPU, PRETEND_GPU.with_variant("profiled")]
    with closing(Runner(entries, Settings("test", 1, repeats=1), "float32")) as runner:
        assert runner.devices["gpu"].peak_gflops > 0
        for problem in [GEMM, replace(GEMM, precision="int8"), PROBLEMS["training conv"], LSTM]:
            assert {(row.status, row.device) for row in measure(runner, problem)} == {("ok", "gpu")}
        assert "its own loop" in measure(runner, PROBLEMS["gru"])[0].reason


def test_rocm_asks_for_channels_last(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "hip", "1.0")
    with mock.patch.dict(os.environ, PYTORCH_MIOPEN_SUGGEST_NHWC="0"):
        ENTRIES["rocm"].start(1)
        found = {name: value for name, value in os.environ.items() if name.startswith("PYTORCH_MIOPEN_SUGGEST")}
    assert found == {"PYTORCH_MIOPEN_SUGGEST_NHWC": "1", "PYTORCH_MIOPEN_SUGGEST_NHWC_BATCHNORM": "1"}


@pytest.mark.parametrize(("name", "runtime", "vendor"), [("cuda", "cuda", "NVIDIA"), ("rocm", "hip", "AMD")])
def test_without_one_they_say_what_is_missing(name, runtime, vendor, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, runtime, None)
    with pytest.raises(Unsupported, match=f"(?i)needs PyTorch's {name} build"):
        ENTRIES[name].start(1)
    monkeypatch.setattr(torch.version, runtime, "1.0")
    with pytest.raises(Unsupported, match=f"no {vendor} GPU"):
        ENTRIES[name].start(1)
