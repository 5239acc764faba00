"""C = A B, or C += A B, on callers' matrices.

    for each block of C, and perhaps each part of the depth             a unit of work, which is summed in strips
        for each chunk of that depth
            for each piece of the block's columns                       pack that much of B
                for each piece of the block's rows                      pack that much of A, unless it is still there
                    multiply
        store the block                                                 or later, the sum of its parts

With very few rows, thin.py takes a whole chunk, and B is not packed. Its chunks may be only a few rows deep, so they
are summed in groups, which keeps a long sum accurate. gemm_job.py chooses the sizes.
"""

from typing import NamedTuple

from fusedrnn.jit.builder import Code
from fusedrnn.jit.records import Flag, Int, Nested, Pointer, RawPointer, Record
from fusedrnn.jit.values import Value
from fusedrnn.kernels.dense.moving import Block, clear, load, store
from fusedrnn.kernels.dense.tasks import Local, Units, pieces
from fusedrnn.kernels.dense.thin import add_product
from fusedrnn.kernels.gradients import clear_depth_padding
from fusedrnn.kernels.product import Size, Sweep, multiply
from fusedrnn.kernels.strips import Buffer, Format, Span, Strips

CHUNKS_IN_A_GROUP = 64


class Matrix(Record):
    base = Pointer()
    row_stride = Int()
    column_stride = Int()

    def at(self, row: Value, column: Value) -> Value:
        return self.base + row * self.row_stride + column * self.column_stride

    def block(self, rows: Span, columns: Span) -> Block:
        corner = self.at(rows.begin, columns.begin)
        return Block(corner, self.row_stride, self.column_stride, rows.length, columns.length)


class Gemm(Record):
    units = Nested(Units)
    a = Nested(Matrix)
    b = Nested(Matrix)
    c = Nested(Matrix)
    rows = Int()
    columns = Int()
    depth = Int()
    add = Flag()
    row_blocks = Int()
    column_blocks = Int()
    depth_parts = Int()  # if there are several, C is one block
    chunk = Int()
    piece_rows = Int()
    piece_strips = Int()
    prefetch = Flag()
    streaming = RawPointer()  # null unless it is the caller's next piece of B that is prefetched
    runs_per_byte = Int()
    gap = Int()
    thin = RawPointer()  # null unless B is read in place
    dots = Flag()
    packed_a = Nested(Local)
    packed_b = Nested(Local)
    sums = Nested(Local)
    part_sums = Nested(Buffer)  # side by side, in place of those
    group_sums = Nested(Local)  # of each group of thin chunks but the first


