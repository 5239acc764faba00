"""Small kernels around the backward pass's products."""

from fusedrnn.jit.builder import Code, Module, Signature
from fusedrnn.jit.records import WORD, Int, Nested, Record
from fusedrnn.jit.values import BOOL, INT, PTR, Operand, Value
from fusedrnn.kernels.scheduler import TASK
from fusedrnn.kernels.strips import Format, Span, Strips, transposed
from fusedrnn.kernels.tiles import depth_unit
from fusedrnn.kernels.transfer import ADD, Array, Region, gather, scatter

_SHORT_SUM = 16  # rows that are summed on their own before they join the rest, for accuracy and to overlap


class Addition(Record):
    """The arguments of the task that adds one direction's input gradient to the other's."""

    source = Nested(Array)
    destination = Nested(Array)
    steps = Int()
    batch = Int()


def addition_task(format: Format) -> Signature:
    """It needs a workspace of one row."""
    return TASK._replace(name=f"add_arrays_{format.suffix}")


def transpose(
    code: Code, format: Format, source: Strips, result: Strips, rows: Value, strips: Span, bias: Operand = 0
) -> None:
    """Writes at least one strip, and adds `bias`, unless it is null, to each of the result's rows.

    It reads up to a vector's worth of rows past `rows`, and writes zeros for them.
    """
    code.call(_transpose(format), *source, *result, rows, *strips, bias)


def sum_rows(code: Code, format: Format, matrix: Strips, result: Value, rows: Value, strips: Value, add: Value) -> None:
    code.call(_sum_rows(format), *matrix, result, rows, strips, add)


def add_strips(
    code: Code, format: Format, source: Strips, result: Strips, rows: Operand, strips: Value, add: Operand
) -> None:
    """Without `add`, it copies."""
    code.call(_add_strips(format), *source, *result, rows, strips, add)


def sum_gates(
    code: Code, format: Format, deltas: Strips, gates: int, result: Strips, rows: Value, strips: Span
) -> None:
    """The gradient of a skipped product's operand, for some strips of units. Strips keep their numbers."""
    with code.when(rows > 0):
        for gate in code.walk(0, gates, 1):
            one_gate = Strips(deltas.from_strip(gate).base, deltas.stride * gates)
            source, total = (matrix.from_strip(strips.begin) for matrix in (one_gate, result))
            add_strips(code, format, source, total, rows, strips.length, gate > 0)


def clear_depth_padding(code: Code, format: Format, past_the_end: Strips, strips: Value) -> None:
    """A product reads its right operand's rows in whole units."""
    for strip in code.range(0, strips):
        for row in range(depth_unit(format)):
            code.store(code.constant(0, format.vector), past_the_end.from_strip(strip).from_row(row, format).base)


def _transpose(format: Format) -> Signature:
    return Signature(f"transpose_{format.suffix}", (PTR, INT, PTR, INT, INT, INT, INT, PTR))


def _sum_rows(format: Format) -> Signature:
    return Signature(f"sum_rows_{format.suffix}", (PTR, INT, PTR, INT, INT, BOOL))


def _add_strips(format: Format) -> Signature:
    return Signature(f"add_strips_{format.suffix}", (PTR, INT, PTR, INT, INT, INT, BOOL))


def define_gradient_kernels(module: Module, format: Format) -> None:
    for define in (_define_transpose, _define_sum_rows, _define_add_strips, _define_addition):
        define(module, format)


def _define_transpose(module: Module, format: Format) -> None:
    lanes, vector, row_bytes = format.lanes, format.vector, format.vector.size
    with module.function(_transpose(format)) as code:
        source, source_stride, result, result_stride, rows, begin, end, bias = code.arguments
        for strip in code.range(begin, end):
            for first in code.walk(0, rows, lanes):
                corner, real = source + strip * source_stride + first * row_bytes, code.first_lanes(rows - first, lanes)
                square = transposed([code.load(vector, corner + row * row_bytes) for row in range(lanes)])
                corner = result + first // lanes * result_stride + strip * (lanes * row_bytes)
                addend = code.variable(0, vector)
                with code.when(bias.differs(0)):
                    addend.value = code.load(vector, bias + first * format.scalar.size)
                for row, value in enumerate(square):
                    code.store(real.select(value + addend.value, 0), corner + row * row_bytes)


def _define_sum_rows(module: Module, format: Format) -> None:
    vector, row_bytes = format.vector, format.vector.size
    with module.function(_sum_rows(format)) as code:
        base, stride, result, rows, strips, add = code.arguments
        for strip in code.range(0, strips):
            column, total = base + strip * stride, code.variable(0, vector)
            for first in code.range(0, rows, _SHORT_SUM):
                short = code.variable(0, vector)
                for row in code.walk(first, (first + _SHORT_SUM).at_most(rows), 1):
                    short.value += code.load(vector, column + row * row_bytes)
                total.value += short.value
            address = result + strip * row_bytes
            code.store(add.select(code.load(vector, address), 0) + total.value, address)


def _define_add_strips(module: Module, format: Format) -> None:
    with module.function(_add_strips(format)) as code:
        source, source_stride, result, result_stride, rows, strips, add = code.arguments
        for strip in code.range(0, strips):
            for offset in code.walk(0, rows * format.vector.size, format.vector.size):
                address, term = result + strip * result_stride + offset, source + strip * source_stride + offset
                code.store(add.select(code.load(format.vector, address), 0) + code.load(format.vector, term), address)


def _define_addition(module: Module, format: Format) -> None:
    lanes, row_bytes = format.lanes, format.vector.size
    with module.function(addition_task(format)) as code:
        address, arrays, _, _, item, items, workspace, _ = code.arguments
        addition, zero = Addition(code, address, arrays), code.constant(0)
        buffer, strips = (
            Strips(workspace, code.constant(row_bytes)),
            Span(zero, addition.source.width.divided_up(lanes)),
        )
        batch, tokens = code.variable(addition.batch), code.variable(addition.steps * addition.batch)
        with code.when(addition.source.packed):  # as if it were one step
            batch.value = tokens.value = code.load(INT, addition.source.first_rows + addition.steps * WORD)
        for place in code.range(*Span(zero, tokens.value).part(item, items)):
            step, row = place // batch.value, place % batch.value
            region = Region(addition.source, step, code.constant(0, PTR), Span(row, row + 1), strips)
            gather(code, format, region, buffer)
            scatter(code, format, buffer, region._replace(array=addition.destination), ADD)
