"""The forward time loop: one direction of one layer, for a slice of the batch, as a chain for the scheduler.

    for each chunk of steps
        gather its input into strips                        a phase; the first also loads the initial state
        multiply it by the input weights, if there are any  a phase
        for each step, and each stage or band               a phase each
            for each block of units
                multiply the state by the block's weights   into a small workspace
                run the equations on the result             while it is still in the L1 cache
    store the final state                                   a phase

An item is a range of units. States are double-buffered, since a step reads all of the old one while other
items write the new. Only the cell and the format are compiled in: every size is an argument. The training
kernel is the same loop with dropout on its input, and with equations that also write to the tape.
"""

from functools import partial

from fusedrnn.cells.derivative import derive
from fusedrnn.cells.staging import Cell
from fusedrnn.jit.builder import Code, Module
from fusedrnn.jit.expressions import Expr
from fusedrnn.jit.library import Unit
from fusedrnn.jit.records import Flag, Int, Many, Nested, Record
from fusedrnn.jit.values import Value
from fusedrnn.kernels.bands import Bands
from fusedrnn.kernels.dropout import Dropout, drop, make_mask
from fusedrnn.kernels.operation import Operation
from fusedrnn.kernels.scheduler import TASK
from fusedrnn.kernels.shared_units import movement_unit, training_unit
from fusedrnn.kernels.skipped_product import SkippedProduct
from fusedrnn.kernels.strips import Buffer, Format, Span, Strips
from fusedrnn.kernels.timeloop import Chunk, ChunkPhases, Schedule, TimeLoop, TokenBuffer, Vector
from fusedrnn.kernels.transfer import ZERO, Array, gather, scatter

FORWARD_PHASES = ChunkPhases(opening=2, closing=0)


class State(Record):
    initial = Nested(Array)  # of width 0 for zeros
    final = Nested(Array)
    history = Nested(Array)  # of width 0 if it is not wanted
    even = Nested(Buffer)  # before steps 0, 2, 4 and so on
    odd_offset = Int()

    def before_step(self, step: Value) -> Strips:
        return Strips(self.even.base + self.odd_offset * (step & 1), self.even.stride)


class Forward(Record):
    """The task's arguments."""

    schedule = Nested(Schedule)
    x = Nested(Array)
    y = Nested(Array)
    y_mode = Int()
    clear_padding = Flag()
    dropout = Nested(Dropout)
    packed_x = Nested(TokenBuffer)
    input_gates = Nested(TokenBuffer)
    odd_gates_offset = Int()  # in a pipeline, odd chunks have theirs apart
    skipped = Nested(SkippedProduct)  # if it is present, it replaces the first operation
    bands = Nested(Bands)
    operand_offset = Int()  # in the workspace, of the room for a quantised operand
    operations = Many(Operation)  # as in `Cell.products`
    vectors = Many(Vector)  # as in `Cell.vectors`
    states = Many(State)
    masks = Many(Dropout)  # as in `Cell.masks`
    carried = Many(Buffer)  # as in `Cell.carried`
    tape = Many(TokenBuffer)  # as in `Derivative.saved`


def forward_unit(cell: Cell, format: Format, training: bool = False) -> Unit:
    """Its task has the same name."""
    name = f"{'forward' if training else 'infer'}_{cell.name}_{format.suffix}"
    needs = (training_unit(format) if training else movement_unit(format),)
    return Unit(name, format.target, partial(_define, name=name, cell=cell, format=format, training=training), needs)


def _define(module: Module, name: str, cell: Cell, format: Format, training: bool) -> None:
    with module.function(TASK._replace(name=name)) as code:
        _ForwardLoop(code, cell, format, training).emit()


