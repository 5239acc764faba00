"""A loop that evaluates pointwise equations over matrices in strips."""

from collections.abc import Mapping

from fusedrnn.jit.builder import Code, Signature
from fusedrnn.jit.expressions import Expr, in_order, leaf, uniform_among
from fusedrnn.jit.values import INT, PTR, Operand, Value
from fusedrnn.kernels.evaluation import Access, Gates, Loop
from fusedrnn.kernels.row_passes import RowPasses
from fusedrnn.kernels.strips import Format, Span, Strips


class Pointwise:
    """Told where values are and where results go, it defines a function for the loop, and calls it.

    A result may overwrite a value that was provided. Equations with means need whole rows, and `spare` memory.
    `next_step` is how many bytes away the next step's rows are in a matrix that is `taped`.
    """

    def __init__(self, code: Code, format: Format, name: str, spare: Value, next_step: Operand = 0) -> None:
        self._caller, self._format, self._name, self._spare = code, format, f"{code.signature.name}_{name}", spare
        self._next_step = next_step
        self._reads: list[Access] = []
        self._writes: list[Access] = []
        self._vectors: dict[Expr, Value] = {}

    def provide(self, gates: Gates, matrix: Strips, *, overwritten: bool = False, taped: bool = False) -> None:
        """See `Access`."""
        self._reads.append(Access(gates, matrix, False, overwritten, taped))

    def provide_vectors(self, addresses: Mapping[Expr, Value]) -> None:
        """Each has a value for each unit, the same in every row, and no padding."""
        self._vectors |= addresses

    def compute(self, gates: Gates, matrix: Strips, *, narrow: bool = False, taped: bool = False) -> None:
        if any(gates):
            self._writes.append(Access(gates, matrix, narrow, False, taped))

    def add_to_some_row(self, node: Expr, matrix: Strips) -> None:
        self._writes.append(Access([node], matrix, summed=True))

    def _add_row_by_row(self) -> None:
        for index, ((node, *_), matrix, *_, summed) in enumerate(self._writes):
            if node and summed:
                self.provide([so_far := leaf("sum")], matrix)
                self._writes[index] = Access([node + so_far], matrix)

    def _results(self) -> list[Expr]:
        return [node for access in self._writes for node in access.gates if node]

    def _used(self) -> set[Expr]:
        return set(in_order(self._results(), {node for access in self._reads for node in access.gates if node}))

    def run(self, rows: Value, strips: Span, units: Value) -> None:
        if not (uniform := uniform_among(in_order(self._results())) & self._used()):
            self._add_row_by_row()
        if not (used := self._used()):
            return
        reads = [access for access in self._reads if used.intersection(access.gates)]
        vectors = {node: address for node, address in self._vectors.items() if node in used}

        matrices = [access.matrix for access in reads + self._writes]
        signature = Signature(
            self._name, (INT, INT, INT, INT, PTR, INT, *(PTR, INT) * len(matrices), *[PTR] * len(vectors))
        )
        with self._caller.module.function(signature) as code:
            words = iter(code.arguments[6:])
            own = [
                [a._replace(matrix=Strips(next(words), next(words))) for a in kind] for kind in (reads, self._writes)
            ]
            loop = Loop(code, self._format, own[0], own[1], dict(zip(vectors, words, strict=True)))
            with code.when(loop.strips.begin >= loop.strips.end):
                code.leave()
            if uniform:
                RowPasses(loop, uniform).emit()
            else:
                _emit_by_strips(loop)
        arguments = (word for matrix in matrices for word in matrix)
        self._caller.call(signature, rows, *strips, units, self._spare, self._next_step, *arguments, *vectors.values())


def _emit_by_strips(loop: Loop) -> None:
    code, row_bytes, (begin, end) = loop.code, loop.format.vector.size, loop.strips

    paired_bytes = (loop.rows & -2) * row_bytes
    with code.when(loop.rows > 1):
        for strip in code.walk(begin, end, 1):
            place = loop.locate(strip)
            for offset in code.walk(0, paired_bytes, 2 * row_bytes):
                loop.run([(place, offset), (place, offset + row_bytes)], stores_at_once=True)
    with code.when((loop.rows & 1).differs(0)):
        for strip in code.walk(begin, end, 2):
            partner = (strip + 1).at_most(end - 1)  # an odd strip out is its own partner
            loop.run([(loop.locate(strip), paired_bytes), (loop.locate(partner), paired_bytes)], stores_at_once=False)
