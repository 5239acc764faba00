"""Copies between callers' arrays, of any strides, and strips. No byte outside a row's elements is touched."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fusedrnn.jit.builder import Code, Module, Signature
from fusedrnn.jit.records import WORD, Address, Flag, Int, Pointer, Record, Words
from fusedrnn.jit.values import INT, PTR, Operand, Type, Value
from fusedrnn.kernels.strips import Format, Span, Strips

WRITE, ADD, ZERO = range(3)  # what `scatter` does to the array
_READ_AHEAD_BYTES = 2048  # the CPU's own prefetching stops at the end of each page


class Array(Record):
    """A caller's array of shape (steps, rows, width). Strides are in bytes.

    A packed one has only the running rows of each step, one after another, and a table of each step's first row.
    """

    base = Pointer()
    packed = Flag()
    first_rows = Pointer()
    step_stride = Int()
    row_stride = Int()
    column_stride = Int()
    width = Int()


class View(NamedTuple):
    """An `Array`, as a plan sees it."""

    base: Address
    strides: tuple[int, ...]
    width: int
    first_rows: Address | None = None

    def columns(self, first: int, width: int) -> "View":
        return self._replace(base=self.base.plus(first * self.strides[2]), width=width)

    def at_step(self, step: int) -> "View":
        return View(self.base.plus(step * self.strides[0]), self.strides, self.width)

    def words(self) -> Words:
        step, row, column = self.strides
        return Array.pack(
            base=self.base,
            packed=self.first_rows is not None,
            first_rows=self.first_rows or Address(0),
            step_stride=step,
            row_stride=row,
            column_stride=column,
            width=self.width,
        )


class Region(NamedTuple):
    """Part of one step of an array. Row i is the array's row `order[i]`, or i where `order` is null."""

    array: Array
    step: Operand
    order: Value
    rows: Span
    strips: Span


def gather(code: Code, format: Format, region: Region, matrix: Strips) -> None:
    """The region's first row goes to the matrix's first row; strips keep their numbers. Padding becomes 0."""
    code.call(_signature("gather", format), *_arguments(region, matrix), 0)


def scatter(code: Code, format: Format, matrix: Strips, region: Region, mode: Operand = WRITE) -> None:
    code.call(_signature("scatter", format), *_arguments(region, matrix), mode)


def _arguments(region: Region, matrix: Strips) -> tuple[Operand, ...]:
    return (*matrix, region.array.address, region.array.arrays, region.step, region.order, *region.rows, *region.strips)


def _signature(name: str, format: Format) -> Signature:
    return Signature(f"{name}_{format.suffix}", (PTR, INT, PTR, PTR, INT, PTR, INT, INT, INT, INT, INT))


class _Row(NamedTuple):
    code: Code
    format: Format
    matrix: Strips
    base: Value
    column_stride: Value
    width: Value
    strips: Span
    mode: Value

    @property
    def contiguous(self) -> Value:
        return self.column_stride.equals(self.format.scalar.size)

    @property
    def _whole_strips(self) -> Value:
        """The end of those that have no padding."""
        return (self.width // self.format.lanes).at_most(self.strips.end).at_least(self.strips.begin)

    def _addresses(self, strip: Value) -> tuple[Value, Value]:
        return self.matrix.from_strip(strip).base, self.base + strip * self.format.vector.size

    def vectors(self) -> Iterator[tuple[Value, Value, Value | None]]:
        """Loops over a contiguous row: the address in strips, the one in the array, and a mask for the tail."""
        code, lanes, whole = self.code, self.format.lanes, self._whole_strips
        for begin, end, masked in [(self.strips.begin, whole, False), (whole, self.strips.end, True)]:
            for strip in code.range(begin, end):
                yield *self._addresses(strip), code.first_lanes(self.width - strip * lanes, lanes) if masked else None

    def pieces(self) -> Iterator[tuple[Type, Value, Value]]:
        """Likewise, with a type, and with the tail in ever smaller halves: AMD's masked stores are very slow."""
        code, vector, whole = self.code, self.format.vector, self._whole_strips
        for strip in code.range(self.strips.begin, whole):
            yield vector, *self._addresses(strip)
        rest = self.width - whole * vector.lanes
        with code.when((whole < self.strips.end) & (rest > 0)):
            packed, theirs = self._addresses(whole)
            for lanes in (vector.lanes >> power for power in range(1, vector.lanes.bit_length())):
                with code.when((rest & lanes).differs(0)):
                    offset = (rest & -2 * lanes) * self.format.scalar.size
                    yield vector._replace(lanes=lanes), packed + offset, theirs + offset

    def elements(self) -> Iterator[tuple[Value, Value]]:
        """Loops over any row: the address in strips, and the one in the array."""
        lanes = self.format.lanes
        for column in self.code.range(self.strips.begin * lanes, (self.strips.end * lanes).at_most(self.width)):
            packed = self.matrix.from_strip(column // lanes).base + column % lanes * self.format.scalar.size
            yield packed, self.base + column * self.column_stride


@contextmanager
def _for_each_row(module: Module, format: Format, name: str) -> Iterator[_Row]:
    with module.function(_signature(name, format)) as code:
        packed, stride, address, arrays, step, order, begin, end, *strips, mode = code.arguments
        array = Array(code, address, arrays)
        row_stride, column_stride, width = array.row_stride, array.column_stride, array.width
        offset = code.variable(step * array.step_stride)
        with code.when(array.packed):
            offset.value = code.load(INT, array.first_rows + step * WORD) * row_stride
        base = array.base + offset.value
        for row in code.range(begin, end):
            index = code.variable(row)
            with code.when(order.differs(0)):
                index.value = code.load(INT, order + row * WORD)
            matrix = Strips(packed, stride).from_row(row - begin, format)
            yield _Row(code, format, matrix, base + index.value * row_stride, column_stride, width, Span(*strips), mode)


def define_transfers(module: Module, format: Format) -> None:
    with _for_each_row(module, format, "gather") as row:
        code = row.code
        with code.when(row.contiguous):
            for packed, theirs, mask in row.vectors():
                code.prefetch(theirs + _READ_AHEAD_BYTES, level=2)
                code.store(code.load(format.vector, theirs, mask), packed)
        with code.when(~row.contiguous):
            for strip in code.range(*row.strips):
                code.store(code.constant(0, format.vector), row.matrix.from_strip(strip).base)
            for packed, theirs in row.elements():
                code.store(code.load(format.scalar, theirs), packed)

    with _for_each_row(module, format, "scatter") as row:
        code = row.code

        def put(type_: Type, packed: Value, theirs: Value) -> None:
            value = code.variable(0, type_)
            with code.when(row.mode.differs(ZERO)):
                value.value = code.load(type_, packed)
            with code.when(row.mode.equals(ADD)):
                value.value += code.load(type_, theirs)
            code.store(value.value, theirs)

        with code.when(row.contiguous):
            with code.when(row.mode.equals(WRITE)):  # the usual case, with no test for each vector
                for type_, packed, theirs in row.pieces():
                    code.store(code.load(type_, packed), theirs)
            with code.when(row.mode.differs(WRITE)):
                for piece in row.pieces():
                    put(*piece)
        with code.when(~row.contiguous):
            for packed, theirs in row.elements():
                put(format.scalar, packed, theirs)
