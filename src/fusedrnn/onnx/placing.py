"""Decides which recurrent nodes move to our kernels, and why the others stay."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from fusedrnn.backends import backend_name
from fusedrnn.onnx import costs, loading, nodes
from fusedrnn.onnx.dataflow import Dataflow
from fusedrnn.onnx.sizes import Sizes, Workload


class Placement(NamedTuple):
    moved: bool
    reason: str  # why it stays on ONNX Runtime


class _Movable(NamedTuple):
    number: int  # its index among the graph's nodes
    shape: costs.NodeShape
    defaults: set[str]  # the inputs whose initializers its weights come from


class Placer:
    def __init__(self, flow: Dataflow, precision: str, everything: bool) -> None:
        self.flow, self.precision, self._reasons = flow, precision, dict[str, str]()
        self.movable: dict[str, _Movable] = {}
        self.ort_lacks_nodes = False  # whether ONNX Runtime cannot run one of the movable nodes
        # Names may repeat, but a NodeProto keeps its identity for as long as `flow` holds it.
        numbers, used = {id(node): number for number, node in enumerate(flow.nodes)}, flow.needed(flow.outputs)
        for found in loading.find(flow.model, backend_name(None)):
            number = numbers.get(id(found.node))
            self._reasons[found.name] = reason = _obstacle(found, number, used)
            if reason or number is None or found.layer is None:
                continue
            double, weights = found.layer.dtype == np.float64, nodes.inputs_of(found.node, nodes.WEIGHTS).values()
            if double and precision != "float32":
                raise ValueError(f"precision={precision!r} is not for float64 nodes, such as {found.name!r}")
            self.ort_lacks_nodes |= double or found.layer.batch_first
            defaults = flow.sources(flow.needed(weights), weights) & flow.inputs
            has_lengths = bool(nodes.inputs_of(found.node, ["sequence_lens"]))
            w, hidden = found.weights["W"], found.layer.hidden_size
            (directions, rows, inputs), is_half = w.shape, w.dtype == np.float16
            shape = costs.NodeShape(found.node.op_type, directions, rows, inputs, hidden, is_half, has_lengths)
            self.movable[found.name] = _Movable(number, shape, defaults)
        self.forced = everything or self.ort_lacks_nodes
        self._sizes = Sizes(flow, [] if self.forced else [node.number for node in self.movable.values()])
        self.open_inputs = list(self._sizes.open)  # the choice depends on their shapes

    def forbid(self, reason: str) -> None:
        self._reasons |= dict.fromkeys(self.movable, reason)
        self.movable = {}

    def place(self, shapes: Mapping[str, tuple[int, ...]], fed: Collection[str], veto: str) -> dict[str, Placement]:
        """A `veto` is a reason to distrust the cost model, and keeps every node that need not move."""
        reasons, free = dict(self._reasons), {}
        for name, node in self.movable.items():
            if overridden := node.defaults.intersection(fed):
                reasons[name] = f"its weights depend on {min(overridden)!r}, which the feed overrides"
            else:
                free[name] = node
        # ONNX Runtime's kernels abort the process on an empty input, which can also hide the nodes' sizes.
        is_empty = any(0 in shapes.get(name, ()) for name in self.open_inputs)
        if free and not (self.forced or is_empty):
            reasons |= dict.fromkeys(free, veto) if veto else self._unprofitable(free, self._sizes.of(shapes))
        return {name: Placement(not reason, reason) for name, reason in reasons.items()}

    def _unprofitable(self, free: Mapping[str, _Movable], workload: Workload) -> dict[str, str]:
        reasons, total = {}, 0.0
        for name, node in free.items():
            if (size := workload.sequences.get(node.number)) is None:
                reasons[name] = "its size does not follow from the shapes of the inputs"
            elif (saving := costs.saving(node.shape, *size, self.precision)) > 0:
                total += saving
            elif costs.is_small(node.shape, *size):
                reasons[name] = "it is too small to repay the hand-over"
            else:
                reasons[name] = "ONNX Runtime is about as fast at this width and batch size"
        if total > costs.interference(workload.multiply_adds, workload.elements):
            return reasons
        return dict.fromkeys(free, "it is too small a share of the model to repay the hand-over") | reasons


def _obstacle(found: loading.Found, number: int | None, used: Collection[int]) -> str:
    if number is None:
        return "it is in a subgraph"
    if number not in used:
        return "no output depends on it"
    if not found.fault and nodes.has_disputed_default(found.node):
        return "an activation lacks its alpha or beta, for which ONNX Runtime has another default"
    return found.fault
