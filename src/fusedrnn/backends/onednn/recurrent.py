"""oneDNN's recurrent primitives for one layer, with the reorders of their weights."""

import ctypes
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from fusedrnn.backends.onednn.library import library
from fusedrnn.backends.onednn.primitives import DST, SRC, Layout, Primitive, Scales, any_layout, dense, reorder
from fusedrnn.backends.stack import Stack
from fusedrnn.cells.variants import GRU

# The numbers of arguments, from dnnl_types.h. Add DIFF for a gradient. The states follow SRC and DST.
WEIGHTS_IH, WEIGHTS_HH, PEEPHOLES, WEIGHTS_HR, BIAS, DIFF = 33, 34, 35, 36, 41, 128
MATRICES = {WEIGHTS_IH: "weight_ih", WEIGHTS_HH: "weight_hh", WEIGHTS_HR: "weight_hr"}
ACTIVATIONS = {"relu": 0x20, "tanh": 0x21, "sigmoid": 0x29}
PYTORCH_ORDER = (0, 1, 3, 4, 2)  # of the axes of a matrix of gates

Pass = Literal["inference", "training", "backward"]
_PROPAGATIONS = {"training": 64, "inference": 96, "backward": 128}
_PLANS_KEPT = 256


class Problem(NamedTuple):
    """All that a primitive depends on. Every memory format follows from it, or is chosen by oneDNN from it."""

    kind: str  # the name of oneDNN's primitive
    projects: bool
    activation: str  # of a plain RNN
    peepholes: bool
    reverse: bool
    directions: int
    steps: int
    batch: int
    gates: int
    input_size: int
    hidden_size: int
    output_size: int
    threads: int

    @classmethod
    def of(cls, stack: Stack, x_shape: Sequence[int], threads: int) -> "Problem":
        steps, batch, width = x_shape
        kind = "lbr_gru" if stack.cell == GRU else "vanilla_rnn" if stack.kind == "rnn" else stack.kind
        cell = (kind, stack.cell.projects, stack.activations_of(0)[0][0], stack.peepholes, stack.reverse)
        sizes = (stack.directions, steps, batch, stack.gates, width, stack.hidden_size, stack.output_size)
        return cls(*cell, *sizes, threads)

    def shapes(self) -> dict[int, tuple[int, ...]]:
        """Returns each argument's shape, with the axes in oneDNN's order."""
        leading, hidden, output = (1, self.directions), self.hidden_size, self.output_size
        shapes: dict[int, tuple[int, ...]] = {
            SRC: (self.steps, self.batch, self.input_size),
            DST: (self.steps, self.batch, self.directions * output),
            WEIGHTS_IH: (*leading, self.input_size, self.gates, hidden),
            WEIGHTS_HH: (*leading, output, self.gates, hidden),
            BIAS: (*leading, self.gates + (self.kind == "lbr_gru"), hidden),
        }
        for index, width in enumerate([output, hidden] if self.kind == "lstm" else [output], 1):
            shapes[SRC + index] = shapes[DST + index] = (*leading, self.batch, width)
        if self.peepholes:
            shapes[PEEPHOLES] = (*leading, 3, hidden)
        if self.projects:
            shapes[WEIGHTS_HR] = (*leading, hidden, output)
        return shapes


class Plan(NamedTuple):
    primitive: Primitive
    reorders: dict[int, Primitive]  # by argument: a matrix from PyTorch's layout, or its gradient to it


def primitive_for(
    problem: Problem,
    which: Pass,
    types: Mapping[int, str],
    forward: Primitive | None = None,
    scales: Scales | None = None,
) -> Primitive:
    """`types` has those of the arguments that are not float32. A backward primitive needs its `forward` one."""
    shapes, kind = problem.shapes(), problem.kind
    states = range(1, 3 if kind == "lstm" else 2)
    order = [SRC, *(SRC + i for i in states), WEIGHTS_IH, WEIGHTS_HH, *[PEEPHOLES, WEIGHTS_HR] * (kind == "lstm"), BIAS]
    order += [DST, *(DST + i for i in states)]

    def layouts(types: Mapping[int, str]) -> list[Layout | None]:
        return [
            (any_layout if n in MATRICES else dense)(shapes[n], dtype=types.get(n, "float32")) if n in shapes else None
            for n in order
        ]

    direction = 3 if problem.directions == 2 else 1 + problem.reverse
    arguments: list[Any] = [direction, *layouts(types), *(layouts({}) if forward else ()), 0]
    if kind == "vanilla_rnn":
        arguments = [ACTIVATIONS[problem.activation], *arguments, ctypes.c_float(0), ctypes.c_float(0)]
    if forward:
        arguments.append(forward.description)
    name = f"{kind}_{'backward' if forward else 'forward'}"
    return Primitive(name, library().engine, _PROPAGATIONS[which], *arguments, scales=scales)


@lru_cache(_PLANS_KEPT)
def plan_for(problem: Problem, which: Pass) -> Plan:
    forward = plan_for(problem, "training").primitive if which == "backward" else None
    primitive, shapes, reorders = primitive_for(problem, which, {}, forward), problem.shapes(), {}
    for number in MATRICES.keys() & shapes.keys():
        reorders[number] = reorder(_as_pytorch_has_it(shapes[number]), primitive.layout(number))
        if which == "backward":
            reorders[DIFF + number] = reorder(primitive.layout(DIFF + number), _as_pytorch_has_it(shapes[number]))
    return Plan(primitive, reorders)


def _as_pytorch_has_it(shape: tuple[int, ...]) -> Layout:
    return dense(shape, [axis for axis in PYTORCH_ORDER if axis < len(shape)])
