"""Turns an ONNX model, at fixed shapes, into a graph of the compiler's IR.

Nodes are taken in order. One whose inputs are all constant is worked out at once, which settles every computed shape
and every `If`.
"""

from collections import ChainMap
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.external_data_helper import uses_external_data

from fusedrnn.backends.protocol import Array
from fusedrnn.graph.ir import Graph
from fusedrnn.onnx import constants, nodes
from fusedrnn.onnx.budget import Budget
from fusedrnn.onnx.graphs import every_node
from fusedrnn.onnx.operators import OPERATORS
from fusedrnn.onnx.operators.context import MOVE_ONLY, Context, Value, Variable

OLDEST_OPSET, MOST_NODES = 9, 20_000
# These run only on constants. Like the rest of FOLDED, onnx's reference code for them is right at every opset.
CONSTANTS_ONLY = frozenset(["Cos", "DequantizeLinear", "Mod", "QuantizeLinear", "Range", "Sin"])
_FOLDED = constants.SIMPLE_OPERATORS | CONSTANTS_ONLY
_FOLDED |= {
    "Ceil",
    "Clip",
    "Floor",
    "GreaterOrEqual",
    "LessOrEqual",
    "Log",
    "Max",
    "Min",
    "Reciprocal",
    "Round",
    "Sign",
}
_FOLDED |= {"ReduceMax", "ReduceMin", "ReduceProd", "Xor"}
_NODE_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, MemoryError)

Scope = ChainMap[str, Value | None]  # None stands for the result of a node that was refused


class Imported(NamedTuple):
    graph: Graph  # its inputs are in the order of the given shapes, and its outputs in that of the variables below
    outputs: dict[str, Value]


def imported(model: onnx.ModelProto, shapes: Mapping[str, tuple[int, ...]], fixed: Mapping[str, Array]) -> Imported:
    """Each input has a shape, or a fixed value, or an initializer. Raises ValueError, naming every refused node."""
    importer = _Importer(model)
    scope: Scope = ChainMap(
        {**fixed, **{name: Variable(importer.graph.input(shape)) for name, shape in shapes.items()}}
    )
    results = importer.run(model.graph, scope)
    if faults := importer.faults:
        count = f"{len(faults)} of its nodes cannot" if faults[1:] else "one of its nodes cannot"
        raise ValueError(f"{count} be compiled:\n" + "\n".join(f"  {fault}" for fault in faults))
    outputs = {}
    for value, result in zip(model.graph.output, results, strict=True):
        assert result is not None
        if value.name not in outputs and isinstance(result, Variable):
            importer.graph.label = "output"
            importer.graph.output(result.ids)
        outputs[value.name] = result
    return Imported(importer.graph, outputs)


