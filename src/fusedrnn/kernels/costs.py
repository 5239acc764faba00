"""Estimates the cycles that a layer takes when it is split in a given way.

The constants describe a typical server core, and need only be right to within a factor of two or so.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fusedrnn.kernels.product import cycles_for_each_k, tiles_for
from fusedrnn.kernels.strips import Format
from fusedrnn.kernels.weights import WeightShape

_L2_BYTES_PER_CYCLE, _L3_BYTES_PER_CYCLE = 32, 8
L2_USABLE = 0.8
_EQUATION_CYCLES = 16  # for a vector of one gate
_SKIPPED_PRODUCT_CYCLES = 2  # likewise
_PHASE_CYCLES = 150
_PACKING_CYCLES, _IN_PLACE_CYCLES, _SUM_ACROSS_CYCLES = 5, 0.2, 2  # for a vector of weights; the last, for a lane
_BARRIER_CYCLES, _BARRIER_CYCLES_PER_THREAD = 800, 100
_EXCHANGE_BYTES_PER_CYCLE = 4  # of state that another core wrote
# Cores that are far apart are several times slower at that. A batch of so many rows loses little by avoiding the risk.
_CAUTIOUS_FROM_ROWS, _CAUTIOUS_BYTES_PER_CYCLE = 16, 1
WAKE_CYCLES, _WAKE_CYCLES_PER_THREAD = 40_000, 10_000
HAND_OVER_CYCLES = 3000  # to a helper that is awake
SMALL_CHUNK, LARGE_CHUNKS = 48, (192, 384)  # in tokens


class Machine(NamedTuple):
    threads: int
    l2_bytes: int


class Work(NamedTuple):
    """One layer."""

    steps: int
    batch: int
    directions: int
    weights: tuple[WeightShape, ...]  # the input's, and then each stage's
    training: bool = False
    ragged: bool = False
    whole_rows: bool = False  # the equations take means, so one thread must have all of a row's units
    resets: bool = False


class Split(NamedTuple):
    together: bool  # the directions run side by side
    slices: int  # of the batch
    shares: int  # of the units


def cycles_to_wake(threads: int, work: Work) -> int:
    """Inference hopes that helpers are awake, since its race can go back to one thread's plan. Training's cannot."""
    if threads == 1:
        return 0
    if work.training:
        return WAKE_CYCLES + _WAKE_CYCLES_PER_THREAD * threads
    return 2 * HAND_OVER_CYCLES + _WAKE_CYCLES_PER_THREAD * (threads - 1)


def cycles_of_a_stream(format: Format, machine: Machine, work: Work, split: Split, layers: int) -> float:
    rows, shapes = math.ceil(work.batch / split.slices), work.weights
    cached = min(1, L2_USABLE * machine.l2_bytes / layers / bytes_of_a_share(format, shapes, split))
    return sum(cycles_of_a_product(format, rows, shape, split, cached) for shape in shapes) + sum(
        rows * _own_strips(format, shape, split) * _EQUATION_CYCLES + _phase_cycles(format, rows, shape, split)
        for shape in shapes[1:]
    )


def packing_pays(format: Format, work: Work) -> bool:
    """For each vector of gates and each token, reading weights in place costs a sum across lanes and slower loads."""
    depth = min(shape.depth for shape in work.weights if not shape.skipped)
    excess = _IN_PLACE_CYCLES * depth + _SUM_ACROSS_CYCLES * format.lanes
    return work.steps * work.batch * excess > _PACKING_CYCLES * depth


def threads_worth_waking(cycles: float, most: int) -> int:
    return int(max(1, min(most, cycles / (2 * WAKE_CYCLES))))


def _own_strips(format: Format, shape: WeightShape, split: Split) -> int:
    return math.ceil(format.strips(shape.units) / split.shares) * shape.gates


def bytes_of_a_share(format: Format, shapes: Sequence[WeightShape], split: Split) -> int:
    return sum(_own_strips(format, shape, split) * shape.strip_bytes(format) for shape in shapes)


def fits_l2(format: Format, machine: Machine, shapes: Sequence[WeightShape], split: Split) -> bool:
    return bytes_of_a_share(format, shapes, split) <= L2_USABLE * machine.l2_bytes


def fetches_input_weights(format: Format, machine: Machine, work: Work, split: Split) -> bool:
    """Into the L2 cache, for every chunk."""
    return not work.weights[0].skipped and not fits_l2(format, machine, work.weights, split)


def stretch(format: Format, machine: Machine, work: Work, split: Split) -> int:
    """A ragged batch's chunks are partly empty, which matters where each one fetches all weights from afar."""
    return 2 if work.ragged and bytes_of_a_share(format, work.weights, split) > 2 * machine.l2_bytes else 1


