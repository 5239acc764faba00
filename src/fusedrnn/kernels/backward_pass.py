"""Lays out a whole stack's backward pass as one job. From the top layer down: pack, run, and unpack."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from fusedrnn.cells.derivative import derive
from fusedrnn.jit.records import Words
from fusedrnn.kernels.backward import (
    BACKWARD_PHASES,
    RECOMPUTED_STRIPS,
    Backward,
    BackwardOperation,
    StateGradient,
    backward_unit,
)
from fusedrnn.kernels.bands import BackwardBands
from fusedrnn.kernels.costs import threads_worth_waking
from fusedrnn.kernels.gradients import Addition, addition_task
from fusedrnn.kernels.job import SCRATCH_SLOT, Chain, Job, Scratch
from fusedrnn.kernels.layout import X_SLOT, Y_SLOT, Lane, Layout
from fusedrnn.kernels.network import Matrix
from fusedrnn.kernels.packing import ABSENT, PACK_REVERSE, UNPACK
from fusedrnn.kernels.planner import backward_plan, column_parts, even_items
from fusedrnn.kernels.race import Race
from fusedrnn.kernels.shared_units import training_unit
from fusedrnn.kernels.strips import Buffer
from fusedrnn.kernels.tiles import depth_block
from fusedrnn.kernels.timeloop import TokenBuffer
from fusedrnn.kernels.transfer import ADD, WRITE, View
from fusedrnn.kernels.weights import Weights
from fusedrnn.runtime import debug
from fusedrnn.runtime.memory import Arena

_LONGEST_PLAIN_SUM = 128  # terms

Part = Literal["all", "data", "weights"]  # "data" keeps every delta, and "weights" starts from them


class BackwardCall(NamedTuple):
    """All that the job depends on, beside the layout. A mode is WRITE, ADD or ABSENT."""

    part: Part
    dy_strides: tuple[int, ...] | None
    has_dstate: bool
    dx_strides: tuple[int, ...]
    dx_mode: int
    wants_state: bool
    parameter_modes: tuple[int, ...]
    threads: int
    has_dhistory: bool = False


class BackwardPass:
    """`job` takes: the tape, the table, the seed, dx, dy, the initial states' gradients, the final states'
    gradients, memory for `deltas`, the parameters, their gradients, an array with something like a state for each of
    the cell's vectors, for its gradients row by row, and perhaps the histories' gradients. Any array can stand in
    for one that is not used."""

    def __init__(self, layout: Layout, call: BackwardCall, forward_race: Race | None) -> None:
        network = layout.network
        self._layout, self._call, self._network, self._format = layout, call, network, layout.format
        self._scratch, self.deltas = Scratch(), Arena()
        self._recurs = call.part != "weights"
        recompute = layout.training is not None and layout.training.recompute
        self._recomputes = self._recurs and recompute
        self._parameters = network.parameter_slots(layout.first_free_slot + 1)
        slots = enumerate(zip(network.parameters, call.parameter_modes, strict=True), layout.first_free_slot + 1)
        count = len(network.parameters)
        self._gradients = {key: (slot + count, mode) for slot, (key, mode) in slots if mode != ABSENT}
        self._plans = [
            backward_plan(layout.format, layout.machine, work, plan, recompute)
            for work, plan in zip(layout.works, layout.plans, strict=True)
        ]
        packing_threads = threads_worth_waking(network.packing_cycles(0), call.threads)
        self._threads = min(call.threads, max(packing_threads, *(plan.threads for plan in self._plans)))

        sequences = self._sequences()
        self._kept_deltas = {lane: self._delta_buffers(lane) for lane in layout.all_lanes() if call.part != "all"}

        floor, waves = self._scratch.top, []
        for layer in reversed(range(network.layers)):
            debug.log(f"{network.cell.name} layer {layer}, backward: {self._plans[layer]}")
            self._scratch.rewind(floor)
            waves += self._layer_waves(layer, dy=sequences[layer + 1], dx=sequences[layer])
        waves = [wave for wave in waves if wave]
        self.job = Job(waves, self._threads, self._scratch, self._workspace_bytes(), follows=forward_race)

    def _workspace_bytes(self) -> int:
        """Enough for a block of dy, for a row of dx, and for recomputed gates."""
        layout, format = self._layout, self._format
        tokens = max(plan.chunk_steps * layout.rows(Lane(layer, 0, 0)) for layer, plan in enumerate(self._plans))
        return max(
            layout.workspace_bytes(self._plans),
            format.strips(max(map(self._network.input_width, range(2)))) * format.vector.size,
            format.strips(tokens) * format.stride(RECOMPUTED_STRIPS * format.lanes) * self._recomputes,
        )

    def _sequences(self) -> list[View]:
        """The gradients of each layer's input, and of the top one's output; nothing where one is not needed."""
        layout, call, network = self._layout, self._call, self._network
        if not self._recurs:
            return [layout.nothing] * (network.layers + 1)
        dx = dy = layout.nothing
        if call.dx_mode != ABSENT:
            dx = layout.callers_sequence(X_SLOT, call.dx_strides, network.input_size)
        if call.dy_strides:
            dy = layout.callers_sequence(Y_SLOT, call.dy_strides, network.input_width(1))
        sequences = [dx, *layout.between_layers(self._scratch), dy]
        for layer in range(1, network.layers):
            if not any(
                self._needed(layer - 1, direction, sequences[layer - 1]) for direction in range(network.directions)
            ):
                sequences[layer] = layout.nothing
        return sequences

    def _needed(self, layer: int, direction: int, dx: View) -> bool:
        for_parameters = any(key[1:] == (layer, direction) for key in self._gradients)
        return for_parameters or dx.width > 0 or self._call.wants_state or self._call.part == "data"

    def _layer_waves(self, layer: int, dy: View, dx: View) -> list[list[Chain]]:
        network, together = self._network, self._plans[layer].split.together
        first_mode = self._call.dx_mode if layer == 0 else WRITE
        # Directions that run side by side cannot both add to dx, so the second has an array of its own.
        apart = self._layout.sequence(self._scratch, dx.width) if together and dx.width else None
        if apart and dx.first_rows:
            apart = apart._replace(first_rows=dx.first_rows)
        outputs = [(dx, first_mode), (apart, WRITE) if apart else (dx, ADD)]

        waves: list[list[Chain]] = []
        floor = self._scratch.top
        for direction in range(network.directions):
            if not (direction and together):
                self._scratch.rewind(floor)
                waves += [[], [], []]
            if not self._needed(layer, direction, dx):
                continue
            half = dy.columns(direction * network.output_size, network.output_size) if dy.width else dy
            for wave, chains in zip(
                waves[-3:], self._direction(layer, direction, half, *outputs[direction]), strict=True
            ):
                wave += chains
        if apart:
            waves[-1].append(self._addition(apart, dx))
        return waves

    def _direction(self, layer: int, direction: int, dy: View, dx: View, dx_mode: int) -> list[list[Chain]]:
        """The chains that pack, those that run, and those that unpack."""
        network, format, lanes = self._network, self._format, self._layout.lanes(layer, direction)
        packing: list[Chain] = []
        unpacking: list[Chain] = []
        operations: list[list[Words]] = [[] for _ in lanes]
        deltas = [self._kept_deltas.get(lane) or self._delta_buffers(lane) for lane in lanes]
        folds = self._chunks_in_a_sum(layer) * self._plans[layer].chunk_steps < self._layout.steps

        for product, shape in enumerate(network.weight_shapes(layer)):
            matrix, reverse_weights = Matrix(layer, direction, product), Weights.blank()
            sums = totals = [shape.unplaced()] * len(lanes)
            wants_weight, wants_bias = (key in self._gradients for key in network.keys(matrix))
            if self._recurs and not shape.skipped and (product or dx.width or self._recomputes):
                reverse_weights = shape.place(format, self._scratch, SCRATCH_SLOT, reverse=True)
                packing.append(
                    network.packing_chain(PACK_REVERSE, matrix, self._parameters, [reverse_weights], self._threads)
                )
            if wants_weight or wants_bias:
                sums = [shape.place(format, self._scratch, SCRATCH_SLOT) for _ in lanes]
                totals = [shape.place(format, self._scratch, SCRATCH_SLOT) for _ in lanes] if folds else sums
                parts = [*totals, *sums] if folds else sums
                unpacking.append(network.packing_chain(UNPACK, matrix, self._gradients, parts, self._threads))

            transposes = not shape.skipped and (wants_weight or self._recomputes)
            for lane in lanes:
                tokens = self._layout.rows(lane) * self._plans[layer].chunk_steps
                operation = BackwardOperation.pack(
                    deltas=deltas[lane.slice][product],
                    reverse_weights=reverse_weights,
                    prefetch=self._plans[layer].prefetch[product],
                    sums=sums[lane.slice],
                    totals=totals[lane.slice],
                    wants_weight=wants_weight,
                    wants_bias=wants_bias,
                    transposed_operand=self._buffer(transposes, format.padded(shape.depth), format.strips(tokens)),
                    gates=self._buffer(self._recomputes, format.padded(tokens), shape.strips(format)),
                )
                operations[lane.slice].append(operation)
        return [packing, [self._chain(lane, operations[lane.slice], dy, dx, dx_mode) for lane in lanes], unpacking]

    def _chunks_in_a_sum(self, layer: int) -> int:
        """Rounding error grows with a running sum's length, so a long one is done as about root n sums of root n."""
        steps, chunk_steps = self._layout.steps, self._plans[layer].chunk_steps
        blocks_in_a_chunk = math.ceil(chunk_steps * self._layout.rows(Lane(layer, 0, 0)) / depth_block(self._format))
        chunks = math.ceil(steps / chunk_steps)
        if chunks * blocks_in_a_chunk <= _LONGEST_PLAIN_SUM:
            return chunks
        return math.ceil(math.sqrt(chunks / blocks_in_a_chunk))

    def _buffer(self, needed: bool, rows: int, strips: int) -> Words:
        return self._layout.buffer(self._scratch, rows, strips) if needed else Buffer.blank()

    def _delta_buffers(self, lane: Lane) -> list[Words]:
        """For each product. The "data" and "weights" parts reserve theirs in the same order, and so agree."""
        layout, shared = self._layout, derive(self._layout.cell(lane)).sharing_stage
        shapes = self._network.weight_shapes(lane.layer)
        buffers = [
            layout.chunk_buffer(self._scratch, lane, self._plans[lane.layer], shape.strips(self._format))
            if self._call.part == "all"
            else layout.whole_buffer(self.deltas, layout.first_free_slot, lane, shape.strips(self._format))
            for shape in (shapes if shared is None else shapes[1:])
        ]
        return buffers if shared is None else [buffers[shared], *buffers]

    def _chain(self, lane: Lane, operations: Sequence[Words], dy: View, dx: View, dx_mode: int) -> Chain:
        layout, call, network, format, scratch = self._layout, self._call, self._network, self._format, self._scratch
        cell, plan, rows = layout.cell(lane), self._plans[lane.layer], layout.rows(lane)
        step_phases, banding = len(cell.stages) * plan.bands * self._recurs, BackwardBands.blank()
        if plan.bands > 1:
            sums = layout.buffer(scratch, 2 * rows, format.strips(network.output_size))
            banding, plan = BackwardBands.pack(rows=rows, sums=sums), plan._replace(items=plan.band_items)
        widths = [
            *map(network.state_width, range(len(cell.states))),
            *[network.hidden_size] * (len(cell.vectors) + len(cell.carried)),
        ]
        vector_slot = layout.first_free_slot + 1 + 2 * len(network.parameters)
        arguments = Backward.pack(
            schedule=layout.schedule(lane, plan, not network.runs_backwards(lane.direction), step_phases, plan.bands),
            dy=dy.words(),
            dx=dx.words(),
            dx_mode=dx_mode,
            clear_padding=layout.form != "full" and dx_mode == WRITE and not dx.first_rows,
            dx_column_parts=column_parts(format, layout.machine, layout.works[lane.layer], plan),
            dropout=layout.dropout(lane.layer),
            recompute=self._recomputes,
            chunks_in_a_sum=self._chunks_in_a_sum(lane.layer),
            packed_x=layout.recorded_x(lane) or TokenBuffer.blank(),
            packed_dx=layout.chunk_buffer(scratch, lane, plan, format.strips(dx.width))
            if dx.width
            else TokenBuffer.blank(),
            skipped=network.skipped_product(lane.layer, lane.direction, self._parameters),
            bands=banding,
            operations=operations,
            states=[
                StateGradient.pack(
                    final=layout.state(lane, index, group=1, present=call.has_dstate),
                    initial=layout.state(lane, index, group=0, present=call.wants_state),
                    history=layout.history(lane, index, vector_slot + 1 if call.has_dhistory else None),
                )
                for index in range(len(cell.states))
            ]
            + [
                StateGradient.pack(
                    final=layout.nothing.words(),
                    initial=layout.state_in(vector_slot, lane, network.hidden_size * self._recurs, index).words(),
                    history=layout.nothing.words(),
                )
                for index in range(len(cell.vectors))
            ],
            vectors=network.vectors(lane.layer, lane.direction, self._parameters),
            gradients=[layout.buffer(scratch, rows, format.strips(width)) for width in widths],
            tape=layout.saved(scratch, lane, plan),
        )
        return layout.chain(backward_unit(cell, format), plan, BACKWARD_PHASES, step_phases, arguments)

    def _addition(self, source: View, destination: View) -> Chain:
        steps, batch, format = self._layout.steps, self._layout.batch, self._format
        cycles = steps * batch * source.width
        items, shares = even_items(cycles, steps * batch, self._threads)
        arguments = Addition.pack(source=source.words(), destination=destination.words(), steps=steps, batch=batch)
        task = training_unit(format).address(addition_task(format).name)
        return Chain(task, arguments, cycles, items=items, shares=shares)
