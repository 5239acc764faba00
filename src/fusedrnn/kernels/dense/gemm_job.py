"""Plans a matrix product for gemm.py.

A large product has one piece of columns, in the L3 cache, and pieces of rows that fit the L2 cache. One with few rows
has one piece of rows, and small pieces of B, each of which is fetched while the one before is multiplied.
"""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

from numpy.typing import NDArray

from fusedrnn.jit.records import Address, Words
from fusedrnn.kernels.costs import Machine
from fusedrnn.kernels.dense.gemm import CHUNKS_IN_A_GROUP, Gemm, Matrix, emit_product, emit_sum_of_parts
from fusedrnn.kernels.dense.tasks import Task, local, multiply_add_cycles, threads_for
from fusedrnn.kernels.dense.thin import TALLEST, thin_address
from fusedrnn.kernels.job import FIRST_SLOT, LEG_CYCLES, Job, Scratch
from fusedrnn.kernels.product import STREAMING, product_address
from fusedrnn.kernels.strips import Buffer, Format
from fusedrnn.kernels.tiles import StreamingTiles, depth_block
from fusedrnn.runtime import debug
from fusedrnn.runtime.memory import Arena

_THIN_ROWS, _FEW_ROWS = 8, 192
_THIN_SUMS_BYTES = 64 << 10
_THIN_DEPTH, _THIN_CHUNK_BYTES = 8, 32 << 10  # the rows of B that are read side by side: more if they are short
_DOTS_DEPTH = 8192
_SHORT_RUN_BYTES, _LONG_RUN_BYTES = 384, 1536  # of a piece of B, along its rows or else its columns
_SMALL_RESULT_BYTES = 128 << 10
_LARGEST_SIDE = 1536  # of a block of C. Its factors are packed again for each block.
_BYTES_PER_CYCLE = 16


class GemmCall(NamedTuple):
    rows: int
    columns: int
    depth: int
    strides: tuple[tuple[int, ...], ...]  # of A, B and C
    add: bool


class GemmPlan(NamedTuple):
    row_blocks: int
    column_blocks: int
    chunk: int
    piece_rows: int
    piece_strips: int  # 0 if B is read in place
    run_bytes: int = 0  # if the next piece of B is prefetched, the length of its contiguous runs


def gemm_job(format: Format, call: GemmCall, machine: Machine) -> Callable[..., None]:
    """It takes A, B and C. A sum so deep that Ctrl-C would have to wait for it is done in slices."""
    block = call._replace(rows=min(call.rows, _LARGEST_SIDE), columns=min(call.columns, _LARGEST_SIDE))
    deepest = math.ceil(call.depth / math.ceil(_cycles(format, block) / (2 * LEG_CYCLES)))
    starts = range(0, call.depth, deepest)
    if len(starts) == 1:
        return _job(format, call, machine).run
    job_for = cache(lambda depth, add: _job(format, call._replace(depth=depth, add=add), machine))

    def run(a: NDArray[Any], b: NDArray[Any], c: NDArray[Any]) -> None:
        for start in starts:
            rest = b[start : start + deepest]
            job_for(len(rest), call.add or start > 0).run(a[:, start:], rest, c)

    return run


