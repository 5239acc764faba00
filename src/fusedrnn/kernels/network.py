"""A stack of layers as the kernels see it: the shapes of its weights, and the chains that pack them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fusedrnn.cells.staging import Cell
from fusedrnn.jit.records import Address, Words
from fusedrnn.kernels.in_place import InPlace
from fusedrnn.kernels.job import Chain
from fusedrnn.kernels.packing import ABSENT, PACK, Packing, packing_task
from fusedrnn.kernels.planner import even_items
from fusedrnn.kernels.shared_units import movement_unit, training_unit
from fusedrnn.kernels.skipped_product import SkippedProduct
from fusedrnn.kernels.strips import Format
from fusedrnn.kernels.timeloop import Vector
from fusedrnn.kernels.transfer import WRITE
from fusedrnn.kernels.weights import WeightShape
from fusedrnn.runtime import memory

_PACKED_BYTES_PER_CYCLE = 3

Key = tuple[str, int, int]  # a parameter's kind, layer and direction
Slots = Mapping[Key, tuple[int, int]]  # where parameters or their gradients are: a slot, and WRITE or ADD
Placed = Sequence[Sequence[Words]]  # one layer's packed `Weights`, by direction and product


class Matrix(NamedTuple):
    """The weights of one product."""

    layer: int
    direction: int
    product: int


class Network(NamedTuple):
    cells: tuple[Cell, ...]  # for each direction; they may differ in their activations
    format: Format
    input_size: int
    hidden_size: int
    output_size: int  # of one direction
    layers: int
    reverse: bool  # the only direction runs from the end
    skip_input: bool  # layer 0 has no input weights
    parameters: tuple[Key, ...]  # in the order in which a call is given them
    precisions: tuple[tuple[str, ...], ...] = ()  # by layer and product, as in `WeightShape`; or none at all

    @property
    def cell(self) -> Cell:
        """For what the directions have in common: products, states and vectors."""
        return self.cells[0]

    @property
    def directions(self) -> int:
        return len(self.cells)

    def runs_backwards(self, direction: int) -> bool:
        return self.reverse or direction == 1

    def vectors(self, layer: int, direction: int, slots: Slots) -> list[Words]:
        gate_bytes, parts = self.hidden_size * self.format.scalar.size, self.cells[direction].vectors.values()
        return [
            Vector.pack(values=Address(slots[name, layer, direction][0], gate * gate_bytes)) for name, gate in parts
        ]

    def skips_input(self, layer: int) -> bool:
        return self.skip_input and layer == 0

    def skipped_product(self, layer: int, direction: int, slots: Slots) -> Words:
        if not self.skips_input(layer):
            return SkippedProduct.blank()
        _, (bias, mode) = self._locate(Matrix(layer, direction, 0), slots)
        gates, units, *_ = self.weight_shapes(layer)[0]
        return SkippedProduct.pack(present=True, bias=bias, has_bias=mode != ABSENT, gates=gates, units=units)

    def input_width(self, layer: int) -> int:
        return self.directions * self.output_size if layer else self.input_size

    def state_width(self, index: int) -> int:
        return self.hidden_size if index else self.output_size

    def weight_shapes(self, layer: int) -> tuple[WeightShape, ...]:
        """As in `Cell.products`."""
        input_depth = 0 if self.skips_input(layer) else self.input_width(layer)
        depths = [self.output_size if product.of_output else self.hidden_size for product in self.cell.products[1:]]
        return tuple(
            WeightShape(
                len(product.gates),
                self.output_size if product.projection else self.hidden_size,
                depth if product.gates else 0,
                self.precisions[layer][index] if self.precisions else "",
            )
            for index, (product, depth) in enumerate(zip(self.cell.products, [input_depth, *depths], strict=True))
        )

    def keys(self, matrix: Matrix) -> tuple[Key, Key]:
        """Of its weight and its bias, which may not exist."""
        name = self.cell.products[matrix.product].name or "?"  # a stage without a product has neither
        return (f"weight_{name}", matrix.layer, matrix.direction), (f"bias_{name}", matrix.layer, matrix.direction)

    def parameter_slots(self, first_slot: int) -> Slots:
        return {key: (slot, WRITE) for slot, key in enumerate(self.parameters, first_slot)}

    def place_weights(self, layer: int, arena: memory.Arena, slot: int) -> Placed:
        shapes = self.weight_shapes(layer)
        return [
            [shape.unplaced() if shape.skipped else shape.place(self.format, arena, slot) for shape in shapes]
            for _ in range(self.directions)
        ]

    def in_place(self, matrix: Matrix, slots: Slots) -> Words:
        (weight, _), (bias, bias_mode) = self._locate(matrix, slots)
        shape = self.weight_shapes(matrix.layer)[matrix.product]
        return InPlace.pack(present=True, weight=weight, bias=bias, has_bias=bias_mode != ABSENT, **shape.sizes)

    def _locate(self, matrix: Matrix, slots: Slots) -> list[tuple[Address, int]]:
        """Where the product's gates begin in its weight and in its bias, each with its mode."""
        shape = self.weight_shapes(matrix.layer)[matrix.product]
        skipped_bytes = self.cell.products[matrix.product].gates.start * shape.units * self.format.scalar.size
        (weight, weight_mode), (bias, bias_mode) = (slots.get(key, (0, ABSENT)) for key in self.keys(matrix))
        return [(Address(weight, skipped_bytes * shape.depth), weight_mode), (Address(bias, skipped_bytes), bias_mode)]

    def packing_cycles(self, layer: int) -> float:
        packed_bytes = sum(shape.packed_bytes(self.format) for shape in self.weight_shapes(layer) if not shape.skipped)
        return self.directions * packed_bytes / _PACKED_BYTES_PER_CYCLE

    def packing_wave(self, layer: int, slots: Slots, placed: Placed, threads: int) -> list[Chain]:
        return [
            self.packing_chain(PACK, Matrix(layer, direction, product), slots, [packed], threads)
            for direction, products in enumerate(placed)
            for product, packed in enumerate(products)
            if not self.weight_shapes(layer)[product].skipped
        ]

    def packing_chain(self, task: str, matrix: Matrix, slots: Slots, packed: Sequence[Words], threads: int) -> Chain:
        format, shape = self.format, self.weight_shapes(matrix.layer)[matrix.product]
        cycles = len(packed) * shape.packed_bytes(format) / _PACKED_BYTES_PER_CYCLE
        items, shares = even_items(cycles, format.strips(shape.units), threads)
        (weight, weight_mode), (bias, bias_mode) = self._locate(matrix, slots)
        arguments = Packing.pack(
            weight=weight,
            weight_mode=weight_mode,
            bias=bias,
            bias_mode=bias_mode,
            **shape.sizes,
            count=len(packed),
            packed=packed,
        )
        unit = movement_unit(format) if task == PACK else training_unit(format)
        return Chain(unit.address(packing_task(task, format).name), arguments, cycles, items=items, shares=shares)
