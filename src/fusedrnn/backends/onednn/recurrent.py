"""oneDNN's recurrent primitives for one layer, with the reorders of their weights."""

import ctypes
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from fusedrnn.backends.onednn.library import library
from fusedrnn.backends.onednn.primitives import DST, SRC, Layout, Primitive, any_layout, dense, reorder

# Arguments, from dnnl_types.h. A gradient's number is DIFF more. States follow SRC and DST.
WEIGHTS_IH, WEIGHTS_HH, PEEPHOLES, WEIGHTS_HR, BIAS, DIFF = 33, 34, 35, 36, 41, 128
MATRICES = {WEIGHTS_IH: "weight_ih", WEIGHTS_HH: "weight_hh", WEIGHTS_HR: "weight_hr"}
ACTIVATIONS = {"relu": 0x20, "tanh": 0x21, "sigmoid": 0x29}

Pass = Literal["inference", "training", "backward"]
_PROPAGATIONS = {"training": 64, "inference": 96, "backward": 128}
_KINDS = {"gru": "lbr_gru", "gru_reset_before": "gru", "lstm": "lstm", "lstm_projected": "lstm"}
_PLANS_KEPT = 256


class Problem(NamedTuple):
    """All that a primitive depends on. Every memory format follows from it, or is chosen by oneDNN from it."""

    cell: str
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

    def shapes(self) -> dict[int, tuple[int, ...]]:
        """By argument, as oneDNN orders their axes."""
        lanes, hidden, output = (1, self.directions), self.hidden_size, self.output_size
        shapes: dict[int, tuple[int, ...]] = {
            SRC: (self.steps, self.batch, self.input_size),
            DST: (self.steps, self.batch, self.directions * output),
            WEIGHTS_IH: (*lanes, self.input_size, self.gates, hidden),
            WEIGHTS_HH: (*lanes, output, self.gates, hidden),
            BIAS: (*lanes, self.gates + (self.cell == "gru"), hidden),
        }
        for index, width in enumerate([output, hidden] if self.cell.startswith("lstm") else [output], 1):
            shapes[SRC + index] = shapes[DST + index] = (*lanes, self.batch, width)
        if self.peepholes:
            shapes[PEEPHOLES] = (*lanes, 3, hidden)
        if self.cell == "lstm_projected":
            shapes[WEIGHTS_HR] = (*lanes, hidden, output)
        return shapes


class Plan(NamedTuple):
    primitive: Primitive
    reorders: dict[int, Primitive]  # by argument: a matrix from PyTorch's layout, or its gradient to it


@lru_cache(_PLANS_KEPT)
def plan_for(problem: Problem, which: Pass) -> Plan:
    shapes, kind = problem.shapes(), _KINDS.get(problem.cell, "vanilla_rnn")
    states = range(1, 3 if kind == "lstm" else 2)
    order = [SRC, *(SRC + i for i in states), WEIGHTS_IH, WEIGHTS_HH, *[PEEPHOLES, WEIGHTS_HR] * (kind == "lstm"), BIAS]
    order += [DST, *(DST + i for i in states)]
    layouts = [(any_layout if n in MATRICES else dense)(shapes[n]) if n in shapes else None for n in order]

    direction = 3 if problem.directions == 2 else 1 + problem.reverse
    arguments: list[Any] = [direction, *layouts, *layouts * (which == "backward"), 0]
    if kind == "vanilla_rnn":
        arguments = [ACTIVATIONS[problem.activation], *arguments, ctypes.c_float(0), ctypes.c_float(0)]
    if which == "backward":
        arguments.append(plan_for(problem, "training").primitive.description)
    name = f"{kind}_{'backward' if which == 'backward' else 'forward'}"
    primitive = Primitive(name, library().engine, _PROPAGATIONS[which], *arguments)

    reorders = {}
    for number in MATRICES.keys() & shapes.keys():
        reorders[number] = reorder(_as_pytorch_has_it(shapes[number]), primitive.layout(number))
        if which == "backward":
            reorders[DIFF + number] = reorder(primitive.layout(DIFF + number), _as_pytorch_has_it(shapes[number]))
    return Plan(primitive, reorders)


def _as_pytorch_has_it(shape: tuple[int, ...]) -> Layout:
    return dense(shape, (0, 1, *range(3, len(shape)), 2))