def _job(format: Format, call: GemmCall, machine: Machine) -> Job:
    if swapped := _better_transposed(format, call):
        strides = tuple(call.strides[index][::-1] for index in (1, 0, 2))
        call = call._replace(rows=call.columns, columns=call.rows, strides=strides)
    cycles, scratch, workspace = _cycles(format, call), Scratch(), Arena()
    threads = threads_for(cycles, machine.threads)
    parts = threads if _splits_depth(format, call, threads) else 1
    plan = _plan(format, call._replace(depth=math.ceil(call.depth / parts)), machine._replace(threads=threads // parts))
    if parts > 1:
        plan = plan._replace(row_blocks=1, column_blocks=1)
    debug.log(f"gemm {call}: {threads} threads, {parts} parts of the depth, {plan}")
    rows, strips = math.ceil(call.rows / plan.row_blocks), math.ceil(format.strips(call.columns) / plan.column_blocks)
    is_thin, dots = not plan.piece_strips, not _by_rows(call)
    place = partial(local, format, workspace, compact=is_thin)
    part_stride = format.stride(rows + format.lanes * (not is_thin))

    def matrix(index: int, slot: int) -> Words:
        row_stride, column_stride = call.strides[index]
        return Matrix.pack(base=Address(FIRST_SLOT + slot), row_stride=row_stride, column_stride=column_stride)

    fields = plan._asdict() | call._asdict()
    pack = partial(
        Gemm.pack,
        **{name: value for name, value in fields.items() if name not in ("strides", "run_bytes")},
        a=matrix(0, swapped),
        b=matrix(1, not swapped),
        c=matrix(2, 2),
        depth_parts=parts,
        prefetch=plan.run_bytes > 0 or plan.chunk * plan.piece_strips * format.vector.size > machine.l2_bytes // 2,
        streaming=plan.run_bytes and product_address(format, STREAMING),
        runs_per_byte=plan.run_bytes and StreamingTiles.runs_per_byte(plan.run_bytes),
        gap=call.strides[1][dots] - plan.run_bytes if plan.run_bytes else 0,
        thin=thin_address(format, dots) if is_thin else 0,
        dots=dots,
        packed_a=place(plan.piece_rows, format.strips(plan.chunk)),
        packed_b=place(plan.chunk, plan.piece_strips),
        sums=place(rows, strips * (parts == 1)),
        part_sums=Buffer.pack(base=scratch.address(parts * strips * part_stride * (parts > 1)), stride=part_stride),
        group_sums=place(rows, strips * (is_thin and call.depth > CHUNKS_IN_A_GROUP * plan.chunk)),
    )
    units = plan.row_blocks * plan.column_blocks * parts
    waves = [[Task("gemm", emit_product, format).chain(pack, units, cycles, threads)]]
    if parts > 1:
        waves.append([Task("gemm_sum", emit_sum_of_parts, format).chain(pack, 1, parts * rows * strips, 1)])
    return Job(waves, threads, scratch, workspace.size)


def _better_transposed(format: Format, call: GemmCall) -> bool:
    """As C' = B' A'. Columns lie along the vectors' lanes, and only B is streamed, so few are better off as rows."""
    rows, columns, depth, *_ = call
    wasteful = columns < 2 * format.lanes and rows * format.padded(columns) > 1.1 * columns * format.padded(rows)
    return wasteful or (columns <= _FEW_ROWS and min(rows / 4, depth / 2) >= columns)


def _cycles(format: Format, call: GemmCall) -> float:
    rows, columns, depth, *_ = call
    moved = (rows * depth + depth * columns + rows * columns) * format.scalar.size
    return multiply_add_cycles(format, rows * format.padded(columns) * depth) + moved / _BYTES_PER_CYCLE


def _by_rows(call: GemmCall) -> bool:
    """Whether B is best read along its rows. An axis of one element has no order."""
    row_stride, column_stride = call.strides[1]
    return call.depth == 1 or (call.columns > 1 and abs(column_stride) <= abs(row_stride))


def _splits_depth(format: Format, call: GemmCall, threads: int) -> bool:
    """Then each thread reads whole rows of B, and nothing is packed twice."""
    small = call.rows * call.columns * format.scalar.size <= _SMALL_RESULT_BYTES
    suits = _by_rows(call) or call.columns < 4 * threads * format.lanes
    return small and suits and call.depth >= max(16 * threads**2, 4 * call.rows, call.columns / 16)


def _plan(format: Format, call: GemmCall, machine: Machine) -> GemmPlan:
    (rows, columns, depth, strides, _), threads, by_rows = call, machine.threads, _by_rows(call)
    strips, size = format.strips(columns), format.scalar.size
    contiguous = strides[1][by_rows] == size

    def blocks(sums_bytes: int) -> int:
        return min(strips, threads * math.ceil(rows * columns * size / sums_bytes / threads))

    if contiguous and rows <= (_THIN_ROWS if by_rows else min(_THIN_ROWS, TALLEST)):
        chunk = _even(depth, _DOTS_DEPTH, format.lanes)
        if by_rows:
            chunk = min(max(_THIN_DEPTH, _THIN_CHUNK_BYTES // (columns * size)), depth_block(format))
        return GemmPlan(1, blocks(_THIN_SUMS_BYTES), chunk, rows, 0)
    if rows <= _FEW_ROWS:
        if by_rows:
            chunk, piece = _even(depth, depth_block(format), format.lanes), _SHORT_RUN_BYTES // format.vector.size
        else:
            chunk, piece = _even(depth, _LONG_RUN_BYTES // size, format.lanes), 3
        piece = min(piece, strips)
        run_bytes = (piece * format.vector.size if by_rows else chunk * size) * contiguous
        return GemmPlan(1, blocks(machine.l2_bytes // (1 if by_rows else 4)), chunk, rows, piece, run_bytes)

    side = min(max(2 * depth, 256), _LARGEST_SIDE)
    row_blocks, column_blocks = math.ceil(rows / side), math.ceil(columns / side)
    while row_blocks * column_blocks % threads and row_blocks * column_blocks < 8 * threads:
        if rows / row_blocks >= columns / column_blocks or column_blocks == strips:
            row_blocks += 1
        else:
            column_blocks += 1
    row_blocks, chunk = min(row_blocks, rows), _even(depth, 2048 // size, format.lanes)
    piece_rows = _even(math.ceil(rows / row_blocks), max(24, machine.l2_bytes // (2 * chunk * size) // 24 * 24), 12)
    return GemmPlan(row_blocks, column_blocks, chunk, piece_rows, math.ceil(strips / column_blocks))


def _even(total: int, most: int, unit: int) -> int:
    """The size of near-equal parts, in whole units."""
    return math.ceil(total / math.ceil(total / most) / unit) * unit
