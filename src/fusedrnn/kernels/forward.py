"""The time loop: one direction of one layer, for a slice of the batch, as a chain for the scheduler.

    for each chunk of steps
        gather its input into strips                        a phase; the first also loads the initial state
        multiply it by the input weights                    a phase
        for each step, and each stage of the cell           a phase each
            for each block of units
                multiply the state by the block's weights   into a small workspace
                run the equations on the result             while it is still in the L1 cache
    store the final state                                   a phase

An item is a range of units. States are double-buffered, since a step reads all of the old one while other
items write the new. Only the cell and the format are compiled in: every size is an argument.
"""

from collections.abc import Iterator
from functools import partial

from fusedrnn.cells.tracing import Cell, Product
from fusedrnn.jit.builder import Code, Module, Signature
from fusedrnn.jit.expressions import Expr, in_order
from fusedrnn.jit.library import Unit
from fusedrnn.jit.records import Flag, Int, Many, Nested, Record
from fusedrnn.jit.values import Value
from fusedrnn.kernels.batch import Rows
from fusedrnn.kernels.movement import movement_unit
from fusedrnn.kernels.pointwise import Gates, Pointwise
from fusedrnn.kernels.product import Size, Sweep, multiply, product_unit
from fusedrnn.kernels.scheduler import TASK, goes_backwards
from fusedrnn.kernels.strips import Buffer, Format, Span, Strips
from fusedrnn.kernels.transfer import ZERO, Array, Region, gather, scatter
from fusedrnn.kernels.weights import Weights

_CHUNK_PHASES = 2  # before its steps


class Operation(Record):
    """One of the cell's products."""

    weights = Nested(Weights)
    prefetch = Flag()


class State(Record):
    initial = Nested(Array)  # of width 0 for zeros
    final = Nested(Array)
    even = Nested(Buffer)  # before steps 0, 2, 4 and so on
    odd_offset = Int()

    def before_step(self, step: Value | int) -> Strips:
        return Strips(self.even.base + self.odd_offset * (step & 1), self.even.stride)


class Recurrence(Record):
    """The task's arguments."""

    steps = Int()
    chunk_steps = Int()
    reverse = Flag()
    rows = Nested(Rows)
    items = Int()
    block = Int()  # strips of units that are done together; an item's last block also takes what is left over
    x = Nested(Array)
    y = Nested(Array)
    y_mode = Int()
    clear_padding = Flag()
    chunk_x = Nested(Buffer)  # a row for each of the chunk's tokens
    chunk_gates = Nested(Buffer)  # the same rows, times the input weights
    workspace_stride = Int()
    operations = Many(Operation)  # as in `Cell.products`
    states = Many(State)
    carried = Many(Buffer)  # as in `Cell.carried`


