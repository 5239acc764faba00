"""The loops around the register tile: C = bias + A B, for matrices in strips.

    for each panel of NR strips of B          the next panel is prefetched meanwhile, if asked
        for each block of KC rows of it       which stays in the L1 cache
            for each MR rows of A             one tile

Each block is summed from zero and then added to C, which also keeps long sums accurate. KC depends only on
the depth and the target, so an element of C does not depend on which others are computed with it.
"""

from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

from fusedrnn.jit.builder import Code, Module, Signature
from fusedrnn.jit.library import Unit
from fusedrnn.jit.records import WORD
from fusedrnn.jit.values import BOOL, INT, PTR, Operand, Value
from fusedrnn.kernels.byte_tiles import ByteTiles
from fusedrnn.kernels.strips import CACHE_LINE, Format, Strips
from fusedrnn.kernels.tiles import FloatTiles, StreamingTiles, Tile, Tiles

STREAMING = "streaming"

_BOUND_BY_MEMORY = 4  # with no more rows than this, there is no arithmetic for a prefetch to hide behind
_PERIOD = 12  # beyond two of these, the best panel for a number of rows or strips is taken to repeat
_TABLE_SIDE = 2 * _PERIOD + 1


class Size(NamedTuple):
    rows: Value
    strips: Value
    depth: Value


class Sweep(NamedTuple):
    """How to go through the panels of B. It changes no result."""

    backwards: Operand
    prefetch: Operand  # worth its instructions only where B is not in the L2 cache


def multiply(
    code: Code,
    format: Format,
    c: Strips,
    a: Strips,
    b: Strips,
    size: Size,
    sweep: Sweep,
    *,
    bias: Operand = 0,
    add: Operand = False,
    at: Value | None = None,
    runs: Sequence[Value] = (),
) -> None:
    """`bias` is an address or null. With `add`, the result is added to C. The depth is at least 1.

    `at` is a `product_address`, for a B whose precision is not compiled in. `runs` are for `StreamingTiles`.
    """
    tiles = tiles_for(format, STREAMING if runs else "")
    code.call(_signature(tiles), *c, *a, *b, *size, bias, add, *sweep, *runs, at=at)


@cache
def tiles_for(format: Format, precision: str = "") -> Tiles:
    """`precision` is B's, if it is lower than the format's: "float16" or "int8". Or it is STREAMING."""
    if precision == STREAMING:
        return StreamingTiles(format)
    return ByteTiles(format) if precision == "int8" else FloatTiles(format, half=precision == "float16")


def product_unit(format: Format, precision: str = "") -> Unit:
    tiles = tiles_for(format, precision)
    return Unit(_signature(tiles).name, format.target, partial(_define, tiles=tiles))


@cache
def product_address(format: Format, precision: str) -> int:
    unit = product_unit(format, precision)
    return unit.address(unit.name)


def cycles_for_each_k(tiles: Tiles, rows: int, strips: int) -> float:
    """An estimate, for operands that are in cache."""
    sample_rows, sample_strips = min(rows, 2 * _PERIOD), min(strips, _PERIOD)
    return _best_panel(tiles, sample_rows, sample_strips)[0] * rows / sample_rows * strips / sample_strips


