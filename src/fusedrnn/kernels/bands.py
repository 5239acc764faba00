"""A recurrence that reads little more than half of its weights at each step, for when fetching them is the cost.

The units are cut into bands, which a step finishes one after another. When it comes to a band, the earlier bands' new
states are known. So the weights from those bands serve two steps at once: this one, on the old states, and the next,
on the new ones. The next step goes through the bands backwards, and reads only the other triangle.

                 from band                          from band
                 0   1   2                          0   1   2
    to band 0    1   .   .       even steps         1   2   2       odd steps        1: read for this step
            1    2   1   .       go down            .   1   2       go up            2: read for this and the next
            2    2   2   1                          .   .   1                        .: the last step has done it

The states before even and odd steps lie one above the other, as do their sums, so a 2 is one product, twice as tall.
The backward pass does the same with the deltas of two steps, which are neighbours already.
"""

from typing import NamedTuple

from fusedrnn.jit.records import Int, Nested, Record
from fusedrnn.jit.values import Value
from fusedrnn.kernels.gradients import add_strips
from fusedrnn.kernels.operation import Operation
from fusedrnn.kernels.product import Size, Sweep, multiply
from fusedrnn.kernels.strips import Buffer, Format, Span, Strips
from fusedrnn.kernels.weights import Weights


class Bands(Record):
    rows = Int()  # of one step; 0 if there are no bands
    states = Nested(Buffer)
    sums = Nested(Buffer)  # of the gates, as far as the last step has taken them

    def clear(self, format: Format, gates: Span) -> None:
        for strip in self.code.range(*gates):
            for row in self.code.walk(0, self.rows * 2, 1):
                address = self.sums.strips.from_strip(strip).from_row(row, format).base
                self.code.store(self.code.constant(0, format.vector), address)

    def apply(self, format: Format, result: Strips, operation: Operation, step: Value, band: Span, gates: Span) -> None:
        """As `Operation.apply` on this step's state, for some strips of a band's gates."""
        code, rows, odd, weights = self.code, self.rows, (step & 1).differs(0), operation.weights
        sums, own_row, sweep = self.sums.strips.from_strip(gates.begin), rows * (step & 1), Sweep(False, False)
        begin, end = band.times(format.lanes)
        end = end.at_most(weights.depth)

        def factors(columns: Span, first_row: Value | int) -> tuple[Strips, Strips]:
            states = self.states.strips.from_strip(columns.begin // format.lanes).from_row(first_row, format)
            base, stride = weights.matrix.strips.from_strip(gates.begin)
            return states, Strips(base + columns.begin * operation.row_bytes, stride)

        shared = Span(odd.select(end, 0), odd.select(weights.depth, begin))
        with code.when(shared.length > 0):
            size = Size(rows * 2, gates.length, shared.length)
            multiply(code, format, sums, *factors(shared, 0), size, sweep, add=True, at=operation.product)
        own = Span(begin, step.equals(0).select(weights.depth, end))  # the first step has had nothing done for it
        bias = weights.bias + gates.begin * format.vector.size
        size = Size(rows, gates.length, own.length)
        multiply(code, format, result, *factors(own, own_row), size, sweep, bias=bias, at=operation.product)

        for strip in code.range(0, gates.length):
            for row in code.walk(0, rows, 1):
                total = result.from_strip(strip).from_row(row, format).base
                rest = sums.from_strip(strip).from_row(own_row + row, format).base
                code.store(code.load(format.vector, total) + code.load(format.vector, rest), total)
                code.store(code.constant(0, format.vector), rest)


class BandStep(NamedTuple):
    """Where a backward step has got to."""

    columns: Span  # the band's, among the deltas
    width: Value  # of all the deltas
    odd: Value
    first: Value  # of its chunk, so that the last step's deltas have been dealt with
    reverse: Value  # this step's rows lie above the last one's


class BackwardBands(Record):
    rows = Int()  # of one step; 0 if there are no bands
    sums = Nested(Buffer)  # a row for each row of two steps' deltas; those of the newer wait for the next step

    def propagate(
        self, format: Format, gradient: Strips, deltas: Strips, weights: Weights, strips: Span, at: BandStep, add: bool
    ) -> None:
        """From the last step's deltas to some strips of a band of the state's gradient. `deltas` are this step's."""
        code, rows, (begin, end) = self.code, self.rows, at.columns
        gradient, sums = gradient.from_strip(strips.begin), self.sums.strips.from_strip(strips.begin)
        older = at.reverse.select(rows, -rows)  # rows from this step's
        sums = sums.from_row(at.reverse.select(0, rows), format)

        def product(result: Strips, row: Value, count: Value, columns: Span, add: bool) -> None:
            left = deltas.from_row(row, format).from_strip(columns.begin // format.lanes)
            right = weights.matrix.strips.from_strip(strips.begin).from_row(columns.begin, format)
            size = Size(count, strips.length, columns.length)
            multiply(code, format, result, left, right, size, Sweep(False, False), add=add)

        done = Span(at.odd.select(end, 0), at.odd.select(at.width, begin))
        with code.when(~at.first):
            product(gradient, older, rows, at.columns, add)
            with code.when(done.length + at.columns.length < at.width):
                add_strips(code, format, sums, gradient, rows, strips.length, True)
        with code.when(done.length > 0):
            top = at.first.select(0, older.at_most(0))
            product(sums.from_row(top, format), top, at.first.select(rows, rows * 2), done, False)
            with code.when(~at.first):
                add_strips(code, format, sums.from_row(older, format), gradient, rows, strips.length, True)
