"""One step of one layer, from states to states, for a slice of the batch: what a stream runs.

    for each stage                                      a phase each
        gather x and the states into the workspace      each item for itself, which spares a barrier
        for each block of the item's units
            multiply x, in the first stage of its width, and the stage's operand
            run the equations
        scatter the new states

The time loop of forward.py would do the same sums in the same order, but its threads would meet four times.
"""

from functools import partial

from fusedrnn.cells.staging import Cell, Stage
from fusedrnn.jit.builder import Code, Module
from fusedrnn.jit.expressions import Expr
from fusedrnn.jit.library import Unit
from fusedrnn.jit.records import Flag, Int, Many, Nested, Pointer, Record
from fusedrnn.jit.values import INT, PTR, Value
from fusedrnn.kernels.operation import Operation
from fusedrnn.kernels.pointwise import Pointwise
from fusedrnn.kernels.product import Sweep
from fusedrnn.kernels.scheduler import TASK
from fusedrnn.kernels.shared_units import movement_unit
from fusedrnn.kernels.skipped_product import SkippedProduct
from fusedrnn.kernels.strips import Buffer, Format, Span, Strips
from fusedrnn.kernels.timeloop import Vector, blocks_of
from fusedrnn.kernels.transfer import Array, Region, gather, scatter


class StepState(Record):
    old = Nested(Array)
    new = Nested(Array)
    old_offset = Int()
    new_offset = Int()


class Step(Record):
    """The task's arguments. Offsets are of matrices in the workspace, which all have one stride."""

    first_row = Int()
    rows = Int()
    block = Int()
    stride = Int()
    backwards = Pointer()  # to a word that says which way this step goes through the weights
    x = Nested(Array)
    x_offset = Int()
    y = Nested(Array)
    on_top = Flag()  # if not, the next layer reads the new state, and there is no y
    products_offset = Int()
    means_offset = Int()
    quantised_x_offset = Int()
    quantised_operand_offset = Int()
    input_gates = Nested(Buffer)
    skipped = Nested(SkippedProduct)
    operations = Many(Operation)  # as in `Cell.products`
    vectors = Many(Vector)
    states = Many(StepState)
    carried = Many(Buffer)


def step_unit(cell: Cell, format: Format) -> Unit:
    """Its task has the same name."""
    name = f"step_{cell.name}_{format.suffix}"
    return Unit(name, format.target, partial(_define, name=name, cell=cell, format=format), (movement_unit(format),))


def _define(module: Module, name: str, cell: Cell, format: Format) -> None:
    with module.function(TASK._replace(name=name)) as code:
        begin, end = code.arguments[2:4]
        for number, stage in enumerate(cell.stages):
            with code.when((begin <= number) & (end > number)):
                _StageCode(code, cell, format, number).emit(stage)


class _StageCode:
    def __init__(self, code: Code, cell: Cell, format: Format, number: int) -> None:
        address, arrays, _, _, item, items, self.workspace, _ = code.arguments
        self.code, self.cell, self.format, self.number = code, cell, format, number
        self.args = args = Step(code, address, arrays)
        self.rows, self.operation = args.rows, args.operations[1 + number]
        self.own = self._all_strips(self.operation.weights.units).part(item, items)
        self.backwards = code.load(INT, args.backwards).differs(0)

    def emit(self, stage: Stage) -> None:
        code, cell, format, args = self.code, self.cell, self.format, self.args
        carried = {node: args.carried[index].strips for index, node in enumerate(cell.carried)}
        values: dict[Expr, Strips] = {node: matrix for node, matrix in carried.items() if node not in stage.carried}
        for index, node in enumerate(cell.states):
            state = args.states[index]
            values[node] = self._matrix(state.old_offset)
            strips = self._all_strips(state.old.width) if node is stage.product.operand else self.own
            gather(code, format, self._region(state.old, strips), values[node])
        room = self.workspace + args.quantised_operand_offset
        operand = self.operation.prepared(values[stage.product.operand], self.rows, room)
        first_hidden = next(other for other in cell.stages if not other.product.projection)
        x = self._gathered_input() if stage is first_hidden else None

        products = self._matrix(args.products_offset)
        for block in blocks_of(code, self.own, args.block, self.backwards):
            strips = block.times(len(stage.product.gates))
            if x:  # going backwards, the step starts with the weights that the last one ended with
                with code.when(~self.backwards):
                    self._multiply_input(x, block)
            if stage.product.gates:
                self.operation.apply(format, products, operand, self.rows, strips, self._sweep(self.operation))
            if x:
                with code.when(self.backwards):
                    self._multiply_input(x, block)

            equations = Pointwise(code, format, f"stage{self.number}", self.workspace + args.means_offset)
            equations.provide(stage.product.results, products.from_strip(-strips.begin))
            equations.provide(cell.input_product.results, args.input_gates.strips)
            equations.provide_vectors({node: args.vectors[index].values for index, node in enumerate(cell.vectors)})
            for node, matrix in values.items():
                equations.provide([node], matrix)
            for index, node in stage.new_states.items():
                equations.compute([node], self._matrix(args.states[index].new_offset))
            for node in stage.carried:
                equations.compute([node], carried[node])
            equations.run(self.rows, block, self.operation.weights.units)

        for index in stage.new_states:
            new = self._matrix(args.states[index].new_offset)
            scatter(code, format, new, self._region(args.states[index].new, self.own))
            if index == 0:
                with code.when(args.on_top):
                    scatter(code, format, new, self._region(args.y, self.own))

    def _gathered_input(self) -> Strips:
        args, x = self.args, self._matrix(self.args.x_offset)
        gather(self.code, self.format, self._region(args.x, self._all_strips(args.x.width)), x)
        return args.operations[0].prepared(x, self.rows, self.workspace + args.quantised_x_offset)

    def _multiply_input(self, x: Strips, block: Span) -> None:
        skipped, operation, gates = self.args.skipped, self.args.operations[0], self.args.input_gates.strips
        with self.code.when(skipped.present):
            skipped.apply(self.format, gates, x, self.rows, block)
        with self.code.when(~skipped.present):
            strips = block.times(len(self.cell.input_product.gates))
            operation.apply(self.format, gates.from_strip(strips.begin), x, self.rows, strips, self._sweep(operation))

    def _sweep(self, operation: Operation) -> Sweep:
        return Sweep(self.backwards, operation.prefetch)

    def _matrix(self, offset: Value) -> Strips:
        return Strips(self.workspace + offset, self.args.stride)

    def _all_strips(self, width: Value) -> Span:
        return Span(self.code.constant(0), width.divided_up(self.format.lanes))

    def _region(self, array: Array, strips: Span) -> Region:
        first = self.args.first_row
        return Region(array, 0, self.code.constant(0, PTR), Span(first, first + self.rows), strips)
