"""Problems as ONNX models, for the back ends that run those."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from onnx import helper, numpy_helper

from fusedrnn.bench.backends.base import Backend, Prepared, Unsupported
from fusedrnn.bench.backends.streaming import streamed, zero
from fusedrnn.bench.checking import Array
from fusedrnn.bench.problems.base import FORWARD
from fusedrnn.bench.problems.conv import Conv
from fusedrnn.bench.problems.network import Network
from fusedrnn.bench.problems.plain import EPSILON
from fusedrnn.bench.problems.products import Gemm
from fusedrnn.bench.problems.rnn import Rnn
from fusedrnn.bench.timing import Work
from fusedrnn.onnx import nodes

_MOST_CONSTANT_BYTES = 2**31 - 2**20
_OPERATORS = {"conv": "Conv", "batchnorm": "BatchNormalization", "maxpool": "MaxPool", "avgpool": "AveragePool"}


class Buffers(NamedTuple):
    inputs: dict[str, Array]
    outputs: dict[str, Array]


class Graph:
    """An ONNX graph with its buffers. Its output is the last node's."""

    def __init__(self, inputs: Mapping[str, Array], output_shape: Sequence[int], output_type: str = "float32") -> None:
        self.inputs = {name: np.ascontiguousarray(array) for name, array in inputs.items()}
        self.output = np.zeros(output_shape, output_type)
        self.constants: dict[str, Array] = {}
        self.nodes: list[Any] = []
        self.states: dict[str, Array] = {}  # by output: its value, and that of the input which it becomes

    def add(self, operator: str, *operands: str | Array, name: str = "", **attributes: Any) -> str:
        """Appends a node, and returns its output's name. An operand that is an array becomes a constant."""
        name, names = name or f"node{len(self.nodes)}", []
        for index, operand in enumerate(operands):
            names.append(operand if isinstance(operand, str) else f"{name}.{index}")
            if not isinstance(operand, str):
                self.constants[names[-1]] = operand
        self.nodes.append(helper.make_node(operator, names, [name], **attributes))
        return name

    def carry(self, name: str, shape: Sequence[int]) -> str:
        """Returns the name of an input, which holds what the output `name` held after the call before."""
        self.states[name] = np.zeros((2, *shape), np.float32)
        return f"{name}.old"

    def bindings(self) -> list[Buffers]:
        """Returns one set of buffers, or with states two that alternate. Then the states are the only outputs."""
        if not self.states:
            return [Buffers(self.inputs, {self.output_name: self.output})]
        return [
            Buffers(
                self.inputs | {f"{name}.old": pair[turn] for name, pair in self.states.items()},
                {name: pair[1 - turn] for name, pair in self.states.items()},
            )
            for turn in (0, 1)
        ]

    @property
    def output_name(self) -> str:
        return str(next(filter(None, self.nodes[-1].output)))

    def serialise(self) -> bytes:
        if sum(array.nbytes for array in self.constants.values()) > _MOST_CONSTANT_BYTES:
            raise Unsupported("its weights do not fit in an ONNX model of 2 GiB")
        inputs, outputs = map(_declared, self.bindings()[0])
        constants = [numpy_helper.from_array(array, name) for name, array in self.constants.items()]
        graph = helper.make_graph(self.nodes, "problem", inputs, outputs, constants)
        versions = {node.domain: 1 for node in self.nodes} | {"": 14}
        opsets = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
        return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString())


def _declared(arrays: Mapping[str, Array]) -> list[Any]:
    return [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in arrays.items()
    ]


