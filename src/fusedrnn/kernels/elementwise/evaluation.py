"""Loads, computes and stores pointwise equations, two vectors at a time.

One vector's task of dependent instructions leaves most of the core idle. So a pair is treated as one vector of twice
the width, which LLVM splits into two interleaved streams.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from fusedrnn.cells.expressions import Expr, topological_order
from fusedrnn.cells.registry import OPERATIONS, Cost, cost_of
from fusedrnn.jit.builder import Code
from fusedrnn.jit.values import Value
from fusedrnn.kernels.primitives.panels import Format, Panels, Span

# What a matrix holds: an expression for each gate, interleaved as in weights.py. None leaves a gate alone.
Gates: TypeAlias = Sequence[Expr | None]


class Access(NamedTuple):
    gates: Gates
    matrix: Panels
    narrow: bool = False  # it has only a first panel, for a value that is the same for all of a row's units
    overwritten: bool = False  # by a result that need not depend on it, so it is loaded before any is stored
    taped: bool = False
    summed: bool = False  # it is added to, and only the sum of its rows matters


class Place(NamedTuple):
    """One panel of units."""

    panel: Value
    addresses: list[list[Value]]  # by matrix and gate
    real_lanes: Value
    vectors: dict[Expr, Value]


Pair: TypeAlias = list[tuple[Place, Value]]  # each with a row's offset


def emit_operation(node: Expr, values: Mapping[Expr, Value], provided: Container[Expr] = ()) -> Value:
    """Computes a node from the `values` of its operands. Those that are `provided` were loaded, and not computed.

    Multiply-adds are fused here and not by LLVM, whose choice would depend on what else the loop computes.
    """
    if node.operation in ("add", "subtract"):
        first, second = node.operands
        for product, addend in [(first, second), (second, first)] if node.operation == "add" else [(second, first)]:
            is_computed = product.operation == "multiply" and product not in provided
            if is_computed and all(factor in values for factor in product.operands):
                left, right = (values[factor] for factor in product.operands)
                return (left if node.operation == "add" else -left).fma(right, values[addend])
    emit = OPERATIONS[node.operation].emit
    assert emit, "a mean is provided by the passes over its row"
    return emit(*(values[operand] for operand in node.operands))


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
        self.panels, self.wide = Span(begin, end), format.vector._replace(lanes=2 * format.lanes)
        self.provided = {node for access in reads for node in access.gates if node} | set(vectors)
        self.overwritten = {node for access in reads for node in access.gates if node and access.overwritten}
        self.results = [node for access in writes for node in access.gates if node]
        self.order = topological_order(self.results, self.provided)

    def locate(self, panel: Value) -> Place:
        addresses = [
            [matrix.from_panel(panel * len(gates) + gate).base for gate in range(len(gates))]
            for gates, matrix, *_ in (*self._reads, *self._writes)
        ]
        code, vector = self.code, self.format.vector
        real = code.lane_mask(self.units - panel * vector.lanes, vector.lanes)
        vectors = {node: code.load(vector, at + panel * vector.size, real) for node, at in self._vectors.items()}
        return Place(panel, addresses, real, vectors)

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
        for node in topological_order(results, values):
            if isinstance(node.label, float):
                values[node] = self.code.constant(node.label, self.wide)
            elif node not in values:
                values[node] = emit_operation(node, values, self.provided)

    def run(self, pair: Pair, stores_at_once: bool) -> None:
        """Loads, computes and stores everything, one curve after another: LLVM would start them all, and spill.

        Storing each result at once frees more registers, but is slower across the panels of a single row.
        """
        self.prefetch(pair)
        values = self.loaded(pair, self.overwritten.intersection(self.order))
        for node in self.order:
            if node not in values:
                values |= self.loaded(pair, {node})
            self.evaluate([node], values)
            if cost_of(node) == Cost.TRANSCENDENTAL and node not in self.provided:
                low, high = (self.code.scheduling_barrier(self._half(values[node], half)) for half in range(2))
                values[node] = low.shuffle(high, range(self.wide.lanes))
            if stores_at_once:
                self.store(pair, values, only=node)
        if not stores_at_once:
            self.store(pair, values)

    def _half(self, wide: Value, half: int) -> Value:
        return wide.shuffle(wide, range(half * self.format.lanes, (half + 1) * self.format.lanes))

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
