"""The register tile for int8 weights, with the contract of tiles.py and the groups of quantising.py.

A is a quantised operand. A strip of B has nine rows for each group: eight of bytes, in which a lane has four
consecutive k of its column, and then the columns' scales.

A group's products are summed exactly, as integers in registers, and are then scaled and added to C in the L1 cache.
"""

from functools import cache
from typing import ClassVar

from fusedrnn.jit.builder import Code, Module
from fusedrnn.jit.dots import byte_dot
from fusedrnn.jit.values import INT32, Value
from fusedrnn.kernels.quantising import CORRECTION_OFFSET, GROUP, ROW_BYTES, SCALE_OFFSET
from fusedrnn.kernels.strips import CACHE_LINE, Format, Strips
from fusedrnn.kernels.tiles import Count, Tile, Tiles

STEPS = GROUP // 4  # the rows of bytes in a group
_PANEL_STRIP_BYTES = 12 << 10


class ByteTiles(Tiles):
    most_rows: ClassVar = {4: 2, 3: 3, 2: 8, 1: 8}
    spare_registers = 2  # for a product on its way to a sum, and a constant

    def __init__(self, format: Format) -> None:
        super().__init__(format)
        self.suffix, self._dot = f"i8_{format.suffix}", byte_dot(format.target)
        self.depth_unit = self.a_columns = GROUP
        self.a_row_bytes, self.b_row_bytes = ROW_BYTES, format.vector.size
        self.depth_block = _PANEL_STRIP_BYTES // ((STEPS + 1) * self.b_row_bytes) * GROUP

    def b_rows(self, depth: Count) -> Count:
        return (depth + GROUP - 1) // GROUP * (STEPS + 1)

    def cycles(self, tile: Tile) -> float:
        sums, loads = tile.rows * tile.strips, (STEPS + 1) * (tile.rows + tile.strips)
        return (max(sums * (2 * STEPS + 4) / 4, loads / 2) + loads / 8 + 2) / GROUP

    def define(self, module: Module, tile: Tile) -> None:
        vector, row_bytes = self.format.vector, self.format.vector.size
        with module.function(self.signature(tile)) as code:
            c, c_stride, a, a_stride, b, b_stride, bias, depth, accumulate, count, first_ahead, pace = code.arguments
            next_ahead, b_end = code.variable(first_ahead), b + self.b_rows(depth) * row_bytes
            for row in code.walk(0, count * tile.rows, tile.rows):
                c_strips = [Strips(c + row * row_bytes, c_stride).from_strip(j).base for j in range(tile.strips)]
                for j, strip in enumerate(c_strips):
                    addend = code.variable(0, vector)
                    with code.when(bias.differs(0)):
                        addend.value = code.load(vector, bias + j * row_bytes)
                    places = [strip + r * row_bytes for r in range(tile.rows)]
                    with code.when(accumulate.equals(0)):
                        for place in places:
                            code.store(addend.value, place)
                    with code.when(accumulate.differs(0)):
                        for place in places:
                            code.store(code.load(vector, place) + addend.value, place)

                next_group = code.variable(a + row * ROW_BYTES)
                for b_group in code.walk(b, b_end, (STEPS + 1) * row_bytes):
                    a_group, ahead = code.opaque(next_group.value), code.opaque(next_ahead.value)
                    next_group.value, next_ahead.value = a_group + a_stride, ahead + pace * (STEPS + 1)
                    if tile.rows > 2:  # fewer are bound by memory
                        for line in range(0, tile.rows * ROW_BYTES, CACHE_LINE):
                            code.prefetch(next_group.value + line, level=1)
                        for line in range(0, (STEPS + 1) * row_bytes, CACHE_LINE):
                            code.prefetch(ahead + line, level=2)
                    lefts = [a_group + r * ROW_BYTES for r in range(tile.rows)]
                    rights = [Strips(b_group, b_stride).from_strip(j).base for j in range(tile.strips)]
                    self._add_group(code, tile, c_strips, lefts, rights)

    def _add_group(self, code: Code, tile: Tile, c: list[Value], lefts: list[Value], rights: list[Value]) -> None:
        """Loads each operand just before its first use."""
        format, row_bytes = self.format, self.format.vector.size

        @cache
        def left(row: int, offset: int) -> Value:
            return code.load(INT32, lefts[row] + offset).broadcast(format.lanes)

        @cache
        def right(strip: int, step: int) -> Value:
            return code.load(format.vector.as_integer, rights[strip] + step * row_bytes)

        sums = {(row, strip): left(row, CORRECTION_OFFSET) for row, strip in tile.order()}
        for step in range(STEPS):
            for row, strip in tile.order():
                sums[row, strip] = self._dot.step(sums[row, strip], right(strip, step), left(row, 4 * step))
        sums = {position: self._dot.finish(total) for position, total in sums.items()}
        for row, strip in tile.order():
            place = c[strip] + row * row_bytes
            scaled = sums[row, strip].to_float() * right(strip, STEPS).viewed_as("float")
            code.store(
                scaled.times_plus(left(row, SCALE_OFFSET).viewed_as("float"), code.load(format.vector, place)), place
            )
