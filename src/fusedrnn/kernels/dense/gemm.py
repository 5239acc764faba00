"""C = A B, or C += A B, on callers' matrices.

    for each block of C                         a unit of work, which is summed in the workspace
        for each chunk of the depth
            for each piece of the block's columns           pack that much of B
                for each piece of the block's rows          pack that much of A, unless it is still there
                    multiply
        store the block

A large product has one piece of columns, in the L3 cache, and pieces of rows that fit the L2 cache. One with few rows
has one piece of rows, and pieces of B so small that the hardware fetches the next while this one is multiplied.
With still fewer, a B whose rows are contiguous is not packed at all.
"""

import math
from functools import partial
from typing import NamedTuple

from fusedrnn.jit.builder import Code
from fusedrnn.jit.records import Address, Flag, Int, Nested, Pointer, RawPointer, Record, Words
from fusedrnn.jit.values import Value
from fusedrnn.kernels.dense.moving import Block, load, store
from fusedrnn.kernels.dense.tasks import Local, Task, Units, local, multiply_add_cycles, pieces, threads_for
from fusedrnn.kernels.gradients import clear_depth_padding
from fusedrnn.kernels.job import FIRST_SLOT, Job, Scratch
from fusedrnn.kernels.planner import Machine
from fusedrnn.kernels.product import ROW_MAJOR, Size, Sweep, multiply, product_address
from fusedrnn.kernels.strips import Format, Span, Strips
from fusedrnn.runtime import debug
from fusedrnn.runtime.memory import Arena

_ROWS_IN_PLACE, _FEW_ROWS = 8, 192
_ROW_OF_SUMS = 16384  # numbers, for all rows of a block whose B is read in place
_BYTES_IN_A_CHUNK = 128 << 10  # of such a B
_LARGEST_SIDE = 1536  # of a block of C. Its factors are packed again for each block.
_BYTES_PER_CYCLE = 16


class GemmCall(NamedTuple):
    rows: int
    columns: int
    depth: int
    strides: tuple[tuple[int, ...], ...]  # of A, B and C
    add: bool


class GemmPlan(NamedTuple):
    threads: int
    row_blocks: int
    column_blocks: int
    chunk: int
    piece_rows: int
    piece_strips: int
    in_place: bool = False  # B is not packed


class _Matrix(Record):
    base = Pointer()
    row_stride = Int()
    column_stride = Int()

    def block(self, rows: Span, columns: Span) -> Block:
        corner = self.base + rows.begin * self.row_stride + columns.begin * self.column_stride
        return Block(corner, self.row_stride, self.column_stride, rows.length, columns.length)


class _Gemm(Record):
    units = Nested(Units)
    a = Nested(_Matrix)
    b = Nested(_Matrix)
    c = Nested(_Matrix)
    rows = Int()
    columns = Int()
    depth = Int()
    add = Flag()
    row_blocks = Int()
    column_blocks = Int()
    chunk = Int()
    piece_rows = Int()
    piece_strips = Int()
    prefetch = Flag()
    row_major_product = RawPointer()  # null unless B is read in place
    packed_a = Nested(Local)
    packed_b = Nested(Local)
    sums = Nested(Local)


def gemm_job(format: Format, call: GemmCall, machine: Machine) -> Job:
    """It takes A, B and C."""
    # Columns lie along the vectors' lanes, so too few of them are better off as rows: C' = B' A'.
    wasteful = call.rows * format.padded(call.columns) > 1.1 * call.columns * format.padded(call.rows)
    if swapped := wasteful and call.columns < 2 * format.lanes:
        strides = tuple(call.strides[index][::-1] for index in (1, 0, 2))
        call = call._replace(rows=call.columns, columns=call.rows, strides=strides)
    plan, workspace = plan_gemm(format, call, machine), Arena()
    debug.log(f"gemm {call}: {plan}")
    rows, strips = math.ceil(call.rows / plan.row_blocks), math.ceil(format.strips(call.columns) / plan.column_blocks)

    def matrix(index: int, slot: int) -> Words:
        row_stride, column_stride = call.strides[index]
        return _Matrix.pack(base=Address(FIRST_SLOT + slot), row_stride=row_stride, column_stride=column_stride)

    fields = plan._asdict() | call._asdict()
    pack = partial(
        _Gemm.pack,
        **{name: value for name, value in fields.items() if name not in ("threads", "strides", "in_place")},
        a=matrix(0, swapped),
        b=matrix(1, not swapped),
        c=matrix(2, 2),
        prefetch=plan.chunk * plan.piece_strips * format.vector.size > machine.l2_bytes // 2,
        row_major_product=product_address(format, ROW_MAJOR) if plan.in_place else 0,
        packed_a=local(format, workspace, plan.piece_rows, format.strips(plan.chunk)),
        packed_b=local(format, workspace, plan.chunk, 1 if plan.in_place else plan.piece_strips),
        sums=local(format, workspace, rows, strips),
    )
    chain = Task("gemm", _emit, format).chain(
        pack, plan.row_blocks * plan.column_blocks, _cycles(format, call), plan.threads
    )
    return Job([[chain]], plan.threads, Scratch(), workspace.size)


