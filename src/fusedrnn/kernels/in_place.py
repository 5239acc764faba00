"""C = bias + A W', with W where the caller keeps it: for calls too short to repay packing.

W is (gates * units, depth) and C-contiguous; A and C are in strips, with C's gates interleaved as in weights.py.
One vector of C is a vector's worth of dot products, each of which is summed lane by lane and then across. That is
another order than the tiles', so the last bit may differ from theirs. Padding in C is left with junk.
"""

from fusedrnn.jit.builder import Code, Module, Signature
from fusedrnn.jit.records import Flag, Int, Pointer, Record
from fusedrnn.jit.values import BOOL, INT, PTR, Operand, Value
from fusedrnn.kernels.strips import Format, Span, Strips, summed_across


class InPlace(Record):
    present = Flag()
    weight = Pointer()
    bias = Pointer()
    has_bias = Flag()
    gates = Int()
    units = Int()
    depth = Int()

    def apply(self, format: Format, result: Strips, operand: Strips, rows: Value, strips: Span, back: Operand) -> None:
        """As `Operation.apply`."""
        self.code.call(_signature(format), self.address, self.arrays, *result, *operand, rows, *strips, back)


def _signature(format: Format) -> Signature:
    return Signature(f"in_place_product_{format.suffix}", (PTR, PTR, PTR, INT, PTR, INT, INT, INT, INT, BOOL))


def define_in_place_product(module: Module, format: Format) -> None:
    lanes, vector, scalar_bytes = format.lanes, format.vector, format.scalar.size
    with module.function(_signature(format)) as code:
        address, arrays, c, c_stride, a, a_stride, rows, begin, end, backwards = code.arguments
        matrix = InPlace(code, address, arrays)
        weight, bias, gates, units, depth = matrix.weight, matrix.bias, matrix.gates, matrix.units, matrix.depth
        for visited in code.range(begin, end):
            strip = backwards.select(begin + end - 1 - visited, visited)
            unit = strip // gates * lanes
            first, real = strip % gates * units + unit, units - unit
            # Past the last unit, its row is read again.
            numbers = (first + (real - 1).at_most(lane) for lane in range(lanes))
            band = [code.opaque(weight + number * depth * scalar_bytes) for number in numbers]
            addend = code.load(
                vector, bias + first * scalar_bytes, code.first_lanes(matrix.has_bias.select(real, 0), lanes)
            )
            for row in code.range(0, rows):
                dots = _dot_products(code, format, Strips(a, a_stride).from_row(row, format), band, depth)
                code.store(dots + addend, Strips(c, c_stride).from_strip(strip - begin).from_row(row, format).base)


def _dot_products(code: Code, format: Format, row: Strips, band: list[Value], depth: Value) -> Value:
    lanes, vector = format.lanes, format.vector
    sums, left = [code.variable(0, vector) for _ in band], code.variable(row.base)

    def add(offset: Value, mask: Value | None) -> None:
        factor = code.load(vector, left.value)
        left.value += row.stride
        for total, weights in zip(sums, band, strict=True):
            total.value = code.load(vector, weights + offset, mask).times_plus(factor, total.value)

    whole_bytes = depth // lanes * vector.size
    with code.when(whole_bytes > 0):
        for offset in code.walk(0, whole_bytes, vector.size):
            add(offset, None)
    with code.when((depth % lanes).differs(0)):
        add(whole_bytes, code.first_lanes(depth % lanes, lanes))
    return summed_across([total.value for total in sums])
