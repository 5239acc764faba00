"""One of a cell's linear maps, with its weights in any form: packed in some precision, unpacked, or absent.

A call that is too short to repay packing reads the weights where the caller keeps them, by GEMV. A layer with
`skip_input` has no input weights, and adds its operand itself to every gate.
"""

from fusedrnn.jit.builder import Code, Module, Signature
from fusedrnn.jit.records import Flag, Nested, Record
from fusedrnn.jit.values import BOOL, INT, PTR, Operand, Value
from fusedrnn.kernels.matmul.gemv import Gemv
from fusedrnn.kernels.matmul.kernel import KernelChoice, Size
from fusedrnn.kernels.matmul.precisions import matmul_kernel
from fusedrnn.kernels.matmul.weights import UnpackedWeights, Weights
from fusedrnn.kernels.primitives.panels import Format, Panels, Span


class Linear(Record):
    weights = Nested(Weights)  # only their sizes, unless they are packed
    kernel = Nested(KernelChoice)  # all null unless they are packed
    prefetch = Flag()
    unpacked = Nested(UnpackedWeights)

    def apply(
        self, format: Format, gates: int, result: Panels, operand: Panels, rows: Value, units: Span, backwards: Operand
    ) -> None:
        """Writes every gate of those panels of units, from the result's first panel on. `operand` is the kernel's A."""
        code, function = self.code, self.kernel.multiply
        with code.when(function.equal(0)):
            multiply_unpacked(code, format, self.unpacked, result, operand, rows, units, backwards)
        with code.when(function.not_equal(0)):
            panels, weights, kernel = units.times(gates), self.weights, matmul_kernel(format)
            b, size = weights.matrix.panels.from_panel(panels.begin), Size(rows, panels.length, weights.k)
            bias = weights.bias + panels.begin * format.vector.size
            kernel.multiply(
                code, result, operand, b, size, bias=bias, backwards=backwards, prefetch=self.prefetch, at=function
            )


def multiply_unpacked(
    code: Code,
    format: Format,
    weights: UnpackedWeights,
    result: Panels,
    operand: Panels,
    rows: Value,
    units: Span,
    backwards: Operand = False,
) -> None:
    """This is `Linear.apply` for weights that are not packed. A K of 0 stands for the identity."""
    code.call(_signature(format), weights.address, weights.buffers, *result, *operand, rows, *units, backwards)


def _signature(format: Format) -> Signature:
    return Signature(f"multiply_unpacked_{format.suffix}", (PTR, PTR, PTR, INT, PTR, INT, INT, INT, INT, BOOL))


def define_unpacked_matmul(module: Module, format: Format) -> None:
    vector, size, gemv = format.vector, format.scalar.size, Gemv(format, dots=True)
    with module.function(_signature(format)) as code:
        address, buffers, c, c_stride, a, a_stride, rows, begin, end, backwards = code.arguments
        weights = UnpackedWeights(code, address, buffers)
        gates, units, k = weights.gates, weights.units, weights.k
        with code.when(rows.equal(0) | (begin >= end)):
            code.ret()
        for turn in code.do_range(0, gates, 1):
            gate = backwards.select(gates - 1 - turn, turn)
            result = Panels(c + gate * c_stride, c_stride * gates)
            for panel in code.do_range(begin, end, 1):
                valid = code.lane_mask(weights.has_bias.select(units - panel * vector.lanes, 0), vector.lanes)
                bias = code.load(vector, weights.bias + (gate * units + panel * vector.lanes) * size, valid)
                for offset in code.do_range(0, rows * vector.size, vector.size):
                    total = code.variable(bias)
                    with code.when(k.equal(0)):
                        total.value += code.load(vector, a + panel * a_stride + offset)
                    code.store(total.value, result.from_panel(panel - begin).base + offset)
            with code.when(k > 0):
                columns = format.columns_in(Span(begin, end), units)
                b = weights.weight + (gate * units + columns.begin) * k * size
                gemv.multiply(code, result, gemv.from_panels(Panels(a, a_stride), rows, k), b, k * size, columns.length)
