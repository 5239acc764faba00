"""The cost model makes the choices that its reasons predict."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusedrnn.jit.targets import TARGETS
from fusedrnn.kernels.matmul.weights import WeightShape
from fusedrnn.kernels.parallel.costs import Machine
from fusedrnn.kernels.primitives.panels import Format
from fusedrnn.kernels.rnn.costs import LayerShape, Split
from fusedrnn.kernels.rnn.planner import plan_layers, plan_pipeline


def plan(steps, batch, hidden, directions=1, threads=2, target="avx512"):
    work = LayerShape(steps, batch, directions, (WeightShape(4, hidden, hidden),) * 2)
    return plan_layers(Format(TARGETS[target], "float32"), Machine(threads, 1 << 20, 24 << 20), [work])[0]


@pytest.mark.parametrize("target", TARGETS)
def test_splits_follow_the_shape(target):
    assert plan(1, 1, 32, target=target).threads == 1
    assert plan(100, 1, 16, target=target).threads == 1
    assert plan(100, 64, 32, target=target).split == Split(False, 2, 1)
    assert plan(100, 1, 1024, target=target).split == Split(False, 1, 2)
    assert plan(500, 1, 32, directions=2, target=target).split == Split(True, 1, 1)


@pytest.mark.parametrize("target", ["avx512", "avx2", "neon"])
@pytest.mark.parametrize("threads", [4, 6, 8, 12, 16, 24, 32, 48, 64])
def test_many_cores_are_used_as_far_as_the_work_allows(threads, target):
    assert plan(300, 64, 2048, threads=threads, target=target).threads == threads
    assert plan(300, 64, 2048, directions=2, threads=threads, target=target).threads == threads
    assert plan(100, 512, 64, threads=threads, target=target).split == Split(False, threads, 1)
    assert plan(10, 1, 32, threads=threads, target=target).threads == 1
    single = plan(100, 1, 1024, threads=threads, target=target)
    assert single.split.slices == 1
    assert single.split.partitions >= min(threads, 16)  # enough for the weights to fit their L2 caches


def pipeline(steps, batch, hidden, layers, threads, directions=1):
    format, machine = Format(TARGETS["avx2"], "float32"), Machine(threads, 1 << 20, 24 << 20)
    shapes = [LayerShape(steps, batch, directions, (WeightShape(4, hidden, hidden),) * 2)] * layers
    return plan_pipeline(format, machine, shapes, plan_layers(format, machine, shapes))


def test_pipelines_are_for_long_narrow_stacks():
    assert pipeline(1000, 1, 32, layers=4, threads=2).items == (0, 0, 0, 0, 1, 1, 1, 1)
    assert pipeline(1000, 1, 32, layers=4, threads=4).items == (0, 0, 1, 1, 2, 2, 3, 3)
    assert pipeline(1000, 1, 32, layers=4, threads=1) is None
    assert pipeline(1000, 1, 32, layers=4, threads=4, directions=2) is None
    assert pipeline(3, 1, 32, layers=4, threads=4) is None
    assert pipeline(1000, 64, 32, layers=4, threads=4) is None
    assert pipeline(1000, 1, 1024, layers=4, threads=4) is None


@given(st.integers(1, 3000), st.integers(1, 8), st.integers(1, 200), st.integers(1, 8), st.integers(1, 64))
def test_every_pipeline_is_valid(steps, batch, hidden, layers, threads):
    if chosen := pipeline(steps, batch, hidden, layers, threads):
        assert len(chosen.items) == 2 * layers
        assert chosen.items[0] == 0 < chosen.items[-1] < threads
        assert {after - before for before, after in itertools.pairwise(chosen.items)} <= {0, 1}
        assert 1 <= chosen.chunk_steps <= steps


sizes = st.integers(1, 3000)


@given(sizes, sizes, sizes, st.integers(1, 2), st.integers(1, 64), st.sampled_from(list(TARGETS)))
def test_every_plan_is_valid(steps, batch, hidden, directions, threads, target):
    chosen = plan(steps, batch, hidden, directions, threads, target)
    assert 1 <= chosen.threads <= threads
    assert 1 <= chosen.split.slices <= batch
    assert 1 <= chosen.split.partitions <= chosen.items
    assert 1 <= chosen.chunk_steps <= steps
    assert chosen.block >= 1


def test_bands_are_for_few_rows_and_large_weights():
    assert [plan(50, batch, hidden).bands for batch, hidden in [(1, 1024), (4, 2048)]] == [8, 8]
    assert [plan(50, batch, hidden).bands for batch, hidden in [(1, 256), (4, 1024), (32, 2048)]] == [1, 1, 1]
    assert [plan(50, 1, hidden).bands for hidden in (360, 512)] == [1, 4]
    assert [plan(50, 1, hidden, threads=1).bands for hidden in (128, 256)] == [1, 2]


def test_a_tall_batch_through_small_weights_goes_in_thin_slices():
    for threads in (1, 2):
        chosen = plan(20, 2048, 64, threads=threads)
        assert chosen.threads == threads < chosen.split.slices
    assert plan(20, 2048, 512).split.slices <= 2


def test_a_batch_that_can_be_sliced_avoids_a_barrier():
    assert plan(100, 19, 144, target="avx2").split == Split(False, 2, 1)
