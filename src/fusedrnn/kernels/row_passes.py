"""Pointwise equations that take means over a row's units, as layer norm does.

    for each pair of rows
        for each level of means              those whose operands need only the earlier levels
            for each strip: add up their operands, and keep what a later pass should not compute again
        for each strip: compute the results

A value that is the same for all of a row's units is computed once for the row, and stays in a register.
"""

from collections.abc import Iterable

from fusedrnn.jit.expressions import Expr, in_order
from fusedrnn.jit.values import Value
from fusedrnn.kernels.evaluation import Loop, Pair
from fusedrnn.kernels.strips import Format

_MOST_KEPT = 24
_CHEAP = ("add", "subtract", "multiply", "copy", "stationary")
_MOST_REPEATED = 2  # cheap operations


def spare_bytes(format: Format, units: int) -> int:
    """For what is kept between passes."""
    return _MOST_KEPT * format.strips(units) * 2 * format.vector.size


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
            steps = [step for step in in_order([node], given) if step.operands and step not in given]
            return len(steps) <= _MOST_REPEATED and all(step.operation in _CHEAP for step in steps)

        for number, results in enumerate(passes):
            dear = {node for node in first_pass if not is_cheap(node)}
            for node in in_order(results, given | dear):
                if node in dear and len(kept) < _MOST_KEPT:
                    kept.setdefault(node, first_pass[node])
            for node in in_order(results, given | kept.keys()):
                first_pass.setdefault(node, number)
        return kept

    def emit(self) -> None:
        loop, code, row_bytes = self._loop, self._code, self._loop.format.vector.size
        for first in code.range(0, loop.rows, 2):
            offsets = [
                row.at_most(loop.rows - 1) * row_bytes for row in (first, first + 1)
            ]  # one may be its own partner
            corner = [(loop.locate(code.constant(0)), offset) for offset in offsets]
            known = loop.loaded(corner, self._uniform)
            self._extend(known, 0)
            for number, means in enumerate(self._means):
                sums = [code.variable(0, loop.wide) for _ in means]
                for pair, values in self._pass(number, [mean.operands[0] for mean in means], offsets, known):
                    real = pair[0][0].real_lanes
                    real = real.shuffle(real, range(loop.wide.lanes))
                    for total, mean in zip(sums, means, strict=True):
                        total.value += real.select(values[mean.operands[0]], 0)
                units = loop.units.converted(loop.wide.scalar).broadcast(loop.wide.lanes)
                known |= {mean: _halves_summed(total.value) / units for mean, total in zip(means, sums, strict=True)}
                self._extend(known, number + 1)
            for pair, values in self._pass(len(self._means), loop.results, offsets, known):
                loop.store(pair, values, narrow=False)
            loop.store(corner, known, narrow=True)

    def _extend(self, known: dict[Expr, Value], level: int) -> None:
        self._loop.evaluate([n for n in self._loop.order if n in self._uniform and self._level[n] == level], known)

    def _pass(
        self, number: int, results: list[Expr], offsets: list[Value], known: dict[Expr, Value]
    ) -> Iterable[tuple[Pair, dict[Expr, Value]]]:
        loop, code = self._loop, self._code
        earlier = {node for node, first_pass in self._kept.items() if first_pass < number}
        needed = set(in_order(results, self._uniform | loop.provided | earlier))
        for strip in code.walk(*loop.strips, 1):
            place = loop.locate(strip)
            pair, spare = (
                [(place, offset) for offset in offsets],
                loop.spare + strip * (len(self._kept) * loop.wide.size),
            )
            addresses = {node: spare + index * loop.wide.size for index, node in enumerate(self._kept)}
            values = known | loop.loaded(pair, needed - self._uniform)
            values |= {node: code.load(loop.wide, at) for node, at in addresses.items() if node in needed & earlier}
            loop.evaluate(results, values)
            for node, first_pass in self._kept.items():
                if first_pass == number:
                    loop.evaluate([node], values)
                    code.store(values[node], addresses[node])
            yield pair, values


def _halves_summed(vector: Value) -> Value:
    """Every lane gets the sum of its half."""
    lanes = vector.type.lanes
    for distance in (1 << power for power in range((lanes // 2).bit_length() - 1)):
        vector += vector.shuffle(vector, [lane ^ distance for lane in range(lanes)])
    return vector