class _ForwardLoop(TimeLoop):
    phases = FORWARD_PHASES

    def __init__(self, code: Code, cell: Cell, format: Format, training: bool) -> None:
        self.args = Forward(code, *code.arguments[:2])
        super().__init__(code, cell, format, self.args.schedule)
        self.saved = derive(cell).saved if training else {}
        self.narrow = derive(cell).narrow if training else frozenset()
        self.own_input, *self.own = (
            self.own_strips(self.args.operations[index].weights.units) for index in range(len(cell.products))
        )

    def start(self) -> None:
        """Loads both buffers of a ragged batch: in reverse, a short row joins in at a step of either parity."""
        for index in range(len(self.cell.states)):
            state, strips = self.args.states[index], self.own[self.cell.stage_of_state(index)]
            region = self.region(state.initial, 0, self.first_rows(self.rows.count), strips)
            for parity in self.code.walk(0, self.rows.ragged.select(2, 1), 1):
                gather(self.code, self.format, region, state.before_step(parity))
            self.reset(0, state.even.strips, strips, ~self.schedule.reverse)
        if self.can_band:
            with self.code.when(self.args.bands.rows > 0):
                self.args.bands.clear(self.format, self.own[0].times(len(self.cell.stages[0].product.gates)))

    def finish(self) -> None:
        steps = self.schedule.steps
        for row in self.code.walk(0, self.rows.count, 1):
            last_step = self.schedule.reverse.select(steps, self.rows.length(row, steps))
            for index in range(len(self.cell.states)):
                state, strips = self.args.states[index], self.own[self.cell.stage_of_state(index)]
                region = self.region(state.final, 0, Span(row, row + 1), strips)
                scatter(self.code, self.format, state.before_step(last_step).from_row(row, self.format), region)

    def run_chunk_phase(self, number: int, chunk: Chunk, phase: Value) -> None:
        if number == 0:
            self._gather_input(chunk)
        else:
            self._multiply_input(chunk, phase)

    def _gather_input(self, chunk: Chunk) -> None:
        """Here an item is a run of steps and rows. Those that are padding have their output cleared."""
        code, args, format = self.code, self.args, self.format
        for time, token, running, padding in self.runs_in(self.places_of(chunk).part(self.item, self.items)):
            packed = self.at_token(args.packed_x, token, chunk)
            region = self.region(args.x, time, running, self.all_strips(args.x.width))
            gather(code, format, region, packed)
            if self.saved:
                drop(code, format, args.dropout, region, packed)
            with code.when(args.clear_padding):
                scatter(code, format, packed, self.region(args.y, time, padding, self.all_strips(args.y.width)), ZERO)

    def _multiply_input(self, chunk: Chunk, phase: Value) -> None:
        operation, skipped = self.args.operations[0], self.args.skipped
        x = self.at_token(self.args.packed_x, chunk.tokens.begin, chunk)
        gates = self._input_gates(chunk.tokens.begin, chunk)
        with self.code.when(skipped.present):
            skipped.apply(self.format, gates, x, chunk.tokens.length, self.own_input)
        with self.code.when(~skipped.present):
            strips = self.own_input.times(len(self.cell.input_product.gates))
            sweep, rows = self.sweep(phase, operation.prefetch), chunk.tokens.length
            operand = self._prepared(operation, x, rows)
            operation.apply(self.format, gates.from_strip(strips.begin), operand, rows, strips, sweep)

    def _input_gates(self, token: Value, chunk: Chunk) -> Strips:
        base, stride = self.at_token(self.args.input_gates, token, chunk)
        return Strips(base + (chunk.number & 1) * self.args.odd_gates_offset, stride)

    def _prepared(self, operation: Operation, operand: Strips, rows: Value) -> Strips:
        """Each thread quantises a phase's operand for itself, which is quicker than a further barrier."""
        return operation.prepared(operand, rows, self.workspace.base + self.args.operand_offset, self.again)

    def run_stage(self, number: int, step: Value, chunk: Chunk, phase: Value) -> None:
        args, cell, stage = self.args, self.cell, self.cell.stages[number]
        operation, time = args.operations[1 + number], self.time_of(step)
        tokens = self.rows.tokens_at(time)

        carried = {node: args.carried[index].strips for index, node in enumerate(cell.carried)}
        values: dict[Expr, Strips] = {node: args.states[i].before_step(step) for i, node in enumerate(cell.states)}
        values |= {node: matrix for node, matrix in carried.items() if node not in stage.carried}
        input_gates = self._input_gates(tokens.begin, chunk)
        results = [(node, args.states[index].before_step(step + 1)) for index, node in stage.new_states.items()]
        results += [(node, carried[node]) for node in stage.carried]
        tape = {node: self.at_token(args.tape[index], tokens.begin, chunk) for index, node in enumerate(self.saved)}
        values |= {node: tape[node] for node in cell.masks}
        taped = [node for node, writer in self.saved.items() if writer == number]

        own = self.own_in_step(self.own[number], step, operation.weights.units)
        rows, banded = self.first_rows(tokens.length), args.bands.rows > 0

        operand = self._prepared(operation, values[stage.product.operand], tokens.length)
        for block in self.blocks(own, phase):
            strips, sweep = block.times(len(stage.product.gates)), self.sweep(phase, operation.prefetch)
            if stage.product.gates:
                with self.code.when(~banded):
                    operation.apply(self.format, self.workspace, operand, tokens.length, strips, sweep)
            if self.can_band:
                with self.code.when(banded):
                    band = self.band(step, operation.weights.units)
                    args.bands.apply(self.format, self.workspace, operation, step, band, strips)
            for index, (node, mask) in enumerate(cell.masks.items()):
                if node in taped:
                    region = self.region(args.y, 0 if mask.zoneout_of is None else time, rows, block)
                    make_mask(self.code, self.format, args.masks[index], region, tape[node])

            equations = self.equations(f"stage{number}", args.vectors, tokens.length)
            equations.provide(stage.product.results, self.workspace.from_strip(-strips.begin))
            equations.provide(cell.input_product.results, input_gates)
            for node, matrix in values.items():
                equations.provide([node], matrix)
            for node, matrix in results:
                equations.compute([node], matrix)
            for node in taped:
                if node not in cell.masks:
                    equations.compute([node], tape[node], narrow=node in self.narrow, taped=True)
            equations.run(tokens.length, block, operation.weights.units)

        for index in stage.new_states:
            state = args.states[index]
            new = state.before_step(step + 1)
            if index == 0:
                scatter(self.code, self.format, new, self.region(args.y, time, rows, own), args.y_mode)
            with self.code.when(state.history.width > 0):
                scatter(self.code, self.format, new, self.region(state.history, time, rows, own))
            self.reset_after(time, self.schedule.reverse, new, own)
