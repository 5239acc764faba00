"""OpenVINO's CPU plug-in, on shared memory. In a half type, the input and output are still float32."""

import os
from collections.abc import Callable
from typing import Any

from fusedrnn.bench.backends.base import Unsupported
from fusedrnn.bench.backends.graphs import Buffers, Graph, GraphBackend
from fusedrnn.bench.backends.streaming import in_turn
from fusedrnn.bench.timing import Work

os.environ["CI"] = "true"  # which turns its telemetry off
import openvino

_TYPES = {"float32": ["f32"], "float16": ["f16"], "bfloat16": ["bf16"], "int8": ["u8", "i8"]}
_PRODUCTS = ("Convolution", "FullyConnected", "MatMul", "RNNSeq", "RNNCell")


class OpenVino(GraphBackend):
    library, precisions, integer_operators = "OpenVINO", tuple(_TYPES), False

    def __init__(self, variant: str, threads: int) -> None:
        super().__init__(variant, threads)
        self._core = openvino.Core()

    def versions(self) -> dict[str, str]:
        return {self.library: openvino.__version__.partition("-")[0]}

    def compile(self, graph: Graph, precision: str) -> Work:
        hint = _TYPES["float32" if precision == "int8" else precision][0]
        options = {"INFERENCE_NUM_THREADS": self.threads, "INFERENCE_PRECISION_HINT": hint}
        model = self._core.compile_model(self._core.read_model(graph.serialise()), "CPU", options)
        facts = [operation.get_rt_info() for operation in model.get_runtime_model().get_ops()]
        products = [fact for fact in facts if fact["layerType"].astype(str) in _PRODUCTS]
        used = {fact["runtimePrecision"].astype(str) for fact in products}
        if not (used <= set(_TYPES[precision]) if used else precision == "float32" or hint in _types_in(facts)):
            raise Unsupported(f"OpenVINO would not compute this in {precision} on this CPU")

        call = in_turn([_bound(model, buffers, graph.output_name) for buffers in graph.turns()])
        return Work(call, algorithm=", ".join(sorted({fact["primitiveType"].astype(str) for fact in products})))


def _bound(model: Any, buffers: Buffers, output: str) -> Callable[[], object]:
    request, y = model.create_infer_request(), buffers.outputs[output]
    for name, array in buffers.inputs.items():
        request.set_tensor(name, openvino.Tensor(array, shared_memory=True))
    for index, array in enumerate(buffers.outputs.values()):
        request.set_output_tensor(index, openvino.Tensor(array, shared_memory=True))

    def call(_kept_alive: object = buffers) -> object:
        request.infer(share_outputs=True)
        return y

    return call


def _types_in(facts: list[openvino.RTMap]) -> set[str]:
    return {fact["runtimePrecision"].astype(str) for fact in facts}
