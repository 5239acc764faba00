"""The register tile: the micro-kernel under every matrix product.

    C[MR x NR] = A[MR x depth] B[depth x NR]   (+ C, if asked to accumulate)   (+ bias, unless null)

MR counts rows and NR strips. A, B and C are in strips (see strips.py), and the bias is one row of NR vectors. For
each k the tile loads NR vectors of B, broadcasts MR elements of A, and does MR x NR multiply-adds in registers.
On the way it prefetches from `ahead` into the L2 cache, moving on by `pace` bytes for each row of B.
One call does `count` tiles, one below the other.

Callers handle the edges: they pick a tile that fits exactly, and pad the depth with zeros to a multiple of
`depth_unit`. Every element is summed in order of k, so the choice of tile never changes a bit.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import ClassVar, NamedTuple, TypeVar

from fusedrnn.jit.builder import Code, Module, Signature, Variable
from fusedrnn.jit.processor import widened
from fusedrnn.jit.values import INT, PTR, Type, Value
from fusedrnn.kernels.strips import CACHE_LINE, Format, Strips

# C and its stride, A and its stride, B and its stride, bias, depth, accumulate, count, ahead, pace
TILE = Signature("tile", (PTR, INT, PTR, INT, PTR, INT, PTR, INT, INT, INT, PTR, INT))

Count = TypeVar("Count", int, Value)


class Tile(NamedTuple):
    rows: int
    strips: int

    @property
    def registers(self) -> int:
        """The sums, the shorter side's operands, and one through which the longer side's pass."""
        return self.rows * self.strips + min(self) + 1

    def order(self) -> Iterator[tuple[int, int]]:
        """Rows and strips, in the order that `registers` counts on."""
        positions = [(row, strip) for row in range(self.rows) for strip in range(self.strips)]
        return iter(sorted(positions, key=lambda position: position[self.rows < self.strips]))


class Tiles(ABC):
    """All the tiles for one precision of B, and what the loops around them need to know of their operands."""

    most_rows: ClassVar[dict[int, int]]  # for each NR, the most that are worth compiling
    spare_registers: ClassVar[int] = 0
    more_parameters: ClassVar[tuple[Type, ...]] = ()  # which the loops around the tile hand on

    suffix: str
    depth_unit: int
    depth_block: int  # KC
    a_columns: int  # in one strip of A
    a_row_bytes: int
    b_row_bytes: int

    def __init__(self, format: Format) -> None:
        self.format, registers = format, format.target.registers - self.spare_registers
        self.tallest = {
            strips: max(rows for rows in range(1, most + 1) if Tile(rows, strips).registers <= registers)
            for strips, most in self.most_rows.items()
        }

    def signature(self, tile: Tile) -> Signature:
        return Signature(f"tile_{tile.rows}x{tile.strips}_{self.suffix}", TILE.parameters + self.more_parameters)

    def b_rows(self, depth: Count) -> Count:
        """Of a strip."""
        return depth

    @abstractmethod
    def cycles(self, tile: Tile) -> float:
        """An estimate for each k, on a core with two multipliers, two loads and four instructions a cycle."""

    @abstractmethod
    def define(self, module: Module, tile: Tile) -> None: ...


def depth_unit(format: Format) -> int:
    return min(4, format.lanes)


def depth_block(format: Format) -> int:
    """KC. The L1 cache would allow more, but rounding error grows with the length of a running sum."""
    return min(128, (4 << 10) // format.target.vector_bytes)


class FloatTiles(Tiles):
    """With `half`, B is float16, and each vector of it is widened as it is loaded."""

    # Wide tiles are there to hide FMA latency when rows are few.
    most_rows: ClassVar[dict[int, int]] = {8: 2, 6: 2, 4: 8, 3: 8, 2: 8, 1: 8}

    def __init__(self, format: Format, half: bool) -> None:
        super().__init__(format)
        self._half, self.suffix = half, "f16_" * half + format.suffix
        self.depth_unit, self.depth_block = depth_unit(format), depth_block(format)
        self.a_columns, self.a_row_bytes = format.lanes, format.vector.size
        self.b_row_bytes = format.vector.size // (1 + half)

    def cycles(self, tile: Tile) -> float:
        multiply_adds, loads = tile.rows * tile.strips, tile.rows + tile.strips + 1
        return max(multiply_adds / 2, 4) + loads / 16 + max(0, loads - multiply_adds) / 2

    def define(self, module: Module, tile: Tile) -> None:
        format = self.format
        vector, row_bytes, scalar_bytes = format.vector, format.vector.size, format.scalar.size
        # Small tiles are bound by memory or see little work, and unrolling them too would lengthen the first call.
        unroll = self.depth_unit if 2 * tile.rows * tile.strips > format.target.registers - 4 else 1
        tile_bytes, b_row_bytes = tile.rows * row_bytes, self.b_row_bytes
        block_bytes = format.lanes * b_row_bytes

        with module.function(self.signature(tile)) as code:
            c, c_stride, a, a_stride, b, b_stride, bias, depth, accumulate, count, first_ahead, pace, *runs = (
                code.arguments
            )
            next_ahead, b_end = code.variable(first_ahead), b + depth * b_row_bytes
            for offset in code.walk(0, count * tile_bytes, tile_bytes):
                sums = [[code.variable(0, vector) for _ in range(tile.strips)] for _ in range(tile.rows)]

                a_strip = code.variable(a + offset)
                for b_block in code.walk(b, b_end, block_bytes):  # the rows of B that meet one strip of A
                    next_column = code.variable(a_strip.value)
                    a_strip.value += a_stride
                    for line in range(0, tile_bytes if unroll > 1 else 0, CACHE_LINE):
                        code.prefetch(a_strip.value + line, level=1)
                    for b_row in code.walk(b_block, (b_block + block_bytes).at_most(b_end), unroll * b_row_bytes):
                        column, ahead = code.opaque(next_column.value), code.opaque(next_ahead.value)
                        b_vectors, wanted = (
                            [b_row + b_stride * j for j in range(tile.strips)],
                            self._to_prefetch(code, ahead, runs),
                        )
                        for k in range(unroll):
                            if tile.rows > 1:  # one row has no load slot to spare
                                code.prefetch(wanted + k * CACHE_LINE, level=2)
                            lefts = [column + (r * row_bytes + k * scalar_bytes) for r in range(tile.rows)]
                            self._add_outer_product(code, sums, lefts, [at + k * b_row_bytes for at in b_vectors])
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

    def _to_prefetch(self, code: Code, ahead: Value, runs: Sequence[Value]) -> Value:
        return ahead

    def _add_outer_product(
        self, code: Code, sums: list[list[Variable]], lefts: list[Value], rights: list[Value]
    ) -> None:
        format = self.format

        def right(strip: int) -> Value:
            if self._half:
                return widened(code.load(Type("i16", format.lanes), rights[strip]), code)
            return code.load(format.vector, rights[strip])

        add_outer_product(sums, lambda row: code.load(format.scalar, lefts[row]).broadcast(format.lanes), right)


class StreamingTiles(FloatTiles):
    """For a B that is packed piece by piece. They prefetch the next piece where it lies, in runs with gaps between.

    Here `ahead` counts the piece's bytes. The further parameters are its origin, `runs_per_byte`, and the gap.
    """

    more_parameters: ClassVar = (PTR, INT, INT)
    most_rows: ClassVar = {4: 6, 3: 6, 2: 8, 1: 8}  # taller ones spill on Arm
    _FRACTION_BITS = 32

    def __init__(self, format: Format) -> None:
        super().__init__(format, half=False)
        self.suffix = f"streaming_{format.suffix}"

    @classmethod
    def runs_per_byte(cls, run_bytes: int) -> int:
        """In fixed point, since a division would be slow."""
        return (1 << cls._FRACTION_BITS) // run_bytes + 1

    def _to_prefetch(self, code: Code, ahead: Value, runs: Sequence[Value]) -> Value:
        (origin, runs_per_byte, gap), done = runs, ahead.address
        return code.opaque(origin + (done + (done * runs_per_byte >> self._FRACTION_BITS) * gap))


def add_outer_product(sums: list[list[Variable]], left: Callable[[int], Value], right: Callable[[int], Value]) -> None:
    """Loads each operand once, just before its first use."""
    left, right = cache(left), cache(right)
    for row, strip in Tile(len(sums), len(sums[0])).order():
        sums[row][strip].value = left(row).times_plus(right(strip), sums[row][strip].value)
