"""Turns an ONNX model, at fixed shapes, into a graph of the compiler's IR.

Nodes are taken in order. One whose inputs are all constant is worked out at once, which settles every computed shape
and every `If`.
"""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from enum import Enum
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

import numpy as np
import onnx

from fusedrnn.backends.protocol import Array
from fusedrnn.graph.ir import Graph, TooLargeError, elements_of
from fusedrnn.onnx import constants, nodes
from fusedrnn.onnx.budget import BROADCASTING
from fusedrnn.onnx.graphs import every_node, names_read
from fusedrnn.onnx.operators import OPERATORS
from fusedrnn.onnx.operators.context import Context, Value, Variable

OLDEST_OPSET = 9
MOST_NODES = 20_000
MOST_TENSORS = 1000  # the inputs, or the outputs, of the model or of one node
MOST_READ = 1 << 27  # the elements that all nodes together read, or work out from constants

# onnx's reference code works these out on constants of any type, and is right for them at every opset. The operators
# that only move data need no such help.
CONSTANTS_ONLY = frozenset(
    """ArgMax ArgMin BlackmanWindow DequantizeLinear EyeLike HammingWindow HannWindow Mod NonZero QuantizeLinear
    Range""".split()  # noqa: SIM905
)
FOLDED = (
    CONSTANTS_ONLY
    | BROADCASTING
    | frozenset(
        """Abs Atan Cast CastLike Ceil Cos CumSum Exp Floor Gemm IsInf IsNaN Log MatMul Neg Not Reciprocal ReduceL1
        ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Relu Round Sigmoid Sign Sin Sqrt
        Tanh""".split()  # noqa: SIM905
    )
)
SUPPORTED = frozenset([*OPERATORS, *CONSTANTS_ONLY, "If"])
_READ_ONLY_SHAPES = ("Shape", "Size")
_NODE_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, MemoryError)


class _Unknown(Enum):
    """This stands for a result that depends on a refused node."""

    MAYBE_CONSTANT = 0
    VARIABLE = 1


Scope = ChainMap[str, Value | _Unknown | onnx.TensorProto]  # an initializer is read when it is first needed


class Imported(NamedTuple):
    graph: Graph  # its inputs are in the order of the given shapes, and its outputs in that of the variables below
    outputs: dict[str, Value]
    reach: int  # the longest padding or dilation


def imported(model: onnx.ModelProto, shapes: Mapping[str, tuple[int, ...]], fixed: Mapping[str, Array]) -> Imported:
    """Each input has a shape, or a fixed value, or an initializer. Raises ValueError, naming every refused node."""
    if (count := max(len(shapes), len(model.graph.output))) > MOST_TENSORS:
        raise ValueError(f"it has {count:,} inputs or outputs, and at most {MOST_TENSORS:,} are compiled")
    importer = _Importer(model)
    graph = importer.graph
    results = importer.run(model.graph, ChainMap({**fixed, **{n: Variable(graph.input(s)) for n, s in shapes.items()}}))
    if faults := importer.faults:
        heading = f"{len(faults)} of its nodes are refused:" if faults[1:] else "one of its nodes is refused:"
        raise ValueError("\n  ".join([heading, *faults]))
    outputs, graph.label = {}, "output"
    for name, result in dict(zip((value.name for value in model.graph.output), results, strict=True)).items():
        assert not isinstance(result, _Unknown)
        if isinstance(result, Variable):
            graph.output(result.ids)
        else:
            graph.spend(*result.shape)
        outputs[name] = result
    return Imported(graph, outputs, importer.reach)


