"""Packed weights: the right-hand operand of a product.

A parameter of shape (gates * units, depth) is packed as its transpose in strips, with the gates interleaved:
strip `u * G + g` holds gate g of the u-th strip of units. A run of strips thus has all that the equations need
for those units. The bias is one row in the same order, with its vectors side by side.

The backward pass multiplies by the parameter itself. That *reverse* form has its rows in the interleaved order,
and the same bias.
"""

from typing import NamedTuple

from fusedrnn.jit.records import Address, Int, Nested, Pointer, Record, Words
from fusedrnn.kernels.product import tiles_for
from fusedrnn.kernels.strips import Buffer, Format, odd_lines
from fusedrnn.runtime.memory import Arena


class Weights(Record):
    matrix = Nested(Buffer)
    bias = Pointer()
    units = Int()
    depth = Int()


class WeightShape(NamedTuple):
    gates: int
    units: int
    depth: int
    precision: str = ""  # "float16" or "int8", if it is lower than the format's

    @property
    def sizes(self) -> dict[str, int]:
        return {"gates": self.gates, "units": self.units, "depth": self.depth}

    @property
    def skipped(self) -> bool:
        """A depth of 0 stands for a product without weights: see skipped_product.py."""
        return self.depth == 0

    def strips(self, format: Format) -> int:
        return self.gates * format.strips(self.units)

    def reverse(self, format: Format) -> "WeightShape":
        return WeightShape(1, self.depth, self.strips(format) * format.lanes)

    def packed_bytes(self, format: Format) -> int:
        return self.strips(format) * self.stride(format)

    def strip_bytes(self, format: Format) -> int:
        """Without the padding."""
        tiles = tiles_for(format, self.precision)
        return tiles.b_rows(self.depth) * tiles.b_row_bytes

    def place(self, format: Format, arena: Arena, slot: int, reverse: bool = False) -> Words:
        """Reserves room for the packed matrix and bias, and returns their `Weights`."""
        shape = self.reverse(format) if reverse else self
        matrix = Address(slot, arena.reserve(shape.packed_bytes(format)))
        bias = Address(slot, arena.reserve(self.strips(format) * format.vector.size))
        buffer = Buffer.pack(base=matrix, stride=shape.stride(format))
        return Weights.pack(matrix=buffer, bias=bias, units=shape.units, depth=shape.depth)

    @staticmethod
    def offsets(placed: Words) -> tuple[int, int]:
        """Of the matrix and the bias, from what `place` returned."""
        words = (Weights.word_of("matrix") + Buffer.word_of("base"), Weights.word_of("bias"))
        matrix, bias = (Address(*placed[word : word + Pointer.words]) for word in words)
        return matrix.offset, bias.offset

    def unplaced(self) -> Words:
        """For a kernel that reads only the sizes."""
        return Weights.pack(matrix=Buffer.blank(), bias=Address(0), units=self.units, depth=self.depth)

    def stride(self, format: Format) -> int:
        columns = tiles_for(format, self.precision).a_columns
        return odd_lines(self._replace(depth=-(-self.depth // columns) * columns).strip_bytes(format))
