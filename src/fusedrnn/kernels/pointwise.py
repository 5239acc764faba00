"""A loop that evaluates pointwise equations over matrices in strips."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fusedrnn.jit.builder import Code, Module, Signature
from fusedrnn.jit.expressions import Expr, in_order
from fusedrnn.jit.values import INT, PTR, Value
from fusedrnn.kernels import activations
from fusedrnn.kernels.strips import Format, Strips

_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": Value.__add__,
    "subtract": Value.__sub__,
    "multiply": Value.__mul__,
    "sigmoid": activations.sigmoid,
    "tanh": activations.tanh,
    "relu": activations.relu,
}

# A matrix with one expression for each gate. Gates are interleaved: strip `u * G + g` is gate g of unit strip u.
Gates = Sequence[Expr]


class Pointwise(NamedTuple):
    """Reads some matrices and writes others, all over the same rows and units. Padding is written as 0."""

    name: str
    reads: Sequence[Gates]
    writes: Sequence[Gates]

    @property
    def signature(self) -> Signature:
        return Signature(self.name, (INT, INT, INT, *(PTR, INT) * (len(self.reads) + len(self.writes))))

    def call(self, code: Code, rows: Value, strips: Value, units: Value, matrices: Sequence[Strips]) -> None:
        """`matrices` are those read and then those written. Lanes from `units` on are padding."""
        code.call(self.signature, rows, strips, units, *(word for matrix in matrices for word in matrix))

    def define(self, module: Module, format: Format) -> None:
        """Vectors go two at a time: one's chain of dependent instructions leaves most of the core idle."""
        with module.function(self.signature) as code:
            rows, strips, units, *words = code.arguments
            matrices = [Strips(base, stride) for base, stride in zip(words[::2], words[1::2], strict=True)]

            def locate(strip: Value) -> _Place:
                addresses = [
                    [matrix.from_strip(strip * len(gates) + gate).base for gate in range(len(gates))]
                    for matrix, gates in zip(matrices, [*self.reads, *self.writes], strict=True)
                ]
                return _Place(addresses, code.first_lanes(units - strip * format.lanes, format.lanes))

            row_bytes = format.vector.size
            paired_bytes = (rows & -2) * row_bytes
            with code.when(rows > 1):
                for strip in code.walk(0, strips, 1):
                    place = locate(strip)
                    for offset in code.walk(0, paired_bytes, 2 * row_bytes):
                        self._evaluate(code, format, [(place, offset), (place, offset + row_bytes)])
            with code.when((rows & 1).differs(0)):
                for strip in code.walk(0, strips, 2):
                    partner = (strip + 1).at_most(strips - 1)  # an odd strip out is its own partner
                    self._evaluate(code, format, [(locate(strip), paired_bytes), (locate(partner), paired_bytes)])

    def _evaluate(self, code: Code, format: Format, pair: list[tuple["_Place", Value]]) -> None:
        """As one vector of twice the width, which LLVM splits into two interleaved streams."""
        lanes = format.lanes
        values: dict[Expr, Value] = {}
        for matrix, gates in enumerate(self.reads):
            for gate, node in enumerate(gates):
                low, high = (code.load(format.vector, place.addresses[matrix][gate] + offset) for place, offset in pair)
                values[node] = low.shuffle(high, range(2 * lanes))

        for node in in_order((node for gates in self.writes for node in gates), given=values):
            if node not in values:
                values[node] = _compute(code, format, node, values)

        for matrix, gates in enumerate(self.writes, len(self.reads)):
            for gate, node in enumerate(gates):
                for half, (place, offset) in enumerate(pair):
                    result = values[node].shuffle(values[node], range(half * lanes, (half + 1) * lanes))
                    code.store(place.real_lanes.select(result, 0), place.addresses[matrix][gate] + offset)


class _Place(NamedTuple):
    """One strip of units."""

    addresses: list[list[Value]]  # by matrix and gate
    real_lanes: Value


def _compute(code: Code, format: Format, node: Expr, values: Mapping[Expr, Value]) -> Value:
    if isinstance(node.label, float):
        return code.constant(node.label, format.vector._replace(lanes=2 * format.lanes))
    if node.operation == "add":
        # Fused here and not by LLVM, whose choice would depend on what else the loop computes.
        for product, addend in (node.operands, node.operands[::-1]):
            if product.operation == "multiply" and all(factor in values for factor in product.operands):
                left, right = product.operands
                return values[left].times_plus(values[right], values[addend])
    return _OPERATIONS[node.operation](*(values[operand] for operand in node.operands))
