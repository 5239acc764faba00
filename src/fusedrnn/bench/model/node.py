"""One recurrent node of a model as a problem, on its own weights."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx

import fusedrnn.onnx
from fusedrnn.bench.backends.graphs import Graph
from fusedrnn.bench.backends.onnxruntime import OnnxRuntime
from fusedrnn.bench.checking import Array, Probe, probe_of
from fusedrnn.bench.model.chaos import MARGIN, TOLERANCES, TRIALS, perturbed
from fusedrnn.bench.problems.base import FORWARD, Expected, Problem
from fusedrnn.onnx import loading, nodes

MOST_ELEMENTS = 1 << 28  # of an input or an output
_STATES = ("initial_h", "initial_c")
_FEWEST_STEPS = 2  # to compare: from a zero state, the first step does not use the recurrent weights


@dataclass(frozen=True, eq=False)
class Node(Problem):
    """One node as a model of its own, in float32 and time-major, since ONNX Runtime takes nothing else."""

    kind = "node"
    node: Any
    weights: dict[str, Array]
    x_shape: tuple[int, int, int]
    y_shape: tuple[int, int, int, int]
    frozen_as: str  # our precision
    state_names: tuple[str, ...]  # ONNX's, if it starts from a state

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
        graph = Graph({"X": self.x(), **self._states()}, self.y_shape)
        graph.nodes, graph.constants = [self.node], self.weights
        return graph

    def x(self) -> Array:
        return self.uniform("x", self.x_shape)

    def state(self) -> Any:
        """Returns a random state if the node takes one: from zeros at T=1, its recurrent weights would go unchecked."""
        arrays = tuple(self._states().values())
        return arrays if len(arrays) > 1 else next(iter(arrays), None)

    def _states(self) -> dict[str, Array]:
        return {name: self.uniform(name, self.y_shape[1:]) for name in self.state_names}

    def layer(self, backend: str) -> Any:
        return next(iter(fusedrnn.onnx.load(onnx.load_from_string(self.graph.serialise()), backend).values()))

    def like_onnx(self, results: tuple[Array, Any]) -> list[Array]:
        return self.as_computed(results[0].reshape(*self.x_shape[:2], self.y_shape[1], -1).swapaxes(1, 2))

    def as_computed(self, y: Array) -> list[Array]:
        """Reorders ONNX's Y so that each direction's steps are in the order in which it computes them."""
        is_reverse = any(a.name == "direction" and a.s == b"reverse" for a in self.node.attribute)
        return [np.stack([y[::-1, d] if d or is_reverse else y[:, d] for d in range(y.shape[1])], axis=1)]

    def expected(self, oracle: str) -> Expected:
        return {FORWARD: [self._answer[0]]}

    @property
    def compared_steps(self) -> int:
        """All steps are compared, or in a chaotic layer those before rounding grows as large as a mistake."""
        return self._answer[1]

    @cached_property
    def _answer(self) -> tuple[Probe, int]:
        right, steps, allowed = self._theirs(), self.x_shape[0], TOLERANCES[self.frozen_as]
        drift = self._drift(right, "float32")
        if MARGIN * drift[-1] > TOLERANCES["float32"]:
            drift = drift if self.frozen_as == "float32" else self._drift(right, self.frozen_as)
            steps = min(max(int(np.sum(MARGIN * drift <= allowed)), _FEWEST_STEPS), steps)
            allowed = max(allowed, MARGIN * float(drift[steps - 1]))
        probe = probe_of(right[:steps], allowed)
        first = np.arange(steps) if probe.where[0] is None else probe.where[0]
        return probe._replace(shape=right.shape, where=(first, *probe.where[1:])), steps

    def _drift(self, right: Array, precision: str) -> Array:
        """Returns how far perturbing the weights has moved ONNX Runtime's Y by each step, over its largest value."""
        others = (replace(self, weights=perturbed(self.weights, precision, seed))._theirs() for seed in range(TRIALS))
        with np.errstate(all="ignore"):  # it may overflow, or be all zeros
            moved = np.max([np.abs(other - right).max((1, 2, 3)) for other in others], axis=0)
            return np.fmax.accumulate(np.nan_to_num(moved / np.maximum.accumulate(np.abs(right).max((1, 2, 3)))))

    def _theirs(self) -> Array:
        return self.as_computed(OnnxRuntime("", 1).compile(self.graph, self.precision).call())[0]


def alone(item: loading.Found, steps: int, batch: int, precision: str) -> Node:
    (directions, _, width), hidden = item.weights["W"].shape, item.weights["R"].shape[2]
    roles = nodes.INPUTS[: 8 if item.node.op_type == "LSTM" else 6]
    states = tuple(role for role in _STATES if role in roles and nodes.inputs_of(item.node, _STATES))
    inputs = [role if role in ("X", *item.weights, *states) else "" for role in roles]
    node = onnx.helper.make_node(item.node.op_type, inputs, ["Y"])
    node.attribute.extend(a for a in item.node.attribute if a.name not in ("layout", "output_sequence", "hidden_size"))
    node.attribute.append(onnx.helper.make_attribute("hidden_size", hidden))
    weights = {role: array.astype(np.float32) for role, array in item.weights.items()}
    return Node(node, weights, (steps, batch, width), (steps, directions, batch, hidden), precision, states)
