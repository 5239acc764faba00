"""What the forward and backward passes agree on: how each layer is split, where the tape is, and the slots."""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusedrnn.cells.derivative import derive
from fusedrnn.cells.staging import Cell
from fusedrnn.jit.expressions import Expr
from fusedrnn.jit.library import Unit
from fusedrnn.jit.records import WORD, Address, Words
from fusedrnn.kernels.batch import Slicing, first_rows
from fusedrnn.kernels.costs import Machine, Work
from fusedrnn.kernels.dropout import RECURRENT_MASK, ZONEOUT_MASK, dropout_words, mask_number
from fusedrnn.kernels.job import Chain, Scratch
from fusedrnn.kernels.network import Network
from fusedrnn.kernels.planner import Plan, pipelined_plans, plan_layers, plan_pipeline
from fusedrnn.kernels.resets import Resets
from fusedrnn.kernels.row_passes import spare_bytes
from fusedrnn.kernels.snapshot import SNAPSHOT_SLOT
from fusedrnn.kernels.strips import Buffer
from fusedrnn.kernels.timeloop import ChunkPhases, Schedule, TokenBuffer
from fusedrnn.kernels.transfer import View
from fusedrnn.runtime.memory import Arena

# Both passes' arrays begin alike. Only a frozen layer has a snapshot, and only a live one has a tape.
TAPE_SLOT = SNAPSHOT_SLOT
TABLE_SLOT, SEED_SLOT, X_SLOT, Y_SLOT, STATE_SLOT = range(TAPE_SLOT + 1, TAPE_SLOT + 6)


Form = Literal["full", "padded", "packed"]  # of the caller's sequences; the last two come with lengths


class Training(NamedTuple):
    dropout: float
    recompute: bool
    recurrent_dropout: float = 0
    zoneout: tuple[float, ...] = ()


class Lane(NamedTuple):
    """What one chain computes."""

    layer: int
    direction: int
    slice: int


