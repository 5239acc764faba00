"""One of a cell's products, with weights in any form: packed in some precision, or where the caller keeps them."""

from fusedrnn.jit.records import Flag, Int, Nested, RawPointer, Record, Words
from fusedrnn.jit.values import Operand, Value
from fusedrnn.kernels.in_place import InPlace
from fusedrnn.kernels.product import Size, Sweep, multiply, product_address, tiles_for
from fusedrnn.kernels.quantising import QUANTISE, ROW_BYTES, groups_in, quantiser_address
from fusedrnn.kernels.strips import Format, Span, Strips
from fusedrnn.kernels.weights import Weights, WeightShape


class Operation(Record):
    weights = Nested(Weights)  # only its sizes, if they are read in place
    in_place = Nested(InPlace)
    prefetch = Flag()
    product = RawPointer()  # called by address, so that one compiled cell serves every precision
    quantiser = RawPointer()  # null unless the product needs one
    row_bytes = Int()  # of a strip of the weights

    def prepared(self, operand: Strips, rows: Value, room: Value, is_there: Operand = False) -> Strips:
        """The operand as `apply` needs it, which may be in `room`. If it `is_there`, it is not made again."""
        code, needed = self.code, self.quantiser.differs(0)
        with code.when(needed & ~needed.like(is_there)):
            code.call(QUANTISE, room, *operand, rows, self.weights.depth, at=self.quantiser)
        return Strips(needed.select(room, operand.base), needed.select(rows * ROW_BYTES, operand.stride))

    def apply(self, format: Format, result: Strips, operand: Strips, rows: Value, strips: Span, sweep: Sweep) -> None:
        """The bias plus `operand` times some strips of the matrix, written from the result's first strip on."""
        code, weights = self.code, self.weights
        with code.when(self.in_place.present):
            self.in_place.apply(format, result, operand, rows, strips, sweep.backwards)
        with code.when(~self.in_place.present):
            matrix = weights.matrix.strips.from_strip(strips.begin)
            bias, size = weights.bias + strips.begin * format.vector.size, Size(rows, strips.length, weights.depth)
            multiply(code, format, result, operand, matrix, size, sweep, bias=bias, at=self.product)


def packed_operation(format: Format, shape: WeightShape, weights: Words, prefetch: bool) -> Words:
    return Operation.pack(
        weights=weights,
        in_place=InPlace.blank(),
        prefetch=prefetch,
        product=0 if shape.skipped else product_address(format, shape.precision),
        quantiser=quantiser_address(format) if shape.precision == "int8" else 0,
        row_bytes=tiles_for(format, shape.precision).b_row_bytes,
    )


def in_place_operation(shape: WeightShape, in_place: Words) -> Words:
    return Operation.pack(
        weights=shape.unplaced(), in_place=in_place, prefetch=False, product=0, quantiser=0, row_bytes=0
    )


def operand_bytes(shape: WeightShape, rows: int) -> int:
    """The room that `Operation.prepared` needs."""
    return groups_in(shape.depth) * rows * ROW_BYTES if shape.precision == "int8" else 0
