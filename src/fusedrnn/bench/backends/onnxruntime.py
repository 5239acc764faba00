"""ONNX Runtime's CPU provider, with its inputs and output bound once. It would run float16 in float32."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusedrnn.bench.backends.graphs import Buffers, Graph, GraphBackend
from fusedrnn.bench.backends.streaming import in_turn
from fusedrnn.bench.checking import LARGEST_INT8_WEIGHT, Array
from fusedrnn.bench.timing import Work

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before it is loaded
import onnxruntime

_QUANTISED_LSTM = "DynamicQuantizeLSTM"


class OnnxRuntime(GraphBackend):
    out_of_memory = ("bad_alloc", "Failed to allocate")

    def versions(self) -> dict[str, str]:
        return {"ONNX Runtime": onnxruntime.__version__}

    def compile(self, graph: Graph, precision: str) -> Work:
        if is_quantised := precision == "int8" and graph.nodes[-1].op_type == "LSTM":
            _quantise_lstms(graph)
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self.threads, 4  # errors are raised as well
        session = onnxruntime.InferenceSession(graph.serialise(), options, providers=["CPUExecutionProvider"])
        call = in_turn([_bound(session, buffers, graph.output_name) for buffers in graph.bindings()])
        return Work(call, algorithm=f"{_QUANTISED_LSTM}, with 7-bit weights" * is_quantised)

    def _integers(self, operator: str, x: Array, w: Array, shape: Sequence[int], **attributes: Any) -> Work:
        graph = Graph({"x": x.view(np.uint8)}, shape, "int32")
        graph.add(f"{operator}Integer", "x", w, **attributes)
        return self.compile(graph, "int8")._replace(algorithm=f"{operator}Integer")


def _bound(session: Any, buffers: Buffers, output: str) -> Callable[[], object]:
    binding, y = session.io_binding(), buffers.outputs[output]
    for name, array in buffers.inputs.items():
        binding.bind_cpu_input(name, array)
    for name, array in buffers.outputs.items():
        binding.bind_output(name, "cpu", 0, array.dtype, array.shape, array.ctypes.data)

    def call(_kept_alive: object = buffers) -> object:
        session.run_with_iobinding(binding)
        return y

    return call


def _quantise_lstms(graph: Graph) -> None:
    """Turns each LSTM into the node that `quantize_dynamic(per_channel=True)` makes, with a scale for each row."""
    for node in (node for node in graph.nodes if node.op_type == "LSTM"):
        node.op_type, node.domain = _QUANTISED_LSTM, "com.microsoft"
        node.input.extend([""] * (8 - len(node.input)))  # the scales follow all of LSTM's inputs
        for name in node.input[1:3]:
            scales = np.abs(graph.constants[name]).max(axis=2) / LARGEST_INT8_WEIGHT
            integers = np.rint(graph.constants[name] / scales[..., None]).astype(np.int8)
            scaling = {f"{name}.scale": scales, f"{name}.zero": np.zeros(scales.shape, np.int8)}
            graph.constants |= {name: integers.swapaxes(1, 2), **scaling}
            node.input.extend(scaling)
