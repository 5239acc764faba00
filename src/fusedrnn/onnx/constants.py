"""Evaluates the values that depend on none of a model's inputs, in each of its graphs."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.external_data_helper import uses_external_data

from fusedrnn.backends.protocol import Array
from fusedrnn.onnx.budget import Budget, cost
from fusedrnn.onnx.graphs import as_graph, subgraphs

LONGEST_CHAIN = 128  # of the operators that compute one value

# What onnx's reference operators are trusted with. Some others, such as BatchNormalization and Softmax, are
# silently wrong at older opsets.
SIMPLE_OPERATORS = frozenset(
    """Abs Add And Cast CastLike Concat Constant ConstantOfShape DequantizeLinear Div Equal Exp Expand Flatten Gather
    Gemm Greater Identity Less MatMul Mul Neg Not Or Pow QuantizeLinear Range ReduceL2 ReduceSum Relu Reshape Shape
    Sigmoid Size Slice Split Sqrt Squeeze Sub Tanh Tile Transpose Unsqueeze Where""".split()  # noqa: SIM905
)
FIRST_QUANTISING_OPSET = 19  # the first whose quantising operators onnx can evaluate; they extend the earlier ones


class Scope:
    """The names that one graph can see."""

    def __init__(self, graph: onnx.GraphProto, opsets: Mapping[str, int], outer: "Scope | None" = None) -> None:
        self._graph, self._opsets, self._outer = graph, opsets, outer
        self._initializers = {tensor.name: tensor for tensor in graph.initializer}
        self._producers = {name: node for node in graph.node for name in node.output}
        self._inputs = {value.name for value in graph.input}
        self._known: dict[str, Array] = {}
        self.budget: Budget = outer.budget if outer else Budget()

    def walk(self) -> Iterator[tuple[onnx.NodeProto, "Scope"]]:
        """Yields every node with its scope, in subgraphs too."""
        for node in self._graph.node:
            yield node, self
            for graph in subgraphs(node):
                yield from Scope(graph, self._opsets, self).walk()

    def value(self, name: str, depth: int = 0) -> Array:
        """Raises ValueError if `name` is not a constant. An input with an initializer counts as one."""
        if name not in self._known:
            if name in self._initializers:
                self._known[name] = stored(self._initializers[name])
                self.budget.earn(self._known[name])
            elif name in self._producers:
                self._evaluate(self._producers[name], depth + 1)
            elif any(sparse.values.name == name for sparse in self._graph.sparse_initializer):
                raise ValueError(f"it depends on {name!r}, a sparse initializer, which is not read")
            elif self._outer and name not in self._inputs:
                return self._outer.value(name, depth)
            else:
                raise ValueError(f"it depends on {name!r}, which is not a constant")
        return self._known[name]

    def _evaluate(self, node: onnx.NodeProto, depth: int) -> None:
        if node.op_type not in SIMPLE_OPERATORS:
            raise ValueError(f"it comes from a {node.op_type} node, which is not evaluated")
        if depth > LONGEST_CHAIN:
            raise ValueError(f"its graph has a cycle, or a chain of more than {LONGEST_CHAIN} operators")
        inputs = {name: self.value(name, depth) for name in node.input if name}
        try:
            self._known |= evaluated(node, inputs, self._opsets, self.budget.spend)
        except ValueError as error:
            raise ValueError(f"it comes from a {node.op_type} node that cannot be evaluated: {error}") from None
        for name in filter(None, node.output) if node.op_type == "Constant" else ():
            self.budget.earn(self._known[name])


def stored(tensor: onnx.TensorProto) -> Array:
    if uses_external_data(tensor):
        raise ValueError(f"the initializer {tensor.name!r} is in another file: give the model's path")
    if tensor.data_type == onnx.TensorProto.STRING:  # NumPy would give every element the longest one's size
        raise ValueError(f"the initializer {tensor.name!r} is text")
    try:
        array: Array = numpy_helper.to_array(tensor)
    except Exception as error:  # of many kinds, from onnx's tables and from NumPy
        raise ValueError(f"the initializer {tensor.name!r} is damaged: {error!r:.200}") from None
    return array


def evaluated(
    node: onnx.NodeProto, inputs: Mapping[str, Array], opsets: Mapping[str, int], spend: Callable[[float], None]
) -> dict[str, Array]:
    """Runs one node on onnx's reference code, after `spend` has allowed its cost, and returns its outputs by name."""
    from onnx.reference import ReferenceEvaluator

    try:
        spend(cost(node, [inputs[name] for name in node.input if name]))
        if node.op_type.endswith("uantizeLinear"):
            opsets = {**opsets, "": max(opsets[""], FIRST_QUANTISING_OPSET)}
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(as_graph(node), opsets=dict(opsets)).run(None, dict(inputs))
        return {name: np.asarray(r) for name, r in zip(filter(None, node.output), results, strict=True)}
    except ValueError:
        raise
    except Exception as error:  # the evaluator's operators raise whatever NumPy does
        raise ValueError(str(error)) from None
