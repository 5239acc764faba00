"""Moves a block of a caller's matrix, of any strides, into strips and back. No byte outside the block is touched."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from fusedrnn.jit.builder import Code, Module, Signature
from fusedrnn.jit.library import Unit
from fusedrnn.jit.records import WORD
from fusedrnn.jit.values import BOOL, INT, PTR, Operand, Value
from fusedrnn.kernels.strips import Format, Strips, transposed


class Block(NamedTuple):
    """Of a caller's array. Strides are in bytes, and it has at least one row and one column."""

    base: Value
    row_stride: Operand
    column_stride: Operand
    rows: Operand
    columns: Operand


class Rows(NamedTuple):
    """Where each row is in a strip: at `table[row]` bytes, or if that is null at `row * pitch`."""

    pitch: Operand
    table: Operand = 0


def load(code: Code, format: Format, block: Block, matrix: Strips, rows: Rows | None = None) -> None:
    """Padding becomes 0. Rows are written in order, so they may overlap the next one's place."""
    code.call(_signature("load", format), *block, *matrix, *(rows or Rows(format.vector.size)), False)


def store(code: Code, format: Format, matrix: Strips, block: Block, add: Operand, rows: Rows | None = None) -> None:
    code.call(_signature("store", format), *block, *matrix, *(rows or Rows(format.vector.size)), add)


def clear(code: Code, format: Format, matrix: Strips, strips: Operand, size: Operand) -> None:
    """The first `size` bytes of each strip, rounded up to whole vectors."""
    for strip in code.range(0, strips):
        for offset in code.range(0, size, format.vector.size):
            code.store(code.constant(0, format.vector), matrix.from_strip(strip).base + offset)


def moving_unit(format: Format) -> Unit:
    return Unit(f"moving_{format.suffix}", format.target, partial(_define, format=format))


def _signature(name: str, format: Format) -> Signature:
    return Signature(f"{name}_block_{format.suffix}", (PTR, INT, INT, INT, INT, PTR, INT, INT, PTR, BOOL))


def _define(module: Module, format: Format) -> None:
    for name in ("load", "store"):
        with module.function(_signature(name, format)) as code:
            mover = _Mover(code, format, loads=name == "load")
            for is_so, move in [
                (mover.column_stride.equals(format.scalar.size), mover.by_rows),
                (mover.row_stride.equals(format.scalar.size), mover.by_squares),
            ]:
                with code.when(is_so):
                    move()
                    code.leave()
            mover.by_elements()


class _Mover:
    def __init__(self, code: Code, format: Format, loads: bool) -> None:
        self.code, self.format, self.loads = code, format, loads
        self.base, self.row_stride, self.column_stride, self.rows, self.columns, *rest = code.arguments
        self.matrix, self.pitch, self.table, self.add = Strips(*rest[:2]), *rest[2:]

    def _offset(self, row: Value) -> Value:
        offset = self.code.variable(row * self.pitch)
        with self.code.when(self.table.differs(0)):
            offset.value = self.code.load(INT, self.table + row * WORD)
        return offset.value

    def _put(self, value: Value, theirs: Value, mask: Value | None = None) -> None:
        total = self.code.variable(value)
        with self.code.when(self.add):
            total.value += self.code.load(value.type, theirs, mask)
        self.code.store(total.value, theirs, mask)

    def by_rows(self) -> None:
        code, vector = self.code, self.format.vector
        whole = self.columns // vector.lanes
        rest = self.columns - whole * vector.lanes

        def move(ours: Value, theirs: Value, mask: Value | None) -> None:
            if self.loads:
                code.store(code.load(vector, theirs, mask), ours)
            else:
                self._put(code.load(vector, ours), theirs, mask)

        for row in code.walk(0, self.rows, 1):
            ours, first = code.variable(self.matrix.base + self._offset(row)), self.base + row * self.row_stride
            fours_end = first + (whole & -4) * vector.size
            for begin, end, count in [(first, fours_end, 4), (fours_end, first + whole * vector.size, 1)]:
                for theirs in code.range(begin, end, count * vector.size):
                    for index in range(count):
                        move(ours.value, theirs + index * vector.size, None)
                        ours.value += self.matrix.stride
            with code.when(rest > 0):
                move(ours.value, first + whole * vector.size, code.first_lanes(rest, vector.lanes))

    def by_squares(self) -> None:
        """The caller's columns are contiguous."""
        code, lanes = self.code, self.format.lanes
        for column in code.walk(0, self.columns, lanes):
            ours, real = self.matrix.from_strip(column // lanes).base, self.columns - column
            lines = [self.base + (column + (real - 1).at_most(line)) * self.column_stride for line in range(lanes)]
            done = code.variable(0)
            with code.when((real >= lanes) & self.table.equals(0)):
                for row in code.range(0, self.rows - (lanes - 1), lanes):
                    self._square(lines, row, [ours + (row + index) * self.pitch for index in range(lanes)])
                    done.value = row + lanes
            for row in code.range(done.value, self.rows, lanes):
                self._edge(lines, row, ours, real)

    def _square(self, lines: list[Value], row: Value, ours: list[Value]) -> None:
        code, vector = self.code, self.format.vector
        theirs = [line + row * self.format.scalar.size for line in lines]
        sources, destinations = (theirs, ours) if self.loads else (ours, theirs)
        square = [code.variable(value) for value in transposed([code.load(vector, at) for at in sources])]
        if not self.loads:
            with code.when(self.add):
                for total, address in zip(square, theirs, strict=True):
                    total.value += code.load(vector, address)
        for total, address in zip(square, destinations, strict=True):
            code.store(total.value, address)

    def _edge(self, lines: list[Value], row: Value, ours: Value, real: Value) -> None:
        """A square that lacks some rows or columns, or whose rows have a table."""
        code, vector, left = self.code, self.format.vector, self.rows - row
        theirs, mask = [line + row * self.format.scalar.size for line in lines], code.first_lanes(left, vector.lanes)
        if self.loads:
            square, real_lanes = (
                transposed([code.load(vector, at, mask) for at in theirs]),
                code.first_lanes(real, vector.lanes),
            )
            for index in self._those_below(left):
                code.store(real_lanes.select(square[index], 0), ours + self._offset(row + index))
            return
        square = transposed(
            [code.load(vector, ours + self._offset(row + (left - 1).at_most(i))) for i in range(vector.lanes)]
        )
        for whole in (True, False):  # a masked store is slow on some CPUs
            with code.when(left >= vector.lanes if whole else left < vector.lanes):
                for index in self._those_below(real):
                    self._put(square[index], theirs[index], None if whole else mask)

    def _those_below(self, count: Value) -> Iterator[int]:
        for index in range(self.format.lanes):
            with self.code.when(count > index):
                yield index

    def by_elements(self) -> None:
        code, format = self.code, self.format
        for column in code.walk(0, self.columns, format.lanes):
            strip, real = self.matrix.from_strip(column // format.lanes).base, self.columns - column
            for row in code.walk(0, self.rows, 1):
                ours, theirs = (
                    strip + self._offset(row),
                    self.base + row * self.row_stride + column * self.column_stride,
                )
                if self.loads:
                    code.store(code.constant(0, format.vector), ours)
                for lane in self._those_below(real):
                    own, their = ours + lane * format.scalar.size, theirs + self.column_stride * lane
                    if self.loads:
                        code.store(code.load(format.scalar, their), own)
                    else:
                        self._put(code.load(format.scalar, own), their)