class _Importer:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph, self.faults, self._budget = Graph(), list[str](), Budget()
        self._opsets = {entry.domain: entry.version for entry in model.opset_import}
        if not OLDEST_OPSET <= (opset := self._opsets.get("", 0)) <= (newest := onnx.defs.onnx_opset_version()):
            raise ValueError(f"it has opset {opset}, and only {OLDEST_OPSET} to {newest} are compiled")
        if (count := sum(1 for _ in every_node(model.graph.node))) > MOST_NODES:
            raise ValueError(f"it has {count:,} nodes, and at most {MOST_NODES:,} are compiled")

    def run(self, graph: onnx.GraphProto, scope: Scope) -> list[Value | None]:
        """Returns the values of the graph's outputs."""
        for tensor in graph.initializer:
            if tensor.name not in scope.maps[0]:
                scope[tensor.name] = self._stored(tensor)
        for node in _needed_in_order(graph):
            results: list[Value | None] = []
            try:
                results = self._results(node, scope)
            except _NODE_ERRORS as error:
                self.faults.append(f"{nodes.name_of(node)!r:.200} ({node.op_type:.80}): {error!s:.300}")
            scope.update(zip(node.output, [*results, *[None] * len(node.output)], strict=False))
        for name in (value.name for value in graph.output if value.name not in scope):
            raise ValueError(f"nothing computes its output {name!r}")
        return [scope[value.name] for value in graph.output]

    def _stored(self, tensor: onnx.TensorProto) -> Array:
        if uses_external_data(tensor):
            raise ValueError(f"the tensor {tensor.name!r} is in another file: give the model's path")
        try:
            array: Array = numpy_helper.to_array(tensor)
        except Exception as error:  # of many kinds, from onnx's tables and from NumPy
            raise ValueError(f"the tensor {tensor.name!r} is damaged: {error!r:.200}") from None
        self._budget.earn(array)
        return array

    def _results(self, node: onnx.NodeProto, scope: Scope) -> list[Value | None]:
        kind = node.op_type
        if node.domain or not (kind in OPERATORS or kind in CONSTANTS_ONLY or kind == "If"):
            raise ValueError(f"the operator {f'{node.domain}.' * bool(node.domain)}{kind} is not supported")
        for name in (name for name in node.input if name and name not in scope):
            raise ValueError(f"nothing computes its input {name!r}")
        inputs = [scope[name] if name else None for name in node.input]
        is_blocked = any(name and value is None for name, value in zip(node.input, inputs, strict=True))
        if kind == "If":
            return self._branch(node, inputs[0], scope)
        if is_blocked:
            return []
        self._check_against_schema(node)
        if kind not in MOVE_ONLY and kind in _FOLDED and not any(isinstance(value, Variable) for value in inputs):
            given = {
                name: value for name, value in zip(node.input, inputs, strict=True) if isinstance(value, np.ndarray)
            }
            return list(constants.evaluated(node, given, self._opsets, self._budget).values())
        if kind not in OPERATORS:
            raise ValueError("it is supported only on constants")
        while inputs and inputs[-1] is None:
            inputs.pop()
        self.graph.label, attributes = kind, {a.name: self._attribute(a) for a in node.attribute}
        with np.errstate(all="ignore"):
            results = OPERATORS[kind](Context(self.graph, node, self._opsets[""]), *inputs, **attributes)
        results = results if isinstance(results, list) else [results]
        if any(node.output[len(results) :]):
            raise ValueError(f"only its first {len(results)} outputs are supported")
        return list(results)

    def _branch(self, node: onnx.NodeProto, condition: Value | None, scope: Scope) -> list[Value | None]:
        branches = {attribute.name: attribute.g for attribute in node.attribute}
        if isinstance(condition, np.ndarray):
            results = self.run(branches["then_branch" if condition.item() else "else_branch"], scope.new_child())
            if len(results) != len(node.output):
                raise ValueError(f"its branch has {len(results)} outputs, where it has {len(node.output)}")
            return results
        for inner in every_node(inner for branch in branches.values() for inner in branch.node):
            if inner.domain or inner.op_type not in {*OPERATORS, *CONSTANTS_ONLY, "If"}:
                self.faults.append(
                    f"{nodes.name_of(inner)!r:.200} ({inner.op_type:.80}): the operator is not supported"
                )
        if condition is not None:
            raise ValueError("its condition depends on the model's inputs")
        return []

    def _check_against_schema(self, node: onnx.NodeProto) -> None:
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, self._opsets
        try:
            if node.op_type != "Constant":  # which has only its value, and is often large
                onnx.checker.check_node(node, context)
        except onnx.checker.ValidationError as error:
            raise ValueError(str(error).splitlines()[0]) from None

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            return self._stored(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value


def _needed_in_order(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes on which the outputs depend. Some exporters write them out of order, which ONNX Runtime allows."""
    steps = list(graph.node)
    producers = {name: number for number, node in enumerate(steps) for name in node.output if name}
    needs: dict[int, list[int]] = {}
    pending = [producers[value.name] for value in graph.output if value.name in producers]
    while pending:
        if (number := pending.pop()) not in needs:
            inner = list(every_node([steps[number]]))
            names = [name for node in inner for name in node.input]
            names += [value.name for node in inner for a in node.attribute for value in a.g.output]
            needs[number] = [producers[name] for name in names if name in producers]
            pending += needs[number]
    if all(earlier < number for number, own in needs.items() for earlier in own):
        return [steps[number] for number in sorted(needs)]
    try:
        return [steps[number] for number in TopologicalSorter(needs).static_order()]
    except CycleError:
        raise ValueError("its graph has a cycle") from None
