"""Runs a model that is partitioned at some of its recurrent nodes, alternating between ONNX Runtime and our layers."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from fusedrnn.backends import backend_name
from fusedrnn.onnx import nodes, ort, running
from fusedrnn.onnx.dataflow import Dataflow
from fusedrnn.onnx.takeover import TERMINATED, SessionSettings
from fusedrnn.runtime.threads import limit, may_borrow

Values = dict[str, Any]
_TRANSPOSED = "{} as (T, N, D, H)"  # names a Y that is passed on in the layout that our kernels write


class _Stage(NamedTuple):
    """A stage runs some nodes on ONNX Runtime, perhaps none, and then some on our kernels."""

    theirs: set[int]
    results: list[str]  # the values that ONNX Runtime must return
    ours: list[int]


class _OrtPart:
    def __init__(self, model: onnx.ModelProto, settings: SessionSettings, transposed: Collection[str]) -> None:
        for value in model.graph.input:
            if (name := value.name) in transposed:
                value.name = _TRANSPOSED.format(name)
                model.graph.node.insert(0, onnx.helper.make_node("Transpose", [value.name], [name], perm=[0, 2, 1, 3]))
        self.session = settings.create_session(model)
        inputs = (*self.session.get_inputs(), *self.session.get_overridable_initializers())
        self.reads = [value.name for value in inputs]
        self.writes = [value.name for value in model.graph.output]

    def run(self, values: Values, run_options: Any) -> Any:
        # An optional input, or one with an initializer, may be absent.
        feed = {name: values[name] for name in self.reads if name in values}
        return self.session.run(self.writes, feed, run_options)


class _FusedNode:
    def __init__(self, flow: Dataflow, index: int, settings: SessionSettings, precision: str) -> None:
        node = flow.nodes[index]
        self._title = f"{node.op_type} node {nodes.name_of(node)!r}"
        self._roles = nodes.inputs_of(node, nodes.OPERANDS)
        self.reads, self.writes = list(self._roles.values()), list(node.output)

        roles = nodes.inputs_of(node, nodes.WEIGHTS)
        arrays = settings.constants(flow, roles.values())
        weights = {role: arrays[name] for role, name in roles.items()}
        layer = nodes.to_layer(node, weights, backend_name(None))
        self._layer = layer.freeze(None if precision == "float32" else precision)  # float64 stays as it is

        element = onnx.helper.np_dtype_to_tensor_dtype(weights["W"].dtype)
        state: list[int | None] = [1 + layer.bidirectional, layer.hidden_size]
        state.insert(0 if layer.batch_first else 1, None)
        y = [state[0], None, *state[1:]] if layer.batch_first else [None, *state]
        # Most models transpose Y to the layout that we write, and ONNX Runtime cancels two opposite transposes.
        self.transposed = layer.bidirectional and not layer.batch_first and node.output[0] not in ("", *flow.outputs)
        y = [None, None, 2, layer.hidden_size] if self.transposed else y
        types = [onnx.helper.make_tensor_type_proto(element, shape) for shape in (y, state, state)]
        self.types = dict(zip(self.writes, types, strict=False))
        if self.transposed:
            self.writes[0] = _TRANSPOSED.format(self.writes[0])

    def run(self, values: Values, run_options: Any) -> Sequence[Any]:
        if run_options is not None and run_options.terminate:
            raise RuntimeError(TERMINATED)
        inputs = {role: values[name] for role, name in self._roles.items()}
        try:
            y, *states = running.call(self._layer, inputs)
        except (ValueError, TypeError) as error:
            raise ValueError(f"{self._title}: {error}") from None
        return list(map(np.ascontiguousarray, (y.swapaxes(1, 2) if self.transposed else y, *states)))


class PartitionedExecutor:
    """The constructor raises ValueError if the model cannot be partitioned at `moved`. Runs share no state."""

    def __init__(self, flow: Dataflow, moved: Collection[int], settings: SessionSettings, precision: str) -> None:
        stages, self._threads = list(_stages(flow, moved)), settings.threads
        runners: list[_OrtPart | _FusedNode] = []
        types, transposed = dict[str, onnx.TypeProto](), set[str]()
        for number, stage in enumerate(stages):
            later = set[str]().union(*(flow.sources(after.theirs, ()) for after in stages[number + 1 :]))
            made = {name for index in stage.theirs for name in flow.nodes[index].output} - flow.constants
            wanted = {name for after in stages[number:] for index in after.ours for name in flow.reads[index]}
            if results := sorted({*stage.results, *made & {*later, *wanted, *flow.outputs}}):
                runners.append(part := _OrtPart(flow.part(stage.theirs, results, types), settings, transposed))
                for value in part.session.get_outputs():
                    if value.name in later & made:
                        if (kind := ort.type_of(value)) is None:
                            raise ValueError(f"{value.name!r}, of type {value.type}, cannot be handed over")
                        types[value.name] = kind
            for index in stage.ours:
                runners.append(layer := _FusedNode(flow, index, settings, precision))
                types |= layer.types
                if layer.transposed:
                    transposed.add(flow.nodes[index].output[0])

        # Each value is freed after its last use.
        last_use = {name: runner for runner in runners for name in (*runner.writes, *runner.reads)}
        spent = {name: runner for name, runner in last_use.items() if name not in flow.outputs}
        self._steps = [(runner, [name for name in spent if spent[name] is runner]) for runner in runners]

    def run(self, output_names: Sequence[str], feed: Mapping[str, Any], run_options: Any) -> list[Any]:
        values, borrowing, limited = dict(feed), may_borrow.set(False), limit.set(self._threads)
        try:
            for runner, spent in self._steps:
                values.update(zip(runner.writes, runner.run(values, run_options), strict=False))
                for name in spent:
                    values.pop(name, None)
        finally:
            may_borrow.reset(borrowing)
            limit.reset(limited)
        return [values[name] for name in output_names]


def _stages(flow: Dataflow, moved: Collection[int]) -> Iterator[_Stage]:
    """Each of ONNX Runtime's nodes runs as late as it can, and ours that do not depend on each other share a stage."""
    depth: dict[str, int] = {}  # the most of our nodes on a path to each value
    groups: dict[int, list[int]] = {}
    for index in flow.order:
        before = max((depth.get(name, 0) for name in flow.reads[index]), default=0)
        depth |= dict.fromkeys(flow.nodes[index].output, before + (index in moved))
        if index in moved:
            groups.setdefault(before, []).append(index)

    known = flow.inputs - flow.stored
    for ours in [*(groups[level] for level in sorted(groups)), []]:
        operands = [name for index in ours for name in nodes.inputs_of(flow.nodes[index], nodes.OPERANDS).values()]
        if ours:
            results = [name for name in operands if name not in known]
        else:  # an input that is an output too goes through ONNX Runtime, which copies it
            results = [name for name in flow.outputs if name not in known or name in flow.inputs]
        theirs = flow.needed(results, known)
        yield _Stage(theirs, results, ours)
        known |= {name for index in (*theirs, *ours) for name in flow.nodes[index].output} - flow.constants
