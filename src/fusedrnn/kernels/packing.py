"""Moves parameters between the caller's layout, (gates * units, depth), and the packed ones of weights.py.

All three tasks go over the same squares of lanes x lanes weights. An item is a range of units.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fusedrnn.jit.builder import Code, Module, Signature
from fusedrnn.jit.records import Int, Many, Pointer, Record
from fusedrnn.jit.values import Value
from fusedrnn.kernels.scheduler import TASK
from fusedrnn.kernels.strips import Format, Span, Strips, transposed
from fusedrnn.kernels.transfer import ADD, WRITE
from fusedrnn.kernels.weights import Weights

ABSENT = -1  # a mode, beside WRITE and ADD
PACK, PACK_REVERSE, UNPACK = "pack_weights", "pack_reverse_weights", "unpack_gradients"


class Packing(Record):
    """The tasks' arguments."""

    weight = Pointer()  # C-contiguous
    weight_mode = Int()
    bias = Pointer()
    bias_mode = Int()
    gates = Int()
    units = Int()
    depth = Int()
    count = Int()
    packed = Many(Weights)  # one; or to unpack, partial sums of the gradients, which are added in order


def packing_task(name: str, format: Format) -> Signature:
    return TASK._replace(name=f"{name}_{format.suffix}")


class _Band(NamedTuple):
    """A vector's worth of the caller's rows, which is one strip of the packed matrix."""

    code: Code
    format: Format
    packing: Packing
    strip: Value
    first_row: Value
    real_rows: Value
    spare: Value  # room for a square, through which those at an edge go

    @property
    def bias(self) -> tuple[Value, Value]:
        """The caller's address, and a mask that is empty if there is no bias."""
        count = self.packing.bias_mode.equals(ABSENT).select(0, self.real_rows)
        address = self.packing.bias + self.first_row * self.format.scalar.size
        return address, self.code.first_lanes(count, self.format.lanes)

    def columns(self) -> Iterator[Value]:
        return self.code.walk(0, self.packing.depth, self.format.lanes)

    def load(self, column: Value) -> list[Value]:
        """The square's rows, padded with zeros."""
        corner, stride = self._locate(column)
        for theirs, spare, mask in self._rows_of_an_edge(column):
            self.code.store(self.code.load(self.format.vector, theirs, mask), spare)
        return [self.code.load(self.format.vector, corner + stride * row) for row in range(self.format.lanes)]

    def store(self, column: Value, rows: list[Value]) -> None:
        corner, stride = self._locate(column)
        for row, value in enumerate(rows):
            self.code.store(value, corner + stride * row)
        for theirs, spare, mask in self._rows_of_an_edge(column):
            self.code.store(self.code.load(self.format.vector, spare), theirs, mask)

    def _at_edge(self, column: Value) -> Value:
        return (self.real_rows < self.format.lanes) | (self.packing.depth - column < self.format.lanes)

    def _address(self, row: Value | int, column: Value) -> Value:
        return self.packing.weight + ((self.first_row + row) * self.packing.depth + column) * self.format.scalar.size

    def _locate(self, column: Value) -> tuple[Value, Value]:
        edge, row_bytes = self._at_edge(column), self.packing.depth * self.format.scalar.size
        return edge.select(self.spare, self._address(0, column)), edge.select(self.format.vector.size, row_bytes)

    def _rows_of_an_edge(self, column: Value) -> Iterator[tuple[Value, Value, Value]]:
        code, lanes = self.code, self.format.lanes
        with code.when(self._at_edge(column)):
            for row in code.walk(0, lanes, 1):
                mask = code.first_lanes((row < self.real_rows).select(self.packing.depth - column, 0), lanes)
                yield self._address(row, column), self.spare + row * self.format.vector.size, mask


@contextmanager
def _for_each_band(module: Module, format: Format, name: str) -> Iterator[_Band]:
    with module.function(packing_task(name, format)) as code:
        address, arrays, _, _, item, items, *_ = code.arguments
        packing, lanes, spare = Packing(code, address, arrays), format.lanes, code.stack(format.vector, format.lanes)
        gates, units = packing.gates, packing.units
        for unit_strip in code.range(*Span(code.constant(0), units.divided_up(lanes)).part(item, items)):
            for gate in code.walk(0, gates, 1):
                unit = unit_strip * lanes
                yield _Band(code, format, packing, unit_strip * gates + gate, gate * units + unit, units - unit, spare)


def _store_square(code: Code, rows: list[Value], corner: Value) -> None:
    for row, value in enumerate(rows):
        code.store(value, corner + row * value.type.size)


def define_packing(module: Module, format: Format) -> None:
    with _for_each_band(module, format, PACK) as band:
        strip = _pack_bias(band).from_strip(band.strip)
        for column in band.columns():
            _store_square(band.code, transposed(band.load(column)), strip.from_row(column, format).base)


def define_reverse_packing(module: Module, format: Format) -> None:
    with _for_each_band(module, format, PACK_REVERSE) as band:
        rows = _pack_bias(band).from_row(band.strip * format.lanes, format)
        for column in band.columns():
            _store_square(band.code, band.load(column), rows.from_strip(column // format.lanes).base)


def _pack_bias(band: _Band) -> Strips:
    """Returns the matrix that is still to be packed."""
    packed, vector = band.packing.packed[0], band.format.vector
    band.code.store(band.code.load(vector, *band.bias), packed.bias + band.strip * vector.size)
    return packed.matrix.strips


def define_unpacking(module: Module, format: Format) -> None:
    vector = format.vector
    with _for_each_band(module, format, UNPACK) as band:
        code, packing = band.code, band.packing
        with code.when(packing.bias_mode.differs(ABSENT)):
            total = code.variable(0, vector)
            for index in code.walk(0, packing.count, 1):
                total.value += code.load(vector, packing.packed[index].bias + band.strip * vector.size)
            with code.when(packing.bias_mode.equals(ADD)):
                total.value += code.load(vector, *band.bias)
            code.store(total.value, *band.bias)

        with code.when(packing.weight_mode.differs(ABSENT)):
            for column in band.columns():
                square = [code.variable(0, vector) for _ in range(format.lanes)]
                for index in code.walk(0, packing.count, 1):
                    corner = packing.packed[index].matrix.strips.from_strip(band.strip).from_row(column, format).base
                    for row, total in enumerate(square):
                        total.value += code.load(vector, corner + row * vector.size)
                for total, value in zip(square, transposed([total.value for total in square]), strict=True):
                    total.value = value
                with code.when(packing.weight_mode.differs(WRITE)):
                    for total, value in zip(square, band.load(column), strict=True):
                        total.value += value
                band.store(column, [total.value for total in square])