def phase_count(cell: Cell, steps: int, chunk_steps: int) -> int:
    return -(-steps // chunk_steps) * _CHUNK_PHASES + steps * len(cell.stages) + 1


def forward_unit(cell: Cell, format: Format) -> Unit:
    """Its task has the same name."""
    needs = (product_unit(format), movement_unit(format))
    return Unit(_task(cell, format).name, format.target, partial(_define, cell=cell, format=format), needs)


def _task(cell: Cell, format: Format) -> Signature:
    return TASK._replace(name=f"infer_{cell.name}_{format.suffix}")


def _define(module: Module, cell: Cell, format: Format) -> None:
    for stage in range(len(cell.stages)):
        _equations(cell, stage, format).define(module, format)
    with module.function(_task(cell, format)) as code:
        _TimeLoop(code, cell, format).emit()


def _equations(cell: Cell, number: int, format: Format) -> Pointwise:
    stage = cell.stages[number]
    results = [*stage.new_states.values(), *stage.carried]
    earlier = [node for other in cell.stages[:number] for node in other.carried]
    needed = set(in_order(results, given=earlier))
    available: list[Gates] = [cell.input_product.results, stage.product.results]
    available += [(node,) for node in (*cell.states, *earlier)]
    reads = [gates for gates in available if needed.intersection(gates)]
    return Pointwise(f"{_task(cell, format).name}_stage{number}", reads, [(node,) for node in results])


class _TimeLoop:
    def __init__(self, code: Code, cell: Cell, format: Format) -> None:
        address, arrays, self.begin, self.end, self.item, self.workspace = code.arguments
        self.code, self.cell, self.format, self.args = code, cell, format, Recurrence(code, address, arrays)
        self.rows = self.args.rows
        self.strips = {product: self._own_strips(product) for product in cell.products}

    def emit(self) -> None:
        code, args, stages = self.code, self.args, len(self.cell.stages)
        chunk_phases = args.chunk_steps * stages + _CHUNK_PHASES
        last_phase = args.steps.divided_up(args.chunk_steps) * _CHUNK_PHASES + args.steps * stages
        end = self.end.at_most(last_phase)

        with code.when(self._runs(code.constant(0))):
            self._load_states()
        for chunk in code.range(self.begin // chunk_phases, end.divided_up(chunk_phases)):
            first_phase, first_step = chunk * chunk_phases, chunk * args.chunk_steps
            count = (args.steps - first_step).at_most(args.chunk_steps)
            first_time = args.reverse.select(args.steps - first_step - count, first_step)
            times = Span(first_time, first_time + count)
            first_token = self.rows.tokens_before(first_time)

            with code.when(self._runs(first_phase)):
                self._gather_input(times, first_token)
            with code.when(self._runs(first_phase + 1)):
                self._multiply_input(self.rows.tokens_before(times.end) - first_token, first_phase + 1)
            steps_from = first_phase + _CHUNK_PHASES
            for phase in code.range(self.begin.at_least(steps_from), end.at_most(first_phase + chunk_phases)):
                for stage in range(stages):
                    with code.when(((phase - steps_from) % stages).equals(stage)):
                        self._run_stage(stage, first_step + (phase - steps_from) // stages, first_token, phase)
        with code.when(self._runs(last_phase)):
            self._store_states()

    def _runs(self, phase: Value) -> Value:
        return (self.begin <= phase) & (phase < self.end)

    def _operation(self, product: Product) -> Operation:
        return self.args.operations[self.cell.products.index(product)]

    def _own_strips(self, product: Product) -> Span:
        strips = self._operation(product).weights.units.divided_up(self.format.lanes)
        return Span(self.code.constant(0), strips).part(self.item, self.args.items)

    def _state_region(self, index: int, array: Array, rows: Span) -> Region:
        strips = self.strips[self.cell.stages[self.cell.stage_of_state(index)].product]
        return Region(array, 0, self.rows.order, rows, strips)

    def _load_states(self) -> None:
        """Into both buffers: in reverse, a short row joins in at a step of either parity."""
        for index in range(len(self.cell.states)):
            state = self.args.states[index]
            region = self._state_region(index, state.initial, self.rows.between(0, self.rows.count))
            for parity in self.code.walk(0, self.rows.ragged.select(2, 1), 1):
                gather(self.code, self.format, region, state.before_step(parity))

    def _store_states(self) -> None:
        for row in self.code.walk(0, self.rows.count, 1):
            last_step = self.args.reverse.select(self.args.steps, self.rows.length(row, self.args.steps))
            for index in range(len(self.cell.states)):
                state = self.args.states[index]
                region = self._state_region(index, state.final, self.rows.between(row, row + 1))
                scatter(self.code, self.format, state.before_step(last_step).from_row(row, self.format), region)

    def _gather_input(self, times: Span, first_token: Value) -> None:
        """Here an item is a run of (step, row) pairs. Those that are padding have their output cleared."""
        code, args, rows, format = self.code, self.args, self.rows, self.format
        pairs = Span(times.begin * rows.count, times.end * rows.count).part(self.item, args.items)

        def region(array: Array, time: Value, begin: Value, end: Value) -> Region:
            strips = Span(code.constant(0), array.width.divided_up(format.lanes))
            return Region(array, time, rows.order, rows.between(begin, end), strips)

        for time in code.range(pairs.begin // rows.count, pairs.end.divided_up(rows.count)):
            begin, end = ((edge - time * rows.count).at_least(0).at_most(rows.count) for edge in pairs)
            tokens = rows.tokens_at(time)
            destination = args.chunk_x.strips.from_row(tokens.begin - first_token + begin, format)
            gather(code, format, region(args.x, time, begin, end.at_most(tokens.length)), destination)
            with code.when(args.clear_padding):
                scatter(code, format, destination, region(args.y, time, begin.at_least(tokens.length), end), ZERO)

    def _multiply(
        self, product: Product, result: Strips, operand: Strips, rows: Value, strips: Span, phase: Value
    ) -> None:
        operation, gates = self._operation(product), len(product.gates)
        weights, first = operation.weights, strips.begin * gates
        sweep = Sweep(goes_backwards(phase, len(self.cell.stages)), operation.prefetch)
        size, bias = Size(rows, strips.length * gates, weights.depth), weights.bias + first * self.format.vector.size
        multiply(self.code, self.format, result, operand, weights.matrix.strips.from_strip(first), size, bias, sweep)

    def _blocks(self, product: Product, phase: Value) -> Iterator[Span]:
        own, block = self.strips[product], self.args.block
        count = (own.length // block).at_least(own.length.at_most(1))
        for visited in self.code.range(0, count):
            index = goes_backwards(phase, len(self.cell.stages)).select(count - 1 - visited, visited)
            begin = own.begin + index * block
            yield Span(begin, index.equals(count - 1).select(own.end, begin + block))

    def _multiply_input(self, tokens: Value, phase: Value) -> None:
        product = self.cell.input_product
        result = self.args.chunk_gates.strips.from_strip(self.strips[product].begin * len(product.gates))
        self._multiply(product, result, self.args.chunk_x.strips, tokens, self.strips[product], phase)

    def _run_stage(self, number: int, step: Value, first_token: Value, phase: Value) -> None:
        code, args, cell, format = self.code, self.args, self.cell, self.format
        stage, equations = cell.stages[number], _equations(cell, number, format)
        time = args.reverse.select(args.steps - 1 - step, step)
        tokens = self.rows.tokens_at(time)

        # Where each matrix that the stage may touch is, by its first expression.
        at: dict[Expr, Strips] = {node: args.carried[index].strips for index, node in enumerate(cell.carried)}
        at |= {node: args.states[index].before_step(step) for index, node in enumerate(cell.states)}
        at[cell.input_product.results[0]] = args.chunk_gates.strips.from_row(tokens.begin - first_token, format)
        written = [args.states[index].before_step(step + 1) for index in stage.new_states]
        written += [at[node] for node in stage.carried]
        workspace = Strips(self.workspace, args.workspace_stride)

        for block in self._blocks(stage.product, phase):
            self._multiply(stage.product, workspace, at[stage.product.operand], tokens.length, block, phase)
            matrices = [
                workspace if gates is stage.product.results else at[gates[0]].from_strip(block.begin * len(gates))
                for gates in equations.reads
            ]
            matrices += [matrix.from_strip(block.begin) for matrix in written]
            units = self._operation(stage.product).weights.units - block.begin * format.lanes
            equations.call(code, tokens.length, block.length, units, matrices)

        if 0 in stage.new_states:
            rows = self.rows.between(0, tokens.length)
            region = Region(args.y, time, self.rows.order, rows, self.strips[stage.product])
            scatter(code, format, args.states[0].before_step(step + 1), region, args.y_mode)
