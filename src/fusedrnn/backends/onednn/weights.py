"""One layer's parameters, between PyTorch's conventions and oneDNN's."""

from collections.abc import Mapping, Sequence

import numpy as np

from fusedrnn.backends.onednn.primitives import DST, SRC, Layout, Primitive
from fusedrnn.backends.onednn.recurrent import BIAS, MATRICES, PEEPHOLES, WEIGHTS_HH, WEIGHTS_IH, Plan
from fusedrnn.backends.protocol import Array
from fusedrnn.backends.stack import Stack
from fusedrnn.cells.variants import GRU
from fusedrnn.runtime.memory import Lease

_LAYOUTS_KEPT = 8  # of a frozen layer's matrices: oneDNN's choice depends on the batch


def _gates(stack: Stack, array: Array) -> list[Array]:
    """Returns a view of each gate in oneDNN's order, which has a GRU's update gate first."""
    gates = np.split(array, stack.gates)
    return [gates[1], gates[0], gates[2]] if stack.kind == "gru" else gates


class Weights:
    """Reads the parameters afresh each time, unless it is told to `keep` what it made of them."""

    def __init__(self, stack: Stack, directions: Sequence[Mapping[str, Array]], keep: bool) -> None:
        self._stack, self._directions, self._keep = stack, directions, keep
        self._kept: list[tuple[int, Layout, Lease]] = []

    def for_plan(self, plan: Plan, leases: list[Lease]) -> dict[int, Array]:
        """Returns the plan's weight arguments, which stay valid for as long as `leases`."""
        arrays = {BIAS: np.stack([self._bias(direction) for direction in self._directions])}
        if self._stack.peepholes:
            arrays[PEEPHOLES] = np.array(
                [[direction[f"peephole_{g}"] for g in "ifo"] for direction in self._directions]
            )
        for number in MATRICES.keys() & plan.reorders.keys():
            leases.append(self._matrix(number, plan.reorders[number]))
            arrays[number] = leases[-1].memory
        return arrays

    def plain(self) -> dict[int, Array]:
        """Returns the bias and the gates' two matrices, by argument, with their axes as oneDNN orders them."""
        arrays = {BIAS: np.array([[self._bias(direction) for direction in self._directions]])}
        for number in (WEIGHTS_IH, WEIGHTS_HH):
            gates = [_gates(self._stack, direction[MATRICES[number]]) for direction in self._directions]
            arrays[number] = np.moveaxis(np.array([gates]), 4, 2)
        return arrays

    def _bias(self, direction: Mapping[str, Array]) -> Array:
        stack = self._stack
        if not stack.bias:
            return np.zeros((stack.gates + (stack.cell == GRU), stack.hidden_size), np.float32)
        from_x, from_h = (np.array(_gates(stack, direction[kind])) for kind in ("bias_ih", "bias_hh"))
        with np.errstate(all="ignore"):
            total: Array = from_x + from_h
        return np.array([*total[:2], from_x[2], from_h[2]]) if stack.cell == GRU else total

    def _matrix(self, number: int, reorder: Primitive) -> Lease:
        layout = reorder.layout(DST)
        for kept_number, kept_layout, lease in self._kept:
            if kept_number == number and kept_layout.same_as(layout):
                return lease
        parts = [direction[MATRICES[number]] for direction in self._directions]
        if self._stack.kind == "gru":
            parts = [gate for part in parts for gate in _gates(self._stack, part)]
        source, lease = parts[0], Lease(layout.size)
        if len(parts) > 1:
            staging = Lease(size := reorder.layout(SRC).size)
            source = np.concatenate(parts, out=staging.memory[:size].view(np.float32).reshape(-1, source.shape[1]))
        reorder.run({SRC: source, DST: lease.memory})
        if self._keep:
            self._kept = [(number, layout, lease), *self._kept[: _LAYOUTS_KEPT - 1]]
        return lease


def weights_by_layer(stack: Stack, arrays: Sequence[Array], keep: bool = False) -> list[Weights]:
    """`arrays` are the stack's parameters, in their order."""
    layers: list[list[dict[str, Array]]] = [[{} for _ in range(stack.directions)] for _ in range(stack.layers)]
    for parameter, array in zip(stack.parameters(), arrays, strict=True):
        layers[parameter.layer][parameter.direction][parameter.kind] = array
    return [Weights(stack, directions, keep) for directions in layers]


def gradient_of(stack: Stack, kind: str, direction: int, gradients: Mapping[int, Array]) -> Array:
    """Picks one parameter's gradient from a layer's. The matrices' are already in PyTorch's layout."""
    if kind.startswith("peephole"):
        return np.asarray(gradients[PEEPHOLES][0, direction, "ifo".index(kind[-1])])
    if kind.startswith("bias"):
        rows: Array = gradients[BIAS][0, direction]
        rows = rows[[0, 1, 2 if kind == "bias_ih" else 3]].ravel() if stack.cell == GRU else rows.ravel()
    else:
        rows = gradients[next(number for number, name in MATRICES.items() if name == kind)][direction]
    return np.concatenate(_gates(stack, rows)) if stack.kind == "gru" else rows
