"""A stack of layers as the kernels see it: the shapes of its weights, and how they get packed."""

from collections.abc import Sequence
from typing import NamedTuple

from fusedrnn.cells.tracing import Cell
from fusedrnn.jit.records import Address, Words
from fusedrnn.kernels.job import Chain
from fusedrnn.kernels.movement import movement_unit
from fusedrnn.kernels.planner import even_items
from fusedrnn.kernels.strips import Format
from fusedrnn.kernels.weights import Packing, WeightShape, packing_task
from fusedrnn.runtime.memory import Arena

_PACKED_BYTES_PER_CYCLE = 3

Placed = Sequence[Sequence[Words]]  # one layer's packed `Weights`, by direction and product


class Network(NamedTuple):
    cell: Cell
    format: Format
    input_size: int
    hidden_size: int
    output_size: int  # of one direction
    layers: int
    directions: int
    parameters: tuple[tuple[str, int, int], ...]  # the name, layer and direction of each array that a call is given

    def input_width(self, layer: int) -> int:
        return self.directions * self.output_size if layer else self.input_size

    def state_width(self, index: int) -> int:
        return self.hidden_size if index else self.output_size

    def weight_shapes(self, layer: int) -> tuple[WeightShape, ...]:
        """As in `Cell.products`."""
        depths = {self.cell.input_product.operand: self.input_width(layer), self.cell.states[0]: self.output_size}
        return tuple(
            WeightShape(
                len(product.gates),
                self.output_size if product.projection else self.hidden_size,
                depths.get(product.operand, self.hidden_size),
            )
            for product in self.cell.products
        )

    def place_weights(self, layer: int, arena: Arena, slot: int) -> Placed:
        shapes = self.weight_shapes(layer)
        return [[shape.place(self.format, arena, slot) for shape in shapes] for _ in range(self.directions)]

    def packing_cycles(self, layer: int) -> float:
        packed_bytes = sum(shape.packed_bytes(self.format) for shape in self.weight_shapes(layer))
        return self.directions * packed_bytes / _PACKED_BYTES_PER_CYCLE

    def parameter_slots(self, first_slot: int) -> dict[tuple[str, int, int], Address]:
        return {key: Address(slot) for slot, key in enumerate(self.parameters, first_slot)}

    def packing_wave(
        self, layer: int, sources: dict[tuple[str, int, int], Address], placed: Placed, threads: int
    ) -> list[Chain]:
        format = self.format
        task = movement_unit(format).address(packing_task(format).name)
        chains = []
        for direction in range(self.directions):
            for product, shape, packed in zip(
                self.cell.products, self.weight_shapes(layer), placed[direction], strict=True
            ):
                cycles = shape.packed_bytes(format) / _PACKED_BYTES_PER_CYCLE
                items, shares = even_items(cycles, format.strips(shape.units), threads)
                weight = sources[f"weight_{product.name}", layer, direction]
                bias = sources.get((f"bias_{product.name}", layer, direction))
                skipped_bytes = product.gates.start * shape.units * format.scalar.size
                arguments = Packing.pack(
                    source=weight.plus(skipped_bytes * shape.depth),
                    has_bias=bias is not None,
                    bias=bias.plus(skipped_bytes) if bias else weight,
                    gates=shape.gates,
                    items=items,
                    packed=packed,
                )
                chains.append(Chain(task, arguments, cycles, items=items, shares=shares))
        return chains
