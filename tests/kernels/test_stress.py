"""Right answers, with no hang and no crash, when the process or the machine is in trouble."""

import mmap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import Case, arrays_of, assert_same_bits, cases, forced_plan, linux_only, plans, run_python

import fusedrnn
from fusedrnn.jit import cache

pytestmark = linux_only

SET_UP = """
        import os, resource, signal, sys, threading, time
        layer, x = fusedrnn.RNN(96, 96, seed=0), np.random.default_rng(0).random((40, 16, 96), "f")
        expected = fusedrnn.RNN(96, 96, seed=0, backend="reference")(x)[0]
        def right(): return abs(layer(x)[0] - expected).max() < 1e-5
"""


def test_eight_python_threads_train_one_layer():
    case = Case("gru", 20, 16, 64, 96, layers=2, directions=2, ragged=True)
    layer = case.layer()

    def step(seed):
        own = case._replace(seed=seed, batch=10 + seed)
        return arrays_of(layer.backward(layer.forward(*own.inputs())[2], *own.arriving()))

    with ThreadPoolExecutor(8) as pool:
        together = list(pool.map(step, [*range(8)] * 4))
    assert_same_bits(together, [step(seed) for seed in range(8)] * 4)


def test_eight_processes_fill_one_empty_cache(tmp_path):
    source = """
        children = [child for _ in range(8) if (child := os.fork()) or os._exit(not right())]
        assert [os.waitpid(child, 0)[1] for child in children] == [0] * 8
    """
    run_python(SET_UP + source, FUSEDRNN_CACHE_DIR=str(tmp_path))
    assert {path.suffix for path in tmp_path.iterdir()} == {cache.SUFFIX}
    log = run_python(SET_UP + "        assert right()", FUSEDRNN_CACHE_DIR=str(tmp_path), FUSEDRNN_DEBUG="1").stderr
    assert "from the cache" in log
    assert "compiled" not in log


def test_forks_and_an_exit_while_another_thread_compiles(tmp_path):
    source = """
        def train():
            for kind in (fusedrnn.LSTM, fusedrnn.GRU) * 1000:
                other = kind(96, 96)
                other.backward(other.forward(x)[2], x)
        threading.Thread(target=train, daemon=True).start()
        for _ in range(2):
            time.sleep(0.05)
            if not (child := os.fork()):
                signal.alarm(60)
                os._exit(not right())
        assert [os.wait()[1] for _ in range(2)] == [0, 0]
        threading.Thread(target=lambda: fusedrnn.GRU(3, 3, dtype="float64")(np.ones((2, 2, 3))), daemon=True).start()
        time.sleep(0.2)
    """
    run_python(SET_UP + source, FUSEDRNN_CACHE_DIR=str(tmp_path))


@pytest.mark.parametrize("prelude", ["", "import torch"])
def test_an_exit_in_the_middle_of_a_long_call(prelude):
    source = f"""
        {prelude}
        out, big = np.zeros((50_000, 1, 512), "f"), fusedrnn.RNN(1, 512).freeze()
        threading.Thread(target=big, args=[np.ones((50_000, 1, 1), "f")], kwargs=dict(out=out), daemon=True).start()
        while not out[0].any(): time.sleep(0.001)
        sys.exit(7)
    """
    result = run_python(SET_UP + source, check=False)
    assert (result.returncode, result.stderr) == (7, "")


def test_a_full_disk_loses_nothing(tmp_path):
    """A limit on files' sizes makes the system refuse a write half-way, as a full disk does."""
    saved, kernels = tmp_path / "layer.safetensors", tmp_path / "kernels"
    fusedrnn.RNN(2, 2).save(saved)
    before = saved.read_bytes()
    source = f"""
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        assert right()
        layer.save({str(saved)!r})
    """
    errors = run_python(SET_UP + source, check=False, FUSEDRNN_CACHE_DIR=str(kernels)).stderr
    assert errors.splitlines()[-1] == f"OSError: [Errno 27] File too large: {str(saved)!r}"
    assert saved.read_bytes() == before
    assert sorted(tmp_path.rglob("*")) == [kernels, saved]


def test_ctrl_c_at_any_moment_leaves_the_layer_usable(tmp_path):
    """Also in the middle of compiling and of planning."""
    source = """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        interrupted = 0
        for seconds in [0.02, 0.05, 0.1, 0.15, 0.2, *np.geomspace(1e-5, 2e-3, 200)]:
            try:
                signal.setitimer(signal.ITIMER_REAL, seconds, 5)  # again, if a finaliser swallows it
                while True:
                    layer(x[: 1 + interrupted % 40])
            except KeyboardInterrupt:
                interrupted += 1
        signal.setitimer(signal.ITIMER_REAL, 0)
        assert right()
    """
    run_python(SET_UP + source, FUSEDRNN_CACHE_DIR=str(tmp_path))


@pytest.mark.parametrize("threads", [1, 2])
def test_only_a_long_call_may_pause(threads):
    engine = fusedrnn.GRU(256, 256).freeze()._engine

    def may_pause(steps, batch):
        strides = (batch * 1024, 1024, 4)
        _, job = engine._forward((steps, batch, "full", False), threads, None, strides, strides)
        return job.linked.may_pause

    assert [may_pause(*sizes) for sizes in [(1, 100_000), (100_000, 1), (100, 16)]] == [True, True, False]


@given(cases(layers=st.just(2)), plans)
@settings(max_examples=15)
def test_pausing_after_every_item_changes_no_bit(case, plan):
    def results(pauses):
        layer = case.layer()
        with forced_plan(**plan | {"pauses": pauses}):
            *outputs, tape = layer.forward(*case.inputs())
            return outputs, arrays_of(layer.backward(tape, *case.arriving()))

    assert_same_bits(results(pauses=True), results(pauses=False))


def test_memory_stays_flat_over_changing_shapes():
    """The first round fills the caches of plans. benchmarks/stress.py makes 100,000 calls."""
    source = """
        def resident(): return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
        layer, x, sizes = fusedrnn.RNN(4, 4), np.ones((60, 60, 4), "f"), []
        for round in range(3):
            for steps, batch in np.ndindex(20, 60):
                part = x[: 1 + 3 * steps + round, : 1 + batch]
                layer.backward(layer.forward(part)[2], part)
            sizes.append(resident())
        print(sizes[2] - sizes[1])
    """
    assert int(run_python(SET_UP + source).stdout) < 1 << 20


def far_apart(array, axis):
    """A copy that spans more than 2^33 bytes along that axis, of which only its own pages exist."""
    moved = np.ascontiguousarray(np.moveaxis(array, axis, 0))
    stride = -(-(2**33) // (len(moved) - 1) // 64) * 64 + 64
    pages = mmap.mmap(-1, stride * len(moved), mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))
    spread = np.ndarray(moved.shape, moved.dtype, pages, strides=(stride, *moved.strides[1:]))
    spread[...] = moved
    return np.moveaxis(spread, 0, axis)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_offsets_beyond_32_bits(axis):
    case = Case("lstm", steps=5, batch=4, width=9, hidden=9)
    layer, x, dy = case.layer(), case.inputs()[0], case.arriving()[0]
    out = far_apart(np.zeros_like(dy), axis)
    layer.freeze()(far_apart(x, axis), out=out)
    assert_same_bits(out, layer.freeze()(x)[0])
    near, far = (
        arrays_of(layer.backward(layer.forward(placed(x))[2], placed(dy)))
        for placed in (np.copy, lambda array: far_apart(array, axis))
    )
    assert_same_bits(far, near)