class GraphBackend(Backend, ABC):
    tries_one_thread = True

    @abstractmethod
    def compile(self, graph: Graph, precision: str) -> Work: ...

    @abstractmethod
    def _integers(self, operator: str, x: Array, w: Array, shape: Sequence[int], **attributes: Any) -> Work:
        """Compiles the int8 form of MatMul or Conv, whose result has this shape."""

    def gemm(self, problem: Gemm) -> Prepared:
        (m, n, _, a_t, b_t), (x, w) = problem.shape, problem.operands()
        if problem.precision == "int8":
            return {FORWARD: self._integers("MatMul", x, w, (n, m))}
        x, w = (x.T if b_t else x), (w.T if a_t else w)
        graph = Graph({"x": x, "w": w} if problem.training else {"x": x}, (n, m))
        graph.add("Gemm", "x", "w" if problem.training else w, transA=int(b_t), transB=int(a_t))
        return {FORWARD: self.compile(graph, problem.precision)}

    def conv(self, problem: Conv) -> Prepared:
        x, w = problem.operands().values()
        geometry: dict[str, Any] = {"strides": problem.stride, "pads": problem.pad * 2}
        if problem.precision == "int8":
            return {FORWARD: self._integers("Conv", x, w, problem.shapes["y"], **geometry)}
        graph = Graph({"x": x}, problem.shapes["y"])
        graph.add("Conv", "x", w, **geometry)
        return {FORWARD: self.compile(graph, problem.precision)}

    def rnn(self, problem: Rnn) -> Prepared:
        if problem.stream:
            return self._stream(problem)
        (hidden, batch, steps, _, _, layers, directions), layer = problem.shape, problem.layer("reference")
        graph, y = Graph({"x": problem.x()}, (steps, directions, batch, hidden)), "x"
        for number in range(layers):
            if number:
                y = graph.add("Transpose", y, perm=[0, 2, 1, 3]) if directions == 2 else y
                y = graph.add("Reshape", y, np.array([steps, batch, -1]))
            weights = nodes.weights_of(layer, number).values()
            y = graph.add(problem.class_name, y, *weights, **nodes.attributes_of(layer._stack))
        work = self.compile(graph, problem.precision)
        return {FORWARD: work._replace(results=lambda y: [work.results(y)[0].swapaxes(1, 2).reshape(steps, batch, -1)])}

    def _stream(self, problem: Rnn) -> Prepared:
        """A layer's final h is also its output, so the graph has no Y."""
        shape, layer = (1, problem.shape.batch, problem.shape.hidden), problem.layer("reference")
        graph, y = Graph({"x": problem.x()}, shape), "x"
        for number in range(problem.shape.layers):
            new = [f"{state}{number}" for state in ("hc" if problem.class_name == "LSTM" else "h")]
            old = [graph.carry(name, shape) for name in new]
            weights = nodes.weights_of(layer, number).values()
            graph.add(problem.class_name, y, *weights, "", *old, **nodes.attributes_of(layer._stack))
            graph.nodes[-1].output[:], y = ["", *new], new[0]
        work = self.compile(graph, problem.precision)
        algorithm = f"{work.algorithm or problem.class_name}, on bound buffers"
        algorithm += "; float32 input and states" * (problem.precision in ("float16", "bfloat16"))
        work = work._replace(algorithm=algorithm, bytes=problem.bytes_with({}))
        return streamed(problem, work, partial(np.copyto, graph.inputs["x"]), partial(zero, graph.states.values()))

    def network(self, problem: Network) -> Prepared:
        graph, parameters = Graph(problem.inputs(), problem.nodes[-1].layer.output), problem.parameters()
        for node in problem.nodes:
            layer, operands = node.layer, [parameters.get(name, name) for name in node.operands]
            attributes: dict[str, Any] = {"epsilon": EPSILON} if layer.kind == "batchnorm" else {}
            if layer.has_window:
                attributes = {"kernel_shape": [layer.size] * 2, "pads": [layer.pad] * 4, "strides": [layer.stride] * 2}
                attributes |= {"count_include_pad": 1} if layer.kind == "avgpool" else {}
            if layer.kind == "linear":
                rows = graph.add("Flatten", operands[0]) if layer.input[2:] else operands[0]
                graph.add("Gemm", rows, operands[1], name=node.name, transB=1)
            else:
                graph.add(_OPERATORS.get(layer.kind, layer.kind.title()), *operands, name=node.name, **attributes)
        return {FORWARD: self.compile(graph, problem.precision)}
