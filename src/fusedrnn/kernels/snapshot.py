"""A frozen layer's weights: packed once, in any precision, and unpacked again to be saved."""

from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fusedrnn.jit.dots import byte_dot
from fusedrnn.kernels.byte_tiles import STEPS
from fusedrnn.kernels.job import FIRST_SLOT
from fusedrnn.kernels.network import Key, Matrix, Network
from fusedrnn.kernels.quantising import GROUP, Quantised, groups_in, in_groups
from fusedrnn.kernels.weights import WeightShape
from fusedrnn.runtime import memory

SNAPSHOT_SLOT = FIRST_SLOT

Stored: TypeAlias = NDArray[Any] | Quantised  # a parameter in its own precision, and in the caller's layout


def precision_of(parameter: Stored) -> str:
    return "int8" if isinstance(parameter, Quantised) else str(parameter.dtype.name)


class Snapshot:
    """A job finds `memory` in SNAPSHOT_SLOT. A matrix has one precision in both directions."""

    def __init__(self, network: Network, parameters: Sequence[Stored]) -> None:
        given, format = dict(zip(network.parameters, parameters, strict=True)), network.format
        lowered = {key: name for key, value in given.items() if (name := precision_of(value)) != format.dtype}
        products = range(len(network.cell.products))
        self.network = network = network._replace(
            precisions=tuple(
                tuple(lowered.get(network.keys(Matrix(layer, 0, product))[0], "") for product in products)
                for layer in range(network.layers)
            )
        )
        arena = memory.Arena()
        self.layers = [network.place_weights(layer, arena, SNAPSHOT_SLOT) for layer in range(network.layers)]
        self.memory = memory.allocate(arena.size)
        self.memory[:] = 0

        self._kept = {key: v.copy() for key, v in given.items() if isinstance(v, np.ndarray) and v.ndim == 1}
        # For a job's slots of parameters, if its kernels read any where they lie
        needed = network.cell.vectors or network.skip_input
        self.vectors = [self._kept.get(key, self.memory) for key in network.parameters if needed]
        for matrix, packed in self._matrices():
            gates, (weight, bias) = network.cell.products[matrix.product].gates, network.keys(matrix)
            rows = slice(gates.start * packed.shape.units, gates.stop * packed.shape.units)
            packed.write(given[weight], given.get(bias), rows)

    def parameters(self) -> list[Stored]:
        """As they were given."""
        pieces: dict[Key, list[Any]] = {}
        for matrix, packed in self._matrices():  # a parameter's products come in the order of its gates
            pieces.setdefault(self.network.keys(matrix)[0], []).append(packed.read())
        return [_stacked(pieces[key]) if key in pieces else self._kept[key] for key in self.network.parameters]

    def _matrices(self) -> Iterator[tuple[Matrix, "_Packed"]]:
        for layer, directions in enumerate(self.layers):
            for direction, placed in enumerate(directions):
                for product, shape in enumerate(self.network.weight_shapes(layer)):
                    if not shape.skipped:
                        yield Matrix(layer, direction, product), _Packed(self, shape, *shape.offsets(placed[product]))


def _stacked(pieces: list[Any]) -> Stored:
    if isinstance(pieces[0], Quantised):
        return Quantised(*map(np.concatenate, zip(*pieces, strict=True)))
    return np.concatenate(pieces)


class _Packed:
    """One product's weights and bias, as weights.py and byte_tiles.py lay them out."""

    def __init__(self, snapshot: Snapshot, shape: WeightShape, matrix_offset: int, bias_offset: int) -> None:
        self.shape, self._format = shape, snapshot.network.format
        format, strips = self._format, shape.strips(self._format)
        rows = snapshot.memory[matrix_offset:][: shape.packed_bytes(format)].reshape(strips, -1)
        self._bias = snapshot.memory[bias_offset:][: strips * format.vector.size].reshape(strips, -1).view(format.dtype)
        # Views with a strip's rows in the middle, and its lanes last
        if shape.precision == "int8":
            groups = groups_in(shape.depth)
            words = rows[:, : groups * (STEPS + 1) * format.vector.size].view(np.uint32)
            words = words.reshape(strips, groups, STEPS + 1, format.lanes)
            self._values, self._scales = words[:, :, :STEPS], words[:, :, STEPS].view(np.float32)
        else:
            values = rows[:, : shape.strip_bytes(format)].view(shape.precision or format.dtype)
            self._values = values.reshape(strips, shape.depth, format.lanes)

    def write(self, weight: Stored, bias: Any, rows: slice) -> None:
        if bias is not None:
            self._put(bias[rows], self._bias)
        if isinstance(weight, Quantised):
            biased = in_groups(weight.values[rows], np.int8).view(np.uint8) ^ self._byte_bias
            self._put(biased.view(np.uint32), self._values)
            self._put(weight.scales[rows], self._scales)
        else:
            self._put(weight[rows], self._values)

    def read(self) -> Stored:
        if self.shape.precision != "int8":
            return self._take(self._values)
        values = (self._take(self._values).view(np.uint8) ^ self._byte_bias).view(np.int8)
        values = values.reshape(len(values), groups_in(self.shape.depth) * GROUP)
        return Quantised(values[:, : self.shape.depth].copy(), self._take(self._scales))

    @property
    def _byte_bias(self) -> np.uint8:
        return np.uint8(byte_dot(self._format.target).bias)

    def _put(self, rows: NDArray[Any], packed: NDArray[Any]) -> None:
        """`rows` has the gates' units first, and then the axes of the middle of `packed`."""
        lanes, (whole, rest) = self._format.lanes, divmod(self.shape.units, self._format.lanes)
        for gate, source in enumerate(np.split(rows, self.shape.gates)):
            target = np.moveaxis(packed[gate :: self.shape.gates], -1, 1)
            target[:whole] = source[: whole * lanes].reshape(whole, lanes, *source.shape[1:])
            target[whole:, :rest] = source[whole * lanes :]

    def _take(self, packed: NDArray[Any]) -> NDArray[Any]:
        gates = (np.moveaxis(packed[gate :: self.shape.gates], -1, 1) for gate in range(self.shape.gates))
        return np.ascontiguousarray(np.concatenate([g.reshape(-1, *g.shape[2:])[: self.shape.units] for g in gates]))
