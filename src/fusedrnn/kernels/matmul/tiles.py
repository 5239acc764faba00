"""Register tiles, which micro-kernels and GEMV are made of."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from fusedrnn.jit.builder import Code, Variable
from fusedrnn.jit.values import Type, Value


class Tile(NamedTuple):
    rows: int  # MR
    panels: int  # NR

    @property
    def registers(self) -> int:
        """A tile needs a register for each sum, for each operand of its shorter side, and one for the longer side."""
        return self.rows * self.panels + min(self) + 1

    def order(self) -> list[tuple[int, int]]:
        """The tile's (row, panel) positions, in the order that `registers` assumes."""
        positions = [(row, panel) for row in range(self.rows) for panel in range(self.panels)]
        return sorted(positions, key=lambda position: position[self.rows < self.panels])

    def zeros(self, code: Code, vector: Type) -> list[list[Variable]]:
        return [[code.variable(0, vector) for _ in range(self.panels)] for _ in range(self.rows)]


def add_outer_product(sums: list[list[Variable]], left: Callable[[int], Value], right: Callable[[int], Value]) -> None:
    """Adds `left(row) * right(panel)` to each sum. Each operand is loaded once, just before its first use."""
    left, right = cache(left), cache(right)
    for row, panel in Tile(len(sums), len(sums[0])).order():
        sums[row][panel].value = left(row).fma(right(panel), sums[row][panel].value)