class _Importer:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph, self.faults, self._read, self._is_too_large = Graph(), list[str](), 0.0, False
        self.reach = 0
        self._opsets = {entry.domain: entry.version for entry in model.opset_import}
        opset, newest = self._opsets.get("", 0), onnx.defs.onnx_opset_version()
        if not OLDEST_OPSET <= opset <= newest:
            raise ValueError(f"it has opset {opset}, and only {OLDEST_OPSET} to {newest} are compiled")
        if (count := sum(1 for _ in every_node(model.graph.node))) > MOST_NODES:
            raise ValueError(f"it has {count:,} nodes, and at most {MOST_NODES:,} are compiled")

    def run(self, graph: onnx.GraphProto, scope: Scope) -> list[Value | _Unknown]:
        """Returns the values of the graph's outputs."""
        scope.update({tensor.name: tensor for tensor in graph.initializer if tensor.name not in scope.maps[0]})
        for node in _needed_in_order(graph):
            results: Sequence[Value | _Unknown] = []
            try:
                results = self._results(node, scope)
            except _NODE_ERRORS as error:
                self._refuse(node, f"{error} is out of its range" if isinstance(error, KeyError) else str(error))
                self._is_too_large |= isinstance(error, TooLargeError)
            varies = node.op_type not in _READ_ONLY_SHAPES and any(_varies(scope.get(name)) for name in node.input)
            scope.update(zip(node.output, [*results, *[_Unknown(varies)] * len(node.output)], strict=False))
        return [_value(scope, value.name) for value in graph.output]

    def _refuse(self, node: onnx.NodeProto, reason: str) -> None:
        self.faults.append(f"{nodes.name_of(node)!r:.200} ({node.op_type!s:.80}): {reason:.300}")

    def _spend(self, elements: float) -> None:
        self._read += elements
        if not self._read <= MOST_READ:
            raise TooLargeError(
                f"the model's nodes would read more than {MOST_READ:,} elements, the most that they may"
            )

    def _results(self, node: onnx.NodeProto, scope: Scope) -> Sequence[Value | _Unknown]:
        """Returns none if that would take the result of a refused node. Whatever can be checked without, is."""
        if reason := _why_unsupported(node):
            raise ValueError(reason)
        kind, found = node.op_type, {name: _value(scope, name) for name in node.input if name}
        if kind == "If":
            return self._branch(node, found[node.input[0]], scope)
        self._check_against_schema(node)
        if kind in CONSTANTS_ONLY and any(map(_varies, found.values())):
            raise ValueError("it is supported only on constants")
        known = {name: value for name, value in found.items() if not isinstance(value, _Unknown)}
        if len(known) < len(found) or self._is_too_large:
            return []
        if kind == "CastLike" and node.input[0] != node.input[1]:  # only that input's type matters
            known[node.input[1]] = np.zeros((), known[node.input[1]].dtype)
        if kind not in _READ_ONLY_SHAPES:
            self._spend(sum(elements_of(known[name].shape) for name in node.input if name))
        fixed = {name: value for name, value in known.items() if isinstance(value, np.ndarray)}
        # onnx's reference makes an empty mean NaN, where ONNX Runtime and our operator make it 0.
        is_empty_mean = kind == "ReduceMean" and 0 in known[node.input[0]].shape
        if kind in FOLDED and len(fixed) == len(known) and not is_empty_mean:
            return list(constants.evaluated(node, fixed, self._opsets, self._spend).values())

        inputs = [known.get(name) for name in node.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        self.graph.label, attributes = kind, {a.name: _attribute(a) for a in node.attribute}
        with np.errstate(all="ignore"):
            results = OPERATORS[kind](Context(self.graph, node, self._opsets[""]), *inputs, **attributes)
        pads = inputs[1] if kind == "Pad" and inputs[1:] else attributes.get("pads", ())
        self.reach = int(max([self.reach, *np.ravel(pads), *attributes.get("dilations", ())]))  # type: ignore[arg-type]
        results = results if isinstance(results, list) else [results]
        if any(node.output[len(results) :]):
            raise ValueError(f"it may have only {len(results)} of its outputs")
        return list(results)

    def _branch(self, node: onnx.NodeProto, condition: Value | _Unknown, scope: Scope) -> list[Value | _Unknown]:
        branches = {attribute.name: attribute.g for attribute in node.attribute}
        if isinstance(condition, np.ndarray):
            results = self.run(branches["then_branch" if condition.item() else "else_branch"], scope.new_child())
            if len(results) != len(node.output):
                raise ValueError(f"its branch has {len(results)} outputs, where it has {len(node.output)}")
            return results
        for inner in every_node(inner for branch in branches.values() for inner in branch.node):
            if reason := _why_unsupported(inner):
                self._refuse(inner, reason)
        if _varies(condition):
            raise ValueError("its condition depends on the model's inputs")
        return []

    def _check_against_schema(self, node: onnx.NodeProto) -> None:
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = onnx.IR_VERSION, self._opsets
        try:
            if node.op_type != "Constant":  # which has only its value, and is often large
                onnx.checker.check_node(node, context)
        except (onnx.checker.ValidationError, RuntimeError) as error:
            raise ValueError(str(error).splitlines()[0]) from None


def _why_unsupported(node: onnx.NodeProto) -> str:
    if node.domain or node.op_type not in SUPPORTED:
        return f"the operator {f'{node.domain}.' * bool(node.domain)}{node.op_type} is not supported"
    if (count := max(len(node.input), len(node.output))) > MOST_TENSORS:
        return f"it has {count:,} inputs or outputs, and at most {MOST_TENSORS:,} are compiled"
    return ""


def _varies(value: object) -> bool:
    return isinstance(value, Variable) or value is _Unknown.VARIABLE


def _value(scope: Scope, name: str) -> Value | _Unknown:
    for names in (names for names in scope.maps if name in names):
        if isinstance(names[name], onnx.TensorProto):
            names[name] = constants.stored(names[name])
        return names[name]
    raise ValueError(f"nothing computes {name!r}")


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if isinstance(value, onnx.TensorProto):
        return constants.stored(value)
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _needed_in_order(graph: onnx.GraphProto) -> list[onnx.NodeProto]:
    """The nodes on which the outputs depend. Some exporters write them out of order, which ONNX Runtime allows."""
    steps = list(graph.node)
    producers = {name: number for number, node in enumerate(steps) for name in node.output if name}
    needs: dict[int, list[int]] = {}
    pending = [producers[value.name] for value in graph.output if value.name in producers]
    while pending:
        if (number := pending.pop()) not in needs:
            needs[number] = sorted(producers[name] for name in names_read(steps[number]) if name in producers)
            pending += needs[number]
    if all(earlier < number for number, own in needs.items() for earlier in own):
        return [steps[number] for number in sorted(needs)]
    try:
        return [steps[number] for number in TopologicalSorter(needs).static_order()]
    except CycleError:
        raise ValueError("its graph has a cycle") from None
