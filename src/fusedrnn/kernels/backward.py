"""The backward time loop: one direction of one layer, for a slice of the batch, as a chain for the scheduler.

    for each chunk of steps, against the forward pass's order
        transpose its operands                                                   a phase
        recompute its gates, if the tape has none                                a phase
        for each step, and each band, or stage from last to first                a phase each
            for each block of units
                multiply the last phase's deltas by the block's weights          into a state's gradient
                run the derived equations, which give the next deltas
        finish the last product; add to the weights' gradients; compute dx       a phase
    store the initial state's gradient                                           a phase

Only the states' gradients are sequential. Those of the weights and the input are large products over a whole
chunk, done while its deltas are still in cache.
"""

from functools import partial

from fusedrnn.cells.derivative import derive
from fusedrnn.cells.staging import Cell
from fusedrnn.jit.builder import Code, Module
from fusedrnn.jit.expressions import Expr
from fusedrnn.jit.library import Unit
from fusedrnn.jit.records import Flag, Int, Many, Nested, Record
from fusedrnn.jit.values import Value
from fusedrnn.kernels.bands import BackwardBands, BandStep
from fusedrnn.kernels.dropout import Dropout, drop
from fusedrnn.kernels.gradients import add_strips, clear_depth_padding, sum_gates, sum_rows, transpose
from fusedrnn.kernels.product import Size, Sweep, multiply, product_unit
from fusedrnn.kernels.scheduler import TASK
from fusedrnn.kernels.shared_units import training_unit
from fusedrnn.kernels.skipped_product import SkippedProduct
from fusedrnn.kernels.strips import Buffer, Format, Span, Strips
from fusedrnn.kernels.timeloop import Chunk, ChunkPhases, Schedule, TimeLoop, TokenBuffer, Vector
from fusedrnn.kernels.transfer import ZERO, Array, gather, scatter
from fusedrnn.kernels.weights import Weights

BACKWARD_PHASES = ChunkPhases(opening=2, closing=1)
RECOMPUTED_STRIPS = 4  # of gates at a time; the workspace holds their transpose for a whole chunk


class BackwardOperation(Record):
    """One of the cell's products."""

    deltas = Nested(TokenBuffer)
    reverse_weights = Nested(Weights)  # from the deltas to the operand's gradient
    prefetch = Flag()
    sums = Nested(Weights)  # the gradients of the weights and bias, packed as they are
    totals = Nested(Weights)  # to which the sums are moved from time to time, in a long sequence
    wants_weight = Flag()
    wants_bias = Flag()
    transposed_operand = Nested(Buffer)  # a column for each of the chunk's tokens
    gates = Nested(Buffer)  # if they are recomputed


class StateGradient(Record):
    final = Nested(Array)  # given; of width 0 for zeros
    initial = Nested(Array)  # the result
    history = Nested(Array)  # given for every step; of width 0 for zeros


class Backward(Record):
    """The task's arguments."""

    schedule = Nested(Schedule)
    dy = Nested(Array)  # of width 0 for zeros
    dx = Nested(Array)  # of width 0 if it is not wanted
    dx_mode = Int()
    clear_padding = Flag()
    dx_column_parts = Int()  # a divisor of the items, if there are several
    dropout = Nested(Dropout)
    recompute = Flag()
    chunks_in_a_sum = Int()
    packed_x = Nested(TokenBuffer)
    packed_dx = Nested(TokenBuffer)
    skipped = Nested(SkippedProduct)  # if it is present, the first operation has no weights
    bands = Nested(BackwardBands)
    operations = Many(BackwardOperation)  # as in `Cell.products`
    vectors = Many(Vector)
    states = Many(StateGradient)  # and then the vectors', which are treated as states that never change
    gradients = Many(Buffer)  # of the states, the vectors, and `Cell.carried`
    tape = Many(TokenBuffer)  # as in `Derivative.saved`


def backward_unit(cell: Cell, format: Format) -> Unit:
    """Its task has the same name."""
    name, needs = f"backward_{cell.name}_{format.suffix}", (product_unit(format), training_unit(format))
    return Unit(name, format.target, partial(_define, name=name, cell=cell, format=format), needs)


def _define(module: Module, name: str, cell: Cell, format: Format) -> None:
    with module.function(TASK._replace(name=name)) as code:
        _BackwardLoop(code, cell, format).emit()


