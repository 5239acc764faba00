"""Chooses how to split a layer's work, by the estimates of costs.py.

Of these choices only bands change an output's rounding. Chunks and slices change that of parameters' gradients, and
with bands, chunks change that of all gradients.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from fusedrnn.kernels.costs import (
    HAND_OVER_CYCLES,
    L2_USABLE,
    LARGE_CHUNKS,
    SMALL_CHUNK,
    WAKE_CYCLES,
    Machine,
    Split,
    Work,
    bytes_of_a_share,
    cycles_of_a_chain,
    cycles_of_a_product,
    cycles_of_a_step,
    cycles_of_a_stream,
    cycles_to_wake,
    even_chunk,
    fetches_input_weights,
    fits_l2,
    steps_in_a_chunk,
    stretch,
)
from fusedrnn.kernels.product import cycles_for_each_k, tiles_for
from fusedrnn.kernels.strips import Format
from fusedrnn.kernels.tiles import Tiles

_CHUNK_MEETING_CYCLES = 1000  # in a pipeline
_ITEM_CYCLES = 15_000  # a smaller item is not worth a claim
_STEP_ITEM_CYCLES = 60_000  # these also cut tiles short
_LONG_STEP_CYCLES = 1e7  # even one thread has items then, to see Ctrl-C between them
_MOST_ITEMS_PER_SHARE = 32
_BANDS_FROM_L2S = {2: 0.7, 4: 1.5, 8: 4}  # by the size of a thread's weights, in L2 caches
_BLOCKS_IN_A_BAND_ITEM = 2
_MOST_BANDED_ROWS, _FEWEST_BANDED_STEPS = 4, 4
_L3_BYTES = 24 << 20
_ROWS_OF_A_GOOD_SLICE = 4  # slices that fill their tiles never meet, and are perfectly balanced
_L2_FOR_A_STEP, _THINNEST_SLICE, _MOST_TURNS = 0.25, 48, 8
_LARGEST_BLOCK = 8
_WORKSPACE_BYTES = 12 << 10  # a block's products should stay in the L1 cache


class Plan(NamedTuple):
    split: Split
    threads: int
    items: int
    chunk_steps: int
    block: int
    prefetch: tuple[bool, ...]  # for each weight matrix
    chain_cycles: float  # the work of one direction and slice
    bands: int  # of the recurrence, a power of two; see bands.py
    band_items: int


class Pipeline(NamedTuple):
    """See pipeline.py."""

    items: tuple[int, ...]  # for each station
    chunk_steps: int


def plan_layers(format: Format, machine: Machine, layers: Sequence[Work]) -> list[Plan]:
    """Planning costs as much as a small call, so sequences of about the same length share a plan."""
    steps = layers[0].steps
    spare_bits = max(0, steps.bit_length() - 3)
    rounded = -(-steps >> spare_bits) << spare_bits
    return [
        plan._replace(chunk_steps=even_chunk(steps, plan.chunk_steps), chain_cycles=plan.chain_cycles * steps / rounded)
        for plan in _best_plans(format, machine, tuple(work._replace(steps=rounded) for work in layers))
    ]


@lru_cache(maxsize=1024)
def _best_plans(format: Format, machine: Machine, layers: tuple[Work, ...]) -> list[Plan]:
    """Threads are woken once for all layers, and only if that pays."""
    choices = []
    for threads in _thread_counts(machine.threads):
        best = [min(_estimates(format, machine._replace(threads=threads), work)) for work in layers]
        choices.append(
            (sum(cycles for cycles, _ in best) + cycles_to_wake(threads, layers[0]), [split for _, split in best])
        )
        if choices[0][0] < cycles_to_wake(2, layers[0]):
            break
    return [_in_thin_slices(format, machine, work, split) for work, split in zip(layers, min(choices)[1], strict=True)]


def _in_thin_slices(format: Format, machine: Machine, work: Work, split: Split) -> Plan:
    """A thread takes several slices in turn if a step's input and gates would crowd small weights out of its cache."""
    plan, rows, first = _refine(format, machine, work, split), work.batch // split.slices, work.weights[0]
    step_bytes = rows * (first.depth + first.gates * first.units) * format.scalar.size
    turns = min(math.ceil(step_bytes / (_L2_FOR_A_STEP * machine.l2_bytes)), rows // _THINNEST_SLICE, _MOST_TURNS)
    if turns < 2 or work.training or split.shares > 1 or not fits_l2(format, machine, work.weights, split):
        return plan
    return _refine(format, machine, work, split._replace(slices=split.slices * turns))._replace(threads=plan.threads)


def plan_pipeline(format: Format, machine: Machine, layers: Sequence[Work], plans: Sequence[Plan]) -> Pipeline | None:
    """If one should beat these plans. Training's backward pass follows their split, so there they must have none."""
    first, threads = layers[0], max(plan.threads for plan in plans)
    to_beat = sum(plan.chain_cycles * plan.split.slices / plan.threads for plan in plans)
    to_beat += cycles_to_wake(threads, first)
    if first.directions > 1 or (first.training and threads > 1) or to_beat < 2 * WAKE_CYCLES:
        return None
    if first.batch >= _ROWS_OF_A_GOOD_SLICE * machine.threads:
        return None
    stations = [station for work in layers for station in _stations(format, machine, work)]
    choices = []
    for count in _thread_counts(min(machine.threads, len(stations)))[1:]:
        items = _balanced([cycles for cycles, _ in stations], count)
        loads = [[station for station, own in zip(stations, items, strict=True) if own == item] for item in set(items)]
        if any(sum(size for _, size in load) > L2_USABLE * machine.l2_bytes for load in loads):
            continue
        paces = [sum(cycles for cycles, _ in load) for load in loads]
        meeting, filling = _CHUNK_MEETING_CYCLES, max(1, sum(paces) - max(paces))
        steps = min(math.sqrt(first.steps * meeting / filling), LARGE_CHUNKS[0] / first.batch)
        steps = even_chunk(first.steps, math.ceil(steps / 4) * 4)  # whole tiles
        cycles = first.steps * (max(paces) + meeting / steps) + steps * filling + cycles_to_wake(len(loads), first)
        choices.append((cycles, Pipeline(items, steps)))
    return min(choices)[1] if choices and min(choices)[0] < to_beat else None


def pipelined_plans(format: Format, machine: Machine, layers: Sequence[Work], pipeline: Pipeline) -> list[Plan]:
    plans = [_refine(format, machine, work, Split(False, 1, 1)) for work in layers]
    return [
        plan._replace(chunk_steps=pipeline.chunk_steps, prefetch=(False,) * len(plan.prefetch), bands=1)
        for plan in plans
    ]


def _stations(format: Format, machine: Machine, work: Work) -> list[tuple[float, int]]:
    """The cycles for a step, and the bytes of weights: of the input product, and of the rest."""
    whole = Split(False, 1, 1)
    product = cycles_of_a_product(format, 4 * work.batch, work.weights[0], whole, cached=1) / 4
    sizes = (bytes_of_a_share(format, shapes, whole) for shapes in (work.weights[:1], work.weights[1:]))
    return list(zip((product, cycles_of_a_step(format, machine, work, whole)), sizes, strict=True))


def _balanced(costs: Sequence[float], count: int) -> tuple[int, ...]:
    """Numbers at most `count` runs of near-equal cost: each goes where its middle falls."""
    middles = (end - cost / 2 for cost, end in zip(costs, itertools.accumulate(costs), strict=True))
    places = [int(middle * count / sum(costs)) for middle in middles]
    places[0], places[-1] = 0, count - 1
    return tuple(map(sorted(set(places)).index, places))


def plan_steps(format: Format, machine: Machine, layers: Sequence[Work]) -> list[Plan]:
    """For a stream. Its helpers are usually still awake, and where they are not, the job's race finds that out."""
    choices = []
    for threads in _thread_counts(machine.threads):
        own = machine._replace(threads=threads)
        best = [
            min((cycles_of_a_stream(format, own, w, s, len(layers)), s) for s in _splits(format, own, w))
            for w in layers
        ]
        choices.append((sum(cycles for cycles, _ in best) + HAND_OVER_CYCLES * (threads - 1) ** 0.5, best))
    return [
        (plan := _refine(format, machine, work, split))._replace(
            items=split.shares, chain_cycles=cycles * split.shares, prefetch=plan.prefetch[:1] * len(work.weights)
        )
        for work, (cycles, split) in zip(layers, min(choices)[1], strict=True)
    ]


def backward_plan(format: Format, machine: Machine, work: Work, forward: Plan, save_memory: bool) -> Plan:
    """The forward pass's split, which the tape is laid out for. Its products have one gate and are much deeper."""
    split, rows = forward.split, math.ceil(work.batch / forward.split.slices)
    smallest = _smallest_block(tiles_for(format), rows, gates=1)
    own_blocks = format.strips(work.weights[0].units) // split.shares // smallest
    fits = fits_l2(format, machine, work.weights * 2, split)  # with their gradients
    room_for_panels = (
        4 * smallest * max(s.reverse(format).depth for s in work.weights[1:]) * format.vector.size <= machine.l2_bytes
    )
    tokens = 2 * SMALL_CHUNK if fits else LARGE_CHUNKS[0 if save_memory else 1] * stretch(format, machine, work, split)
    block = smallest * max(1, _WORKSPACE_BYTES // (3 * smallest * rows * format.vector.size))
    return forward._replace(
        items=split.shares * max(1, min(own_blocks, forward.items // split.shares)),
        chunk_steps=even_chunk(work.steps, max(1, round(tokens / rows))),
        block=forward.block if work.whole_rows else block,
        prefetch=(not fits, *(wanted and room_for_panels for wanted in forward.prefetch[1:])),
        chain_cycles=2 * forward.chain_cycles,
        bands=max(min(forward.bands, 2), forward.bands // 2),  # with one gate, narrow ones would not fill a tile
    )


def column_parts(format: Format, machine: Machine, work: Work, backward: Plan) -> int:
    """The items of the input's gradient form a grid. It is best with blocks as tall as stay in the L2 cache."""
    shape = work.weights[0]
    tokens = backward.chunk_steps * math.ceil(work.batch / backward.split.slices)
    fitting = max(SMALL_CHUNK, machine.l2_bytes // (2 * shape.strips(format) * format.vector.size))
    most = min(backward.items / math.ceil(tokens / fitting), format.strips(shape.depth) / 3)
    return max(parts for parts in range(1, max(1, int(most)) + 1) if backward.items % parts == 0)


def even_items(cycles: float, pieces: int, threads: int) -> tuple[int, int]:
    """Items and shares for one phase of independent `pieces`."""
    items = int(max(1, min(pieces, cycles / _ITEM_CYCLES, threads * _MOST_ITEMS_PER_SHARE)))
    return (items, min(items, threads)) if threads > 1 else (1, 1)


def _thread_counts(most: int) -> list[int]:
    return sorted({most, *(2**power for power in range(most.bit_length()))})


def _estimates(format: Format, machine: Machine, work: Work) -> Iterator[tuple[float, Split]]:
    for split in _splits(format, machine, work):
        yield cycles_of_a_chain(format, machine, work, split) * (1 if split.together else work.directions), split


def _splits(format: Format, machine: Machine, work: Work) -> Iterator[Split]:
    unit_strips = 1 if work.whole_rows else format.strips(work.weights[0].units)
    for together in {False, work.directions > 1 and machine.threads > 1}:
        threads = machine.threads // work.directions if together else machine.threads
        for slices in {min(work.batch, count) for count in range(1, threads + 1) if threads % count == 0}:
            yield Split(together, slices, min(unit_strips, threads // slices))


def _refine(format: Format, machine: Machine, work: Work, split: Split) -> Plan:
    rows, chunk_steps = math.ceil(work.batch / split.slices), steps_in_a_chunk(format, machine, work, split)
    threads = (work.directions if split.together else 1) * split.slices * split.shares
    recurrent = next((shape for shape in work.weights[1:] if shape.gates), work.weights[0])
    smallest = _smallest_block(tiles_for(format, recurrent.precision), rows, recurrent.gates)
    block = smallest * max(1, _WORKSPACE_BYTES // (smallest * rows * work.weights[0].gates * format.vector.size))

    # With several items in a share, a thread that is ahead can relieve one that is behind.
    own_blocks = format.strips(work.weights[0].units) // split.shares // smallest
    step_cycles = cycles_of_a_step(format, machine, work, split)
    worthwhile = int(step_cycles / _STEP_ITEM_CYCLES) if threads > 1 or step_cycles > _LONG_STEP_CYCLES else 1
    items = split.shares * max(1, min(own_blocks, worthwhile, _MOST_ITEMS_PER_SHARE))

    if work.whole_rows:
        items, block = 1, format.strips(work.weights[0].units)

    prefetch = [fetches_input_weights(format, machine, work, split)]
    prefetch += [not fits_l2(format, machine, work.weights[1:], split)] * (len(work.weights) - 1)
    cycles = cycles_of_a_chain(format, machine, work, split) * split.shares
    bands = _bands(format, machine, work, split)
    band_items = split.shares * max(1, min(items // split.shares, own_blocks // bands // _BLOCKS_IN_A_BAND_ITEM))
    return Plan(split, threads, items, chunk_steps, block, tuple(prefetch), cycles, bands, band_items)


def _bands(format: Format, machine: Machine, work: Work, split: Split) -> int:
    """They pay where fetching is slower than arithmetic: for one row from the L3 cache, or for a few from memory."""
    rows, own_bytes = math.ceil(work.batch / split.slices), bytes_of_a_share(format, work.weights[1:], split)
    if len(work.weights) > 2 or work.ragged or work.steps < _FEWEST_BANDED_STEPS or rows > _MOST_BANDED_ROWS:
        return 1
    if work.whole_rows or work.resets:
        return 1
    if work.weights[1].precision == "int8":  # rounding a state would magnify the bands' other order of sums
        return 1
    if rows > 1 and own_bytes * split.shares <= _L3_BYTES:
        return 1
    dear = split.shares > 1 or work.weights[1].precision == "float16"  # barriers or widening outweigh a small gain
    if dear and own_bytes <= _BANDS_FROM_L2S[4] * machine.l2_bytes:
        return 1
    return max((bands for bands, size in _BANDS_FROM_L2S.items() if own_bytes > size * machine.l2_bytes), default=1)


@lru_cache(maxsize=1024)
def _smallest_block(tiles: Tiles, rows: int, gates: int) -> int:
    """The fewest strips of units that fill good tiles, and give the equations several vectors to overlap."""
    sizes = range(math.ceil(max(4 / rows, 3 / gates)), _LARGEST_BLOCK + 1)
    costs = {size: cycles_for_each_k(tiles, rows, size * gates) / size for size in sizes}
    return min(size for size in sizes if costs[size] <= 1.04 * min(costs.values()))
