"""OpenVINO's CPU plug-in, on shared memory."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedrnn.bench.backends.base import Unsupported
from fusedrnn.bench.backends.graphs import Buffers, Graph, GraphBackend
from fusedrnn.bench.backends.streaming import in_turn
from fusedrnn.bench.checking import Array
from fusedrnn.bench.timing import Work

os.environ["CI"] = "true"  # which turns its telemetry off
import openvino

_TYPES = {"float32": "f32", "float16": "f16", "bfloat16": "bf16", "int8": "i8"}  # the suffixes of kernels' names
_MATMUL_LAYERS = ("Convolution", "FullyConnected", "MatMul", "RNNSeq", "RNNCell")
_HINT = "INFERENCE_PRECISION_HINT"
_MOST_EXACT_TERMS = 10**6  # a sum of more of the suite's integers may pass 2^24


class OpenVino(GraphBackend):
    def __init__(self, variant: str, threads: int) -> None:
        super().__init__(variant, threads)
        self._core = openvino.Core()

    def versions(self) -> dict[str, str]:
        return {"OpenVINO": openvino.__version__.partition("-")[0]}

    def compile(self, graph: Graph, precision: str) -> Work:
        """The inputs and the output are in the half type too, as the other back ends' are, except in a stream."""
        floats = getattr(openvino.Type, _TYPES[precision.replace("int8", "float32")])
        outer = openvino.Type.f32 if graph.states else floats
        model = _with_outer_type(self._core.read_model(graph.serialise()), outer)
        model = self._core.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": self.threads, _HINT: floats})
        if model.get_property(_HINT) != floats:
            raise Unsupported(f"OpenVINO has no {precision} on this CPU")
        # `runtimePrecision` would not do: it is i8 for a float32 kernel that reads int8 weights.
        facts = [operation.get_rt_info() for operation in model.get_runtime_model().get_ops()]
        kernels = sorted(
            {f["primitiveType"].astype(str) for f in facts if f["layerType"].astype(str) in _MATMUL_LAYERS}
        )
        if others := [name for name in kernels if not name.lower().endswith(f"_{_TYPES[precision]}")]:
            raise Unsupported(f"OpenVINO would not compute this in {precision}: it chose {', '.join(others)}")

        call = in_turn([_bound(model, buffers, graph.output_name, outer) for buffers in graph.bindings()])
        return Work(call, lambda y: [_as_float32(y)], algorithm=", ".join(kernels))

    def _integers(self, operator: str, x: Array, w: Array, shape: Sequence[int], **attributes: Any) -> Work:
        """OpenVINO runs an int8 kernel only on an input that it has quantised itself."""
        if w.size // shape[1] > _MOST_EXACT_TERMS:
            raise Unsupported("OpenVINO returns float32, which cannot hold such long sums exactly")
        graph, source = Graph({"x": x.astype(np.float32)}, shape), "x"
        if w.shape[2:] == (1, 1) and max(attributes["strides"]) > 1:
            # It turns such a stride into a pool. Its own would follow the quantiser and lose both int8 and the padding.
            if any(pads := attributes.pop("pads")):
                source = graph.add("Pad", source, np.array([0, 0, *pads[:2]] * 2))
            source = graph.add("MaxPool", source, kernel_shape=[1, 1], strides=attributes.pop("strides"))
        scale, zero = np.ones((), np.float32), np.zeros((), np.uint8)
        rounded = graph.add("DequantizeLinear", graph.add("QuantizeLinear", source, scale, zero), scale, zero)
        graph.add(operator, rounded, graph.add("DequantizeLinear", w, scale), **attributes)
        work, size = self.compile(graph, "int8"), graph.inputs["x"].nbytes + w.nbytes + graph.output.nbytes
        return work._replace(algorithm=f"{work.algorithm}; float32 in and out, so quantising x is timed", bytes=size)


def _with_outer_type(model: Any, outer: Any) -> Any:
    processor = openvino.preprocess.PrePostProcessor(model)
    for port in [*map(processor.input, range(len(model.inputs))), *map(processor.output, range(len(model.outputs)))]:
        port.tensor().set_element_type(outer)
    return processor.build()


def _bound(model: Any, buffers: Buffers, output: str, outer: Any) -> Callable[[], object]:
    request = model.create_infer_request()
    outputs = {name: _tensor(array, outer) for name, array in buffers.outputs.items()}
    for name, array in buffers.inputs.items():
        request.set_tensor(name, _tensor(array, outer))
    for index, tensor in enumerate(outputs.values()):
        request.set_output_tensor(index, tensor)
    y = outputs[output]

    def call(_kept_alive: object = buffers) -> object:
        request.infer(share_outputs=True)
        return y

    return call


def _tensor(array: Array, outer: Any) -> Any:
    """A float32 tensor shares the array's memory. The suite's inputs are exact in a half type, so none is rounded."""
    if outer == openvino.Type.f32:
        return openvino.Tensor(array, shared_memory=True)
    bits = array.view(np.uint32) >> 16 if outer == openvino.Type.bf16 else array.astype(np.float16).view(np.uint16)
    tensor = openvino.Tensor(outer, array.shape)
    tensor.data.view(np.uint16)[...] = bits
    return tensor


def _as_float32(tensor: Any) -> Array:
    data: Array = tensor.data
    if tensor.element_type == openvino.Type.bf16:
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    return data.astype(np.float32, copy=False)
