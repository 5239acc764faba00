"""The transforms of Winograd's F(m x m, 3 x 3), derived from their interpolation points (Lavin and Gray, 2016).

In one dimension, m outputs of a filter g on m + 2 inputs d are A' ((G g) * (B' d)). G and A evaluate polynomials at the
points and at infinity, and B' interpolates. In two dimensions each matrix is applied from both sides.
"""

from fractions import Fraction
from functools import cache, partial
from math import prod
from typing import NamedTuple

from fusedrnn.jit.builder import Code, Module, Signature
from fusedrnn.jit.library import Library
from fusedrnn.jit.values import INT, PTR, Operand, Value
from fusedrnn.kernels.primitives.copy import lookup
from fusedrnn.kernels.primitives.panels import Format

Coefficients = list[list[Fraction]]

# The points for 4 x 4 give about a quarter of the largest rounding error of the usual 0, 1, -1, 2 and -2.
POINTS = {2: ("0", "1", "-1"), 4: ("0", "5/8", "-5/8", "3/2", "-3/2")}
_ZERO = Fraction(0)


class Grid(NamedTuple):
    """Squares of vectors. Square i begins `table[i]` bytes after `base`, or i vectors after it if that is null."""

    base: Value
    down: Operand
    across: Operand
    table: Operand = 0


@cache
def matrices(tile: int) -> dict[str, Coefficients]:
    """The transforms' matrices, named after what each is applied to."""
    points = list(map(Fraction, POINTS[tile]))

    def evaluation(terms: int) -> Coefficients:
        at_infinity = [_ZERO] * (terms - 1) + [Fraction(1)]
        return [*([point**power for power in range(terms)] for point in points), at_infinity]

    def polynomial(roots: list[Fraction]) -> list[Fraction]:
        coefficients = [Fraction(1)]
        for root in roots:
            pairs = zip([_ZERO, *coefficients], [*coefficients, _ZERO], strict=True)
            coefficients = [low - root * same for low, same in pairs]
        return coefficients + [_ZERO] * (tile + 2 - len(coefficients))

    others = [[other for other in points if other != point] for point in points]
    scales = [*(prod(point - other for other in rest) for point, rest in zip(points, others, strict=True)), 1]
    filters = [[entry / scale for entry in row] for row, scale in zip(evaluation(3), scales, strict=True)]
    return {
        "input": [*map(polynomial, others), polynomial(points)],
        "filter": filters,
        "output": [list(column) for column in zip(*evaluation(tile), strict=True)],
        "output_gradient": evaluation(tile),
        "filter_gradient": [list(column) for column in zip(*filters, strict=True)],
    }


def transform(code: Code, format: Format, tile: int, name: str, source: Grid, result: Grid, count: Value) -> None:
    code.call(_signature(format, tile, name), *source, *result, count)


def transforms_library(format: Format, tile: int) -> Library:
    return format.library(f"transforms_{tile}", partial(_define, tile=tile))


def _signature(format: Format, tile: int, name: str) -> Signature:
    return Signature(f"transform_{name}_{tile}_{format.suffix}", (*(PTR, INT, INT, PTR) * 2, INT))


def _define(module: Module, format: Format, tile: int) -> None:
    for name, matrix in matrices(tile).items():
        with module.function(_signature(format, tile, name)) as code:
            source, result, inputs = Grid(*code.arguments[:4]), Grid(*code.arguments[4:8]), range(len(matrix[0]))
            for index in code.do_range(0, code.arguments[8], 1):
                starts = [code.opaque(_corner(code, format, source, index) + a * source.down) for a in inputs]
                rows = [
                    _applied(matrix, [code.load(format.vector, start + b * source.across) for b in inputs])
                    for start in starts
                ]
                corner = _corner(code, format, result, index)
                for j, column in enumerate(zip(*rows, strict=True)):
                    top = code.opaque(corner + j * result.across)
                    for i, value in enumerate(_applied(matrix, list(column))):
                        code.store(value, top + i * result.down)


def _corner(code: Code, format: Format, grid: Grid, index: Value) -> Value:
    return grid.base + lookup(code, code.constant(grid.table, PTR), index, index * format.vector.size)


def _applied(matrix: Coefficients, values: list[Value]) -> list[Value]:
    """Emits `matrix @ values`. The rows of opposite points differ only in their odd terms' signs, and share sums."""

    @cache
    def total(terms: tuple[tuple[int, Fraction], ...]) -> Value:
        (index, factor), *others = sorted(terms, key=lambda term: term[1] != 1)
        result = values[index] if factor == 1 else values[index] * float(factor)
        for index, factor in others:
            result = values[index].fma(float(factor), result)
        return result

    results = []
    for row in matrix:
        even, odd = (tuple((i, row[i]) for i in range(start, len(row), 2) if row[i]) for start in (0, 1))
        if not (even and odd):
            results.append(total(even or odd))
            continue
        (first, even_sum), (second, odd_sum) = (
            (terms[-1][1] > 0, total(tuple((i, f if terms[-1][1] > 0 else -f) for i, f in terms)))
            for terms in (even, odd)
        )
        combined = even_sum + odd_sum if first == second else even_sum - odd_sum if first else odd_sum - even_sum
        results.append(combined if first or second else -combined)
    return results
