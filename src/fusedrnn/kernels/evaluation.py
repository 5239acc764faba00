"""Loads, computes and stores pointwise equations, two vectors at a time.

One vector's chain of dependent instructions leaves most of the core idle. So a pair is treated as one vector of twice
the width, which LLVM splits into two interleaved streams.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from fusedrnn.jit.builder import Code
from fusedrnn.jit.expressions import Expr, in_order
from fusedrnn.jit.values import Value
from fusedrnn.kernels import activations
from fusedrnn.kernels.strips import Format, Span, Strips

_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": Value.__add__,
    "subtract": Value.__sub__,
    "multiply": Value.__mul__,
    "divide": Value.__truediv__,
    "sigmoid": activations.sigmoid,
    "tanh": activations.tanh,
    "relu": activations.relu,
    "softplus": activations.softplus,
    "exp": activations.exp,
    "log": activations.log,
    "sqrt": Value.square_root,
    "inverse_sqrt": lambda x: 1 / x.square_root(),
    "maximum": lambda a, b: b.differs(b).select(b, a.at_least(b)),
    "minimum": lambda a, b: b.differs(b).select(b, a.at_most(b)),
    "clamp": lambda x, low, high: x.at_least(low).at_most(high),
    "where_positive": lambda test, if_so, if_not: (test <= 0).select(if_not, if_so),
    "where_greater": lambda a, b, if_so, if_not: (a > b).select(if_so, if_not),
    "where_at_least": lambda a, b, if_so, if_not: (a >= b).select(if_so, if_not),
    "copy": lambda x: x,
    "stationary": lambda x: x,
}
_CURVES = {"sigmoid", "tanh", "softplus", "exp", "log"}

# What a matrix holds: an expression for each gate, interleaved as in weights.py. None leaves a gate alone.
Gates: TypeAlias = Sequence[Expr | None]


class Access(NamedTuple):
    gates: Gates
    matrix: Strips
    narrow: bool = False  # it has only a first strip, for a value that is the same for all of a row's units
    overwritten: bool = False  # by a result that need not depend on it, so it is loaded before any is stored
    taped: bool = False
    summed: bool = False  # it is added to, and only the sum of its rows matters


class Place(NamedTuple):
    """One strip of units."""

    strip: Value
    addresses: list[list[Value]]  # by matrix and gate
    real_lanes: Value
    vectors: dict[Expr, Value]


Pair: TypeAlias = list[tuple[Place, Value]]  # each with a row's offset


class Loop:
    """The operands of one function of equations. Padding is written as 0."""

    def __init__(
        self,
        code: Code,
        format: Format,
        reads: Sequence[Access],
        writes: Sequence[Access],
        vectors: Mapping[Expr, Value],
    ) -> None:
        self.code, self.format, self._reads, self._writes, self._vectors = code, format, reads, writes, vectors
        self.rows, begin, end, self.units, self.spare, self._next_step = code.arguments[:6]
        self.strips, self.wide = Span(begin, end), format.vector._replace(lanes=2 * format.lanes)
        self.provided = {node for access in reads for node in access.gates if node} | set(vectors)
        self.overwritten = {node for access in reads for node in access.gates if node and access.overwritten}
        self.results = [node for access in writes for node in access.gates if node]
        self.order = in_order(self.results, self.provided)

    def locate(self, strip: Value) -> Place:
        addresses = [
            [matrix.from_strip(strip * len(gates) + gate).base for gate in range(len(gates))]
            for gates, matrix, *_ in (*self._reads, *self._writes)
        ]
        code, vector = self.code, self.format.vector
        real = code.first_lanes(self.units - strip * vector.lanes, vector.lanes)
        vectors = {node: code.load(vector, at + strip * vector.size, real) for node, at in self._vectors.items()}
        return Place(strip, addresses, real, vectors)

    def loaded(self, pair: Pair, wanted: Container[Expr]) -> dict[Expr, Value]:
        code, vector = self.code, self.format.vector
        halves = {node: [place.vectors[node] for place, _ in pair] for node in self._vectors if node in wanted}
        for matrix, access in enumerate(self._reads):
            for gate, source in enumerate(access.gates):
                if source and source in wanted:
                    halves[source] = [code.load(vector, place.addresses[matrix][gate] + row) for place, row in pair]
        return {node: low.shuffle(high, range(self.wide.lanes)) for node, (low, high) in halves.items()}

    def evaluate(self, results: Iterable[Expr], values: dict[Expr, Value]) -> None:
        """Adds them to `values`, with all that they need."""
        for node in in_order(results, values):
            if isinstance(node.label, float):
                values[node] = self.code.constant(node.label, self.wide)
            elif node not in values:
                values[node] = self._computed(node, values)

    def run(self, pair: Pair, stores_at_once: bool) -> None:
        """Loads, computes and stores everything, one curve after another: LLVM would start them all, and spill.

        Storing each result at once frees more registers, but is slower across the strips of a single row.
        """
        self.prefetch(pair)
        values = self.loaded(pair, self.overwritten.intersection(self.order))
        for node in self.order:
            if node not in values:
                values |= self.loaded(pair, {node})
            self.evaluate([node], values)
            if node.operation in _CURVES and node not in self.provided:
                low, high = (self.code.pinned(self._half(values[node], half)) for half in range(2))
                values[node] = low.shuffle(high, range(self.wide.lanes))
            if stores_at_once:
                self.store(pair, values, only=node)
        if not stores_at_once:
            self.store(pair, values)

    def _half(self, wide: Value, half: int) -> Value:
        return wide.shuffle(wide, range(half * self.format.lanes, (half + 1) * self.format.lanes))

    def _computed(self, node: Expr, values: Mapping[Expr, Value]) -> Value:
        """Multiply-adds are fused here and not by LLVM, whose choice would depend on what else the loop computes."""
        if node.operation in ("add", "subtract"):
            first, second = node.operands
            for product, addend in [(first, second), (second, first)] if node.operation == "add" else [(second, first)]:
                is_computed = product.operation == "multiply" and product not in self.provided
                if is_computed and all(factor in values for factor in product.operands):
                    left, right = (values[factor] for factor in product.operands)
                    return (left if node.operation == "add" else -left).times_plus(right, values[addend])
        return _OPERATIONS[node.operation](*(values[operand] for operand in node.operands))

    def store(
        self,
        pair: Pair,
        values: dict[Expr, Value],
        narrow: bool = False,
        evaluate: Callable[[Expr], None] | None = None,
        only: Expr | None = None,
    ) -> None:
        """With `evaluate`, each result is computed just before it is stored, which holds fewer registers."""
        for matrix, access in enumerate(self._writes, len(self._reads)):
            for gate, node in enumerate(access.gates if access.narrow == narrow and not access.summed else ()):
                if node and only in (None, node):
                    if evaluate:
                        evaluate(node)
                    for half, (place, offset) in enumerate(pair):
                        result = self._half(values[node], half)
                        self.code.store(place.real_lanes.select(result, 0), place.addresses[matrix][gate] + offset)

    def sums(self, place: Place) -> list[tuple[Expr, Value]]:
        """What is summed, each with the address of its first row."""
        writes = zip(self._writes, place.addresses[len(self._reads) :], strict=True)
        return [(node, addresses[0]) for access, addresses in writes if access.summed and (node := access.gates[0])]

    def prefetch(self, pair: Pair) -> None:
        """The tape is read and written a few lines at a time, in too many places for the hardware to follow."""
        place, offset = pair[0]
        for addresses, access in zip(place.addresses, (*self._reads, *self._writes), strict=True):
            if access.taped and not access.narrow:
                self.code.prefetch(addresses[0] + (offset + self._next_step), level=2)
