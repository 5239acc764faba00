"""Pointwise equations that take means over a row's units, as layer norm does.

    for each block of rows
        for each level of means                     those whose operands need only the earlier levels
            for each panel, and each pair of rows   add up their operands, and keep what a later pass should not repeat
            for each pair of rows                   finish the means, and what is made of them alone
        for each panel, and each pair of rows       compute the results

Rows are innermost, as they lie in memory. What is the same for all of a row's units is computed once for the row.
"""

from collections.abc import Callable, Iterator
from functools import partial

from fusedrnn.cells.expressions import Expr, topological_order
from fusedrnn.cells.registry import Cost, cost_of
from fusedrnn.jit.values import Value
from fusedrnn.kernels.elementwise.evaluation import Loop, Pair, Place
from fusedrnn.kernels.primitives.panels import Format, Span

_BLOCK = 16  # rows
_MOST_KEPT = 24
_MOST_REPEATED = 2  # cheap operations


def spare_bytes(format: Format, units: int, rows: int) -> int:
    """For what is kept between passes."""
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
        self._kept = self._worth_keeping(
            [*([mean.operands[0] for mean in group] for group in self._means), loop.results]
        )

    def _worth_keeping(self, passes: list[list[Expr]]) -> dict[Expr, int]:
        """Each with the pass that first computes it."""
        first_pass: dict[Expr, int] = {}
        kept: dict[Expr, int] = {}
        given = self._uniform | self._loop.provided

        def is_cheap(node: Expr) -> bool:
            steps = [step for step in topological_order([node], given) if step.operands and step not in given]
            return len(steps) <= _MOST_REPEATED and all(cost_of(step) == Cost.TRIVIAL for step in steps)

        for number, results in enumerate(passes):
            dear = {node for node in first_pass if not is_cheap(node)}
            for node in topological_order(results, given | dear):
                if node in dear and len(kept) < _MOST_KEPT:
                    kept.setdefault(node, first_pass[node])
            for node in topological_order(results, given | kept.keys()):
                first_pass.setdefault(node, number)
        return kept

    def emit(self) -> None:
        loop, code, row_bytes = self._loop, self._code, self._loop.format.vector.size
        # For each row: a mean's running sums, and then its value
        self._rows = {node: code.stack(loop.format.vector, _BLOCK) for node in loop.order if node in self._uniform}
        units = loop.units.to_float_type(loop.wide.scalar).broadcast(loop.wide.lanes)
        for first in code.range(0, loop.rows * row_bytes, _BLOCK * row_bytes):
            self._block = Span(first, (first + _BLOCK * row_bytes).minimum(loop.rows * row_bytes))
            for level, means in enumerate([[], *self._means]):
                if means:
                    self._sum_pass(level - 1, means)
                self._finish_level(level, units)
            self._last_pass()

    def _sum_pass(self, number: int, means: list[Expr]) -> None:
        loop, code = self._loop, self._code
        for place in self._places():
            real = place.real_lanes.shuffle(place.real_lanes, range(loop.wide.lanes))
            for _, values, at, evaluate in self._pass(number, place):
                for mean in means:
                    evaluate(mean.operands[0])
                    total = code.load(loop.wide, self._rows[mean] + at) + real.select(values[mean.operands[0]], 0)
                    code.store(total, self._rows[mean] + at)

    def _last_pass(self) -> None:
        loop, code, vector = self._loop, self._code, self._loop.format.vector
        for place in self._places():
            sums = [(node, address, code.variable(code.load(vector, address))) for node, address in loop.sums(place)]
            for pair, values, _, evaluate in self._pass(len(self._means), place):
                loop.prefetch(pair)
                values |= loop.loaded(pair, loop.overwritten)
                unless_twice = (
                    pair[0][1].equal(pair[1][1]).select(0, -1).resize(vector.scalar.as_integer).broadcast(vector.lanes)
                )
                for node, _, total in sums:
                    evaluate(node)
                    first, second = (
                        values[node].shuffle(values[node], range(n, n + vector.lanes)) for n in (0, vector.lanes)
                    )
                    total.value += first + (second.bitcast(vector.as_integer) & unless_twice).bitcast(vector)
                loop.store(pair, values, evaluate=evaluate)
            for _, address, total in sums:
                code.store(place.real_lanes.select(total.value, 0), address)

    def _pairs(self, place: Place) -> Iterator[tuple[Pair, Value]]:
        """Loops over the block, with each pair's offset in it. An odd row out is its own partner."""
        block, row_bytes = self._block, self._loop.format.vector.size
        for offset in self._code.do_range(*block, 2 * row_bytes):
            yield [(place, offset), (place, (offset + row_bytes).minimum(block.end - row_bytes))], offset - block.begin

    def _finish_level(self, level: int, units: Value) -> None:
        loop, code = self._loop, self._code
        for pair, at in self._pairs(loop.locate(code.constant(0))):
            values = {n: code.load(loop.wide, row + at) for n, row in self._rows.items() if self._level[n] < level}
            values |= {} if level else loop.loaded(pair, self._uniform)
            for node, row in self._rows.items():
                is_sum = node.operation == "mean" and node not in loop.provided
                if self._level[node] == level:
                    if is_sum:
                        values[node] = _halves_summed(code.load(loop.wide, row + at)) / units
                    loop.evaluate([node], values)
                    code.store(values[node], row + at)
                elif is_sum and not level:
                    code.store(code.constant(0, loop.wide), row + at)
            if level == len(self._means):
                loop.store(pair, values, narrow=True)

    def _places(self) -> Iterator[Place]:
        return map(self._loop.locate, self._code.do_range(*self._loop.panels, 1))

    def _pass(
        self, number: int, place: Place
    ) -> Iterator[tuple[Pair, dict[Expr, Value], Value, Callable[[Expr], None]]]:
        """Loops over a panel of the block: a pair, its values so far, its offset, and a function that adds a node."""
        loop, code = self._loop, self._code
        block_bytes = (loop.rows + 1).minimum(_BLOCK) * loop.format.vector.size
        spare = loop.spare + place.panel * len(self._kept) * block_bytes
        kept = {node: spare + index * block_bytes for index, node in enumerate(self._kept)}
        sources = self._rows | {node: address for node, address in kept.items() if self._kept[node] < number}
        for pair, at in self._pairs(place):
            values: dict[Expr, Value] = {}
            evaluate = partial(self._evaluate, pair, values, sources, at)
            for node in (node for node, first_pass in self._kept.items() if first_pass == number):
                evaluate(node)
                code.store(values[node], kept[node] + at)
            yield pair, values, at, evaluate

    def _evaluate(
        self, pair: Pair, values: dict[Expr, Value], sources: dict[Expr, Value], at: Value, result: Expr
    ) -> None:
        """Loads each operand only when it is first needed."""
        loop = self._loop
        for node in topological_order([result], {*values, *sources, *loop.provided}):
            if node in sources and node not in values:
                values[node] = self._code.load(loop.wide, sources[node] + at)
            elif node not in values:
                values |= loop.loaded(pair, [node])
                loop.evaluate([node], values)


def _halves_summed(vector: Value) -> Value:
    """Every lane gets the sum of its half."""
    lanes = vector.type.lanes
    for distance in (1 << power for power in range((lanes // 2).bit_length() - 1)):
        vector += vector.shuffle(vector, [lane ^ distance for lane in range(lanes)])
    return vector
