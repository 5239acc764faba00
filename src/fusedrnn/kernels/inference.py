"""Lays out a whole stack's inference as one job: its buffers, and a chain for each direction and slice."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusedrnn.jit.records import Address, Words
from fusedrnn.kernels.batch import Slicing
from fusedrnn.kernels.forward import Operation, Recurrence, State, forward_unit, phase_count
from fusedrnn.kernels.job import FIRST_SLOT, SCRATCH_SLOT, Chain, Job, Scratch
from fusedrnn.kernels.network import Network, Placed
from fusedrnn.kernels.planner import Machine, Plan, Work, plan_layers, threads_worth_waking
from fusedrnn.kernels.strips import Buffer
from fusedrnn.kernels.transfer import ADD, WRITE, View
from fusedrnn.runtime import debug, memory

Array = NDArray[Any]


class Call(NamedTuple):
    """All that a job depends on, beside the network."""

    steps: int
    batch: int
    x_strides: tuple[int, ...]
    y_strides: tuple[int, ...]
    has_state: bool
    ragged: bool
    add: bool
    threads: int


class Snapshot(NamedTuple):
    """Weights that were packed once. The job finds `memory` in its first slot."""

    memory: memory.Bytes
    layers: Sequence[Placed]


def take_snapshot(network: Network, parameters: Sequence[Array], most_threads: int) -> Snapshot:
    arena, sources = memory.Arena(), network.parameter_slots(FIRST_SLOT + 1)
    layers = [network.place_weights(layer, arena, FIRST_SLOT) for layer in range(network.layers)]
    snapshot = Snapshot(memory.allocate(arena.size), layers)
    threads = threads_worth_waking(sum(map(network.packing_cycles, range(network.layers))), most_threads)
    waves = [network.packing_wave(layer, sources, placed, threads) for layer, placed in enumerate(layers)]
    Job(waves, threads, Scratch()).run(snapshot.memory, *parameters)
    return snapshot


class Inference:
    """`job.run` takes: the snapshot's memory or else the parameters, x, y, the final states, the initial states
    if there are any, and for a ragged batch `table(lengths)`. States are C-contiguous."""

    def __init__(self, network: Network, snapshot: Snapshot | None, call: Call, l2_bytes: int) -> None:
        self._network, self._call, self._scratch, self._workspace_bytes = network, call, Scratch(), 0
        x_slot = FIRST_SLOT + (1 if snapshot else len(network.parameters))
        self._final_slot = x_slot + 2
        self._initial_slot = self._final_slot + len(network.cell.states) * call.has_state
        table = Address(self._initial_slot + len(network.cell.states))

        works = [
            Work(call.steps, call.batch, network.directions, network.weight_shapes(n)) for n in range(network.layers)
        ]
        plans = plan_layers(network.format, Machine(call.threads, l2_bytes), works)
        threads = max(plan.threads for plan in plans)
        if not snapshot:
            threads = max(threads, threads_worth_waking(network.packing_cycles(0), call.threads))

        counts = list(dict.fromkeys(plan.split.slices for plan in plans))
        self._slicings = {
            count: Slicing(call.batch, count, table.plus(index * 16 * call.batch) if call.ragged else None)
            for index, count in enumerate(counts)
        }

        x = View(Address(x_slot), call.x_strides, network.input_size)
        outputs = self._outputs(View(Address(x_slot + 1), call.y_strides, network.input_width(1)))
        sources, floor = network.parameter_slots(FIRST_SLOT), self._scratch.top
        waves: list[list[Chain]] = []
        for layer, (plan, y) in enumerate(zip(plans, outputs, strict=True)):
            debug.log(f"{network.cell.name} layer {layer}, T={call.steps} N={call.batch}: {plan}")
            self._scratch.rewind(floor)
            if snapshot:
                placed = snapshot.layers[layer]
            else:
                placed = network.place_weights(layer, self._scratch, SCRATCH_SLOT)
                waves.append(network.packing_wave(layer, sources, placed, threads))
            waves += self._waves(layer, plan, placed, x, y)
            x = y
        self.job = Job(waves, threads, self._scratch, self._workspace_bytes)

    def table(self, lengths: NDArray[np.int64]) -> NDArray[np.int64]:
        tables = [slicing.table(lengths) for slicing in self._slicings.values()]
        return tables[0] if len(tables) == 1 else np.concatenate(tables)

    def _outputs(self, y: View) -> list[View]:
        """Each layer's. Those below the top take turns in two buffers."""
        network, call = self._network, self._call
        row_bytes = network.format.strips(y.width) * network.format.vector.size
        strides = (call.batch * row_bytes, row_bytes, network.format.scalar.size)
        between = [
            View(self._scratch.address(call.steps * strides[0]), strides, y.width)
            for _ in range(min(2, network.layers - 1))
        ]
        return [between[layer % 2] for layer in range(network.layers - 1)] + [y]

    def _waves(self, layer: int, plan: Plan, placed: Placed, x: View, y: View) -> list[list[Chain]]:
        network, floor = self._network, self._scratch.top
        unit = forward_unit(network.cell, network.format)
        chain = Chain(
            unit.address(unit.name),
            arguments=(),
            cycles=plan.chain_cycles,
            phases=phase_count(network.cell, self._call.steps, plan.chunk_steps),
            items=plan.items,
            shares=plan.split.shares,
            period=len(network.cell.stages),
        )
        waves = []
        for direction, weights in enumerate(placed):
            if not plan.split.together:
                self._scratch.rewind(floor)
            half = y.columns(direction * network.output_size, network.output_size)
            lanes = (_Lane(layer, direction, index) for index in range(plan.split.slices))
            waves.append([chain._replace(arguments=self._recurrence(lane, plan, weights, x, half)) for lane in lanes])
        return [[chain for wave in waves for chain in wave]] if plan.split.together else waves

    def _recurrence(self, lane: "_Lane", plan: Plan, weights: Sequence[Words], x: View, y: View) -> Words:
        network, call, format, cell = self._network, self._call, self._network.format, self._network.cell
        slicing = self._slicings[plan.split.slices]
        rows, shapes = slicing.counts[lane.slice], network.weight_shapes(lane.layer)
        on_top, tokens = lane.layer == network.layers - 1, rows * plan.chunk_steps
        widest_block = (2 * plan.block - 1) * max(shape.gates for shape in shapes)
        self._workspace_bytes = max(self._workspace_bytes, widest_block * format.stride(rows))
        return Recurrence.pack(
            steps=call.steps,
            chunk_steps=plan.chunk_steps,
            reverse=lane.direction,
            rows=slicing.rows(lane.slice),
            items=plan.items,
            block=plan.block,
            x=x.words(),
            y=y.words(),
            y_mode=ADD if on_top and call.add else WRITE,
            clear_padding=on_top and call.ragged and not call.add,
            chunk_x=self._buffer(tokens, format.strips(x.width)),
            chunk_gates=self._buffer(tokens, shapes[0].strips(format)),
            workspace_stride=format.stride(rows),
            operations=[
                Operation.pack(weights=packed, prefetch=prefetch)
                for packed, prefetch in zip(weights, plan.prefetch, strict=True)
            ],
            states=[self._state(lane, index, rows) for index in range(len(cell.states))],
            carried=[self._buffer(rows, format.strips(network.hidden_size)) for _ in cell.carried],
        )

    def _buffer(self, rows: int, strips: int) -> Words:
        stride = self._network.format.stride(rows)
        return Buffer.pack(base=self._scratch.address(strips * stride), stride=stride)

    def _state(self, lane: "_Lane", index: int, rows: int) -> Words:
        network, format = self._network, self._network.format
        width, position = network.state_width(index), lane.layer * network.directions + lane.direction
        strides = (self._call.batch * width * format.scalar.size, width * format.scalar.size, format.scalar.size)
        initial = View(Address(self._initial_slot + index), strides, width if self._call.has_state else 0)
        final = View(Address(self._final_slot + index), strides, width)
        return State.pack(
            initial=initial.at_step(position).words(),
            final=final.at_step(position).words(),
            even=self._buffer(rows, 2 * format.strips(width)),
            odd_offset=format.strips(width) * format.stride(rows),
        )


class _Lane(NamedTuple):
    """What one chain computes."""

    layer: int
    direction: int
    slice: int
