"""Lays out a whole stack's forward pass as one job: its buffers, and a chain for each direction and slice."""

from collections.abc import Sequence
from typing import NamedTuple

from fusedrnn.jit.records import Words
from fusedrnn.kernels.bands import Bands
from fusedrnn.kernels.costs import packing_pays, threads_worth_waking
from fusedrnn.kernels.forward import FORWARD_PHASES, Forward, State, forward_unit
from fusedrnn.kernels.job import SCRATCH_SLOT, Chain, Job, Scratch
from fusedrnn.kernels.layout import X_SLOT, Y_SLOT, Lane, Layout
from fusedrnn.kernels.network import Matrix, Slots
from fusedrnn.kernels.operation import in_place_operation, operand_bytes, packed_operation
from fusedrnn.kernels.pipeline import pipelined
from fusedrnn.kernels.snapshot import Snapshot
from fusedrnn.kernels.timeloop import TokenBuffer
from fusedrnn.kernels.transfer import ADD, WRITE, View
from fusedrnn.runtime import debug


class ForwardCall(NamedTuple):
    """All that the job depends on, beside the layout."""

    x_strides: tuple[int, ...]
    y_strides: tuple[int, ...]
    has_state: bool
    add: bool
    history_slot: int | None = None  # of the first state's, counted from the first parameter's


def forward_job(layout: Layout, snapshot: Snapshot | None, call: ForwardCall) -> Job:
    """It takes: the snapshot or tape, the table, the seed, x, y, the final states, the initial states, and the
    parameters, or a snapshot's vectors; then perhaps the states' histories. Any array can stand in for one that is
    not used."""
    network, scratch = layout.network, Scratch()
    packs = [not snapshot and packing_pays(layout.format, work) for work in layout.works]
    threads = layout.pipeline.items[-1] + 1 if layout.pipeline else max(plan.threads for plan in layout.plans)
    if any(packs):
        threads = max(threads, threads_worth_waking(network.packing_cycles(0), layout.machine.threads))
    x = layout.callers_sequence(X_SLOT, call.x_strides, network.input_size)
    y = layout.callers_sequence(Y_SLOT, call.y_strides, network.input_width(1))
    sequences = [x, *layout.between_layers(scratch), y]
    parameters, layer_floor = network.parameter_slots(layout.first_free_slot), scratch.top

    block_bytes = layout.workspace_bytes(layout.plans)
    waves: list[list[Chain]] = []
    in_pipeline: list[Chain] = []
    for layer, plan in enumerate(layout.plans):
        debug.log(f"{network.cell.name} layer {layer}, T={layout.steps} N={layout.batch}, forward: {plan}")
        scratch.rewind(scratch.top if layout.pipeline else layer_floor)
        placed = snapshot.layers[layer] if snapshot else None
        if packs[layer]:
            placed = network.place_weights(layer, scratch, SCRATCH_SLOT)
            waves.append(network.packing_wave(layer, parameters, placed, threads))
        direction_floor, bands = scratch.top, plan.bands if placed else 1
        for direction in range(network.directions):
            if not (direction and plan.split.together):
                scratch.rewind(direction_floor)
                waves.append([])
            operations = [
                packed_operation(layout.format, shape, placed[direction][index], plan.prefetch[index])
                if placed
                else in_place_operation(shape, network.in_place(Matrix(layer, direction, index), parameters))
                for index, shape in enumerate(layout.works[layer].weights)
            ]
            waves[-1] += (
                _chain(layout, call, scratch, lane, operations, sequences, parameters, bands, block_bytes)
                for lane in layout.lanes(layer, direction)
            )
        if layout.pipeline:
            in_pipeline += waves.pop()
    if layout.pipeline:
        debug.log(str(layout.pipeline))
        (items, steps), opening = layout.pipeline, FORWARD_PHASES.opening
        chunks, chunk_phases = -(-layout.steps // steps), opening + steps * len(network.cell.stages)
        waves.append([pipelined(in_pipeline, items, chunks, chunk_phases, opening)])
    return Job(waves, threads, scratch, block_bytes + _operand_room(layout))


def _operand_room(layout: Layout) -> int:
    return max(
        operand_bytes(shape, layout.rows(Lane(layer, 0, 0)) * (1 if index else plan.chunk_steps))
        for layer, plan in enumerate(layout.plans)
        for index, shape in enumerate(layout.works[layer].weights)
    )


def _chain(
    layout: Layout,
    call: ForwardCall,
    scratch: Scratch,
    lane: Lane,
    operations: Sequence[Words],
    sequences: Sequence[View],
    parameters: Slots,
    bands: int,
    block_bytes: int,
) -> Chain:
    network, format, cell, plan = layout.network, layout.format, layout.cell(lane), layout.plans[lane.layer]
    rows, on_top = layout.rows(lane), lane.layer == network.layers - 1

    step_phases, banding, stacked = len(cell.stages) * bands, Bands.blank(), None
    if bands > 1:
        stacked = layout.buffer(scratch, 2 * rows, format.strips(network.output_size))
        sums = layout.buffer(scratch, 2 * rows, layout.works[lane.layer].weights[1].strips(format))
        banding, plan = Bands.pack(rows=rows, states=stacked, sums=sums), plan._replace(items=plan.band_items)

    history_slot = None if call.history_slot is None else layout.first_free_slot + call.history_slot

    def state(index: int) -> Words:
        strips = format.strips(network.state_width(index))
        return State.pack(
            initial=layout.state(lane, index, group=1, present=call.has_state),
            final=layout.state(lane, index, group=0),
            history=layout.history(lane, index, history_slot),
            even=stacked if stacked and not index else layout.buffer(scratch, rows, 2 * strips),
            odd_offset=rows * format.vector.size if stacked and not index else strips * format.stride(rows),
        )

    gate_strips, doubled = layout.works[lane.layer].weights[0].strips(format), layout.pipeline is not None
    input_gates = layout.chunk_buffer(scratch, lane, plan, gate_strips * (1 + doubled))
    arguments = Forward.pack(
        schedule=layout.schedule(lane, plan, network.runs_backwards(lane.direction), step_phases, bands),
        x=sequences[lane.layer].words(),
        y=sequences[lane.layer + 1].columns(lane.direction * network.output_size, network.output_size).words(),
        y_mode=ADD if on_top and call.add else WRITE,
        clear_padding=on_top and layout.form == "padded" and not call.add,
        dropout=layout.dropout(lane.layer),
        packed_x=layout.packed_x(scratch, lane, plan),
        input_gates=input_gates,
        odd_gates_offset=gate_strips * input_gates[TokenBuffer.word_of("stride")] * doubled,
        skipped=network.skipped_product(lane.layer, lane.direction, parameters),
        bands=banding,
        operand_offset=block_bytes,
        operations=operations,
        vectors=network.vectors(lane.layer, lane.direction, parameters),
        states=[state(index) for index in range(len(cell.states))],
        masks=layout.masks(lane),
        carried=[layout.buffer(scratch, rows, format.strips(network.hidden_size)) for _ in cell.carried],
        tape=layout.saved(scratch, lane, plan),
    )
    return layout.chain(
        forward_unit(cell, format, layout.training is not None), plan, FORWARD_PHASES, step_phases, arguments
    )
