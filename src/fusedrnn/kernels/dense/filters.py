"""Filters on their way between a caller's array and strips: one strip of output channels, with a row for each weight.

The rows are in the order in which a staged window is read: by tap and then by input channel, in whole vectors.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusedrnn.jit.records import WORD, Address, Flag, Int, Nested, Pointer, Record, Words
from fusedrnn.jit.values import Value
from fusedrnn.kernels.dense.images import Tensor
from fusedrnn.kernels.dense.moving import Block, Rows, clear, load, store
from fusedrnn.kernels.dense.tasks import Local, local
from fusedrnn.kernels.strips import Format
from fusedrnn.runtime.memory import Arena


class Order(NamedTuple):
    """Of a window's numbers."""

    channels: int
    height: int
    width: int
    gapless: bool  # as in images.py: a row of the window is one run of numbers

    def run(self, format: Format) -> int:
        """Padded."""
        return format.padded(self.channels * self.width if self.gapless else self.channels)

    def depth(self, format: Format) -> int:
        return self.run(format) * self.height * (1 if self.gapless else self.width)

    def places(self, format: Format) -> NDArray[np.int64]:
        """By channel, row and column."""
        channel, row, column = np.indices(self[:3])
        run = self.run(format)
        found = row * run + column * self.channels if self.gapless else (row * self.width + column) * run
        return np.asarray(found + channel, np.int64)


class Tables:
    """Words that a job is given in one array."""

    def __init__(self, slot: int) -> None:
        self._slot, self.words = slot, np.zeros(1, np.int64)

    def add(self, words: NDArray[np.int64]) -> Address:
        address, self.words = Address(self._slot, self.words.nbytes), np.append(self.words, words)
        return address


class Filters(Record):
    base = Pointer()
    outputs = Int()
    output_stride = Int()
    run = Int()  # weights that are evenly spaced in the caller's array
    run_stride = Int()
    runs = Int()
    starts = Pointer()  # a table of each run's offset
    places = Pointer()  # a table of each weight's offset in the strip
    depth = Int()
    padded = Flag()
    strip = Nested(Local)

    def _runs(self, format: Format, strip: Value) -> Iterator[tuple[Block, Rows]]:
        first = strip * format.lanes
        for number in self.code.walk(0, self.runs, 1):
            corner = self.base + first * self.output_stride + self.code.load(number.type, self.starts + number * WORD)
            block = Block(
                corner, self.run_stride, self.output_stride, self.run, (self.outputs - first).at_most(format.lanes)
            )
            yield block, Rows(0, self.places + number * self.run * WORD)

    def load(self, format: Format, strip: Value, place: Value | None = None) -> None:
        """Into `place`, or else into `self.strip`."""
        matrix = self.strip.strips if place is None else self.strip.strips._replace(base=place)
        with self.code.when(self.padded):
            clear(self.code, format, matrix, 1, self.depth * format.vector.size)
        for block, rows in self._runs(format, strip):
            load(self.code, format, block, matrix, rows)

    def store(self, format: Format, strip: Value, add: Value) -> None:
        for block, rows in self._runs(format, strip):
            store(self.code, format, self.strip.strips, block, add, rows)


def filters(
    format: Format, workspace: Arena, tables: Tables, tensor: Tensor, order: Order, flipped: bool = False
) -> Words:
    offsets = np.tensordot(tensor.strides[1:], np.indices(tensor.shape[1:]), 1).ravel()
    places = order.places(format)[:, :: 1 - 2 * flipped, :: 1 - 2 * flipped].ravel() * format.vector.size
    by_address = offsets.argsort(kind="stable")
    offsets, places = offsets[by_address], places[by_address]
    gaps = np.diff(offsets, append=offsets[-1] + format.scalar.size)
    run = int(np.gcd.reduce(np.append(np.flatnonzero(gaps != gaps[0]) + 1, len(offsets))))
    return Filters.pack(
        base=Address(tensor.slot),
        outputs=tensor.shape[0],
        output_stride=tensor.strides[0],
        run=run,
        run_stride=int(gaps[0]),
        runs=len(offsets) // run,
        starts=tables.add(offsets[::run]),
        places=tables.add(places),
        depth=order.depth(format),
        padded=order.depth(format) > len(places),
        strip=local(format, workspace, order.depth(format), 1),
    )
