"""Clears the states of chosen rows in mid-sequence, or their gradients.

A flag at time t stands between the steps t - 1 and t, so both directions forget when they cross it.
"""

from fusedrnn.jit.builder import Module, Signature
from fusedrnn.jit.records import WORD, Flag, Int, Pointer, Record
from fusedrnn.jit.values import INT, PTR, Value
from fusedrnn.kernels.strips import Format, Span, Strips


class Resets(Record):
    present = Flag()
    flags = Pointer()  # a word for each step and row
    batch = Int()

    def clear(self, format: Format, time: Value, order: Value, rows: Span, matrix: Strips, strips: Span) -> None:
        """`order` and `rows` are as in `transfer.Region`."""
        self.code.call(_signature(format), self.flags + time * self.batch * WORD, order, *rows, *matrix, *strips)


def _signature(format: Format) -> Signature:
    return Signature(f"clear_rows_{format.suffix}", (PTR, PTR, INT, INT, PTR, INT, INT, INT))


def define_resets(module: Module, format: Format) -> None:
    with module.function(_signature(format)) as code:
        flags, order, begin, end, base, stride, *strips = code.arguments
        for row in code.range(begin, end):
            index = code.variable(row)
            with code.when(order.differs(0)):
                index.value = code.load(INT, order + row * WORD)
            with code.when(code.load(INT, flags + index.value * WORD).differs(0)):
                for strip in code.range(*strips):
                    address = Strips(base, stride).from_strip(strip).from_row(row - begin, format).base
                    code.store(code.constant(0, format.vector), address)
