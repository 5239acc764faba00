"""A loop that evaluates pointwise equations over matrices in strips."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fusedrnn.jit.builder import Code, Signature
from fusedrnn.jit.expressions import Expr, in_order
from fusedrnn.jit.values import INT, PTR, Value
from fusedrnn.kernels import activations
from fusedrnn.kernels.strips import Format, Span, Strips

_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": Value.__add__,
    "subtract": Value.__sub__,
    "multiply": Value.__mul__,
    "sigmoid": activations.sigmoid,
    "tanh": activations.tanh,
    "relu": activations.relu,
    "softplus": activations.softplus,
    "divide": Value.__truediv__,
    "clamp": lambda x, low, high: x.at_least(low).at_most(high),
    "where_positive": lambda test, if_so, if_not: (test <= 0).select(if_not, if_so),
}

# What a matrix holds: an expression for each gate, interleaved as in weights.py. None leaves a gate alone.
Gates = Sequence[Expr | None]


class _Place(NamedTuple):
    """One strip of units."""

    addresses: list[list[Value]]  # by matrix and gate
    real_lanes: Value
    vectors: dict[Expr, Value]


class Pointwise:
    """Told where values are and where results go, it defines a function for the loop, and calls it.

    Padding is written as 0. A result may overwrite a value that was provided.
    """

    def __init__(self, code: Code, format: Format, name: str) -> None:
        self._caller, self._format, self._name = code, format, f"{code.signature.name}_{name}"
        self._reads: list[tuple[Gates, Strips]] = []
        self._writes: list[tuple[Gates, Strips]] = []
        self._vectors: dict[Expr, Value] = {}

    def provide(self, gates: Gates, matrix: Strips) -> None:
        self._reads.append((gates, matrix))

    def provide_vectors(self, addresses: Mapping[Expr, Value]) -> None:
        """Each has a value for each unit, the same in every row, and no padding."""
        self._vectors |= addresses

    def compute(self, gates: Gates, matrix: Strips) -> None:
        self._writes.append((gates, matrix))

    def run(self, rows: Value, strips: Span, units: Value) -> None:
        provided = {node for gates, _ in self._reads for node in gates if node}
        self._order = in_order((node for gates, _ in self._writes for node in gates if node), given=provided)
        self._reads = [(gates, matrix) for gates, matrix in self._reads if set(gates).intersection(self._order)]
        self._vectors = {node: address for node, address in self._vectors.items() if node in self._order}

        words = [word for _, matrix in self._reads + self._writes for word in matrix]
        signature = Signature(
            self._name, (INT, INT, INT, INT, *(PTR, INT) * (len(words) // 2), *[PTR] * len(self._vectors))
        )
        with self._caller.module.function(signature) as code:
            self._define(code)
        self._caller.call(signature, rows, *strips, units, *words, *self._vectors.values())

    def _define(self, code: Code) -> None:
        """Vectors go two at a time: one's chain of dependent instructions leaves most of the core idle."""
        rows, begin, end, units, *words = code.arguments
        lanes, row_bytes = self._format.lanes, self._format.vector.size
        vectors = {node: words.pop() for node in reversed(self._vectors)}
        matrices = [Strips(base, stride) for base, stride in zip(words[::2], words[1::2], strict=True)]

        def locate(strip: Value) -> _Place:
            addresses = [
                [matrix.from_strip(strip * len(gates) + gate).base for gate in range(len(gates))]
                for matrix, (gates, _) in zip(matrices, self._reads + self._writes, strict=True)
            ]
            real = code.first_lanes(units - strip * lanes, lanes)
            loaded = {
                node: code.load(self._format.vector, at + strip * row_bytes, real) for node, at in vectors.items()
            }
            return _Place(addresses, real, loaded)

        with code.when(begin >= end):
            code.leave()
        paired_bytes = (rows & -2) * row_bytes
        with code.when(rows > 1):
            for strip in code.walk(begin, end, 1):
                place = locate(strip)
                for offset in code.walk(0, paired_bytes, 2 * row_bytes):
                    self._evaluate(code, [(place, offset), (place, offset + row_bytes)])
        with code.when((rows & 1).differs(0)):
            for strip in code.walk(begin, end, 2):
                partner = (strip + 1).at_most(end - 1)  # an odd strip out is its own partner
                self._evaluate(code, [(locate(strip), paired_bytes), (locate(partner), paired_bytes)])

    def _evaluate(self, code: Code, pair: list[tuple[_Place, Value]]) -> None:
        """As one vector of twice the width, which LLVM splits into two interleaved streams."""
        lanes, vector = self._format.lanes, self._format.vector
        first, second = (place.vectors for place, _ in pair)
        loaded = {node: first[node].shuffle(second[node], range(2 * lanes)) for node in first}
        for matrix, (gates, _) in enumerate(self._reads):
            for gate, node in enumerate(gates):
                if node:
                    low, high = (code.load(vector, place.addresses[matrix][gate] + offset) for place, offset in pair)
                    loaded[node] = low.shuffle(high, range(2 * lanes))

        values = dict(loaded)
        for node in self._order:
            if isinstance(node.label, float):
                values[node] = code.constant(node.label, vector._replace(lanes=2 * lanes))
            elif node not in loaded:
                values[node] = _compute(node, values, loaded)

        for matrix, (gates, _) in enumerate(self._writes, len(self._reads)):
            for gate, node in enumerate(gates):
                for half, (place, offset) in enumerate(pair):
                    if node:
                        result = values[node].shuffle(values[node], range(half * lanes, (half + 1) * lanes))
                        code.store(place.real_lanes.select(result, 0), place.addresses[matrix][gate] + offset)


def _compute(node: Expr, values: Mapping[Expr, Value], loaded: Mapping[Expr, Value]) -> Value:
    """Multiply-adds are fused here and not by LLVM, whose choice would depend on what else the loop computes."""
    if node.operation in ("add", "subtract"):
        first, second = node.operands
        for product, addend in [(first, second), (second, first)] if node.operation == "add" else [(second, first)]:
            if product.operation == "multiply" and product not in loaded:
                left, right = (values[factor] for factor in product.operands)
                return (left if node.operation == "add" else -left).times_plus(right, values[addend])
    return _OPERATIONS[node.operation](*(values[operand] for operand in node.operands))