@cache
def _best_panel(tiles: Tiles, rows: int, strips: int) -> tuple[float, int]:
    """The cycles for each k to cover `rows` x `strips`, and the NR to start with."""
    choices = []
    for width, tallest in tiles.tallest.items():
        if width <= strips:
            count = -(-rows // tallest)
            short, tall_count = divmod(rows, count)
            cycles = tall_count * tiles.cycles(Tile(short + 1, width))
            cycles += (count - tall_count) * tiles.cycles(Tile(short, width))
            choices.append((cycles + _best_panel(tiles, rows, strips - width)[0], width))
    return min(choices, key=lambda choice: (choice[0], -choice[1]), default=(0, 0))  # leftovers come last


def _signature(tiles: Tiles) -> Signature:
    parameters = (PTR, INT, PTR, INT, PTR, INT, INT, INT, INT, PTR, BOOL, BOOL, BOOL)
    return Signature(f"product_{tiles.suffix}", parameters + tiles.more_parameters)


def _define(module: Module, tiles: Tiles) -> None:
    row_bytes, tallest = tiles.format.vector.size, tiles.tallest
    heights = max(tallest.values()) + 1
    grid = [Tile(rows, strips) for strips in range(max(tallest) + 1) for rows in range(heights)]
    compiled = [tile for tile in grid if 0 < tile.rows <= tallest.get(tile.strips, 0)]
    for tile in compiled:
        tiles.define(module, tile)
    module.table("tiles", [tiles.signature(tile) if tile in compiled else 0 for tile in grid])
    module.table("tallest", [tallest.get(strips, 0) for strips in range(max(tallest) + 1)])
    sides = range(_TABLE_SIDE)
    module.table("widths", [rows and _best_panel(tiles, rows, strips)[1] for rows in sides for strips in sides])

    with module.function(_signature(tiles)) as code:
        c, c_stride, a, a_stride, b, b_stride, rows, strips, unpadded_depth, bias, add, *rest = code.arguments
        backwards, prefetch, *more = rest
        with code.when(rows.equals(0)):
            code.leave()
        depth = unpadded_depth.divided_up(tiles.depth_unit) * tiles.depth_unit
        block = _even_block(code, tiles, depth)
        widths = code.symbol("widths") + _table_index(rows) * (_TABLE_SIDE * WORD)

        done, ahead = code.variable(0), code.variable(0, PTR)
        with code.loop() as leave_if:
            left = strips - done.value
            leave_if(left <= 0)
            width = code.load(INT, widths + _table_index(left) * WORD)
            first = backwards.select(left - width, done.value)
            done.value += width
            c_panel, b_panel = c + first * c_stride, b + first * b_stride

            # Rows are shared out evenly: some tiles of `short + 1` rows, and then the rest of `short`.
            count, short, tall_count = code.variable(1), code.variable(rows), code.variable(0)
            height = code.load(INT, code.symbol("tallest") + width * WORD)
            with code.when(rows > height):
                count.value = rows.divided_up(height)
                short.value, tall_count.value = rows // count.value, rows % count.value
            runs = [
                (short.value + 1, tall_count.value, code.constant(0)),
                (short.value, count.value - tall_count.value, tall_count.value * (short.value + 1)),
            ]

            pace = code.variable(0)
            if not isinstance(tiles, StreamingTiles):
                ahead.value = b_panel + backwards.select(-width, width) * b_stride
            with code.when(prefetch & (rows > _BOUND_BY_MEMORY)):
                pace.value = (width * tiles.b_row_bytes).divided_up(count.value).at_most(CACHE_LINE)

            for k in code.walk(0, depth, block):
                span = (depth - k).at_most(block)
                addend = ((k + block >= depth) & bias.differs(0)).select(bias + first * row_bytes, 0)
                a_block, b_block = a + k // tiles.a_columns * a_stride, b_panel + tiles.b_rows(k) * tiles.b_row_bytes
                for tile_rows, tiles_down, row in runs:
                    with code.when(tiles_down > 0):
                        function = code.load(PTR, code.symbol("tiles") + (width * heights + tile_rows) * WORD)
                        c_tile, a_tile = c_panel + row * row_bytes, a_block + row * tiles.a_row_bytes
                        operands = (c_tile, c_stride, a_tile, a_stride, b_block, b_stride)
                        how = (addend, span, add.select(1, k), tiles_down, ahead.value, pace.value, *more)
                        code.call(tiles.signature(compiled[0]), *operands, *how, at=function)
                        ahead.value += pace.value * tiles.b_rows(span) * tiles_down


def _table_index(count: Value) -> Value:
    return (count < _TABLE_SIDE).select(count, (count - 1) % _PERIOD + (_PERIOD + 1))


def _even_block(code: Code, tiles: Tiles, depth: Value) -> Value:
    """Close to KC, in whole strips of A, and leaving no sliver at the end."""
    ideal = tiles.depth_block
    block, count = code.variable(depth), (depth + ideal // 2) // ideal
    with code.when(count > 1):
        block.value = depth.divided_up(count * tiles.a_columns) * tiles.a_columns
    return block.value
