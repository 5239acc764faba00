"""Infers how much work a run's nodes will do from the shapes of the model's inputs, without running it."""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import onnx

from fusedrnn.onnx import nodes, ort
from fusedrnn.onnx.dataflow import Dataflow

Shapes = tuple[tuple[str, tuple[int, ...]], ...]  # by input
_LARGEST_SHAPE_DATA = 1024  # elements; a larger initializer is a weight, of which only the shape is needed
_MATMULS = {"Conv", "ConvTranspose", "Gemm", "MatMul"}


class Workload(NamedTuple):
    """The work of one run, as far as it follows from shapes."""

    sequences: dict[int, tuple[int, int]]  # T and N of each recurrent node
    multiply_adds: int = 0  # of all other nodes
    elements: int = 0  # written by all other nodes


class Sizes:
    def __init__(self, flow: Dataflow, indices: Collection[int]) -> None:
        self._flow, self._xs = flow, {index: flow.nodes[index].input[0] for index in indices}
        self._needed = flow.needed(self._xs.values())
        sources, graph = flow.sources(self._needed, self._xs.values()) - flow.stored, flow.model.graph
        tensors = (value for value in graph.input if value.name in sources and value.type.HasField("tensor_type"))
        # These are the inputs whose shapes matter and are not fixed.
        self.open = {value.name: value.type.tensor_type for value in tensors if not _is_fixed(value.type.tensor_type)}
        self._weights = _weight_types(graph)
        self._infer = lru_cache(256)(self._inferred)

    def of(self, shapes: Mapping[str, tuple[int, ...]]) -> Workload:
        """Inferring shapes takes milliseconds, and every call may have a new length. So open dimensions are rounded
        down to powers of two, unless the model refuses those.
        """
        exact = tuple((name, shapes[name]) for name in self.open if name in shapes)
        found = self._infer(tuple((name, self._rounded(name, shape)) for name, shape in exact))
        return found or self._infer(exact) or Workload({})

    def _rounded(self, name: str, shape: tuple[int, ...]) -> tuple[int, ...]:
        fixed = {axis for axis, size in enumerate(self.open[name].shape.dim) if size.dim_value > 0}
        return tuple(size if axis in fixed else 1 << size.bit_length() >> 1 for axis, size in enumerate(shape))

    def _inferred(self, shapes: Shapes) -> Workload | None:
        flow = self._flow
        types = {name: onnx.helper.make_tensor_type_proto(self.open[name].elem_type, shape) for name, shape in shapes}
        for indices in (flow.needed(flow.outputs), self._needed):  # later nodes may refuse rounded shapes
            others = _others(flow, indices)
            results = [name for node in others for name in node.output if name]
            names = {*self._xs.values(), *results, *(node.input[1] for node in others if node.op_type in _MATMULS)}
            try:
                known = ort.infer_shapes(flow.part(indices, names, self._weights | types))
            except ValueError:
                continue
            return _workload(others, known, {i: (x[0], x[1]) for i, name in self._xs.items() if (x := known.get(name))})
        return None


def least_work(flow: Dataflow, shapes: Mapping[str, tuple[int, ...]]) -> Workload:
    """As much of a run's work as onnx's own inference sees, which takes milliseconds and runs no operator."""
    given = {name: onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, shape) for name, shape in shapes.items()}
    indices = flow.needed(flow.outputs)
    graph = onnx.shape_inference.infer_shapes(flow.part(indices, (), _weight_types(flow.model.graph) | given)).graph
    types = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info)}
    known = {name: [size.dim_value for size in tensor.shape.dim] for name, tensor in types.items()}  # 0 if unknown
    return _workload(_others(flow, indices), {tensor.name: tensor.dims for tensor in graph.initializer} | known, {})


def _weight_types(graph: onnx.GraphProto) -> dict[str, onnx.TypeProto]:
    weights = (tensor for tensor in graph.initializer if math.prod(tensor.dims) > _LARGEST_SHAPE_DATA)
    return {tensor.name: onnx.helper.make_tensor_type_proto(tensor.data_type, tensor.dims) for tensor in weights}


def _others(flow: Dataflow, indices: Collection[int]) -> list[onnx.NodeProto]:
    """Those of these nodes that are neither recurrent nor constant."""
    steps = (flow.nodes[index] for index in indices)
    return [node for node in steps if not (nodes.is_recurrent(node) or flow.constants >= {*node.output})]


def _workload(
    others: Sequence[onnx.NodeProto], known: Mapping[str, Sequence[int]], sequences: dict[int, tuple[int, int]]
) -> Workload:
    elements = sum(math.prod(known[name]) for node in others for name in node.output if name in known)
    return Workload(sequences, sum(_multiply_adds(node, known) for node in others), elements)


def _multiply_adds(node: onnx.NodeProto, known: Mapping[str, Sequence[int]]) -> int:
    if node.op_type not in _MATMULS or not (y := known.get(node.output[0])) or not (w := known.get(node.input[1])):
        return 0
    if node.op_type == "MatMul":
        return math.prod(y) * w[-min(2, len(w))]
    return math.prod(y) * math.prod(w) // max(y[1], 1)  # each of the output's channels has its share of the weights


def _is_fixed(tensor: onnx.TypeProto.Tensor) -> bool:
    return tensor.HasField("shape") and all(size.dim_value > 0 for size in tensor.shape.dim)
