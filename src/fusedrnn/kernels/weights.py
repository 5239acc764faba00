"""Packs a weight matrix, which is stored as (gates * units, depth), into the right-hand operand of a product.

The packed matrix is its transpose in strips, with the gates interleaved: strip `u * G + g` holds gate g of the
u-th strip of units. A run of strips thus has all that the equations need for those units. The bias is one row
in the same order, with its vectors side by side.
"""

from typing import NamedTuple

from fusedrnn.jit.builder import Code, Module, Signature
from fusedrnn.jit.records import Address, Flag, Int, Nested, Pointer, Record, Words
from fusedrnn.jit.values import Value
from fusedrnn.kernels.scheduler import TASK
from fusedrnn.kernels.strips import Buffer, Format, Span
from fusedrnn.runtime.memory import Arena


class Weights(Record):
    matrix = Nested(Buffer)
    bias = Pointer()
    units = Int()
    depth = Int()


class Packing(Record):
    """The arguments of the packing task."""

    source = Pointer()  # C-contiguous
    has_bias = Flag()
    bias = Pointer()
    gates = Int()
    items = Int()
    packed = Nested(Weights)


class WeightShape(NamedTuple):
    gates: int
    units: int
    depth: int

    def strips(self, format: Format) -> int:
        return self.gates * format.strips(self.units)

    def packed_bytes(self, format: Format) -> int:
        return self.strips(format) * self._stride(format)

    def place(self, format: Format, arena: Arena, slot: int) -> Words:
        """Reserves room for the packed matrix and bias, and returns their `Weights`."""
        matrix = Address(slot, arena.reserve(self.packed_bytes(format)))
        bias = Address(slot, arena.reserve(self.strips(format) * format.vector.size))
        buffer = Buffer.pack(base=matrix, stride=self._stride(format))
        return Weights.pack(matrix=buffer, bias=bias, units=self.units, depth=self.depth)

    def _stride(self, format: Format) -> int:
        return format.stride(format.strips(self.depth) * format.lanes)


def packing_task(format: Format) -> Signature:
    return TASK._replace(name=f"pack_weights_{format.suffix}")


def define_packing(module: Module, format: Format) -> None:
    lanes, scalar_bytes, vector = format.lanes, format.scalar.size, format.vector
    with module.function(packing_task(format)) as code:
        address, arrays, _, _, item, _ = code.arguments
        packing = Packing(code, address, arrays)
        gates, units, depth = packing.gates, packing.packed.units, packing.packed.depth
        source, source_stride, matrix = packing.source, depth * scalar_bytes, packing.packed.matrix.strips
        square = code.stack(vector, lanes)

        for unit_strip in code.range(*Span(code.constant(0), units.divided_up(lanes)).part(item, packing.items)):
            real_rows = units - unit_strip * lanes
            for gate in code.walk(0, gates, 1):
                first_row, strip = gate * units + unit_strip * lanes, unit_strip * gates + gate
                real_biases = code.first_lanes(packing.has_bias.select(real_rows, 0), lanes)
                bias = code.load(vector, packing.bias + first_row * scalar_bytes, real_biases)
                code.store(bias, packing.packed.bias + strip * vector.size)

                for k in code.walk(0, depth, lanes):
                    corner = code.variable(source + first_row * source_stride + k * scalar_bytes)
                    stride = code.variable(source_stride)
                    with code.when((real_rows < lanes) | (depth - k < lanes)):  # an edge: pad it in a copy
                        for row in code.walk(0, lanes, 1):
                            mask = code.first_lanes((row < real_rows).select(depth - k, 0), lanes)
                            padded = code.load(vector, corner.value + row * source_stride, mask)
                            code.store(padded, square + row * vector.size)
                        corner.value, stride.value = square, code.constant(vector.size)
                    _transpose(
                        code, format, corner.value, stride.value, matrix.from_strip(strip).from_row(k, format).base
                    )


def _transpose(code: Code, format: Format, source: Value, stride: Value, destination: Value) -> None:
    """A square of vectors. Each round interleaves row i with row i + half; log2(lanes) rounds transpose it."""
    lanes, half = format.lanes, format.lanes // 2
    rows = [code.load(format.vector, source + stride * row) for row in range(lanes)]
    zips = [[start + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for start in (0, half)]
    for _ in range(lanes.bit_length() - 1):
        rows = [rows[row].shuffle(rows[row + half], picks) for row in range(half) for picks in zips]
    for row, value in enumerate(rows):
        code.store(value, destination + row * format.vector.size)
