"""One recurrent node of a model as a problem, on its own weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

import fusedrnn.onnx
from fusedrnn.bench.backends.graphs import Graph
from fusedrnn.bench.backends.onnxruntime import OnnxRuntime
from fusedrnn.bench.checking import Array, probe_of
from fusedrnn.bench.problems.base import FORWARD, Expected, Problem
from fusedrnn.onnx import loading, nodes

MOST_ELEMENTS = 1 << 28  # of an input or an output
# Trained layers amplify rounding far more than random ones. A mistake in a cell is of the order of 1.
TOLERANCES = {"float32": 1e-3, "float16": 0.02, "int8": 0.25}


@dataclass(frozen=True, eq=False)
class Node(Problem):
    """One node as a model of its own, in float32 and by step, which is all that ONNX Runtime takes."""

    kind = "node"
    node: Any
    weights: dict[str, Array]
    x_shape: tuple[int, int, int]
    y_shape: tuple[int, int, int, int]
    frozen_as: str  # our precision

    @property
    def description(self) -> str:
        return str(self.node.op_type)

    @property
    def forward_flop(self) -> int:
        return 2 * self.x_shape[0] * self.x_shape[1] * (self.weights["W"].size + self.weights["R"].size)

    @property
    def elements(self) -> int:
        return int(np.prod(self.x_shape) + np.prod(self.y_shape)) + sum(array.size for array in self.weights.values())

    @property
    def graph(self) -> Graph:
        graph = Graph({"X": self.x()}, self.y_shape)
        graph.nodes, graph.constants = [self.node], self.weights
        return graph

    def x(self) -> Array:
        return self.uniform("x", self.x_shape)

    def layer(self, backend: str) -> Any:
        return next(iter(fusedrnn.onnx.load(onnx.load_from_string(self.graph.serialise()), backend).values()))

    def like_onnx(self, results: tuple[Array, Any]) -> list[Array]:
        return [results[0].reshape(*self.x_shape[:2], self.y_shape[1], -1).swapaxes(1, 2)]

    def expected(self, oracle: str) -> Expected:
        right = OnnxRuntime("", 1).compile(self.graph, self.precision).call()
        return {FORWARD: [probe_of(right, TOLERANCES[self.frozen_as])]}


def alone(item: loading.Found, steps: int, batch: int, precision: str) -> Node:
    (directions, _, width), hidden = item.weights["W"].shape, item.weights["R"].shape[2]
    roles = nodes.INPUTS[: 8 if item.node.op_type == "LSTM" else 4]
    node = onnx.helper.make_node(item.node.op_type, [r if r in ("X", *item.weights) else "" for r in roles], ["Y"])
    node.attribute.extend(a for a in item.node.attribute if a.name not in ("layout", "output_sequence", "hidden_size"))
    node.attribute.append(onnx.helper.make_attribute("hidden_size", hidden))
    weights = {role: array.astype(np.float32) for role, array in item.weights.items()}
    return Node(node, weights, (steps, batch, width), (steps, directions, batch, hidden), precision)
