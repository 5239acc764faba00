"""Filters on their way between a caller's array and panels: one panel of output channels, with a row for each weight.

The rows are in the order in which a staged window is read: by tap and then by input channel, in whole vectors.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusedrnn.jit.records import WORD, Address, Constant, Data, Flag, Int, Nested, Pointer, Record
from fusedrnn.jit.values import Value
from fusedrnn.kernels.conv.images import Tensor
from fusedrnn.kernels.primitives.arithmetic import clear
from fusedrnn.kernels.primitives.copy import Block, RowPlaces, StridedCopy
from fusedrnn.kernels.primitives.panels import Format, WorkspacePanels, workspace_panels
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

    def k(self, format: Format) -> int:
        return self.run(format) * self.height * (1 if self.gapless else self.width)

    def places(self, format: Format) -> NDArray[np.int64]:
        """By channel, row and column."""
        channel, row, column = np.indices(self[:3])
        run = self.run(format)
        found = row * run + column * self.channels if self.gapless else (row * self.width + column) * run
        return np.asarray(found + channel, np.int64)


class Filters(Record):
    base = Pointer()
    outputs = Int()
    output_stride = Int()
    run = Int()  # weights that are evenly spaced in the caller's array
    run_stride = Int()
    runs = Int()
    starts = Constant()  # a table of each run's offset
    places = Constant()  # a table of each weight's offset in the panel
    k = Int()
    padded = Flag()
    panel = Nested(WorkspacePanels)

    def _runs(self, format: Format, panel: Value) -> Iterator[tuple[Block, RowPlaces]]:
        first = panel * format.lanes
        for number in self.code.do_range(0, self.runs, 1):
            corner = self.base + first * self.output_stride + self.code.load(number.type, self.starts + number * WORD)
            block = Block(
                corner, self.run_stride, self.output_stride, self.run, (self.outputs - first).minimum(format.lanes)
            )
            yield block, RowPlaces(0, self.places + number * self.run * WORD)

    def load(self, format: Format, panel: Value, place: Value | None = None) -> None:
        """Into `place`, or else into `self.panel`."""
        matrix = self.panel.panels if place is None else self.panel.panels._replace(base=place)
        with self.code.when(self.padded):
            clear(self.code, format, matrix, 1, self.k * format.vector.size)
        for block, rows in self._runs(format, panel):
            StridedCopy(format).load(self.code, block, matrix, rows)

    def store(self, format: Format, panel: Value, add: Value) -> None:
        for block, rows in self._runs(format, panel):
            StridedCopy(format).store(self.code, self.panel.panels, block, add, rows)


def filters(format: Format, workspace: Arena, tensor: Tensor, order: Order, flipped: bool = False) -> Data:
    offsets = np.tensordot(tensor.strides[1:], np.indices(tensor.shape[1:]), 1).ravel()
    places = order.places(format)[:, :: 1 - 2 * flipped, :: 1 - 2 * flipped].ravel() * format.vector.size
    by_address = offsets.argsort(kind="stable")
    offsets, places = offsets[by_address], places[by_address]
    gaps = np.diff(offsets, append=offsets[-1] + format.scalar.size)
    run = int(np.gcd.reduce(np.append(np.flatnonzero(gaps != gaps[0]) + 1, len(offsets))))
    return Filters.of(
        base=Address(tensor.buffer),
        outputs=tensor.shape[0],
        output_stride=tensor.strides[0],
        run=run,
        run_stride=int(gaps[0]),
        runs=len(offsets) // run,
        starts=offsets[::run],
        places=places,
        k=order.k(format),
        padded=order.k(format) > len(places),
        panel=workspace_panels(format, workspace, order.k(format), 1),
    )
