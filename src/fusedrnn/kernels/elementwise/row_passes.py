"""Pointwise equations that take means over a row's units, as layer norm does.

    for each block of rows
        for each level of means                     those whose operands need only the earlier levels
            for each panel, and each pair of rows   add up their operands, and keep what a later pass should not repeat
            for each pair of rows                   finish the means, and what is made of them alone
        for each panel, and each pair of rows       compute the results

Rows are innermost, as they lie in memory. What is the same for all of a row's units is computed once for the row.
"""

from collections.abc import Iterator

from fusedrnn.cells.expressions import Expr, topological_order
from fusedrnn.cells.registry import Cost, cost_of
from fusedrnn.jit.values import Value
from fusedrnn.kernels.elementwise.evaluation import Loop, Pair, UnitPanel, half_of
from fusedrnn.kernels.primitives.panels import Format, Span

_BLOCK = 16  # rows
_MOST_KEPT = 24
_MOST_REPEATED = 2  # cheap operations


def spill_bytes(format: Format, units: int, rows: int) -> int:
    """The memory for the values that are kept between passes."""
    return _MOST_KEPT * format.panels(units) * min(rows + 1, _BLOCK) * format.vector.size


class RowPasses:
    def __init__(self, loop: Loop, uniform: set[Expr]) -> None:
        self._loop, self._code, self._uniform = loop, loop.code, uniform
        level: dict[Expr, int] = {}
        for node in loop.order:
            operands = () if node in loop.provided else node.operands
            level[node] = max((level[o] for o in operands), default=0) + (node.operation == "mean" and bool(operands))
        self._level = level
        means = [node for node in loop.order if node.operation == "mean" and node not in loop.provided]
        self._means = [[mean for mean in means if level[mean] == n] for n in range(1, max(level.values()) + 1)]
        passes = [[mean.operands[0] for mean in group] for group in self._means]
        self._kept = self._worth_keeping([*passes, loop.results])

    def _worth_keeping(self, passes: list[list[Expr]]) -> dict[Expr, int]:
        """The values that a later pass should load and not recompute, each with the pass that first computes it."""
        first_pass: dict[Expr, int] = {}
        kept: dict[Expr, int] = {}
        given = self._uniform | self._loop.provided

        def is_cheap(node: Expr) -> bool:
            steps = [step for step in topological_order([node], given) if step.operands and step not in given]
            return len(steps) <= _MOST_REPEATED and all(cost_of(step) == Cost.TRIVIAL for step in steps)

        for number, results in enumerate(passes):
            expensive = {node for node in first_pass if not is_cheap(node)}
            for node in topological_order(results, given | expensive):
                if node in expensive and len(kept) < _MOST_KEPT:
                    kept.setdefault(node, first_pass[node])
            for node in topological_order(results, given | kept.keys()):
                first_pass.setdefault(node, number)
        return kept

    def emit(self) -> None:
        loop, code, row_bytes = self._loop, self._code, self._loop.format.vector.size
        # Each uniform value has a vector for each row of the block. A mean's holds its running sums at first.
        self._rows = {node: code.stack(loop.format.vector, _BLOCK) for node in loop.order if node in self._uniform}
        units = loop.units.to_float(loop.wide.element).broadcast(loop.wide.lanes)
        for first in code.range(0, loop.rows * row_bytes, _BLOCK * row_bytes):
            self._block = Span(first, (first + _BLOCK * row_bytes).minimum(loop.rows * row_bytes))
            for level, means in enumerate([[], *self._means]):
                if means:
                    self._sum_pass(level - 1, means)
                self._finish_level(level, units)
            self._last_pass()

    def _sum_pass(self, number: int, means: list[Expr]) -> None:
        loop, code = self._loop, self._code
        for panel in self._panels():
            valid = panel.valid_lanes.shuffle(panel.valid_lanes, range(loop.wide.lanes))
            for pair, at in self._pass(number, panel):
                for mean in means:
                    term = pair[mean.operands[0]]
                    total = code.load(loop.wide, self._rows[mean] + at) + valid.select(term, 0)
                    code.store(total, self._rows[mean] + at)

    def _last_pass(self) -> None:
        loop, code, vector = self._loop, self._code, self._loop.format.vector
        for panel in self._panels():
            sums = [(node, address, code.variable(code.load(vector, address))) for node, address in loop.sums(panel)]
            for pair, _ in self._pass(len(self._means), panel):
                pair.prefetch()
                pair.load(loop.overwritten)
                is_one_row = pair.halves[0][1].equal(pair.halves[1][1])  # which must be summed only once
                mask = is_one_row.select(0, -1).resize(vector.scalar.as_integer).broadcast(vector.lanes)
                for node, _, total in sums:
                    first, second = (half_of(pair[node], half) for half in range(2))
                    total.value += first + (second.bitcast(vector.as_integer) & mask).bitcast(vector)
                pair.store()
            for _, address, total in sums:
                code.store(panel.valid_lanes.select(total.value, 0), address)

    def _pairs(self, panel: UnitPanel) -> Iterator[tuple[Pair, Value]]:
        """Loops over the block, with each pair's offset in it. An odd row out is its own partner."""
        block, row_bytes = self._block, self._loop.format.vector.size
        for offset in self._code.do_range(*block, 2 * row_bytes):
            partner = (offset + row_bytes).minimum(block.end - row_bytes)
            yield Pair(self._loop, (panel, offset), (panel, partner)), offset - block.begin

    def _finish_level(self, level: int, units: Value) -> None:
        loop, code = self._loop, self._code
        for pair, at in self._pairs(loop.locate(code.constant(0))):
            pair.values = {n: code.load(loop.wide, row + at) for n, row in self._rows.items() if self._level[n] < level}
            pair.load(() if level else self._uniform)
            for node, row in self._rows.items():
                is_sum = node.operation == "mean" and node not in loop.provided
                if self._level[node] == level:
                    if is_sum:
                        pair.values[node] = _halves_summed(code.load(loop.wide, row + at)) / units
                    code.store(pair[node], row + at)
                elif is_sum and not level:
                    code.store(code.constant(0, loop.wide), row + at)
            if level == len(self._means):
                pair.store(uniform=True)

    def _panels(self) -> Iterator[UnitPanel]:
        return map(self._loop.locate, self._code.do_range(*self._loop.panels, 1))

    def _pass(self, number: int, panel: UnitPanel) -> Iterator[tuple[Pair, Value]]:
        """This is `_pairs`, but the pairs can load what earlier passes kept, and store what later ones need."""
        loop = self._loop
        block_bytes = (loop.rows + 1).minimum(_BLOCK) * loop.format.vector.size
        spill = loop.spill + panel.number * len(self._kept) * block_bytes
        kept = {node: spill + index * block_bytes for index, node in enumerate(self._kept)}
        sources = self._rows | {node: address for node, address in kept.items() if self._kept[node] < number}
        for pair, at in self._pairs(panel):
            pair.spilled = {node: (base, at) for node, base in sources.items()}
            for node, first_pass in self._kept.items():
                if first_pass == number:
                    self._code.store(pair[node], kept[node] + at)
            yield pair, at


def _halves_summed(vector: Value) -> Value:
    """Every lane gets the sum of its half."""
    lanes = vector.type.lanes
    for distance in (1 << power for power in range((lanes // 2).bit_length() - 1)):
        vector += vector.shuffle(vector, [lane ^ distance for lane in range(lanes)])
    return vector