class _BackwardLoop(TimeLoop):
    phases = BACKWARD_PHASES

    def __init__(self, code: Code, cell: Cell, format: Format) -> None:
        self.args = Backward(code, *code.arguments[:2])
        super().__init__(code, cell, format, self.args.schedule)
        self.derivative = derive(cell)
        self.operations = [self.args.operations[index] for index in range(len(cell.products))]
        self.own_of_product = [self.own_strips(operation.sums.units) for operation in self.operations]
        self.own = self.own_of_product[1:]
        self.lasting = {node: self.own[cell.stage_of_state(index)] for index, node in enumerate(cell.states)}
        self.lasting |= dict.fromkeys(cell.vectors, self.own_of_product[0])

    def _gradient(self, node: Expr) -> Strips:
        return self.args.gradients[[*self.lasting, *self.cell.carried].index(node)].strips

    def _tape(self, token: Value, chunk: Chunk) -> dict[Expr, Strips]:
        saved = enumerate(self.derivative.saved)
        tape = {node: self.at_token(self.args.tape[index], token, chunk) for index, node in saved}
        return tape | {self.cell.input_product.operand: self.at_token(self.args.packed_x, token, chunk)}

    def start(self) -> None:
        for index, (node, strips) in enumerate(self.lasting.items()):
            rows = self.first_rows(self.rows.count)
            gather(
                self.code,
                self.format,
                self.region(self.args.states[index].final, 0, rows, strips),
                self._gradient(node),
            )

    def finish(self) -> None:
        for index, (node, strips) in enumerate(self.lasting.items()):
            rows = self.first_rows(self.rows.count)
            if node in self.cell.states:
                self.reset(0, self._gradient(node), strips, self.schedule.reverse)
            region = self.region(self.args.states[index].initial, 0, rows, strips)
            scatter(self.code, self.format, self._gradient(node), region)

    def run_chunk_phase(self, number: int, chunk: Chunk, phase: Value) -> None:
        code = self.code
        if number == 0:
            self._transpose_operands(chunk)
            return
        if number == 1:
            with code.when(self.args.recompute):
                self._recompute(chunk)
            return
        with code.when(self.schedule.step_phases > 0):
            self._propagate(0, chunk.first_step + chunk.times.length - 1, chunk, self.own[-1], phase)
        with code.when(self.args.dx.width > 0):
            self._input_gradient(chunk)
        add = (chunk.number % self.args.chunks_in_a_sum).differs(0)
        with code.when((chunk.tokens.length > 0) | ~add):  # even an empty chunk can start a sum
            for index, product in enumerate(self.cell.products):
                if product.gates:
                    self._parameter_gradients(index, chunk, add)

    # The recurrence

    def run_stage(self, number: int, step: Value, chunk: Chunk, phase: Value) -> None:
        stages = len(self.cell.stages)
        number = stages - 1 - number
        stage, time = self.derivative.stages[number], self.time_of(step)
        tokens = self.rows.tokens_at(time)
        tape = self._tape(tokens.begin, chunk)
        input_deltas, deltas = (self.at_token(self.operations[i].deltas, tokens.begin, chunk) for i in (0, 1 + number))

        own, banded = self.own_in_step(self.own[number], step, self.operations[1].sums.units), self.args.bands.rows > 0
        for block in self.blocks(own, phase):
            if number + 1 < stages:
                self._propagate(number + 1, step, chunk, block, phase)
            else:
                with self.code.when((step > chunk.first_step) & ~banded):
                    self._propagate(0, step - 1, chunk, block, phase)
            if self.can_band:
                with self.code.when(banded):
                    self._propagate_in_band(step, chunk, deltas, block)

            for index in self.cell.stages[number].new_states:
                self._complete_gradient(index, time, self.first_rows(tokens.length), block)

            equations = self.equations(f"stage{number}", self.args.vectors, tokens.length)
            if 0 in self.cell.stages[number].new_states:
                dy = self.workspace.from_strip(-block.begin)
                gather(
                    self.code, self.format, self.region(self.args.dy, time, self.first_rows(tokens.length), block), dy
                )
                equations.provide([self.derivative.output_gradient], dy)
            equations.provide(stage.input_reads, input_deltas)
            for node, matrix in tape.items():
                equations.provide([node], matrix, taped=node not in self.derivative.narrow)
            for node, owner in stage.reads.items():
                equations.provide([node], self._gradient(owner), overwritten=True)
            for owner, node in stage.writes.items():
                equations.compute([node], self._gradient(owner))
            for owner, node in stage.vector_terms.items():
                equations.add_to_some_row(node, self._gradient(owner))
            equations.compute(stage.deltas, deltas)
            if self.derivative.sharing_stage is None:
                equations.compute(stage.input_deltas, input_deltas)
            equations.run(tokens.length, block, self.operations[1 + number].sums.units)

    def _complete_gradient(self, index: int, time: Value, rows: Span, block: Span) -> None:
        """Of a new state: nothing comes back across a reset, and the history has a gradient of its own."""
        code, gradient, history = self.code, self._gradient(self.cell.states[index]), self.args.states[index].history
        self.reset_after(time, ~self.schedule.reverse, gradient, block)
        with code.when((history.width > 0) & (rows.length > 0)):
            gather(code, self.format, self.region(history, time, rows, block), self.workspace.from_strip(-block.begin))
            add_strips(
                code, self.format, self.workspace, gradient.from_strip(block.begin), rows.length, block.length, True
            )

    def _propagate(self, stage: int, step: Value, chunk: Chunk, strips: Span, phase: Value) -> None:
        """From a stage's deltas to some strips of its operand's gradient."""
        if not self.cell.stages[stage].product.gates:
            return
        operation, tokens = self.operations[1 + stage], self.rows.tokens_at(self.time_of(step))
        result = self._gradient(self.cell.stages[stage].product.operand).from_strip(strips.begin)
        deltas, weights = self.at_token(operation.deltas, tokens.begin, chunk), operation.reverse_weights
        operands = (result, deltas, weights.matrix.strips.from_strip(strips.begin))
        size, sweep = Size(tokens.length, strips.length, weights.depth), self.sweep(phase, operation.prefetch)
        multiply(self.code, self.format, *operands, size, sweep, add=self.derivative.stages[stage].accumulates)

    def _propagate_in_band(self, step: Value, chunk: Chunk, deltas: Strips, strips: Span) -> None:
        product, weights = self.cell.stages[0].product, self.operations[1].reverse_weights
        units, columns = self.operations[1].sums.units, len(product.gates) * self.format.lanes
        band, width = self.band(step, units).times(columns), self.all_strips(units).end * columns
        at = BandStep(band, width, (step & 1).differs(0), step.equals(chunk.first_step), self.schedule.reverse)
        gradient, add = self._gradient(product.operand), self.derivative.stages[0].accumulates
        self.args.bands.propagate(self.format, gradient, deltas, weights, strips, at, add)

    # A whole chunk at a time

    def _recompute(self, chunk: Chunk) -> None:
        """The tape has every product's operand, so nothing here waits for an earlier step."""
        tape, derivative, rows = self._tape(chunk.tokens.begin, chunk), self.derivative, chunk.tokens.length
        missing = {node: stage for node, stage in derivative.saved.items() if node not in derivative.checkpoints}
        stages = sorted(set(missing.values()))
        skipped, x = self.args.skipped, tape[self.cell.input_product.operand]
        with self.code.when(skipped.present):
            skipped.apply(self.format, self.operations[0].gates.strips, x, rows, self.own_of_product[0])
        with self.code.when(~skipped.present):
            self._recompute_gates(0, rows)
        for stage in range(max(stages, default=-1) + 1):
            if self.cell.stages[stage].product.gates:
                self._recompute_gates(1 + stage, rows)
        for stage in stages:
            equations = self.equations(f"recompute{stage}", self.args.vectors, rows)
            for operation, product in zip(self.operations, self.cell.products, strict=True):
                equations.provide(product.results, operation.gates.strips)
            for node, matrix in tape.items():
                if missing.get(node) == stage:
                    equations.compute([node], matrix, narrow=node in derivative.narrow)
                elif missing.get(node, -1) < stage:
                    equations.provide([node], matrix)
            equations.run(rows, self.own[stage], self.operations[1 + stage].sums.units)

    def _recompute_gates(self, index: int, tokens: Value) -> None:
        """As the transpose of weight @ operand.T, whose factors are at hand. That spares a packed copy of weights."""
        code, format, operation = self.code, self.format, self.operations[index]
        own, weights = (
            self.own_of_product[index].times(len(self.cell.products[index].gates)),
            operation.reverse_weights,
        )
        workspace = Strips(self.workspace.base, code.constant(format.stride(RECOMPUTED_STRIPS * format.lanes)))
        for strip in code.range(*own, RECOMPUTED_STRIPS):
            rows, columns = (own.end - strip).at_most(RECOMPUTED_STRIPS) * format.lanes, self.all_strips(tokens)
            operands = (
                weights.matrix.strips.from_row(strip * format.lanes, format),
                operation.transposed_operand.strips,
            )
            multiply(code, format, workspace, *operands, Size(rows, columns.end, weights.units), Sweep(False, False))
            bias = weights.bias + strip * format.vector.size
            transpose(code, format, workspace, operation.gates.strips.from_strip(strip), rows, columns, bias)

    def _transpose_operands(self, chunk: Chunk) -> None:
        tape = self._tape(chunk.tokens.begin, chunk)
        for operation, product in zip(self.operations, self.cell.products, strict=True):
            if not product.gates:
                continue
            with self.code.when(operation.wants_weight | self.args.recompute):
                matrices = (tape[product.operand], operation.transposed_operand.strips)
                transpose(self.code, self.format, *matrices, chunk.tokens.length, self.own_strips(operation.sums.depth))

    def _parameter_gradients(self, index: int, chunk: Chunk, add: Value) -> None:
        code, format, operation, tokens = self.code, self.format, self.operations[index], chunk.tokens.length
        strips = self.own_of_product[index].times(len(self.cell.products[index].gates))
        deltas = self.at_token(operation.deltas, chunk.tokens.begin, chunk).from_strip(strips.begin)
        moves, adds_to_totals = ~add & (chunk.number > 0), chunk.number > self.args.chunks_in_a_sum

        with code.when(operation.wants_weight):
            sums, totals = (w.matrix.strips.from_strip(strips.begin) for w in (operation.sums, operation.totals))
            with code.when(moves):
                add_strips(code, format, sums, totals, operation.sums.depth, strips.length, adds_to_totals)
            # The product reads a few rows too many, which meet zeros and so only need to be finite.
            end = operation.deltas.whole.select(self.rows.tokens_before(self.schedule.steps), chunk.tokens.end)
            clear_depth_padding(code, format, deltas.from_row(end - chunk.tokens.begin, format), strips.length)
            size, sweep = (
                Size(operation.sums.depth, strips.length, tokens.at_least(1)),
                Sweep(False, self.operations[0].prefetch),
            )
            multiply(code, format, sums, operation.transposed_operand.strips, deltas, size, sweep, add=add)

        with code.when(operation.wants_bias):
            row_bytes = code.constant(format.vector.size)
            sums, totals = (
                Strips(w.bias, row_bytes).from_strip(strips.begin) for w in (operation.sums, operation.totals)
            )
            with code.when(moves):
                add_strips(code, format, sums, totals, 1, strips.length, adds_to_totals)
            sum_rows(code, format, deltas, sums.base, tokens, strips.length, add)

    def _input_gradient(self, chunk: Chunk) -> None:
        """Here the items are a grid over the chunk's steps and rows, and over the input's columns."""
        code, args, format, operation = self.code, self.args, self.format, self.operations[0]
        parts, count = args.dx_column_parts.at_most(self.items), self.rows.count
        strips = self.all_strips(args.dx.width).part(self.item % parts, parts)
        places = self.places_of(chunk).part(self.item // parts, self.items // parts)

        def token_at(place: Value) -> Value:
            tokens = self.rows.tokens_at(place // count)
            return (tokens.begin + place % count).at_most(tokens.end)

        tokens, weights = Span(*map(token_at, places)), operation.reverse_weights
        dx, deltas = (self.at_token(buffer, tokens.begin, chunk) for buffer in (args.packed_dx, operation.deltas))
        with code.when(args.skipped.present):
            sum_gates(code, format, deltas, len(self.cell.input_product.gates), dx, tokens.length, strips)
        with code.when(~args.skipped.present):
            operands = (dx.from_strip(strips.begin), deltas, weights.matrix.strips.from_strip(strips.begin))
            sweep = Sweep(False, operation.prefetch)
            multiply(code, format, *operands, Size(tokens.length, strips.length, weights.depth), sweep)

        for time, token, running, padding in self.runs_in(places):
            packed, region = self.at_token(args.packed_dx, token, chunk), self.region(args.dx, time, running, strips)
            drop(code, format, args.dropout, region, packed)
            scatter(code, format, packed, region, args.dx_mode)
            with code.when(args.clear_padding):
                scatter(code, format, packed, self.region(args.dx, time, padding, strips), ZERO)
