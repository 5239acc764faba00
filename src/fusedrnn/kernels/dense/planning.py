"""What a convolution's pass is, what it should cost, and how its work is split."""

import math
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple, TypeAlias

from fusedrnn.jit.records import Words
from fusedrnn.kernels.costs import Machine
from fusedrnn.kernels.dense.filters import Tables
from fusedrnn.kernels.dense.images import Pair, Tensor
from fusedrnn.kernels.dense.tasks import Task, multiply_add_cycles, threads_for
from fusedrnn.kernels.job import FIRST_SLOT, Chain, Job, Scratch
from fusedrnn.kernels.strips import Format
from fusedrnn.runtime import debug
from fusedrnn.runtime.memory import Arena

X_SLOT, W_SLOT, Y_SLOT, _TABLE_SLOT = range(FIRST_SLOT, FIRST_SLOT + 4)

Pass: TypeAlias = Literal["forward", "data", "weights"]

_TRANSFORM_CYCLES = 5  # for a vector at one point, with its way through memory
_LARGE_SUMS = 2 << 20  # threads share out the channels of such a gradient, rather than keep one each


class Convolution(NamedTuple):
    """The array that the pass writes, x's gradient say, stands in its place."""

    x: Tensor
    w: Tensor
    y: Tensor
    stride: Pair
    padding: Pair
    kind: Pass
    add: bool


def estimated_cycles(format: Format, call: Convolution, tile: int) -> float:
    """With Winograd's tiles of that side, or 0 for none."""
    results, weights = math.prod(call.y.shape), math.prod(call.w.shape)
    if not tile:
        return multiply_add_cycles(format, results * math.prod(call.w.shape[1:])) * 1.1 + results + weights
    batch, _, height, width = (call.x if call.kind == "data" else call.y).shape
    outputs, inputs, points = format.strips(call.w.shape[0]), format.strips(call.w.shape[1]), (tile + 2) ** 2
    tiles, vectors = batch * math.ceil(height / tile) * math.ceil(width / tile), outputs * inputs * format.lanes
    moved = points * (tiles * (inputs + outputs) + 3 * vectors)
    return points * tiles * vectors / 2 * 1.1 + moved * _TRANSFORM_CYCLES + results


def best_tile(format: Format, call: Convolution, tiles: tuple[int, ...]) -> int:
    return min(tiles, key=lambda tile: estimated_cycles(format, call, tile))


class Split(NamedTuple):
    blocks: int
    block_rows: int  # the most
    parts: int  # of the channels that are written
    groups: int  # each sums the weights' gradient over some blocks, or takes some images for the data's


class Builder:
    """Collects a job's memory, and then makes it."""

    def __init__(self, format: Format, call: Convolution, tile: int, machine: Machine) -> None:
        self.format, self.l2_bytes, self._kind = format, machine.l2_bytes, call.kind
        self._cycles = estimated_cycles(format, call, tile)
        self.threads = threads_for(self._cycles, machine.threads)
        self.scratch, self.workspace, self.tables = Scratch(), Arena(), Tables(_TABLE_SLOT)

    def split(self, rows: int, width: int, wanted: int, strips: int, weight_bytes: int) -> Split:
        """Of `rows` rows of windows, into blocks of about `wanted` windows."""
        threads, blocks = self.threads, math.ceil(rows / max(1, round(wanted / width)))
        parts = groups = 1
        if self._kind == "weights":
            groups = 1 if weight_bytes > _LARGE_SUMS and strips >= threads else min(threads, rows)
            parts, blocks = min(strips, threads // groups), min(rows, math.ceil(blocks / groups) * groups)
        elif weight_bytes > self.l2_bytes and blocks < 4 * threads and (blocks % threads or rows < threads):
            parts = min(strips, threads // math.gcd(blocks, threads))
        else:
            blocks = min(rows, math.ceil(blocks / threads) * threads)
        split = Split(blocks, math.ceil(rows / blocks), parts, groups)
        debug.log(f"convolution, {self._kind}, {threads} threads: {split}")
        return split

    def job(
        self, pack: Callable[..., Words], main: tuple[Task, int], filters: tuple[Task, int], weight_bytes: int
    ) -> Callable[..., None]:
        """It takes x, w and y. Each task comes with its units; that of the `filters` packs or unpacks them."""
        sums = self._kind == "weights"
        work = [main[0].chain(pack, main[1], self._cycles, self.threads, in_turn=sums)]
        moving = [filters[0].chain(pack, filters[1], weight_bytes, self.threads)]
        waves: Sequence[Sequence[Chain]] = [work, moving] if sums else [moving, work]
        job, tables = Job(waves, self.threads, self.scratch, self.workspace.size), self.tables.words
        return lambda x, w, y: job.run(x, w, y, tables)