def even_chunk(steps: int, longest: int) -> int:
    return math.ceil(steps / math.ceil(steps / longest))


def steps_in_a_chunk(format: Format, machine: Machine, work: Work, split: Split) -> int:
    """Short, unless input weights must be fetched. Then long enough to repay that, while its input still fits."""
    tokens = SMALL_CHUNK
    if fetches_input_weights(format, machine, work, split):
        fitting = machine.l2_bytes * 2 // (5 * work.weights[0].depth * format.scalar.size)
        tokens = min(max(fitting, LARGE_CHUNKS[0]), LARGE_CHUNKS[1]) * stretch(format, machine, work, split)
    return even_chunk(work.steps, max(1, round(tokens / math.ceil(work.batch / split.slices))))


def cycles_of_a_product(format: Format, rows: int, shape: WeightShape, split: Split, cached: float) -> float:
    """`cached` is the part of the weights that is found in the L2 cache."""
    if shape.skipped:
        return rows * _own_strips(format, shape, split) * _SKIPPED_PRODUCT_CYCLES
    tiles = tiles_for(format, shape.precision)
    arithmetic = cycles_for_each_k(tiles, rows, _own_strips(format, shape, split)) * shape.depth
    fetching = bytes_of_a_share(format, [shape], split) * (
        cached / _L2_BYTES_PER_CYCLE + (1 - cached) / _L3_BYTES_PER_CYCLE
    )
    return max(arithmetic, fetching) + min(arithmetic, fetching) / 4


def _phase_cycles(format: Format, rows: int, shape: WeightShape, split: Split) -> float:
    if split.shares == 1:
        return _PHASE_CYCLES
    width = shape.units if shape.skipped else shape.depth
    exchanged = rows * width * format.scalar.size * (split.shares - 1) / split.shares
    pace = _CAUTIOUS_BYTES_PER_CYCLE if rows >= _CAUTIOUS_FROM_ROWS else _EXCHANGE_BYTES_PER_CYCLE
    return _BARRIER_CYCLES + _BARRIER_CYCLES_PER_THREAD * split.shares + exchanged / pace


def cycles_of_a_step(format: Format, machine: Machine, work: Work, split: Split) -> float:
    rows, stages = math.ceil(work.batch / split.slices), work.weights[1:]
    cached = min(1, L2_USABLE * machine.l2_bytes / max(1, bytes_of_a_share(format, stages, split)))
    return sum(
        cycles_of_a_product(format, rows, shape, split, cached)
        + rows * _own_strips(format, shape, split) * _EQUATION_CYCLES
        + _phase_cycles(format, rows, shape, split)
        for shape in stages
    )


def cycles_of_a_chain(format: Format, machine: Machine, work: Work, split: Split) -> float:
    chunk_steps = steps_in_a_chunk(format, machine, work, split)
    tokens = chunk_steps * math.ceil(work.batch / split.slices)
    cached = not fetches_input_weights(format, machine, work, split)
    chunk = cycles_of_a_product(format, tokens, work.weights[0], split, cached)
    chunk += _phase_cycles(format, tokens, work.weights[0], split)
    if not cached:  # the input weights have pushed the others out
        chunk += min(bytes_of_a_share(format, work.weights[1:], split), machine.l2_bytes) / _L3_BYTES_PER_CYCLE / 2
    # Each slice sums parameter gradients of its own, which are written and later read; this is the forward's third.
    sums = bytes_of_a_share(format, work.weights, split) / _L3_BYTES_PER_CYCLE * work.training
    return work.steps * (chunk / chunk_steps + cycles_of_a_step(format, machine, work, split)) + sums