def _cycles(format: Format, call: GemmCall) -> float:
    rows, columns, depth, *_ = call
    moved = (rows * depth + depth * columns + rows * columns) * format.scalar.size
    return multiply_add_cycles(format, rows * format.padded(columns) * depth) + moved / _BYTES_PER_CYCLE


def plan_gemm(format: Format, call: GemmCall, machine: Machine) -> GemmPlan:
    rows, columns, depth, (_, (b_row_stride, b_column_stride), _), _ = call
    threads = threads_for(_cycles(format, call), machine.threads)
    strips, size = format.strips(columns), format.scalar.size

    if rows <= _ROWS_IN_PLACE and b_column_stride == size and b_row_stride > 0 and depth > 1:
        blocks = min(strips, threads * math.ceil(columns * rows / _ROW_OF_SUMS / threads))
        chunk = min(max(8 if rows == 1 else 16, _BYTES_IN_A_CHUNK // b_row_stride), 128)
        return GemmPlan(threads, 1, blocks, _even(depth, chunk, format.lanes), rows, strips, in_place=True)
    if rows <= _FEW_ROWS and strips >= threads:
        if abs(b_column_stride) <= abs(b_row_stride):  # B is read along its rows: a few of them at a time
            chunk, piece, widest = 64, 12, 2048
        else:
            chunk, piece, widest = machine.l2_bytes // (3 * size * max(rows, 64)), 3, 768
        blocks = min(strips, threads * math.ceil(columns / widest / threads))
        return GemmPlan(threads, 1, blocks, _even(depth, chunk, format.lanes), rows, min(piece, strips))

    side = min(max(2 * depth, 256), _LARGEST_SIDE)
    row_blocks, column_blocks = math.ceil(rows / side), math.ceil(columns / side)
    while row_blocks * column_blocks % threads and row_blocks * column_blocks < 8 * threads:
        if rows / row_blocks >= columns / column_blocks or column_blocks == strips:
            row_blocks += 1
        else:
            column_blocks += 1
    row_blocks, chunk = min(row_blocks, rows), _even(depth, 2048 // size, format.lanes)
    piece_rows = _even(math.ceil(rows / row_blocks), max(24, machine.l2_bytes // (2 * chunk * size) // 24 * 24), 12)
    return GemmPlan(threads, row_blocks, column_blocks, chunk, piece_rows, math.ceil(strips / column_blocks))


def _even(total: int, most: int, unit: int) -> int:
    """The size of near-equal parts, in whole units."""
    return math.ceil(total / math.ceil(total / most) / unit) * unit


def _emit(code: Code, format: Format) -> None:
    args, zero = _Gemm(code, *code.arguments[:2]), code.constant(0)
    for unit in args.units.each():
        rows = Span(zero, args.rows).part(unit // args.column_blocks, args.row_blocks)
        strips = Span(zero, args.columns.divided_up(format.lanes)).part(unit % args.column_blocks, args.column_blocks)
        block = _Block(code, format, args, rows, strips)
        for depth in pieces(code, Span(zero, args.depth), args.chunk):
            first_packed = code.variable(strips.begin)
            with code.when(args.row_major_product.differs(0)):
                first_packed.value = block.multiply_in_place(depth)
            for own_strips in pieces(code, Span(first_packed.value, strips.end), args.piece_strips):
                block.multiply_packed(depth, own_strips)
        store(code, format, args.sums.strips, args.c.block(rows, block.columns_of(strips)), args.add)


class _Block(NamedTuple):
    code: Code
    format: Format
    args: _Gemm
    rows: Span
    strips: Span

    def columns_of(self, strips: Span) -> Span:
        return Span(strips.begin * self.format.lanes, (strips.end * self.format.lanes).at_most(self.args.columns))

    def multiply_in_place(self, depth: Span) -> Value:
        """All but a last strip that is not whole. Returns where it stopped."""
        code, format, args, rows, strips = self
        end, a = strips.end.at_most(args.columns // format.lanes), args.packed_a.strips
        load(code, format, args.a.block(rows, depth), a)
        b = Strips(args.b.block(depth, self.columns_of(strips)).base, args.b.row_stride)
        size, sweep = Size(rows.length, end - strips.begin, depth.length), Sweep(False, False)
        multiply(code, format, args.sums.strips, a, b, size, sweep, add=depth.begin > 0, at=args.row_major_product)
        return end

    def multiply_packed(self, depth: Span, own_strips: Span) -> None:
        code, format, args, rows, strips = self
        a, b, sums = (
            args.packed_a.strips,
            args.packed_b.strips,
            args.sums.strips.from_strip(own_strips.begin - strips.begin),
        )
        load(code, format, args.b.block(depth, self.columns_of(own_strips)), b)
        with code.when((depth.length % format.lanes).differs(0)):
            clear_depth_padding(code, format, b.from_row(depth.length, format), own_strips.length)
        for own_rows in pieces(code, rows, args.piece_rows):
            with code.when(own_strips.begin.equals(strips.begin) | (rows.length > args.piece_rows)):
                load(code, format, args.a.block(own_rows, depth), a)
            result, size = (
                sums.from_row(own_rows.begin - rows.begin, format),
                Size(own_rows.length, own_strips.length, depth.length),
            )
            multiply(code, format, result, a, b, size, Sweep(False, args.prefetch), add=depth.begin > 0)
