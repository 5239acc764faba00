"""What each recurrent node of an ONNX model would gain: ours beside ONNX Runtime, on the node's own weights."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import fusedrnn
import fusedrnn.onnx
from fusedrnn.bench import contenders, tour
from fusedrnn.bench.contenders import Contender
from fusedrnn.bench.isolation import ContenderError, Isolated
from fusedrnn.bench.problem import Array, Call, uniform
from fusedrnn.onnx import loading, nodes

OURS, THEIRS = "fusedrnn", "ONNX Runtime"
MOST_ELEMENTS = 1 << 28  # of an input or an output
# Trained layers amplify rounding far more than random ones. A mistake in a cell is of the order of 1.
TOLERANCE = 1e-3


class Node(NamedTuple):
    """One node as a model of its own, in float32 and by step, which is all that ONNX Runtime takes."""

    model: bytes
    x_shape: tuple[int, int, int]
    y_shape: tuple[int, int, int, int]
    gflop: float

    def sequence(self) -> Array:
        return uniform(np.random.default_rng(0), self.x_shape)


class Row(NamedTuple):
    name: str
    description: str
    fault: str = ""
    difference: float = 0  # the largest, over the largest value
    seconds: dict[str, list[float]] | None = None


def run(path: Path, steps: int, batch: int, backend: str, threads: int) -> Iterator[Row]:
    found = list(loading.find(loading.read(path), backend))
    if not found:
        raise ValueError(f"{path} has no RNN, GRU or LSTM node")
    with ExitStack() as stack:
        rivals = [Contender(OURS, partial(_ours, backend)), Contender(THEIRS, _theirs, ("onnxruntime",))]
        ours, theirs = (stack.enter_context(closing(Isolated(rival, threads))) for rival in rivals)
        for item in found:
            description = item.node.op_type
            try:
                if item.layer is None:
                    raise ContenderError(item.fault)
                description += f" {item.layer.input_size}>{item.layer.hidden_size}" + " x2" * item.layer.bidirectional
                node = _alone(item, steps, batch)
                got = ours.load(node)[0].reshape(steps, batch, node.y_shape[1], -1).swapaxes(1, 2)
                want = theirs.load(node)[0].reshape(node.y_shape)
                difference = float(np.abs(got - want).max() / (np.abs(want).max() or 1))
                if not difference < TOLERANCE:
                    raise ContenderError(f"the results differ by {difference:.1e} of the largest value")
                yield Row(item.name, description, "", difference, tour.interleaved([ours, theirs]))
            except ContenderError as error:
                yield Row(item.name, description, str(error))


def _alone(item: loading.Found, steps: int, batch: int) -> Node:
    (directions, rows, width), hidden = item.weights["W"].shape, item.weights["R"].shape[2]
    if steps * batch * max(width, directions * hidden) > MOST_ELEMENTS:
        raise ContenderError(f"its input or output would have more than {MOST_ELEMENTS:,} elements")
    roles = nodes.INPUTS[: 8 if item.node.op_type == "LSTM" else 4]
    node = onnx.helper.make_node(item.node.op_type, [r if r in ("X", *item.weights) else "" for r in roles], ["Y"])
    node.attribute.extend(a for a in item.node.attribute if a.name not in ("layout", "output_sequence", "hidden_size"))
    node.attribute.append(onnx.helper.make_attribute("hidden_size", hidden))
    x_shape, y_shape = (steps, batch, width), (steps, directions, batch, hidden)
    weights = {role: array.astype(np.float32) for role, array in item.weights.items()}
    gflop = 2e-9 * steps * batch * directions * rows * (width + hidden)
    return Node(contenders.single_node_model(node, weights, x_shape, y_shape), x_shape, y_shape, gflop)


def _ours(backend: str, node: Node, threads: int) -> Call:
    fusedrnn.set_num_threads(threads)
    (layer,) = fusedrnn.onnx.load(onnx.load_from_string(node.model), backend).values()
    frozen, x = layer.freeze(), node.sequence()
    return lambda: frozen(x)[:1]


def _theirs(node: Node, threads: int) -> Call:
    return contenders.onnxruntime_call(node.model, node.sequence(), node.y_shape, threads)
