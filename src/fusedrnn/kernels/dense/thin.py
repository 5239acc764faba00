"""C += A B where A has so few rows that reading B is the whole cost. So B is read once, where it lies.

If B's rows are contiguous, a few at a time are scaled and added along C. If its columns are, each element of C is a
dot product. C is in strips, whose padding is left with junk.
"""

from collections.abc import Iterator
from functools import partial

from fusedrnn.jit.builder import Code, Module, Signature, Variable
from fusedrnn.jit.library import Unit
from fusedrnn.jit.values import INT, PTR, Value
from fusedrnn.kernels.dense.moving import Block
from fusedrnn.kernels.strips import Format, Span, Strips, summed_across
from fusedrnn.kernels.tiles import Tile, add_outer_product

# C and its stride, A and its two strides, B and the stride that is not contiguous, rows, columns, depth
THIN = Signature("thin", (PTR, INT, PTR, INT, INT, PTR, INT, INT, INT, INT))

TALLEST, _WIDEST = 4, 8  # B is read again for each TALLEST rows of A


def add_product(code: Code, c: Strips, a: Block, b: Value, b_stride: Value, columns: Value, at: Value) -> None:
    """`at` is a `thin_address`. For dot products A is in strips, and its column stride is that of the strips."""
    code.call(THIN, *c, *a[:3], b, b_stride, a.rows, columns, a.columns, at=at)


def thin_address(format: Format, dots: bool) -> int:
    unit = thin_unit(format, dots)
    return unit.address(unit.name)


def thin_unit(format: Format, dots: bool) -> Unit:
    name = f"thin_{'dots' if dots else 'rows'}_{format.suffix}"
    return Unit(name, format.target, partial(_define, name=name, format=format, dots=dots))


def _define(module: Module, name: str, format: Format, dots: bool) -> None:
    with module.function(THIN._replace(name=name)) as code:
        rows = code.arguments[7]
        groups = rows.divided_up(TALLEST)
        for group in code.walk(0, groups, 1):
            own = Span(code.constant(0), rows).part(group, groups)
            for height in range(1, TALLEST + 1):
                with code.when(own.length.equals(height)):
                    thin = _Thin(code, format, own.begin, height)
                    thin.by_dots() if dots else thin.by_rows()


class _Thin:
    def __init__(self, code: Code, format: Format, first_row: Value, height: int) -> None:
        self.code, self.format, self.height = code, format, height
        c, c_stride, a, a_stride, self.a_step, self.b, self.b_stride, _, self.columns, self.depth = code.arguments
        self.c = Strips(c, c_stride).from_row(first_row, format)
        self.a_rows = [a + (first_row + row) * a_stride for row in range(height)]
        self.width = max(n for n in range(1, _WIDEST + 1) if Tile(height, n).registers <= format.target.registers)

    def _sums(self, width: int) -> list[list[Variable]]:
        return [[self.code.variable(0, self.format.vector) for _ in range(width)] for _ in range(self.height)]

    def _add_to_c(self, strip: Value, row: int, value: Value) -> None:
        address = self.c.from_strip(strip).base + row * self.format.vector.size
        self.code.store(self.code.load(value.type, address) + value, address)

    def by_rows(self) -> None:
        code, lanes = self.code, self.format.lanes
        whole = self.columns // lanes
        narrow_from = whole // self.width * self.width
        for strip in code.range(0, narrow_from, self.width):
            self._scale_rows(code.opaque(strip), self.width, None)
        for strip in code.range(narrow_from, whole):
            self._scale_rows(strip, 1, None)
        with code.when(whole * lanes < self.columns):
            self._scale_rows(whole, 1, code.first_lanes(self.columns - whole * lanes, lanes))

    def _scale_rows(self, strip: Value, width: int, mask: Value | None) -> None:
        code, format, vector = self.code, self.format, self.format.vector
        sums, next_row = self._sums(width), code.variable(self.b + strip * vector.size)
        for offset in self._steps(self.depth):
            b_row = code.opaque(next_row.value)
            next_row.value = b_row + self.b_stride
            add_outer_product(
                sums,
                lambda row: code.load(format.scalar, self.a_rows[row] + offset).broadcast(format.lanes),  # noqa: B023
                lambda index: code.load(vector, b_row + index * vector.size, mask),  # noqa: B023
            )
        for row, index in Tile(self.height, width).order():
            self._add_to_c(strip + index, row, sums[row][index].value)

    def _steps(self, count: Value) -> Iterator[Value]:
        """Loops over A's offsets."""
        following = self.code.variable(0)
        for _ in self.code.walk(0, count, 1):
            offset = self.code.opaque(following.value)
            following.value = offset + self.a_step
            yield offset

    def by_dots(self) -> None:
        code, lanes, vector = self.code, self.format.lanes, self.format.vector
        width, spare = min(lanes, 1 << self.width.bit_length() - 1), code.stack(vector, self.height * lanes)
        for first in code.walk(0, self.columns, lanes):
            for lane in code.walk(0, lanes, width):
                # Past the last column, that one is read again.
                numbers = ((first + lane + index).at_most(self.columns - 1) for index in range(width))
                sums = self._dots([code.opaque(self.b + number * self.b_stride) for number in numbers])
                for row, index in Tile(self.height, width).order():
                    code.store(sums[row][index].value, spare + (lane + (row * lanes + index)) * vector.size)
            for row in range(self.height):
                vectors = [code.load(vector, spare + (row * lanes + lane) * vector.size) for lane in range(lanes)]
                self._add_to_c(first // lanes, row, summed_across(vectors))

    def _dots(self, columns: list[Value]) -> list[list[Variable]]:
        code, vector, lanes = self.code, self.format.vector, self.format.lanes
        sums, whole = self._sums(len(columns)), self.depth // lanes

        def add(a_offset: Value, b_offset: Value, mask: Value | None) -> None:
            add_outer_product(
                sums,
                lambda row: code.load(vector, self.a_rows[0] + a_offset + row * vector.size),
                lambda index: code.load(vector, columns[index] + b_offset, mask),
            )

        a_offset = code.variable(0)
        with code.when(whole > 0):
            for b_offset in code.walk(0, whole * vector.size, vector.size):
                add(code.opaque(a_offset.value), b_offset, None)
                a_offset.value += self.a_step
        with code.when(whole * lanes < self.depth):
            add(a_offset.value, whole * vector.size, code.first_lanes(self.depth - whole * lanes, lanes))
        return sums
