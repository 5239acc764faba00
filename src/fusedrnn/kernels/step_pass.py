"""Lays out one step of a whole frozen stack as one job."""

from typing import NamedTuple

from fusedrnn.jit.records import Address, Words
from fusedrnn.kernels.costs import Machine, Work
from fusedrnn.kernels.express import TICKET_SLOT
from fusedrnn.kernels.job import Chain, Job, Scratch
from fusedrnn.kernels.operation import operand_bytes, packed_operation
from fusedrnn.kernels.planner import Plan, plan_steps
from fusedrnn.kernels.row_passes import spare_bytes
from fusedrnn.kernels.snapshot import Snapshot
from fusedrnn.kernels.step import Step, StepState, step_unit
from fusedrnn.kernels.strips import Buffer
from fusedrnn.kernels.transfer import View
from fusedrnn.runtime import debug
from fusedrnn.runtime.memory import Arena

_BACKWARDS_SLOT, _STATE_SLOT = TICKET_SLOT + 1, TICKET_SLOT + 2
_DOUBTFUL_CYCLES = 300_000  # a step may come after a pause, and then has to wake its helpers


class StepCall(NamedTuple):
    batch: int
    x_strides: tuple[int, ...]
    y_strides: tuple[int, ...]


def step_job(snapshot: Snapshot, call: StepCall, machine: Machine) -> Job:
    """It takes: the snapshot's memory, a ticket, a word for `Step.backwards`, new and old states, vectors, x and y."""
    network, scratch, workspace = snapshot.network, Scratch(), Arena()
    works = [
        Work(1, call.batch, 1, network.weight_shapes(layer), whole_rows=network.cell.needs_whole_rows)
        for layer in range(network.layers)
    ]
    plans, waves = plan_steps(network.format, machine, works), []
    for layer, plan in enumerate(plans):
        debug.log(f"{network.cell.name} layer {layer}, N={call.batch}, step: {plan}")
        scratch.rewind(0)
        edges = [call.batch * index // plan.split.slices for index in range(plan.split.slices + 1)]
        waves.append(
            [_chain(snapshot, call, layer, plan, rows, scratch, workspace) for rows in map(range, edges, edges[1:])]
        )
    return Job(waves, max(plan.threads for plan in plans), scratch, workspace.size, _DOUBTFUL_CYCLES)


def _chain(
    snapshot: Snapshot, call: StepCall, layer: int, plan: Plan, rows: range, scratch: Scratch, workspace: Arena
) -> Chain:
    network = snapshot.network
    format, cell, shapes = network.format, network.cell, network.weight_shapes(layer)
    stride, states = format.stride(len(rows)), len(cell.states)
    parameters = network.parameter_slots(_STATE_SLOT + 2 * states)
    x_slot = _STATE_SLOT + 2 * states + len(snapshot.vectors)
    workspace.rewind(0)

    def private(width: int) -> int:
        return workspace.reserve(format.strips(max(width, network.hidden_size)) * stride)

    def shared(strips: int) -> Words:
        return Buffer.pack(base=scratch.address(strips * stride), stride=stride)

    def state(index: int, group: int, of_layer: int) -> View:
        width, size = network.state_width(index), format.scalar.size
        strides = (call.batch * width * size, width * size, size)
        return View(Address(_STATE_SLOT + group * states + index), strides, width).at_step(of_layer)

    x = state(0, 0, layer - 1) if layer else View(Address(x_slot), (0, *call.x_strides), network.input_size)
    block = plan.block
    arguments = Step.pack(
        first_row=rows.start,
        rows=len(rows),
        block=block,
        stride=stride,
        backwards=Address(_BACKWARDS_SLOT),
        x=x.words(),
        x_offset=private(x.width),
        y=View(Address(x_slot + 1), (0, *call.y_strides), network.output_size).words(),
        on_top=layer == network.layers - 1,
        products_offset=workspace.reserve(
            min(2 * block - 1, format.strips(network.hidden_size)) * cell.most_gates * stride
        ),
        means_offset=workspace.reserve(spare_bytes(format, network.hidden_size, len(rows)) * cell.needs_whole_rows),
        quantised_x_offset=workspace.reserve(operand_bytes(shapes[0], len(rows))),
        quantised_operand_offset=workspace.reserve(max(operand_bytes(shape, len(rows)) for shape in shapes[1:])),
        input_gates=shared(shapes[0].strips(format)),
        skipped=network.skipped_product(layer, 0, parameters),
        operations=[
            packed_operation(format, *product)
            for product in zip(shapes, snapshot.layers[layer][0], plan.prefetch, strict=True)
        ],
        vectors=network.vectors(layer, 0, parameters),
        states=[
            StepState.pack(
                new=state(index, 0, layer).words(),
                old=state(index, 1, layer).words(),
                old_offset=private(network.state_width(index)),
                new_offset=private(network.state_width(index)),
            )
            for index in range(states)
        ],
        carried=[shared(format.strips(network.hidden_size)) for _ in cell.carried],
    )
    unit, phases = step_unit(cell, format), len(cell.stages)
    return Chain(unit.address(unit.name), arguments, plan.chain_cycles, phases, plan.items, plan.split.shares, phases)