def emit_product(code: Code, format: Format) -> None:
    args, zero = Gemm(code, *code.arguments[:2]), code.constant(0)
    all_strips, in_parts = args.columns.divided_up(format.lanes), args.depth_parts > 1
    for unit in args.units.each():
        number, part = unit // args.depth_parts, unit % args.depth_parts
        rows = Span(zero, args.rows).part(number // args.column_blocks, args.row_blocks)
        strips = Span(zero, all_strips).part(number % args.column_blocks, args.column_blocks)
        choices = zip(args.part_sums.strips.from_strip(part * all_strips), args.sums.strips, strict=True)
        sums, depth = (
            Strips(*(in_parts.select(*pair) for pair in choices)),
            Span(zero, args.depth).part(part, args.depth_parts),
        )
        block = _Block(code, format, args, rows, strips, sums)
        with code.when(args.thin.differs(0)):
            block.multiply_in_place(depth)
        with code.when(args.thin.equals(0)):
            for chunk in pieces(code, depth, args.chunk):
                for own_strips in pieces(code, strips, args.piece_strips):
                    block.multiply_packed(chunk, own_strips, add=chunk.begin > depth.begin)
        with code.when(~in_parts):
            store(code, format, sums, args.c.block(rows, block.columns_of(strips)), args.add)


def emit_sum_of_parts(code: Code, format: Format) -> None:
    args, zero, vector = Gemm(code, *code.arguments[:2]), code.constant(0), format.vector
    sums, strips = args.part_sums.strips, args.columns.divided_up(format.lanes)
    for strip in code.walk(0, strips, 1):
        for row in code.walk(0, args.rows, 1):
            first, total = sums.from_strip(strip).from_row(row, format), code.variable(0, vector)
            for part in code.walk(0, args.depth_parts, 1):
                total.value += code.load(vector, first.from_strip(part * strips).base)
            code.store(total.value, first.base)
    store(code, format, sums, args.c.block(Span(zero, args.rows), Span(zero, args.columns)), args.add)


class _Block(NamedTuple):
    code: Code
    format: Format
    args: Gemm
    rows: Span
    strips: Span
    sums: Strips

    def columns_of(self, strips: Span) -> Span:
        return Span(strips.begin * self.format.lanes, (strips.end * self.format.lanes).at_most(self.args.columns))

    def multiply_in_place(self, depth: Span) -> None:
        code, format, args, rows, strips, sums = self
        for group in pieces(code, depth, args.chunk * CHUNKS_IN_A_GROUP):
            later = group.begin > depth.begin
            own = Strips(*(later.select(*pair) for pair in zip(args.group_sums.strips, sums, strict=True)))
            self._sum_in_place(group, own)
            with code.when(later):
                for strip in code.walk(0, strips.length, 1):
                    for offset in code.walk(0, rows.length * format.vector.size, format.vector.size):
                        total, part = (matrix.from_strip(strip).base + offset for matrix in (sums, own))
                        code.store(code.load(format.vector, total) + code.load(format.vector, part), total)

    def _sum_in_place(self, depth: Span, sums: Strips) -> None:
        code, format, args, rows, strips, _ = self
        columns, packed = self.columns_of(strips), args.packed_a.strips
        clear(code, format, sums, strips.length, rows.length * format.vector.size)
        for chunk in pieces(code, depth, args.chunk):
            a, b = args.a.block(rows, chunk), args.b.at(chunk.begin, columns.begin)
            with code.when(args.dots):
                load(code, format, a, packed)
                in_strips = Block(packed.base, format.vector.size, packed.stride, a.rows, a.columns)
                add_product(code, sums, in_strips, b, args.b.column_stride, columns.length, args.thin)
            with code.when(~args.dots):
                add_product(code, sums, a, b, args.b.row_stride, columns.length, args.thin)

    def multiply_packed(self, chunk: Span, own_strips: Span, add: Value) -> None:
        code, format, args, rows, strips, sums = self
        a, b, sweep = args.packed_a.strips, args.packed_b.strips, Sweep(False, args.prefetch)
        load(code, format, args.b.block(chunk, self.columns_of(own_strips)), b)
        with code.when((chunk.length % format.lanes).differs(0)):
            clear_depth_padding(code, format, b.from_row(chunk.length, format), own_strips.length)
        for own_rows in pieces(code, rows, args.piece_rows):
            with code.when(own_strips.begin.equals(strips.begin) | (rows.length > args.piece_rows)):
                load(code, format, args.a.block(own_rows, chunk), a)
            result = sums.from_strip(own_strips.begin - strips.begin).from_row(own_rows.begin - rows.begin, format)
            operands = (result, a, b, Size(own_rows.length, own_strips.length, chunk.length), sweep)
            with code.when(args.streaming.equals(0)):
                multiply(code, format, *operands, add=add)
            with code.when(args.streaming.differs(0)):
                runs = (self._next_piece(chunk, own_strips), args.runs_per_byte, args.gap)
                multiply(code, format, *operands, add=add, at=args.streaming, runs=runs)

    def _next_piece(self, chunk: Span, own_strips: Span) -> Value:
        wraps = own_strips.end.equals(self.strips.end)
        row, strip = wraps.select(chunk.end, chunk.begin), wraps.select(self.strips.begin, own_strips.end)
        return self.args.b.at(row, strip * self.format.lanes)