class Layout:
    def __init__(
        self,
        network: Network,
        steps: int,
        batch: int,
        form: Form,
        machine: Machine,
        training: Training | None,
        resets: bool = False,
    ):
        self.network, self.steps, self.batch, self.form, ragged = network, steps, batch, form, form != "full"
        self.format, self.machine, self.training = network.format, machine, training
        self._resets, traits = resets, (training is not None, ragged, network.cell.needs_whole_rows, resets)
        self.works = [
            Work(steps, batch, network.directions, network.weight_shapes(layer), *traits)
            for layer in range(network.layers)
        ]
        self.plans = plan_layers(self.format, machine, self.works)
        self.pipeline = plan_pipeline(self.format, machine, self.works, self.plans)
        if self.pipeline:
            self.plans = pipelined_plans(self.format, machine, self.works, self.pipeline)
        self._slicings = {
            count: Slicing(batch, count, Address(TABLE_SLOT, index * 2 * batch * WORD) if ragged else None)
            for index, count in enumerate({plan.split.slices for plan in self.plans})
        }
        self.tape = Arena()
        self._recorded = (
            {lane: self._reserve_tape(lane, training.recompute) for lane in self.all_lanes()} if training else {}
        )

    def table(self, lengths: NDArray[np.int64] | None, resets: NDArray[np.bool_] | None) -> NDArray[np.int64]:
        """For TABLE_SLOT, if there are lengths or resets. Packed sequences have no resets."""
        tables = [] if lengths is None else [slicing.table(lengths) for slicing in self._slicings.values()]
        if lengths is not None and self.form == "packed":
            tables.append(first_rows(lengths, self.steps))
        if resets is not None:
            tables.append(resets.astype(np.int64).ravel())
        return tables[0] if len(tables) == 1 else np.concatenate(tables)

    def lanes(self, layer: int, direction: int) -> list[Lane]:
        return [Lane(layer, direction, index) for index in range(self.plans[layer].split.slices)]

    def all_lanes(self) -> list[Lane]:
        places = itertools.product(range(self.network.layers), range(self.network.directions))
        return [lane for layer, direction in places for lane in self.lanes(layer, direction)]

    def cell(self, lane: Lane) -> Cell:
        return self.network.cells[lane.direction]

    def rows(self, lane: Lane) -> int:
        return self._slicing(lane).counts[lane.slice]

    def _slicing(self, lane: Lane) -> Slicing:
        return self._slicings[self.plans[lane.layer].split.slices]

    def schedule(self, lane: Lane, plan: Plan, reverse: bool, step_phases: int, bands: int = 1) -> Words:
        return Schedule.pack(
            steps=self.steps,
            chunk_steps=plan.chunk_steps,
            step_phases=step_phases,
            band_bits=bands.bit_length() - 1,
            reverse=reverse,
            rows=self._slicing(lane).rows(lane.slice),
            block=plan.block,
            workspace_stride=self.format.stride(self.rows(lane)),
            means_offset=self._block_bytes(plan, lane.layer),
            resets=Resets.pack(present=self._resets, flags=self._after_slicings, batch=self.batch),
        )

    @property
    def _after_slicings(self) -> Address:
        return Address(TABLE_SLOT, len(self._slicings) * 2 * self.batch * WORD if self.form != "full" else 0)

    def chain(self, unit: Unit, plan: Plan, chunk_phases: ChunkPhases, step_phases: int, arguments: Words) -> Chain:
        phases = chunk_phases.in_a_chain(self.steps, plan.chunk_steps, step_phases)
        task, period = unit.address(unit.name), len(self.network.cell.stages)
        return Chain(task, arguments, plan.chain_cycles, phases, plan.items, plan.split.shares, period)

    def workspace_bytes(self, plans: Sequence[Plan]) -> int:
        """Room for the largest block, and for equations with means."""
        spare = (
            spare_bytes(self.format, self.network.hidden_size, self.steps * self.batch)
            * self.network.cell.needs_whole_rows
        )
        return max(self._block_bytes(plan, layer) for layer, plan in enumerate(plans)) + spare

    def _block_bytes(self, plan: Plan, layer: int) -> int:
        strips = min(2 * plan.block - 1, self.format.strips(self.network.hidden_size))
        return strips * self.network.cell.most_gates * self.format.stride(self.rows(Lane(layer, 0, 0)))

    def dropout(self, layer: int) -> Words:
        """On that layer's input."""
        probability = self.training.dropout if self.training and layer else 0
        return dropout_words(self.format, probability, layer, Address(SEED_SLOT))

    def masks(self, lane: Lane) -> list[Words]:
        """As in `Cell.masks`."""
        found = []
        for (state,) in self.cell(lane).masks.values():
            assert self.training
            probability = self.training.recurrent_dropout if state is None else self.training.zoneout[state]
            number = mask_number(lane.layer, lane.direction, RECURRENT_MASK if state is None else ZONEOUT_MASK + state)
            found.append(dropout_words(self.format, probability, number, Address(SEED_SLOT)))
        return found

    # Buffers

    def buffer(self, scratch: Scratch, rows: int, strips: int) -> Words:
        stride = self.format.stride(rows)
        return Buffer.pack(base=scratch.address(strips * stride), stride=stride)

    def chunk_buffer(self, scratch: Scratch, lane: Lane, plan: Plan, strips: int) -> Words:
        stride = self._token_stride(lane, plan.chunk_steps)
        return TokenBuffer.pack(base=scratch.address(strips * stride), stride=stride, whole=False)

    def whole_buffer(self, arena: Arena, slot: int, lane: Lane, strips: int) -> Words:
        stride = self._token_stride(lane, self.steps)
        return TokenBuffer.pack(base=Address(slot, arena.reserve(strips * stride)), stride=stride, whole=True)

    def _token_stride(self, lane: Lane, steps: int) -> int:
        """With room for the rows past the last token that the backward pass's kernels touch."""
        return self.format.stride(steps * self.rows(lane) + self.format.lanes * (self.training is not None))

    def packed_x(self, scratch: Scratch, lane: Lane, plan: Plan) -> Words:
        strips = self.format.strips(self.network.input_width(lane.layer))
        return self.recorded_x(lane) or self.chunk_buffer(scratch, lane, plan, strips)

    def recorded_x(self, lane: Lane) -> Words | None:
        return self._recorded[lane].get(self.cell(lane).input_product.operand) if self.training else None

    def saved(self, scratch: Scratch, lane: Lane, plan: Plan) -> list[Words]:
        """As in `Derivative.saved`. What will be recomputed only ever lives in a chunk's buffer."""
        return [
            self._recorded[lane].get(node) or self.chunk_buffer(scratch, lane, plan, strips)
            for node, strips in (self._saved_strips(lane) if self.training else {}).items()
        ]

    def _saved_strips(self, lane: Lane) -> dict[Expr, int]:
        shapes, saved = self.works[lane.layer].weights, derive(self.cell(lane)).saved
        narrow = derive(self.cell(lane)).narrow
        return {
            node: 1 if node in narrow else self.format.strips(shapes[1 + stage].units) for node, stage in saved.items()
        }

    def _reserve_tape(self, lane: Lane, recompute: bool) -> dict[Expr, Words]:
        cell, kept = self.cell(lane), self._saved_strips(lane)
        if recompute:
            kept = {node: strips for node, strips in kept.items() if node in derive(cell).checkpoints}
        if recompute or not self.network.skips_input(lane.layer):  # otherwise no gradient depends on x
            kept[cell.input_product.operand] = self.format.strips(self.network.input_width(lane.layer))
        return {node: self.whole_buffer(self.tape, TAPE_SLOT, lane, strips) for node, strips in kept.items()}

    def callers_sequence(self, slot: int, strides: tuple[int, ...], width: int) -> View:
        if self.form != "packed":
            return View(Address(slot), strides, width)
        return View(Address(slot), (0, *strides), width, self._after_slicings)

    def sequence(self, scratch: Scratch, width: int) -> View:
        """A (T, N, width) array in scratch memory."""
        row_bytes = self.format.strips(width) * self.format.vector.size
        strides = (self.batch * row_bytes, row_bytes, self.format.scalar.size)
        return View(scratch.address(self.steps * strides[0]), strides, width)

    def between_layers(self, scratch: Scratch) -> list[View]:
        """For each layer's input but the first's. They take turns in two buffers."""
        network = self.network
        buffers = [self.sequence(scratch, network.input_width(1)) for _ in range(min(2, network.layers - 1))]
        return [buffers[layer % 2] for layer in range(network.layers - 1)]

    def state(self, lane: Lane, index: int, group: int, present: bool = True) -> Words:
        """The lane's part of a C-contiguous state array. From STATE_SLOT on there are two groups of them."""
        slot = STATE_SLOT + group * len(self.network.cell.states) + index
        return self.state_in(slot, lane, self.network.state_width(index)).words() if present else self.nothing.words()

    def history(self, lane: Lane, index: int, first_slot: int | None) -> Words:
        """The lane's part of a C-contiguous array with a state for each step."""
        if first_slot is None:
            return self.nothing.words()
        view = self.state_in(first_slot + index, lane, self.network.state_width(index))
        lanes = self.network.layers * self.network.directions
        return view._replace(strides=(lanes * view.strides[0], *view.strides[1:])).words()

    def state_in(self, slot: int, lane: Lane, width: int, array: int = 0) -> View:
        """Several such arrays may follow one another."""
        row_bytes = width * self.format.scalar.size
        view = View(Address(slot), (self.batch * row_bytes, row_bytes, self.format.scalar.size), width)
        return view.at_step((array * self.network.layers + lane.layer) * self.network.directions + lane.direction)

    @property
    def nothing(self) -> View:
        """Reads as zeros, and takes no writes."""
        return View(Address(0), (0, 0, self.format.scalar.size), 0)

    @property
    def first_free_slot(self) -> int:
        return STATE_SLOT + 2 * len(self.network.cell.states)
