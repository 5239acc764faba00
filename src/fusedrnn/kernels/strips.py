"""The one layout that every kernel works on.

A matrix is cut into *strips*, each one vector wide, and a strip's rows follow one another in memory:

        strip 0     strip 1     strip 2
      +---------+ +---------+ +---------+
      | 0 1 2 3 | | 4 5 6 7 | | 8 9 . . |   row 0         . is padding, and always 0
      | 0 1 2 3 | | 4 5 6 7 | | 8 9 . . |   row 1
      +---------+ +---------+ +---------+
      ^ base      ^ base + stride

Any run of rows of any run of strips is again such a matrix, so tiles and threads can cut anywhere. Within a
tile every row is at a constant offset. What the equations write is at once the operand of the next product.
"""

from __future__ import annotations

from typing import NamedTuple

from fusedrnn.jit.records import Int, Pointer, Record
from fusedrnn.jit.targets import Target
from fusedrnn.jit.values import FLOATS, Operand, Type, Value

CACHE_LINE = 64


class Format(NamedTuple):
    """What all kernels are specialised on."""

    target: Target
    dtype: str

    @property
    def scalar(self) -> Type:
        return FLOATS[self.dtype]

    @property
    def lanes(self) -> int:
        return self.target.vector_bytes // self.scalar.size

    @property
    def vector(self) -> Type:
        return Type(self.scalar.element, self.lanes)

    @property
    def suffix(self) -> str:
        return f"{self.scalar.suffix}_{self.target.name}"

    def strips(self, columns: int) -> int:
        return -(-columns // self.lanes)

    def padded(self, columns: int) -> int:
        return self.strips(columns) * self.lanes

    def stride(self, rows: int) -> int:
        return odd_lines(rows * self.target.vector_bytes)


def odd_lines(size: int) -> int:
    """Rounded up to an odd number of cache lines, so that neighbouring strips do not fight over one cache set."""
    return (-(-size // CACHE_LINE) | 1) * CACHE_LINE


class Strips(NamedTuple):
    """A matrix in strips, as generated code sees it."""

    base: Value
    stride: Value

    def from_strip(self, strip: Operand) -> Strips:
        return Strips(self.base + self.stride * strip, self.stride)

    def from_row(self, row: Operand, format: Format) -> Strips:
        return Strips(self.base + row * format.target.vector_bytes, self.stride)


class Buffer(Record):
    """A matrix in strips, as a plan hands it over."""

    base = Pointer()
    stride = Int()

    @property
    def strips(self) -> Strips:
        return Strips(self.base, self.stride)


class Span(NamedTuple):
    """A half-open range of rows, strips or steps."""

    begin: Value
    end: Value

    @property
    def length(self) -> Value:
        return self.end - self.begin

    def times(self, factor: int) -> Span:
        return Span(self.begin * factor, self.end * factor)

    def part(self, index: Value, parts: Value) -> Span:
        """One of `parts` near-equal pieces."""
        return Span(*(self.begin + self.length * edge // parts for edge in (index, index + 1)))


def transposed(rows: list[Value]) -> list[Value]:
    """A square of vectors. Shuffles are cheapest within 16 bytes, so those squares go first, and then move whole."""
    lanes = len(rows)
    side = min(lanes, 16 // rows[0].type.scalar.size)
    rows = [row for first in range(0, lanes, side) for row in _zipped(rows[first : first + side], 1)]
    for first in range(side):
        rows[first::side] = _zipped(rows[first::side], side)
    return rows


def _zipped(rows: list[Value], unit: int) -> list[Value]:
    """Transposes each square of pieces of `unit` lanes. A round interleaves row i with row i + half."""
    lanes, count, half = rows[0].type.lanes, len(rows), len(rows) // 2

    def source(lane: int, start: int) -> int:
        square, piece = divmod(lane // unit, count)
        return (square * count + start + piece // 2) * unit + lane % unit + piece % 2 * lanes

    zips = [[source(lane, start) for lane in range(lanes)] for start in (0, half)]
    for _ in range(count.bit_length() - 1):
        rows = [rows[row].shuffle(rows[row + half], picks) for row in range(half) for picks in zips]
    return rows


def summed_across(vectors: list[Value]) -> Value:
    """Lane i is the sum of vector i. Each round halves both the vectors and the lanes that belong to one sum."""
    lanes = len(vectors)
    for width in (lanes >> round for round in range(1, lanes.bit_length())):
        half = len(vectors) // 2
        picks = [lane // width % 2 * lanes + lane // (2 * width) * 2 * width + lane % width for lane in range(lanes)]
        vectors = [
            one.shuffle(other, picks) + one.shuffle(other, [pick + width for pick in picks])
            for one, other in zip(vectors[:half], vectors[half:], strict=True)
        ]
    return vectors[0]
