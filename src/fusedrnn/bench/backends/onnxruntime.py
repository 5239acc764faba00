"""ONNX Runtime's CPU provider, with its inputs and output bound once. It would run float16 in float32."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusedrnn.bench.backends.graphs import Buffers, Graph, GraphBackend
from fusedrnn.bench.backends.streaming import in_turn
from fusedrnn.bench.checking import LARGEST_INT8_WEIGHT, Array
from fusedrnn.bench.problems.rnn import Rnn
from fusedrnn.bench.timing import Work

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # before it is loaded
import onnxruntime

_QUANTISED_LSTM = "DynamicQuantizeLSTM"


class OnnxRuntime(GraphBackend):
    library = "ONNX Runtime"

    def versions(self) -> dict[str, str]:
        return {self.library: onnxruntime.__version__}

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError) or "bad_alloc" in str(error) or "Failed to allocate" in str(error)

    def compile(self, graph: Graph, precision: str) -> Work:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = self.threads, 4  # errors are raised as well
        session = onnxruntime.InferenceSession(graph.serialise(), options, providers=["CPUExecutionProvider"])
        call = in_turn([_bound(session, buffers, graph.output_name) for buffers in graph.turns()])
        is_quantised = graph.nodes[-1].op_type == _QUANTISED_LSTM
        return Work(call, algorithm=f"{_QUANTISED_LSTM}, with 7-bit weights" * is_quantised)

    def _integers(self, operator: str, x: Array, w: Array, shape: Sequence[int], **attributes: Any) -> Work:
        graph = Graph({"x": x.view(np.uint8)}, shape, "int32")
        graph.add(f"{operator}Integer", "x", w, **attributes)
        return self.compile(graph, "int8")._replace(algorithm=f"{operator}Integer")

    def _add_layer(
        self,
        graph: Graph,
        problem: Rnn,
        x: str,
        weights: Mapping[str, Array],
        attributes: Mapping[str, Any],
        states: Sequence[str] = (),
    ) -> str:
        """In int8, the node that `quantize_dynamic(per_channel=True)` makes."""
        if problem.precision != "int8":
            return super()._add_layer(graph, problem, x, weights, attributes, states)
        (w, *w_scaling), (r, *r_scaling) = _quantised(weights["W"]), _quantised(weights["R"])
        operands: list[str | Array] = [x, w, r, weights["B"], "", *(states or ("", "")), "", *w_scaling, *r_scaling]
        return graph.add(_QUANTISED_LSTM, *operands, domain="com.microsoft", **attributes)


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


def _quantised(weights: Array) -> tuple[Array, Array, Array]:
    """The transposed integers, and a scale and a zero point for each row."""
    scales = np.abs(weights).max(axis=2) / LARGEST_INT8_WEIGHT
    integers = np.rint(weights / scales[..., None]).astype(np.int8)
    return integers.swapaxes(1, 2), scales, np.zeros(scales.shape, np.int8)
