"""The register tile: the micro-kernel under every matrix product.

    C[MR x NR] = A[MR x depth] B[depth x NR]   (+ C, if asked to accumulate)   (+ bias, unless null)

MR counts rows and NR strips. A, B and C are in strips (see strips.py), and the bias is one row of NR vectors. For
each k the tile loads NR vectors of B, broadcasts MR elements of A, and does MR x NR multiply-adds in registers.
On the way it prefetches from `ahead` into the L2 cache, moving on by `pace` bytes for each k. One call does
`count` tiles, one below the other.

Callers handle the edges: they pick a tile that fits exactly, and pad the depth with zeros to a multiple of
`depth_unit`. Every element is summed in order of k, so the choice of tile never changes a bit.
"""

from functools import cache
from typing import NamedTuple

from fusedrnn.jit.builder import Code, Module, Signature, Variable
from fusedrnn.jit.targets import Target
from fusedrnn.jit.values import INT, PTR, Value
from fusedrnn.kernels.strips import CACHE_LINE, Format, Strips

# For each NR, the most rows worth compiling. Wide tiles are there to hide FMA latency when rows are few.
_MOST_ROWS = {8: 2, 6: 2, 4: 8, 3: 8, 2: 8, 1: 8}

# C and its stride, A and its stride, B and its stride, bias, depth, accumulate, count, ahead, pace
TILE = Signature("tile", (PTR, INT, PTR, INT, PTR, INT, PTR, INT, INT, INT, PTR, INT))


class Tile(NamedTuple):
    rows: int
    strips: int

    def signature(self, format: Format) -> Signature:
        return TILE._replace(name=f"tile_{self.rows}x{self.strips}_{format.suffix}")

    @property
    def registers(self) -> int:
        """The sums, the shorter side's operands, and one through which the longer side's pass."""
        return self.rows * self.strips + min(self) + 1

    @property
    def cycles(self) -> float:
        """For each k, on a core with two FMAs of latency 4, two loads and four instructions a cycle."""
        multiply_adds, loads = self.rows * self.strips, self.rows + self.strips + 1
        return max(multiply_adds / 2, 4) + loads / 16 + max(0, loads - multiply_adds) / 2


@cache
def tallest_tiles(target: Target) -> dict[int, int]:
    """The largest MR for each NR."""
    return {
        strips: max(rows for rows in range(1, most + 1) if Tile(rows, strips).registers <= target.registers)
        for strips, most in _MOST_ROWS.items()
    }


def depth_unit(format: Format) -> int:
    return min(4, format.lanes)


def define_tile(module: Module, format: Format, tile: Tile) -> None:
    vector, row_bytes, scalar_bytes = format.vector, format.vector.size, format.scalar.size
    # Small tiles are bound by memory or see little work, and unrolling them too would lengthen the first call.
    unroll = depth_unit(format) if 2 * tile.rows * tile.strips > format.target.registers - 4 else 1
    tile_bytes, block_bytes = tile.rows * row_bytes, format.lanes * row_bytes

    with module.function(tile.signature(format)) as code:
        c, c_stride, a, a_stride, b, b_stride, bias, depth, accumulate, count, first_ahead, pace = code.arguments
        next_ahead, b_end = code.variable(first_ahead), b + depth * row_bytes
        for offset in code.walk(0, count * tile_bytes, tile_bytes):
            sums = [[code.variable(0, vector) for _ in range(tile.strips)] for _ in range(tile.rows)]

            a_strip = code.variable(a + offset)
            for b_block in code.walk(b, b_end, block_bytes):  # the rows of B that meet one strip of A
                next_column = code.variable(a_strip.value)
                a_strip.value += a_stride
                for line in range(0, tile_bytes if unroll > 1 else 0, CACHE_LINE):
                    code.prefetch(a_strip.value + line, level=1)
                for b_row in code.walk(b_block, (b_block + block_bytes).at_most(b_end), unroll * row_bytes):
                    column, ahead = code.opaque(next_column.value), code.opaque(next_ahead.value)
                    b_vectors = [Strips(b_row, b_stride).from_strip(j).base for j in range(tile.strips)]
                    for k in range(unroll):
                        if tile.rows > 1:  # one row has no load slot to spare
                            code.prefetch(ahead + k * CACHE_LINE, level=2)
                        lefts = [column + (r * row_bytes + k * scalar_bytes) for r in range(tile.rows)]
                        _add_outer_product(code, format, sums, lefts, [at + k * row_bytes for at in b_vectors])
                    next_column.value, next_ahead.value = column + unroll * scalar_bytes, ahead + pace * unroll

            c_strips = [Strips(c + offset, c_stride).from_strip(j).base for j in range(tile.strips)]
            results = [(sums[r][j], at + r * row_bytes) for j, at in enumerate(c_strips) for r in range(tile.rows)]
            with code.when(accumulate.differs(0)):
                for total, address in results:
                    total.value += code.load(vector, address)
            with code.when(bias.differs(0)):  # last, or every sum would be rounded at its magnitude
                for j in range(tile.strips):
                    value = code.load(vector, bias + j * row_bytes)
                    for row in sums:
                        row[j].value += value
            for total, address in results:
                code.store(total.value, address)


def _add_outer_product(
    code: Code, format: Format, sums: list[list[Variable]], lefts: list[Value], rights: list[Value]
) -> None:
    """Loads each operand just before its first use, in the order that `Tile.registers` counts on."""

    @cache
    def left(row: int) -> Value:
        return code.load(format.scalar, lefts[row]).broadcast(format.lanes)

    @cache
    def right(strip: int) -> Value:
        return code.load(format.vector, rights[strip])

    order = [(row, strip) for row in range(len(lefts)) for strip in range(len(rights))]
    if len(lefts) < len(rights):
        order.sort(key=lambda position: position[1])
    for row, strip in order:
        sums[row][strip].value = left(row).times_plus(right(strip), sums[row][strip].value)
